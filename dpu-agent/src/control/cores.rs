//! Keeps a job's own agent off the cores that its ranks are bound to, where the job has others.

use dpucoll_common::lock;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::sync::Mutex;

pub struct Cores {
    allowed: CpuSet,
    /// Those of them that no rank is bound to.
    idle: Mutex<CpuSet>,
    threads: u32,
}

impl Cores {
    pub fn new(threads: usize) -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        Self { allowed, idle: Mutex::new(allowed), threads: threads as u32 }
    }

    /// With fewer idle cores than threads it takes them all, and the kernel tries idle ones first.
    pub fn make_way_for(&self, rank: Pid) {
        let (Ok(taken), idle) = (sched_getaffinity(Some(rank)), &mut *lock(&self.idle)) else {
            return;
        };
        (0..CpuSet::MAX_CPU).filter(|core| taken.is_set(*core)).for_each(|core| idle.unset(core));
        let chosen = if idle.count() >= self.threads { &*idle } else { &self.allowed };
        for thread in std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
            let id = thread.file_name().to_str().and_then(|id| Pid::from_raw(id.parse().ok()?));
            let _ = sched_setaffinity(id, chosen);
        }
    }
}
