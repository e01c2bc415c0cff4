//! Where a team's members meet. Their agents enrol them with the agent that the team's id names, which
//! sends each the roster once all have come.
//!
//! A meeting lasts only while some agent counts it against one of its sessions, so the table needs no
//! limit of its own, which one job could use up.
//!
//! It is open from its first enrolment, reserves helpers once it is whole, and ends with one answer to every node that has
//! enrolled: the roster, or a refusal. Each rank enrols once.

use super::reservation::Reservation;
use crate::protocol::context::Context;
use crate::protocol::failing::causes::{RecentFailures, node_lost};
use crate::protocol::interface::{Effect, News};
use crate::schedule::Topology;
use crate::wire::{Enrolment, Notice, Offer, Peer, Roster, TeamKey, Tuning};
use dpucoll_common::limits::MAX_RANKS;
use dpucoll_common::rounds::Latency;
use dpucoll_common::types::Rank;
use dpucoll_common::types::name_ranks;
use dpucoll_common::{Error, Result, ensure, error};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

struct Meeting {
    opened: Instant,
    serial: u64,
    /// The first, with the tuning that suits all so far.
    terms: Enrolment,
    agents: BTreeMap<Rank, Peer>,
    nodes: BTreeMap<Peer, EnrolledAgent>,
    /// Once it is whole, and while it looks for its helpers.
    reservation: Option<Reservation>,
}

struct EnrolledAgent {
    /// Only what all its ranks have offered.
    offer: Option<Offer>,
    rack: Option<String>,
}

impl Meeting {
    fn enrol(&mut self, peer: &Peer, enrolment: Enrolment) -> Result<()> {
        let (Enrolment { rank, size, tuning, offer, rack, refusal, .. }, first) =
            (enrolment, &mut self.terms);
        refusal.map_or(Ok(()), Err)?;
        ensure!(
            size <= MAX_RANKS && rank.0 < size,
            Protocol,
            "there is no {rank} in a team of {size}"
        );
        let fault = if size != first.size {
            error!(
                Mismatch,
                "{rank} joined a team of {size}, {} a team of {}", first.rank, first.size
            )
        } else if tuning.overrides != first.tuning.overrides {
            error!(Mismatch, "{rank} and {} set DPUCOLL_ALGORITHM differently", first.rank)
        } else if let std::collections::btree_map::Entry::Vacant(place) = self.agents.entry(rank) {
            first.tuning.chunk_bytes = first.tuning.chunk_bytes.min(tuning.chunk_bytes);
            first.tuning.shards = first.tuning.shards.min(tuning.shards);
            let node = self
                .nodes
                .entry(peer.clone())
                .or_insert(EnrolledAgent { offer: offer.clone(), rack });
            node.offer.take_if(|own| Some(&*own) != offer.as_ref());
            place.insert(peer.clone());
            return Ok(());
        } else {
            error!(Mismatch, "two processes joined as {rank}")
        };
        Err(fault.blaming(rank.0))
    }

    fn is_whole(&self) -> bool {
        self.agents.len() == self.terms.size as usize
    }

    fn reserve(&mut self, team: TeamKey, cx: &mut Context) {
        let (topology, agents) = Topology::group(self.agents.values().cloned());
        let agent_of = topology.ranks().map(|rank| topology.node_of(rank).0).collect();
        let nodes = agents.iter().map(|agent| &self.nodes[agent]);
        let by_rack = Topology::group(nodes.clone().map(|node| &node.rack)).0;
        let racks = by_rack.ranks().map(|node| by_rack.node_of(node).0).collect();
        let offers = nodes.map(|node| node.offer.clone()).collect();
        let mut latencies: Vec<_> =
            agents.iter().filter_map(|agent| cx.latencies.get(agent)).collect();
        latencies.sort_unstable();
        let latency = latencies.get(latencies.len() / 2).map_or(Latency(0), |median| **median);
        let (tuning, serial) = (Tuning { latency, ..self.terms.tuning.clone() }, self.serial);
        let (helpers, parents) = Default::default();
        let roster = Roster { agents, agent_of, racks, helpers, parents, tuning, serial };
        self.reservation = Some(Reservation::start(team, roster, offers, cx));
    }
}

#[derive(Default)]
pub struct Meetings {
    open: BTreeMap<TeamKey, Meeting>,
    /// Those that must form in time, oldest first.
    timed: BTreeSet<(Instant, TeamKey)>,
    /// So that ranks that come later learn of it.
    failures: RecentFailures,
    opened: u64,
}

impl Meetings {
    /// How many are open.
    pub fn len(&self) -> usize {
        self.open.len()
    }

    /// Takes one rank. The first opens the meeting, the last closes it, and one that does not fit fails it.
    pub fn enrol(&mut self, team: TeamKey, peer: &Peer, enrolment: Enrolment, cx: &mut Context) {
        if let Some(cause) = self.failures.get(team) {
            return cx.notify(peer, team, &Notice::Refused(cause.clone()));
        }
        let meeting = self.open.entry(team).or_insert_with(|| {
            self.opened += 1;
            if !enrolment.is_lazy {
                self.timed.insert((cx.now, team));
            }
            let serial = cx.config.first_serial.wrapping_add(self.opened);
            let (agents, nodes, reservation) = Default::default();
            Meeting { opened: cx.now, serial, terms: enrolment.clone(), agents, nodes, reservation }
        });
        if let Err(cause) = meeting.enrol(peer, enrolment) {
            cx.notify(peer, team, &Notice::Refused(cause.clone()));
            self.fail(team, cause, cx);
        } else if meeting.is_whole() {
            meeting.reserve(team, cx);
            self.with_reservation(team, cx, |_, _| ());
        }
    }

    fn remove(&mut self, team: TeamKey) -> Option<Meeting> {
        self.open.remove(&team).inspect(|meeting| _ = self.timed.remove(&(meeting.opened, team)))
    }

    /// Sends the roster once that has settled the team's helpers.
    pub fn with_reservation(
        &mut self,
        team: TeamKey,
        cx: &mut Context,
        action: impl FnOnce(&mut Reservation, &mut Context),
    ) {
        let reservation = self.open.get_mut(&team).and_then(|own| own.reservation.as_mut());
        let Some(reservation) = reservation else { return };
        action(reservation, cx);
        if reservation.is_settled()
            && let Some(Meeting { nodes, reservation: Some(settled), .. }) = self.remove(team)
        {
            cx.notify_all(nodes.keys(), team, &Notice::Formed(settled.into_roster().into()));
        }
    }

    /// Refuses the team on every node that has enrolled, and on those that come later.
    pub fn fail(&mut self, team: TeamKey, cause: Error, cx: &mut Context) {
        if let Some(meeting) = self.remove(team) {
            cx.notify_all(meeting.nodes.keys(), team, &Notice::Refused(cause.clone()));
            self.failures.insert(cx.now, team, cause);
        }
    }

    /// With `diallers`, a dial has failed for those teams. Otherwise a connection has.
    pub fn lose(
        &mut self,
        peer: &Peer,
        cause: &Error,
        diallers: Option<&[TeamKey]>,
        cx: &mut Context,
    ) {
        for team in diallers.map_or_else(|| self.open.keys().copied().collect(), Vec::from) {
            let Some(meeting) = self.open.get(&team) else { continue };
            if diallers.is_none() && meeting.nodes.contains_key(peer) {
                let there = meeting.agents.iter().filter(|(_, agent)| *agent == peer);
                self.fail(team, node_lost(peer, there.map(|(rank, _)| *rank).collect(), cause), cx);
            } else if meeting.reservation.as_ref().is_some_and(|own| own.depends_on(peer)) {
                cx.emit(Effect::News(News::NoHelper(peer.clone(), cause.clone())));
                self.with_reservation(team, cx, |own, _| own.give_up());
            }
        }
    }

    /// Fails the meetings that have been open for too long, and names the ranks that are missing.
    pub fn expire(&mut self, cx: &mut Context) {
        let timeout = cx.config.join_timeout;
        self.failures.expire(cx.now, timeout);
        while let Some(&(_, team)) = self.timed.first().filter(|(at, _)| cx.now - *at > timeout)
            && let Some(Meeting { terms, agents, .. }) = self.open.get(&team)
        {
            let absent = (0..terms.size).map(Rank).filter(|rank| !agents.contains_key(rank));
            let (first, timeout) = (absent.clone().next(), humantime::format_duration(timeout));
            let absent = name_ranks(absent);
            let error =
                error!(TimedOut, "{absent} did not join within {timeout} (limits.join_timeout)");
            self.fail(team, error.blaming(first.map_or(0, |rank| rank.0)), cx);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::protocol::Question;
    use crate::protocol::examples::{Cluster, JOIN_TIMEOUT};

    #[test]
    fn a_team_forms_when_its_last_rank_joins() {
        let mut cluster = Cluster::of_nodes(2);
        cluster.join(1, 1, 2);
        let ready = cluster.ask(1, Question::AwaitTeam);
        assert_eq!(cluster.outcome(ready), "waiting");
        cluster.join(0, 0, 2);
        assert_eq!((cluster.outcome(ready), cluster.agent(0).usage().meetings), ("done".into(), 0));
    }

    #[test]
    fn ranks_that_disagree_on_the_size_are_refused_and_so_are_those_that_come_later() {
        let mut cluster = Cluster::of_nodes(3);
        [(0, 3), (1, 4), (2, 3)]
            .into_iter()
            .for_each(|(rank, size)| cluster.join(rank as usize, rank, size));
        let all = [0, 1, 2].map(|rank| cluster.ask(rank, Question::AwaitTeam));
        assert_eq!(
            all.map(|request| cluster.outcome(request)),
            ["rank 1 joined a team of 4, rank 0 a team of 3"; 3]
        );
    }

    #[test]
    fn a_rank_that_never_joins_is_named() {
        let mut cluster = Cluster::of_nodes(1);
        cluster.join(0, 0, 2);
        let ready = cluster.ask(0, Question::AwaitTeam);
        cluster.wait(2 * JOIN_TIMEOUT);
        assert!(cluster.outcome(ready).starts_with("rank 1 did not join"));
    }
}
