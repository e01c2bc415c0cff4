//! An agent whose threads take time.

use super::links::Thread;
use super::machine::{Site, carry, time};
use crate::datapath::{Job, Shard};
use crate::driver::Node;
use crate::fabric::{Dial, Fabric};
use crate::sim::agenda::{Due, Time};
use crate::transfer::{Finished, Staging, WorkId};
use crate::wire::ShardId;
use dpucoll_common::memory::Window;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

pub struct Agent {
    pub node: Node,
    pub shards: Vec<Shard>,
    pub site: Site,
    /// The main thread, and then each shard's.
    pub threads: Vec<Rc<Thread>>,
    pub thread_rate: f64,
    /// When each worker is free.
    pub workers: Vec<Time>,
    /// Each with when it ends, and whose it is.
    pub jobs: Vec<(Time, ShardId, WorkId)>,
    /// For each shard's staging. Nothing reads it, so all share it.
    pub arenas: [Window; 2],
}

impl Agent {
    pub fn fabric(&mut self, shard: ShardId) -> &mut Fabric {
        if shard == ShardId::MAIN {
            return &mut self.node.parts.fabric;
        }
        self.node.striped.need(shard);
        self.start_shards();
        &mut self.shards[shard.index()].fabric
    }

    pub fn peer_count(&self) -> usize {
        let fabrics =
            self.shards.iter().map(|shard| &shard.fabric).chain([&self.node.parts.fabric]);
        fabrics.flat_map(Fabric::versions).collect::<BTreeMap<_, _>>().len()
    }

    fn start_shards(&mut self) {
        for mailbox in self.node.striped.new.drain(..) {
            let ([small, pool], scratch) = (self.arenas.clone(), self.node.parts.scratch.clone());
            self.shards.push(Shard::new(
                mailbox,
                Duration::MAX,
                Staging::within(small, pool),
                scratch,
            ));
        }
    }

    fn wake(&self, thread: usize) {
        let Thread { agenda, index, .. } = &*self.threads[thread];
        agenda.schedule(agenda.now(), Due::Turn(*index));
    }

    /// Returns the dials that it has made.
    pub fn turn(&mut self, shard: ShardId, now: Instant) -> Vec<Dial> {
        let thread = self.threads[usize::from(shard.0)].clone();
        let is_done =
            |(at, whose, _): &mut (Time, _, _)| *whose == shard && *at <= thread.agenda.now();
        let done =
            self.jobs.extract_if(.., is_done).map(|(.., work)| Finished { work, outcome: Ok(()) });
        if shard == ShardId::MAIN {
            self.node.finished.extend(done);
            self.node.set_time(now);
            self.node.turn();
            self.node.news.clear();
            self.start_shards();
            let to_wake = std::mem::take(&mut self.node.striped.to_wake);
            (0..self.shards.len())
                .filter(|at| to_wake >> at & 1 == 1)
                .for_each(|at| self.wake(at + 1));
            while let Some(job) = self.node.jobs.pop_front() {
                let first_free =
                    (0..self.workers.len()).min_by_key(|at| self.workers[*at]).unwrap_or(0);
                self.workers[first_free] = self.start_job(&job, shard, self.workers[first_free]);
            }
        } else {
            let own = &mut self.shards[shard.index()];
            own.finished.extend(done);
            while own.turn(now) && !own.finished.is_empty() {}
            let (job, has_reported) = (own.jobs.pop_front(), std::mem::take(&mut own.has_reported));
            job.inspect(|job| {
                thread.busy_until.set(self.start_job(job, shard, thread.busy_until.get()))
            });
            if has_reported {
                self.wake(0);
            }
        }
        std::mem::take(&mut self.fabric(shard).new.dials)
    }

    /// Returns when it ends, on a thread that is free from `since`.
    fn start_job(&mut self, job: &Job, shard: ShardId, since: Time) -> Time {
        let (Thread { agenda, index, .. }, bytes) =
            (&*self.threads[usize::from(shard.0)], job.memory_bytes());
        let computed = since.max(agenda.now()) + time(bytes as f64 / self.thread_rate);
        let end = computed.max(carry(&[self.site.memory()], bytes, agenda));
        self.jobs.push((end, shard, job.work));
        agenda.schedule(end, Due::Turn(*index));
        end
    }
}
