//! Accounts by job. A job is one user's sessions that bring the same key.

use crate::protocol::{JobStatus, Record, SessionId};
use dpucoll_common::auth::Key;
use dpucoll_common::types::Rank;
use foldhash::HashMap;
use std::time::{Duration, Instant};

/// In sharing out the agent's CPU, an operation counts as this many bytes beyond its own.
const BYTES_PER_OPERATION: u64 = 32 << 10;
const MOST_LATE_RANKS: usize = 256;

/// With its user.
pub type JobKey = (Option<u32>, Key);

/// Whose a session is.
#[derive(Clone)]
pub struct Tenant {
    pub job: JobKey,
    pub name: String,
}

struct Job {
    totals: JobStatus,
    started: Instant,
    sessions_ever: u32,
    /// Sums over its sessions.
    in_flight: Duration,
    waited: Duration,
    lateness: HashMap<Rank, Duration>,
    /// Since the CPU was last shared out.
    work: u64,
}

#[derive(Default)]
pub struct Jobs {
    all: HashMap<JobKey, Job>,
    /// With the time up to which each one's operations have been counted.
    sessions: HashMap<SessionId, (JobKey, Instant)>,
    shared_out: Duration,
}

impl Jobs {
    pub fn open(&mut self, session: SessionId, Tenant { job, name }: Tenant, now: Instant) {
        let id = job.1.derive("id", &job.0.unwrap_or(0).to_le_bytes());
        let id = format!("{:08x}", u128::from_le_bytes(id.0) as u32);
        let (in_flight, waited, lateness, work, sessions_ever) = Default::default();
        let totals = JobStatus { id, user: job.0, name, ..JobStatus::default() };
        let new = Job { totals, started: now, sessions_ever, in_flight, waited, lateness, work };
        let own = self.all.entry(job).or_insert(new);
        (own.totals.processes, own.sessions_ever) =
            (own.totals.processes + 1, own.sessions_ever + 1);
        self.sessions.insert(session, (job, now));
    }

    /// Returns the job's totals, if that was its last session.
    pub fn close(&mut self, session: SessionId, now: Instant) -> Option<JobStatus> {
        let (key, _) = self.sessions.remove(&session)?;
        let job = self.all.get_mut(&key)?;
        job.totals.processes -= 1;
        (job.totals.processes == 0).then(|| self.all.remove(&key))?.map(|job| job.status(now))
    }

    /// `None` for a session that is not known.
    pub fn user_of(&self, session: SessionId) -> Option<Option<u32>> {
        self.sessions.get(&session).map(|((user, _), _)| *user)
    }

    pub fn note_waiting(&mut self, session: SessionId, time: Duration) {
        if let Some(job) = self.sessions.get(&session).and_then(|(key, _)| self.all.get_mut(key)) {
            job.waited += time;
        }
    }

    /// Operations of the node engine, which cost the agent nothing.
    pub fn add_by_ranks(&mut self, session: SessionId, operations: u64, bytes: u64) {
        if let Some(job) = self.sessions.get(&session).and_then(|(key, _)| self.all.get_mut(key)) {
            job.totals.operations = job.totals.operations.saturating_add(operations);
            job.totals.bytes = job.totals.bytes.saturating_add(bytes);
        }
    }

    pub fn add(&mut self, record: &Record) {
        let posts = record.sessions.iter().zip(&record.arrivals);
        let first = record.arrivals.iter().map(|(_, arrived)| *arrived).min();
        for (index, (session, (_, arrived))) in posts.enumerate() {
            let Some((key, counted)) = self.sessions.get_mut(session) else { continue };
            let Some(job) = self.all.get_mut(key) else { continue };
            job.in_flight +=
                record.finished - std::mem::replace(counted, record.finished).max(*arrived);
            job.work += record.bytes + BYTES_PER_OPERATION;
            if index > 0 {
                continue;
            }
            job.totals.operations += u64::from(record.error.is_none());
            job.totals.failed += u64::from(record.error.is_some());
            job.totals.bytes += if record.error.is_none() { record.bytes } else { 0 };
            if let (Some(rank), Some(matched), Some(first)) = (record.latest, record.matched, first)
            {
                job.blame(rank, matched - first);
            }
        }
    }

    /// `total` is all the CPU time that the agent has used. While work is under way and none has finished, its
    /// share waits.
    pub fn share_out(&mut self, total: Duration, is_running: bool) {
        let work: u64 = self.all.values().map(|job| job.work).sum();
        if work == 0 && is_running {
            return;
        }
        let seconds =
            total.saturating_sub(std::mem::replace(&mut self.shared_out, total)).as_secs_f64();
        for job in self.all.values_mut().filter(|job| job.work > 0) {
            job.totals.cpu_seconds += seconds * std::mem::take(&mut job.work) as f64 / work as f64;
        }
    }

    pub fn status(&self, now: Instant) -> Vec<JobStatus> {
        let mut all: Vec<_> = self.all.values().map(|job| job.status(now)).collect();
        all.sort_by(|a, b| (b.bytes, &a.id).cmp(&(a.bytes, &b.id)));
        all
    }
}

impl Job {
    /// When there is no room, the least late half goes, and a real straggler stays.
    fn blame(&mut self, rank: Rank, time: Duration) {
        if self.lateness.len() >= MOST_LATE_RANKS {
            let mut times: Vec<_> = self.lateness.values().copied().collect();
            let median = *times.select_nth_unstable(MOST_LATE_RANKS / 2).1;
            self.lateness.retain(|_, time| *time > median);
        }
        *self.lateness.entry(rank).or_default() += time;
    }

    fn status(&self, now: Instant) -> JobStatus {
        let mean = |time: Duration| time.as_secs_f64() / f64::from(self.sessions_ever);
        let slowest =
            self.lateness.iter().filter(|(_, time)| !time.is_zero()).max_by_key(|(_, time)| **time);
        JobStatus {
            seconds: (now - self.started).as_secs_f64(),
            hidden_seconds: mean(self.in_flight.saturating_sub(self.waited)),
            exposed_seconds: mean(self.waited),
            slowest_rank: slowest.map(|(rank, time)| (*rank, time.as_secs_f64())),
            ..self.totals.clone()
        }
    }
}
