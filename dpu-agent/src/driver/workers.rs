//! Threads that take copy and reduce jobs. The driver's own thread takes them too, between turns.

use super::poller::Alarm;
use crate::datapath::{Job, SCRATCH_BYTES};
use crate::transfer::Finished;
use crate::transfer::Staging;
use crossbeam_queue::ArrayQueue;
use dpucoll_common::error::Context;
use dpucoll_common::memory::Window;
use dpucoll_common::{ErrorKind, Result};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

const QUEUE_JOBS: usize = 256;
pub const STUCK_TICKS: u64 = 50;

struct Queues {
    jobs: ArrayQueue<Job>,
    finished: ArrayQueue<Finished>,
    alarm: Arc<Alarm>,
    /// For each worker, the tick in which it took its present job, or zero.
    busy_since: Box<[AtomicU64]>,
    /// The driver's ticks, from one.
    clock: AtomicU64,
}

pub struct Workers {
    queues: Arc<Queues>,
    threads: Vec<Thread>,
    /// Jobs in the queues or with a worker. Keeping it under their size means that no push fails.
    shared: usize,
    scratch: Window,
}

impl Workers {
    pub fn new(helpers: usize, spin: Duration, alarm: Arc<Alarm>) -> Result<Self> {
        let queues = Arc::new(Queues {
            jobs: ArrayQueue::new(QUEUE_JOBS),
            finished: ArrayQueue::new(QUEUE_JOBS),
            alarm,
            busy_since: (0..helpers).map(|_| AtomicU64::new(0)).collect(),
            clock: AtomicU64::new(1),
        });
        let start = |index| {
            let (queues, scratch) = (queues.clone(), Staging::memory(SCRATCH_BYTES)?);
            let thread = thread::Builder::new()
                .name(format!("worker-{index}"))
                .spawn(move || work(&queues, index, &scratch, spin));
            Ok(thread.or_fail(ErrorKind::System, "cannot start a worker")?.thread().clone())
        };
        let threads = (0..helpers).map(start).collect::<Result<_>>()?;
        Ok(Self { queues, threads, shared: 0, scratch: Staging::memory(SCRATCH_BYTES)? })
    }

    /// Hands out jobs, does one, and collects those that have finished. Returns whether it did one.
    pub fn turn(&mut self, backlog: &mut VecDeque<Job>, finished: &mut Vec<Finished>) -> bool {
        while self.shared < QUEUE_JOBS
            && let Some(job) = backlog.pop_front()
        {
            self.shared += 1;
            let _ = self.queues.jobs.push(job);
        }
        if self.shared == 0 {
            return false;
        }
        let own = self.queues.jobs.pop();
        self.threads.iter().take(self.queues.jobs.len()).for_each(Thread::unpark);
        let before = finished.len();
        finished.extend(
            own.as_ref().map(|job| Finished { work: job.work, outcome: job.run(&self.scratch) }),
        );
        finished.extend(std::iter::from_fn(|| self.queues.finished.pop()));
        self.shared -= finished.len() - before;
        own.is_some()
    }

    /// Whether a job has held a worker for seconds, as a read of memory that never arrives would.
    pub fn is_stuck(&self) -> bool {
        let long_ago = self.queues.clock.load(Relaxed).saturating_sub(STUCK_TICKS);
        self.queues.busy_since.iter().any(|since| (1..long_ago).contains(&since.load(Relaxed)))
    }

    pub fn tick(&self) {
        self.queues.clock.fetch_add(1, Relaxed);
    }

    /// Whether no thread has a job, or will take one.
    pub fn are_idle(&self) -> bool {
        self.shared == 0
    }

    pub fn has_news(&self) -> bool {
        !(self.queues.jobs.is_empty() && self.queues.finished.is_empty())
    }
}

fn work(queues: &Queues, index: usize, scratch: &Window, spin: Duration) {
    let mut last_job = Instant::now();
    loop {
        if let Some(job) = queues.jobs.pop() {
            queues.busy_since[index].store(queues.clock.load(Relaxed), Relaxed);
            let finished = Finished { work: job.work, outcome: job.run(scratch) };
            queues.busy_since[index].store(0, Relaxed);
            drop(job);
            let _ = queues.finished.push(finished);
            queues.alarm.ring();
            last_job = Instant::now();
        } else if last_job.elapsed() < spin {
            thread::yield_now();
        } else {
            thread::park();
        }
    }
}
