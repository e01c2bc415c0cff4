//! A second driver: it turns the same node as the real one, on the virtual clock, and does its jobs late.

use super::agenda::{Agenda, Due, Time};
use super::scenario::{FABRIC_TIMEOUT, JOIN_TIMEOUT, Scenario};
use crate::datapath::Job;
use crate::driver::{Node, Parts};
use crate::fabric::Fabric;
use crate::protocol::{Config, Protocol};
use crate::sessions::{Limits, Sessions};
use crate::transfer::{Finished, Staging};
use crate::wire::{Offer, Peer};
use dpucoll_common::memory::Window;
use std::sync::Arc;
use std::time::{Duration, Instant};

const CHUNK_BYTES: usize = 4 << 10;
const SMALL_ARENA_BYTES: usize = 32 << 10;

pub fn address(index: usize) -> Peer {
    format!("node{index}:7460").into()
}

pub fn index_of(address: &str) -> Option<usize> {
    address.strip_prefix("node")?.strip_suffix(":7460")?.parse().ok()
}

pub struct Agent {
    pub node: Node,
    index: usize,
    jobs: Vec<(Time, Job)>,
    pub stopped_until: Time,
}

impl Agent {
    pub fn new(
        index: usize,
        scenario: &Scenario,
        agenda: &Agenda,
        (scratch, now): (Window, Instant),
    ) -> Self {
        let helper = scenario.helper_of[index].map(address);
        let config = Config {
            address: address(index),
            is_helper: index >= scenario.nodes,
            offer: helper.map(if scenario.has_cards { Offer::Card } else { Offer::Aggregator }),
            rack: (scenario.racks > 1).then(|| format!("rack {}", index % scenario.racks)),
            chunk_bytes: CHUNK_BYTES,
            teams_per_session: 16,
            aggregated_teams: 1 + scenario.seed as usize % 2,
            join_timeout: Duration::from_nanos(JOIN_TIMEOUT),
            early_bytes: scenario.early_bytes,
            first_serial: agenda.rng().u64(..),
        };
        let parts = Parts {
            protocol: Protocol::new(config, now),
            sessions: Sessions::new(Limits { teams: 16, operations: 64 }, Arc::default(), now),
            fabric: Fabric::new(Duration::from_nanos(FABRIC_TIMEOUT)),
            staging: Staging::within(
                agenda.allocate(SMALL_ARENA_BYTES).1,
                agenda.allocate(scenario.pool_bytes).1,
            ),
            scratch,
            job_depth: 4,
        };
        Self { node: Node::new(parts, now), index, jobs: Vec::new(), stopped_until: 0 }
    }

    pub fn turn(&mut self, agenda: &Agenda) {
        let node = &mut self.node;
        for (_, job) in self.jobs.extract_if(.., |(due, _)| *due <= agenda.now()) {
            node.finished.push(Finished { work: job.work, outcome: job.run(&node.parts.scratch) });
        }
        while node.turn() && (node.parts.fabric.has_news() || agenda.one_in(2)) {}
        if node.parts.fabric.has_news() || node.parts.sessions.has_triggers() {
            agenda.schedule(agenda.soon(), Due::Turn(self.index));
        }
        for job in node.jobs.drain(..) {
            let due = agenda.soon();
            self.jobs.push((due, job));
            agenda.schedule(due, Due::Turn(self.index));
        }
        node.news.clear();
    }

    /// However much is posted, an agent holds its pool, a chunk for each team, and what its peers' ranks and its
    /// own may have early.
    pub fn check_memory(&self, scenario: &Scenario, agenda: &Agenda) {
        let (usage, staging, ranks) =
            (self.node.usage(), self.node.parts.staging.bytes_in_use(), scenario.node_of.len());
        let early = scenario.early_bytes as usize * (ranks + 1);
        let chunk = CHUNK_BYTES.max(1200) * 2 * (ranks + 2);
        let most = scenario.pool_bytes + usage.teams * 16 * chunk + 16 * early;
        let (index, buffered) = (self.index, usage.buffered_bytes);
        agenda.check(buffered <= 2 * early, || {
            format!("agent {index} holds {buffered} bytes that came too soon")
        });
        agenda.check(staging <= most, || format!("agent {index} uses {staging} bytes of staging"));
    }

    /// What it still holds, once every rank has ended.
    pub fn leftovers(&self) -> Option<String> {
        let (usage, parts) = (self.node.usage(), &self.node.parts);
        let held = [
            usage.teams,
            usage.meetings,
            parts.sessions.pending().sum(),
            parts.staging.bytes_in_use(),
        ];
        let teams = || parts.protocol.status();
        (held != [0; 4]).then(|| {
            format!(
                "agent {} holds {held:?} teams, meetings, requests and bytes: {:?}",
                self.index,
                teams()
            )
        })
    }
}
