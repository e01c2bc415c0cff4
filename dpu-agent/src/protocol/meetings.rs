//! Where a team's members meet. Their agents enrol them with the agent that the team's id names, which
//! sends each the roster once all have come.
//!
//! A meeting lasts only while some agent counts it against one of its sessions, so the table needs no
//! limit of its own, which one job could use up.

use super::causes::{RecentFailures, name_ranks, node_lost};
use super::context::Context;
use crate::schedule::Topology;
use crate::wire::{Enrolment, Notice, Peer, Roster, TeamKey};
use dpucoll_common::limits::MAX_RANKS;
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, Result, ensure, error};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

struct Meeting {
    opened: Instant,
    serial: u64,
    /// The first, with the tuning and the version that suit all so far.
    terms: Enrolment,
    agents: BTreeMap<Rank, Peer>,
}

impl Meeting {
    fn enrol(&mut self, peer: &Peer, enrolment: Enrolment) -> Result<()> {
        let (Enrolment { rank, size, tuning, refusal, version, .. }, first) =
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
            first.version = first.version.min(version);
            first.tuning.chunk_bytes = first.tuning.chunk_bytes.min(tuning.chunk_bytes);
            first.tuning.aggregator.take_if(|hub| Some(&*hub) != tuning.aggregator.as_ref());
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

    fn roster(&self) -> Roster {
        let (topology, agents) = Topology::group(self.agents.values().cloned());
        let agent_of = topology.ranks().map(|rank| topology.node_of(rank).0).collect();
        let Self { serial, terms: Enrolment { tuning, version, .. }, .. } = self;
        Roster { agents, agent_of, tuning: tuning.clone(), serial: *serial, version: *version }
    }

    fn tell_all(&self, team: TeamKey, notice: &Notice, cx: &mut Context) {
        cx.notify_all(self.agents.values().collect::<BTreeSet<_>>(), team, notice);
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

    /// `own_aggregator` is set while this agent is connected to it.
    pub fn enrol(
        &mut self,
        (team, peer): (TeamKey, &Peer),
        enrolment: Enrolment,
        own_aggregator: Option<Peer>,
        cx: &mut Context,
    ) {
        if let Some(cause) = self.failures.get(team) {
            return cx.notify(peer, team, &Notice::Refused(cause.clone()));
        }
        let meeting = self.open.entry(team).or_insert_with(|| {
            self.opened += 1;
            self.timed.extend((!enrolment.is_lazy).then_some((cx.now, team)));
            let serial = cx.config.first_serial.wrapping_add(self.opened);
            Meeting { opened: cx.now, serial, terms: enrolment.clone(), agents: BTreeMap::new() }
        });
        if let Err(cause) = meeting.enrol(peer, enrolment) {
            cx.notify(peer, team, &Notice::Refused(cause.clone()));
            self.fail(team, cause, cx);
        } else if meeting.is_whole() {
            let has_several_nodes = meeting.agents.values().any(|agent| agent != peer);
            let hub = meeting.terms.tuning.aggregator.as_ref();
            match hub.filter(|hub| has_several_nodes && own_aggregator.as_ref() == Some(hub)) {
                Some(hub) => cx.notify(hub, team, &Notice::Reserve(meeting.roster())),
                None => self.conclude(team, None, cx),
            }
        }
    }

    fn remove(&mut self, team: TeamKey) -> Option<Meeting> {
        self.open.remove(&team).inspect(|meeting| _ = self.timed.remove(&(meeting.opened, team)))
    }

    /// Sends the roster of a whole team, with the aggregator that has taken it on.
    pub fn conclude(&mut self, team: TeamKey, aggregator: Option<&Peer>, cx: &mut Context) {
        let is_whole = self.open.get(&team).is_some_and(Meeting::is_whole);
        if let Some(mut meeting) = is_whole.then(|| self.remove(team)).flatten() {
            meeting.terms.tuning.aggregator.take_if(|hub| Some(&*hub) != aggregator);
            meeting.tell_all(team, &Notice::Formed(meeting.roster()), cx);
        } else if let Some(hub) = aggregator {
            cx.notify(hub, team, &Notice::Abandon(error!(Aborted, "the team did not form")));
        }
    }

    pub fn fail(&mut self, team: TeamKey, cause: Error, cx: &mut Context) {
        if let Some(meeting) = self.remove(team) {
            meeting.tell_all(team, &Notice::Refused(cause.clone()), cx);
            self.failures.insert(cx.now, team, cause);
        }
    }

    pub fn lose(&mut self, peer: &Peer, cause: &Error, cx: &mut Context) {
        let is_hit = |(team, meeting): (&TeamKey, &Meeting)| {
            let there = meeting.agents.iter().filter(|(_, agent)| *agent == peer);
            let ranks: Vec<_> = there.map(|(rank, _)| *rank).collect();
            let awaits_it =
                meeting.is_whole() && meeting.terms.tuning.aggregator.as_ref() == Some(peer);
            (awaits_it || !ranks.is_empty()).then_some((*team, ranks))
        };
        for (team, ranks) in self.open.iter().filter_map(is_hit).collect::<Vec<_>>() {
            match ranks.is_empty() {
                true => self.conclude(team, None, cx),
                false => self.fail(team, node_lost(peer, ranks, cause), cx),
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
