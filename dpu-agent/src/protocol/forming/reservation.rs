//! Finds a whole team its helpers, before its meeting sends the roster.
//!
//! Where the nodes offer different aggregators, the meeting first asks each which is above it, until all are
//! joined. It then reserves them from the lowest up, so that each finds its children ready. If any is full or out of
//! reach, the team does without them all, and they learn that from its nodes.

use crate::protocol::context::Context;
use crate::protocol::interface::{Effect, Expectation, News};
use crate::wire::{Credential, Notice, Offer, Peer, Roster, TeamKey};
use dpucoll_common::error;
use std::collections::{BTreeMap, BTreeSet};

const MOST_LEVELS: usize = 8;

pub struct Reservation {
    team: TeamKey,
    roster: Roster,
    /// By node.
    offers: Vec<Peer>,
    /// What each aggregator has said is above it.
    above: BTreeMap<Peer, Option<Peer>>,
    /// Those that have yet to be reserved, the highest first.
    levels: Vec<Vec<Peer>>,
    awaited: BTreeSet<Peer>,
    /// They have been asked to serve.
    asked: BTreeSet<Peer>,
}

impl Reservation {
    /// `offers` are by node. The result is settled at once unless they all offer the same kind of helper.
    pub fn start(
        team: TeamKey,
        roster: Roster,
        offers: Vec<Option<Offer>>,
        cx: &mut Context,
    ) -> Self {
        let all = |name: fn(Offer) -> Option<Peer>| -> Option<Vec<_>> {
            let names = offers.iter().map(|offer| name(offer.clone()?));
            names.collect::<Option<_>>().filter(|_| offers.len() > 1)
        };
        let (cards, aggregators) = (all(Offer::into_card), all(Offer::into_aggregator));
        let (offers, above, levels, awaited, asked) = Default::default();
        let mut own = Self { team, roster, offers, above, levels, awaited, asked };
        if let Some(cards) = cards {
            (own.levels, own.roster.helpers) = (vec![cards.clone()], cards);
        }
        own.offers = aggregators.unwrap_or_default();
        own.advance(cx);
        own
    }

    /// Whether it waits for no helper any more.
    pub fn is_settled(&self) -> bool {
        self.awaited.is_empty()
    }

    /// With the helpers that have agreed to serve, or with none.
    pub fn into_roster(self) -> Roster {
        self.roster
    }

    /// Whether the loss of this agent would leave it waiting, or without a helper.
    pub fn depends_on(&self, peer: &Peer) -> bool {
        self.awaited.contains(peer) || self.asked.contains(peer)
    }

    /// An aggregator says which is above it.
    pub fn hear_parent(&mut self, from: &Peer, parent: Option<Peer>, cx: &mut Context) {
        if self.asked.is_empty() && self.awaited.remove(from) {
            self.above.insert(from.clone(), parent);
            self.advance(cx);
        }
    }

    /// A helper says whether it has room.
    pub fn hear_answer(&mut self, from: &Peer, is_served: bool, cx: &mut Context) {
        if !(self.asked.contains(from) && self.awaited.remove(from)) {
            return;
        } else if !is_served {
            return self.give_up();
        }
        self.advance(cx);
    }

    /// Settles it with no helpers.
    pub fn give_up(&mut self) {
        (self.roster.helpers, self.roster.parents, self.awaited) = Default::default();
    }

    fn ask(&mut self, helpers: BTreeSet<Peer>, notice: &Notice, cx: &mut Context) {
        for helper in &helpers {
            cx.connect(helper, self.team, &Credential::default(), Expectation::Member);
        }
        cx.notify_all(&helpers, self.team, notice);
        self.awaited = helpers;
    }

    fn advance(&mut self, cx: &mut Context) {
        if self.is_settled() && !self.offers.is_empty() {
            self.trace_tree(cx);
        }
        if let Some(level) = self.levels.pop_if(|_| self.awaited.is_empty()) {
            self.asked.extend(level.iter().cloned());
            self.ask(level.into_iter().collect(), &Notice::Reserve(self.roster.clone().into()), cx);
        }
    }

    /// From each offered aggregator upwards, as far as is known.
    fn paths(&self) -> Vec<Vec<&Peer>> {
        let next = |aggregator: &&Peer| self.above.get(*aggregator)?.as_ref();
        let path = |first| std::iter::successors(Some(first), next).take(MOST_LEVELS).collect();
        self.offers.iter().collect::<BTreeSet<_>>().into_iter().map(path).collect()
    }

    fn trace_tree(&mut self, cx: &mut Context) {
        let paths = self.paths();
        let top = paths[0].iter().find(|top| paths.iter().all(|path| path.contains(top)));
        let Some(top) = top else {
            let ends =
                paths.iter().filter_map(|path| path.last().filter(|_| path.len() < MOST_LEVELS));
            let unknown: BTreeSet<_> = ends
                .filter(|end| !self.above.contains_key(**end))
                .map(|end| (*end).clone())
                .collect();
            if unknown.is_empty() {
                let cause =
                    error!(InvalidArgument, "no aggregator is above all that the nodes name");
                cx.emit(Effect::News(News::NoHelper(self.offers[0].clone(), cause)));
            }
            return self.ask(unknown, &Notice::AskParent, cx);
        };
        let mut depths = BTreeMap::new();
        for path in &paths {
            let below = path.iter().take_while(|aggregator| *aggregator != top).count();
            depths.extend((0..=below).map(|place| (path[place].clone(), below - place)));
        }
        self.levels = vec![Vec::new(); depths.values().max().map_or(0, |deepest| deepest + 1)];
        depths.into_iter().for_each(|(aggregator, depth)| self.levels[depth].push(aggregator));

        let (helpers, offers): (Vec<_>, _) = (
            self.levels.iter().rev().flatten().cloned().collect(),
            std::mem::take(&mut self.offers),
        );
        let numbers: BTreeMap<_, _> = helpers.iter().zip(offers.len() as u32..).collect();
        let above =
            helpers[..helpers.len() - 1].iter().filter_map(|own| self.above.get(own)?.as_ref());
        let parents = offers.iter().chain(above).filter_map(|parent| numbers.get(parent).copied());
        (self.roster.parents, self.roster.helpers) = (parents.collect(), helpers.clone());
    }
}

#[cfg(test)]
mod tests {
    use crate::protocol::examples::Cluster;

    #[test]
    fn a_team_gets_the_aggregator_that_all_its_nodes_offer_if_that_has_room() {
        for has_room in [true, false] {
            let mut cluster = Cluster::with_aggregator(has_room);
            [0, 1].into_iter().for_each(|rank| cluster.join(rank as usize, rank, 2));
            assert_eq!(cluster.agent(0).status()[0].state, "ready");
            assert_eq!(cluster.agent(2).usage().helped_teams, usize::from(has_room));
        }
    }
}
