//! Accounts by job. A job is one user's sessions that bring the same key, or are in a team together.

use crate::protocol::{JobStatus, Record, SessionId};
use dpucoll_common::auth::Key;
use dpucoll_common::types::{Kind, Rank};
use foldhash::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// In sharing out the agent's CPU, an operation counts as this many bytes beyond its own.
const BYTES_PER_OPERATION: u64 = 32 << 10;
const MOST_LATE_RANKS: usize = 256;

/// With its user, once that is known.
pub type JobKey = (Option<u32>, Key);

/// Whose a session is.
#[derive(Clone)]
pub struct Tenant {
    pub user: u32,
    pub key: Key,
    pub name: String,
}

/// A job, as what it has left behind is marked.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owner {
    pub user: u32,
    key: Key,
}

#[derive(Default)]
struct Job {
    totals: JobStatus,
    started: Option<Instant>,
    sessions_ever: u32,
    /// Sums over its sessions.
    in_flight: Duration,
    waited: Duration,
    lateness: HashMap<Rank, Duration>,
    /// Since the CPU was last shared out.
    work: u64,
}

pub struct Process {
    pub owner: Owner,
    pub host: Arc<str>,
    /// The time up to which its operations have been counted.
    counted: Instant,
    pub last_finished: Option<(Kind, Instant)>,
}

#[derive(Default)]
pub struct Jobs {
    all: HashMap<Owner, Job>,
    sessions: HashMap<SessionId, Process>,
    shared_out: Duration,
}

impl Owner {
    pub fn id(&self) -> String {
        format!(
            "{:08x}",
            u128::from_le_bytes(self.key.derive("id", &self.user.to_le_bytes()).0) as u32
        )
    }
}

impl Jobs {
    pub fn open(
        &mut self,
        session: SessionId,
        Tenant { user, key, name }: Tenant,
        host: &str,
        now: Instant,
    ) {
        let owner = Owner { user, key };
        let totals = JobStatus { id: owner.id(), user, name, ..JobStatus::default() };
        let job =
            self.all.entry(owner).or_insert(Job { totals, started: Some(now), ..Job::default() });
        (job.totals.processes, job.sessions_ever) =
            (job.totals.processes + 1, job.sessions_ever + 1);
        self.sessions.insert(
            session,
            Process { owner, host: host.into(), counted: now, last_finished: None },
        );
    }

    /// Returns the job's totals, if that was its last session.
    pub fn close(&mut self, session: SessionId, now: Instant) -> Option<JobStatus> {
        let owner = self.sessions.remove(&session)?.owner;
        let job = self.all.get_mut(&owner)?;
        job.totals.processes -= 1;
        (job.totals.processes == 0).then(|| self.all.remove(&owner))?.map(|job| job.status(now))
    }

    /// Processes that no launcher has started come with keys of their own. Their team makes them the oldest one's job.
    pub fn unite(&mut self, sessions: &[SessionId]) {
        let mut owners: Vec<_> =
            sessions.iter().filter_map(|session| self.owner(*session)).collect();
        owners.sort_by_key(|owner| self.all.get(owner).map(|job| job.started));
        let Some(&first) = owners.first() else { return };
        for other in owners.into_iter().filter(|other| *other != first && other.user == first.user)
        {
            let Some((absorbed, job)) = self.all.remove(&other).zip(self.all.get_mut(&first))
            else {
                continue;
            };
            job.absorb(absorbed);
            self.sessions
                .values_mut()
                .filter(|own| own.owner == other)
                .for_each(|own| own.owner = first);
        }
    }

    pub fn process(&self, session: SessionId) -> Option<&Process> {
        self.sessions.get(&session)
    }

    pub fn owner(&self, session: SessionId) -> Option<Owner> {
        self.process(session).map(|process| process.owner)
    }

    /// Those with this id or this name.
    pub fn named(&self, name: &str) -> impl Iterator<Item = Owner> {
        self.all
            .iter()
            .filter(move |(_, job)| job.totals.id == name || job.totals.name == name)
            .map(|(owner, _)| *owner)
    }

    fn job_of(&mut self, session: SessionId) -> Option<&mut Job> {
        self.all.get_mut(&self.sessions.get(&session)?.owner)
    }

    pub fn note_waiting(&mut self, session: SessionId, time: Duration) {
        if let Some(job) = self.job_of(session) {
            job.waited += time;
        }
    }

    pub fn note_finished(&mut self, session: SessionId, kind: Kind, now: Instant) {
        if let Some(process) = self.sessions.get_mut(&session) {
            process.last_finished = Some((kind, now));
        }
    }

    /// Operations of the node engine, which cost the agent nothing.
    pub fn add_by_ranks(&mut self, session: SessionId, operations: u64, bytes: u64) {
        if let Some(job) = self.job_of(session) {
            job.totals.operations = job.totals.operations.saturating_add(operations);
            job.totals.bytes = job.totals.bytes.saturating_add(bytes);
        }
    }

    pub fn add(&mut self, record: &Record) {
        for (index, arrival) in record.arrivals.iter().enumerate() {
            let Some(process) = self.sessions.get_mut(&arrival.session) else { continue };
            let Some(job) = self.all.get_mut(&process.owner) else { continue };
            process.last_finished = Some((record.collective, record.finished));
            job.in_flight += record.finished
                - std::mem::replace(&mut process.counted, record.finished).max(arrival.at);
            job.work += record.bytes + BYTES_PER_OPERATION;
            if index == 0 {
                job.totals.operations += u64::from(record.error.is_none());
                job.totals.failed += u64::from(record.error.is_some());
                job.totals.bytes += if record.error.is_none() { record.bytes } else { 0 };
            }
        }
        self.blame(record);
    }

    pub fn blame(&mut self, record: &Record) {
        if let Some(first) = record.arrivals.iter().min_by_key(|arrival| arrival.at)
            && let Some((culprit, matched)) = record.culprit.zip(record.matched)
            && let Some(job) = self.job_of(first.session)
        {
            job.blame(culprit, matched - first.at);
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
    fn absorb(&mut self, other: Self) {
        let (own, more) = (&mut self.totals, other.totals);
        own.processes += more.processes;
        own.operations = own.operations.saturating_add(more.operations);
        own.bytes = own.bytes.saturating_add(more.bytes);
        own.failed += more.failed;
        own.cpu_seconds += more.cpu_seconds;
        self.sessions_ever += other.sessions_ever;
        self.in_flight += other.in_flight;
        self.waited += other.waited;
        self.work += other.work;
    }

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
            seconds: (now - self.started.unwrap_or(now)).as_secs_f64(),
            hidden_seconds: mean(self.in_flight.saturating_sub(self.waited)),
            exposed_seconds: mean(self.waited),
            slowest_rank: slowest.map(|(rank, time)| (*rank, time.as_secs_f64())),
            ..self.totals.clone()
        }
    }
}
