//! Where a team's members meet. Their agents enrol them with the agent that the team's id names, which
//! sends each the roster once all have come.
//!
//! A meeting lasts only while some agent counts it against one of its sessions, so the table needs no
//! limit of its own, which one job could use up.

use super::causes::{RecentFailures, node_lost};
use super::context::Context;
use super::interface::{Effect, News};
use super::reservation::Reservation;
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
    nodes: BTreeMap<Peer, Node>,
    /// Once it is whole, and while it looks for its helpers.
    reservation: Option<Reservation>,
}

struct Node {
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
            let node =
                self.nodes.entry(peer.clone()).or_insert(Node { offer: offer.clone(), rack });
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
    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn enrol(
        &mut self,
        (team, peer): (TeamKey, &Peer),
        enrolment: Enrolment,
        cx: &mut Context,
    ) {
        if let Some(cause) = self.failures.get(team) {
            return cx.notify(peer, team, &Notice::Refused(cause.clone()));
        }
        let meeting = self.open.entry(team).or_insert_with(|| {
            self.opened += 1;
            self.timed.extend((!enrolment.is_lazy).then_some((cx.now, team)));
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
