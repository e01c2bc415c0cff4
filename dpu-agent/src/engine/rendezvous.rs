//! Where a team's members meet. Their agents enrol them with the agent that the team's id names,
//! which sends each the roster once all have come.

use super::group::name_ranks;
use crate::fabric::{Enrolment, Fabric, Notice, Peer, Roster};
use crate::schedule::{Topology, Tuning};
use dpucoll_common::auth::Key;
use dpucoll_common::limits::MAX_RANKS;
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, Result, ensure, error};
use foldhash::{HashMap, HashSet};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const MAX_MEETINGS: usize = 1 << 18;

struct Meeting {
    opened: Instant,
    /// A failure is kept for a while, so that ranks that come later learn of it.
    state: Result<Gathering>,
}

struct Gathering {
    first: Enrolment,
    chunk_bytes: usize,
    /// While every rank has offered the same one.
    aggregator: Option<Peer>,
    agents: BTreeMap<Rank, Peer>,
}

impl Gathering {
    fn enrol(&mut self, peer: &Peer, enrolment: Enrolment) -> Result<()> {
        let (Enrolment { rank, size, tuning, refusal, .. }, first) = (enrolment, &self.first);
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
        } else if self.agents.contains_key(&rank) {
            error!(Mismatch, "two processes joined as {rank}")
        } else {
            self.chunk_bytes = self.chunk_bytes.min(tuning.chunk_bytes);
            self.aggregator.take_if(|hub| Some(&*hub) != tuning.aggregator.as_ref());
            self.agents.insert(rank, peer.clone());
            return Ok(());
        };
        Err(fault.blaming(rank.0))
    }

    fn is_whole(&self) -> bool {
        self.agents.len() == self.first.size as usize
    }

    fn roster(&self) -> Roster {
        let (topology, agents) = Topology::group(self.agents.values().cloned());
        let agent_of = topology.ranks().map(|rank| topology.node_of(rank).0).collect();
        Roster {
            agents,
            agent_of,
            tuning: Tuning {
                chunk_bytes: self.chunk_bytes,
                aggregator: self.aggregator.clone(),
                ..self.first.tuning.clone()
            },
        }
    }

    fn tell_all(&self, fabric: &mut Fabric, team: Key, notice: &Notice) {
        self.agents
            .values()
            .collect::<HashSet<_>>()
            .into_iter()
            .for_each(|peer| fabric.notify(peer, team, notice));
    }
}

impl Meeting {
    fn fail(&mut self, team: Key, cause: Error, fabric: &mut Fabric) {
        if let Ok(gathering) = &self.state {
            gathering.tell_all(fabric, team, &Notice::Refused(cause.clone()));
            *self = Self { opened: Instant::now(), state: Err(cause) };
        }
    }
}

#[derive(Default)]
pub struct Rendezvous {
    meetings: HashMap<Key, Meeting>,
}

impl Rendezvous {
    pub fn enrol(&mut self, team: Key, peer: &Peer, enrolment: Enrolment, fabric: &mut Fabric) {
        if self.meetings.len() >= MAX_MEETINGS && !self.meetings.contains_key(&team) {
            let error = error!(
                LimitReached,
                "{MAX_MEETINGS} teams are forming at the agent at {}", fabric.address
            );
            return fabric.notify(peer, team, &Notice::Refused(error));
        }
        let meeting = self.meetings.entry(team).or_insert_with(|| Meeting {
            opened: Instant::now(),
            state: Ok(Gathering {
                first: enrolment.clone(),
                chunk_bytes: usize::MAX,
                aggregator: enrolment.tuning.aggregator.clone(),
                agents: BTreeMap::new(),
            }),
        });
        let enrolled = meeting
            .state
            .as_mut()
            .map_err(|cause| cause.clone())
            .and_then(|gathering| gathering.enrol(peer, enrolment));
        match (enrolled, &meeting.state) {
            (Err(cause), _) => {
                fabric.notify(peer, team, &Notice::Refused(cause.clone()));
                meeting.fail(team, cause, fabric);
            }
            (Ok(()), Ok(gathering)) if gathering.is_whole() => {
                let roster = gathering.roster();
                match gathering
                    .aggregator
                    .as_ref()
                    .filter(|hub| roster.agents.len() > 1 && fabric.is_connected_to(hub))
                {
                    Some(hub) => fabric.notify(hub, team, &Notice::Reserve(roster)),
                    None => self.conclude(team, None, fabric),
                }
            }
            _ => {}
        }
    }

    /// Sends the roster of a whole team, with the aggregator that has taken it on.
    pub fn conclude(&mut self, team: Key, aggregator: Option<&Peer>, fabric: &mut Fabric) {
        match self.meetings.get_mut(&team).map(|meeting| &mut meeting.state) {
            Some(Ok(gathering)) if gathering.is_whole() => {
                gathering.aggregator.take_if(|hub| Some(&*hub) != aggregator);
                gathering.tell_all(fabric, team, &Notice::Formed(gathering.roster()));
                self.meetings.remove(&team);
            }
            _ => aggregator.into_iter().for_each(|hub| {
                fabric.notify(hub, team, &Notice::Failed(error!(Aborted, "the team did not form")))
            }),
        }
    }

    pub fn abandon(&mut self, team: Key, cause: Error, fabric: &mut Fabric) {
        if let Some(meeting) = self.meetings.get_mut(&team) {
            meeting.fail(team, cause, fabric);
        }
    }

    pub fn lose(&mut self, peer: &Peer, cause: &Error, fabric: &mut Fabric) {
        let awaits_it = |gathering: &Gathering| {
            gathering.is_whole() && gathering.aggregator.as_ref() == Some(peer)
        };
        let reserving =
            self.meetings.iter().filter(|(_, meeting)| meeting.state.as_ref().is_ok_and(awaits_it));
        for team in reserving.map(|(team, _)| *team).collect::<Vec<_>>() {
            self.conclude(team, None, fabric);
        }
        for (team, meeting) in &mut self.meetings {
            let agents = meeting.state.iter().flat_map(|gathering| &gathering.agents);
            let ranks: Vec<Rank> =
                agents.filter(|(_, agent)| *agent == peer).map(|(rank, _)| *rank).collect();
            if !ranks.is_empty() {
                meeting.fail(*team, super::failure::node_lost(peer, ranks, cause), fabric);
            }
        }
    }

    pub fn expire(&mut self, now: Instant, timeout: Duration, fabric: &mut Fabric) {
        self.meetings.retain(|team, meeting| {
            let is_due = now.saturating_duration_since(meeting.opened) > timeout;
            let (true, Ok(gathering)) = (is_due, &meeting.state) else { return !is_due };
            if gathering.first.is_lazy {
                return true;
            }
            let absent: Vec<_> = (0..gathering.first.size)
                .map(Rank)
                .filter(|rank| !gathering.agents.contains_key(rank))
                .collect();
            let (timeout, first) =
                (humantime::format_duration(timeout), absent.first().map_or(0, |rank| rank.0));
            let error = error!(
                TimedOut,
                "{} did not join within {timeout} (limits.join_timeout)",
                name_ranks(absent)
            );
            meeting.fail(*team, error.blaming(first), fabric);
            true
        });
    }
}
