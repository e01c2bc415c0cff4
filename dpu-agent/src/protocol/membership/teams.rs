//! The table of teams. It follows up what one team does to others, and forgets those that nobody uses.

use super::team::{Consequence, Consequences, Input, Team};
use crate::protocol::context::Context;
use crate::protocol::failing::causes::RecentFailures;
use crate::protocol::failing::disowning::{disown_frame, disown_notice};
use crate::protocol::status::TeamStatus;
use crate::wire::{Notice, Peer, TeamKey};
use dpucoll_common::error;
use std::collections::btree_map::{BTreeMap, Entry};

#[derive(Default)]
pub struct Teams {
    all: BTreeMap<TeamKey, Box<Team>>,
    failures: RecentFailures,
    /// Peers that never got the last frames of a team that has left. It has failed for them alone.
    unserved: RecentFailures<(TeamKey, Peer)>,
    consequences: Consequences,
}

impl Teams {
    /// With those that have failed and are still in use.
    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// How many this agent serves as a helper.
    pub fn helped(&self) -> usize {
        self.iter().filter(|team| team.is_only_helped()).count()
    }

    /// `None` if it has been forgotten, or was never here.
    pub fn get(&self, key: TeamKey) -> Option<&Team> {
        self.all.get(&key).map(|team| &**team)
    }

    /// In the order of their keys.
    pub fn iter(&self) -> impl Iterator<Item = &Team> {
        self.all.values().map(|team| &**team)
    }

    /// In order.
    pub fn keys(&self, is_wanted: impl Fn(&Team) -> bool) -> Vec<TeamKey> {
        self.all.iter().filter(|(_, team)| is_wanted(team)).map(|(key, _)| *key).collect()
    }

    /// A team that is there stays.
    pub fn insert(&mut self, team: Box<Team>) {
        self.all.entry(team.identity().key).or_insert(team);
    }

    /// Gives a team an input, and others all that follows from it. For a team that is not here, it answers in its place.
    pub fn handle(&mut self, key: TeamKey, input: Input, cx: &mut Context) {
        self.handle_one(key, input, cx);
        while let Some(consequence) = self.consequences.pop_front() {
            match consequence {
                Consequence::Tell(key, input) => self.handle_one(key, input, cx),
                Consequence::Adopt(team) => self.insert(team),
            }
        }
    }

    fn handle_one(&mut self, key: TeamKey, input: Input, cx: &mut Context) {
        let Entry::Occupied(mut team) = self.all.entry(key) else {
            return self.disown(key, &input, cx);
        };
        team.get_mut().handle(input, cx, &mut self.consequences);
        if team.get().is_deserted()
            && let Some(fault) = team.remove().retire(cx)
        {
            self.failures.insert(cx.now, key, fault);
        }
    }

    fn disown(&mut self, key: TeamKey, input: &Input, cx: &mut Context) {
        let address = &cx.config.address;
        let left =
            || error!(RankLost, "the ranks behind the agent at {address} have left the team");
        let known = |peer: &Peer| self.failures.get(key).or(self.unserved.get((key, peer.clone())));
        let cause = |peer| known(peer).cloned().unwrap_or_else(left);
        match input {
            Input::Frame(frame) => disown_frame(frame, cause(&frame.peer), cx),
            Input::Notice(peer, Notice::Greet) if known(peer).is_none() => {}
            Input::Notice(peer, notice) => disown_notice(peer, key, notice, cause(peer), cx),
            Input::PeerLost(peer, cause, false) => {
                let fault = error!(NodeLost, "the agent at {address} could not call back: {cause}");
                self.unserved.insert(cx.now, (key, peer.clone()), fault)
            }
            _ => {}
        }
    }

    /// Lets the teams that wait for something look at the time.
    pub fn tick(&mut self, cx: &mut Context) {
        let has_news = |team: &Team| {
            team.formed().is_some_and(|own| own.deaths.has_unsent() || !own.stalls.is_empty())
        };
        let has_work = |team: &Team| !team.members().are_idle() || has_news(team);
        self.keys(has_work).into_iter().for_each(|key| self.handle(key, Input::Tick, cx));
        self.failures.expire(cx.now, cx.config.join_timeout);
        self.unserved.expire(cx.now, cx.config.join_timeout);
    }

    /// By name.
    pub fn status(&self, cx: &Context) -> Vec<TeamStatus> {
        let mut teams: Vec<_> = self.iter().map(|team| team.status(cx)).collect();
        teams.sort_by(|a, b| a.name.cmp(&b.name));
        teams
    }
}
