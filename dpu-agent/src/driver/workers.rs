//! Threads that take copy and reduce jobs. The driver's own thread takes them too, between turns.

use super::poller::Alarm;
use super::relay::{Errand, LateReports, Relay, Station};
use crate::datapath::Job;
use crate::transfer::Finished;
use crossbeam_queue::{ArrayQueue, SegQueue};
use crossbeam_utils::sync::{Parker, Unparker};
use dpucoll_common::Result;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

const QUEUE_JOBS: usize = 256;

struct Queues {
    jobs: ArrayQueue<Job>,
    finished: SegQueue<Finished>,
    alarm: Arc<Alarm>,
}

pub struct Workers {
    queues: Arc<Queues>,
    threads: Vec<Unparker>,
}

struct Worker {
    queues: Arc<Queues>,
    parker: Parker,
    spin: Duration,
}

impl Queues {
    fn report(&self, finished: Finished) {
        self.finished.push(finished);
        self.alarm.ring();
    }
}

impl Workers {
    pub fn new(
        helpers: usize,
        spin: Duration,
        alarm: Arc<Alarm>,
        relay: &Arc<Relay>,
    ) -> Result<Self> {
        let queues = Arc::new(Queues {
            jobs: ArrayQueue::new(QUEUE_JOBS),
            finished: SegQueue::new(),
            alarm,
        });
        let mut workers = Self { queues, threads: Vec::new() };
        for index in 0..helpers {
            let worker = Worker { queues: workers.queues.clone(), parker: Parker::new(), spin };
            workers.threads.push(worker.parker.unparker().clone());
            relay.add(format!("worker-{index}"), worker, workers.late_reports())?;
        }
        Ok(workers)
    }

    /// They are collected with the workers' own.
    pub fn late_reports(&self) -> LateReports {
        let queues = self.queues.clone();
        Arc::new(move |finished| queues.report(finished))
    }

    /// Hands out jobs, and returns one for the caller to do.
    pub fn share(&mut self, backlog: &mut VecDeque<Job>) -> Option<Job> {
        while !self.queues.jobs.is_full()
            && let Some(job) = backlog.pop_front()
        {
            let _ = self.queues.jobs.push(job);
        }
        // Looking into an empty queue would cost a fence.
        let own = if self.queues.jobs.is_empty() { None } else { self.queues.jobs.pop() }?;
        self.threads.iter().take(self.queues.jobs.len()).for_each(Unparker::unpark);
        Some(own)
    }

    pub fn collect(&self, finished: &mut Vec<Finished>) {
        while !self.queues.finished.is_empty() {
            finished.extend(self.queues.finished.pop());
        }
    }

    pub fn has_news(&self) -> bool {
        !(self.queues.jobs.is_empty() && self.queues.finished.is_empty())
    }
}

impl Station for Worker {
    fn next(&mut self) -> Option<Errand> {
        let since = Instant::now();
        loop {
            if let Some(job) = self.queues.jobs.pop() {
                return Some(Errand::Job(job));
            } else if since.elapsed() < self.spin {
                std::thread::yield_now();
            } else {
                self.parker.park();
            }
        }
    }

    fn report(&mut self, finished: Finished) {
        self.queues.report(finished);
    }
}
