//! A second driver: it turns the same node as the real one, on the virtual clock, and does its jobs late.

use super::agenda::{Agenda, Due, MILLISECOND, Time};
use super::scenario::{FABRIC_TIMEOUT, JOIN_TIMEOUT, Scenario};
use crate::datapath::{Job, Shard};
use crate::driver::{Node, Parts};
use crate::fabric::{Dial, Fabric, Link, Linked};
use crate::protocol::{Config, Protocol};
use crate::sessions::{Limits, Sessions};
use crate::transfer::{Finished, Staging};
use crate::wire::{Offer, Peer, ShardId};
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
    shards: Vec<Shard>,
    pool_bytes: usize,
    /// Each with when it is done, and whose it is.
    jobs: Vec<(Time, ShardId, Job)>,
    now: Instant,
    pub stopped_until: Time,
}

impl Agent {
    pub fn new(
        index: usize,
        scenario: &Scenario,
        agenda: &Agenda,
        scratch: Window,
        now: Instant,
    ) -> Self {
        let helper = scenario.helper_of[index].map(address);
        let config = Config {
            address: address(index),
            is_helper: index >= scenario.nodes,
            offer: helper.map(if scenario.has_cards { Offer::Card } else { Offer::Aggregator }),
            rack: (scenario.racks > 1).then(|| format!("rack {}", index % scenario.racks)),
            chunk_bytes: CHUNK_BYTES,
            shards: scenario.shards,
            teams_per_session: 16,
            aggregated_teams: 1 + scenario.seed as usize % 2,
            join_timeout: Duration::from_nanos(JOIN_TIMEOUT),
            early_bytes: scenario.early_bytes,
            first_serial: agenda.rng().u64(..),
        };
        let parts = Parts {
            protocol: Protocol::new(config, now),
            sessions: Sessions::new(Limits { teams: 16, operations: 64 }, Arc::default(), now),
            fabric: Fabric::new(ShardId::MAIN, Duration::from_nanos(FABRIC_TIMEOUT)),
            staging: Staging::within(
                agenda.allocate(SMALL_ARENA_BYTES).1,
                agenda.allocate(scenario.pool_bytes).1,
            ),
            scratch,
            job_depth: 4,
        };
        let (node, pool_bytes, (shards, jobs)) =
            (Node::new(parts, now), scenario.pool_bytes, Default::default());
        Self { node, index, shards, pool_bytes, jobs, now, stopped_until: 0 }
    }

    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
        self.node.set_time(now);
    }

    fn start_shards(&mut self, agenda: &Agenda) {
        for mailbox in self.node.striped.new.drain(..) {
            let staging =
                Staging::within(agenda.allocate(64).1, agenda.allocate(self.pool_bytes).1);
            let (timeout, scratch) =
                (Duration::from_nanos(FABRIC_TIMEOUT), self.node.parts.scratch.clone());
            self.shards.push(Shard::new(mailbox, timeout, staging, scratch));
        }
    }

    pub fn fabric(&mut self, shard: ShardId) -> Option<&mut Fabric> {
        match shard {
            ShardId::MAIN => Some(&mut self.node.parts.fabric),
            _ => Some(&mut self.shards.get_mut(shard.index())?.fabric),
        }
    }

    pub fn adopt(&mut self, shard: ShardId, link: Box<dyn Link>, terms: Linked, agenda: &Agenda) {
        if shard == ShardId::MAIN {
            return self.node.adopt(link, terms);
        }
        self.node.striped.need(shard);
        self.start_shards(agenda);
        self.shards[shard.index()].hear_losses(self.now);
        self.shards[shard.index()].fabric.adopt(link, terms, self.now);
    }

    pub fn take_dials(&mut self) -> impl Iterator<Item = Dial> {
        let of_shards = self.shards.iter_mut().map(|shard| &mut shard.fabric);
        of_shards.chain([&mut self.node.parts.fabric]).flat_map(|fabric| fabric.new.dials.drain(..))
    }

    pub fn turn(&mut self, agenda: &Agenda) {
        let node = &mut self.node;
        for (_, shard, job) in self.jobs.extract_if(.., |(due, ..)| *due <= agenda.now()) {
            let finished = self
                .shards
                .get_mut(shard.index())
                .map_or(&mut node.finished, |own| &mut own.finished);
            finished.push(Finished { work: job.work, outcome: job.run(&node.parts.scratch) });
        }
        while node.turn() && (node.parts.fabric.has_news() || agenda.one_in(2)) {}
        node.news.clear();
        let mut has_more = node.parts.fabric.has_news() || node.parts.sessions.has_triggers();
        let mut jobs: Vec<_> = node.jobs.drain(..).map(|job| (ShardId::MAIN, job)).collect();
        self.start_shards(agenda);
        for shard in &mut self.shards {
            // A thread may be kept from its core while the others run.
            has_more |= agenda.one_in(4) || shard.turn(self.now) | shard.fabric.has_news();
            has_more |= std::mem::take(&mut shard.has_reported);
            if shard.must_poll {
                agenda.schedule(
                    agenda.now().next_multiple_of(MILLISECOND) + MILLISECOND,
                    Due::Turn(self.index),
                );
            }
            jobs.extend(shard.jobs.drain(..).map(|job| (shard.fabric.shard, job)));
        }
        let paths = self.shards.iter().map(|shard| &shard.datapath).chain([&self.node.datapath]);
        if let Some(due) = paths.filter_map(|datapath| datapath.resumes_at).min() {
            agenda.schedule(
                agenda.soon() + (due - self.now).as_nanos() as Time,
                Due::Turn(self.index),
            );
        }
        if has_more {
            agenda.schedule(agenda.soon(), Due::Turn(self.index));
        }
        for (shard, job) in jobs {
            let due = agenda.soon();
            self.jobs.push((due, shard, job));
            agenda.schedule(due, Due::Turn(self.index));
        }
    }

    /// As the real driver does, it reads its links before it judges their silence.
    pub fn tick(&mut self, agenda: &Agenda) {
        self.turn(agenda);
        self.node.tick();
        for shard in &mut self.shards {
            shard.turn(self.now);
            shard.tick(self.now);
        }
    }

    fn staging_bytes(&self) -> impl Iterator<Item = usize> {
        let of_shards = self.shards.iter().map(|shard| &shard.staging);
        of_shards.chain([&self.node.parts.staging]).map(Staging::bytes_in_use)
    }

    /// However much is posted, each thread of an agent holds its pool, a chunk for each team, and what its peers' ranks and its
    /// own may have early.
    pub fn check_memory(&self, scenario: &Scenario, agenda: &Agenda) {
        let (usage, staging, ranks) =
            (self.node.usage(), self.staging_bytes().max().unwrap_or(0), scenario.node_of.len());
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
            self.staging_bytes().sum(),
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
