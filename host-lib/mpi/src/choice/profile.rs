//! What `DPUCOLL_MPI_REPORT=1` measures on each rank.

use super::lateness::{self, CallId, Samples, Span};
use super::rule::Saving;
use crate::call::{Form, Name, Reason, Runner};
use crate::host::{ABI, Word};
use dpucoll_common::lock;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

/// Calls that are counted together.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sort {
    pub name: Name,
    pub is_blocking: bool,
    /// The size, rounded down to a power of four.
    pub size: u64,
    /// Who did it, or why the host MPI did.
    pub taker: Result<Runner, Reason>,
    /// What `auto` would make of it.
    pub saving: Saving,
    pub function: std::borrow::Cow<'static, str>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    /// Of the function. A persistent request's starts add only bytes and time.
    pub calls: u64,
    /// Operations that have finished.
    pub runs: u64,
    pub bytes: u64,
    /// In the call, and in waits and tests for its request.
    pub exposed: Duration,
    /// The agent had it while the program was in none of those.
    pub hidden: Duration,
    /// The part of `exposed` after the last rank had made the call.
    pub transfer: Duration,
    /// It was posted, and the program was outside MPI. Time that several calls share counts for the first to finish.
    pub meanwhile: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Measured {
    pub wall: Duration,
    pub point_to_point: Duration,
    pub totals: Vec<(Sort, Totals)>,
}

struct Pending {
    sort: Sort,
    bytes: u64,
    call: CallId,
    posted: Duration,
    /// What `Profile::computed` said then.
    computed_before: Duration,
    is_persistent: bool,
    /// `None` while a persistent one is inactive.
    exposed: Option<Duration>,
    time_on_agent: Duration,
}

pub struct Profile {
    since: Instant,
    totals: BTreeMap<Sort, Totals>,
    /// By request.
    pending: HashMap<Word, Pending>,
    /// How many calls each series has had.
    series: HashMap<u64, u64>,
    samples: Samples<Sort>,
    point_to_point: Duration,
    in_collectives: Duration,
    /// Of the time computed, how much is already some call's `meanwhile`, or past.
    claimed: Duration,
}

static PROFILE: OnceLock<Mutex<Profile>> = OnceLock::new();

/// Every rank calls this.
pub fn start() {
    host!("Barrier", ABI.world);
    PROFILE.get_or_init(|| {
        Mutex::new(Profile {
            since: Instant::now(),
            totals: BTreeMap::new(),
            pending: HashMap::default(),
            series: HashMap::default(),
            samples: Samples::new(),
            point_to_point: Duration::ZERO,
            in_collectives: Duration::ZERO,
            claimed: Duration::ZERO,
        })
    });
}

#[inline(always)]
pub fn is_on() -> bool {
    PROFILE.get().is_some()
}

pub fn get() -> Option<MutexGuard<'static, Profile>> {
    PROFILE.get().map(lock)
}

/// Counts a send, a receive or a wait for one.
pub fn time_point_to_point<R>(call: impl FnOnce() -> R) -> R {
    let (since, outcome) = (Instant::now(), call());
    get().into_iter().for_each(|mut profile| profile.point_to_point += since.elapsed());
    outcome
}

impl Profile {
    /// The time so far outside MPI.
    fn computed(&self) -> Duration {
        self.since.elapsed().saturating_sub(self.in_collectives + self.point_to_point)
    }

    /// `form` is blocking for a call that failed, and so has no request.
    pub fn note_call(
        &mut self,
        communicator: u64,
        sort: Sort,
        bytes: u64,
        form: Form,
        exposed: Duration,
    ) {
        let size = sort.name.has_common_size().then_some(sort.size);
        let series = lateness::hash((communicator, sort.name as u8, size));
        let made = self.series.entry(series).or_default();
        let call = CallId { series, index: std::mem::replace(made, *made + 1) };

        let is_persistent = matches!(form, Form::Persistent(_));
        let totals = self.totals.entry(sort.clone()).or_default();
        totals.calls += 1;
        totals.bytes = totals.bytes.saturating_add(if is_persistent { 0 } else { bytes });
        totals.exposed += exposed;
        self.in_collectives += exposed;
        let end = self.since.elapsed();
        let start = end.saturating_sub(exposed);
        let Some(place) = form.request() else {
            totals.runs += 1;
            return self.samples.note(call, sort, Span { start, end, exposed });
        };
        let pending = Pending {
            sort,
            bytes,
            call: if is_persistent {
                CallId { series: lateness::hash(call), index: 0 }
            } else {
                call
            },
            posted: start,
            computed_before: self.computed(),
            is_persistent,
            exposed: (!is_persistent).then_some(exposed),
            time_on_agent: Duration::ZERO,
        };
        self.pending.insert(place.at(0), pending);
    }

    pub fn note_start(&mut self, request: Word, time: Duration) {
        let computed = self.computed().saturating_sub(time);
        if let Some(pending) = self.pending.get_mut(&request) {
            self.in_collectives += time;
            pending.computed_before = computed;
            pending.exposed = Some(time);
            pending.posted = self.since.elapsed().saturating_sub(time);
            pending.call.index += 1;
            let totals = self.totals.entry(pending.sort.clone()).or_default();
            totals.bytes = totals.bytes.saturating_add(pending.bytes);
            totals.exposed += time;
        }
    }

    pub fn is_pending(&self, request: Word) -> bool {
        self.pending.get(&request).is_some_and(|pending| pending.exposed.is_some())
    }

    pub fn note_time_on_agent(&mut self, request: Word, time: Duration) {
        self.pending.get_mut(&request).into_iter().for_each(|pending| pending.time_on_agent = time);
    }

    pub fn note_wait(&mut self, request: Word, time: Duration, has_completed: bool) {
        self.in_collectives += time;
        let computed = self.computed();
        let Some(pending) = self.pending.get_mut(&request) else { return };
        let (totals, exposed) = (
            self.totals.entry(pending.sort.clone()).or_default(),
            pending.exposed.unwrap_or_default() + time,
        );
        totals.exposed += time;
        pending.exposed = (!has_completed).then_some(exposed);
        if has_completed {
            let span = Span { start: pending.posted, end: self.since.elapsed(), exposed };
            totals.runs += 1;
            totals.hidden += pending.time_on_agent.saturating_sub(exposed);
            if pending.sort.saving.overlaps {
                totals.meanwhile +=
                    computed.saturating_sub(pending.computed_before.max(self.claimed));
                self.claimed = computed;
            }
            self.samples.note(pending.call, pending.sort.clone(), span);
            if !pending.is_persistent {
                self.forget(request);
            }
        }
    }

    pub fn forget(&mut self, request: Word) {
        self.pending.remove(&request);
    }

    /// Every rank calls this.
    pub fn measured(&self) -> Measured {
        let wall = self.since.elapsed();
        host!("Barrier", ABI.world);
        let mut sampled = BTreeMap::<_, Vec<Duration>>::new();
        for (sort, transfer) in self.samples.transfers(self.since.elapsed()) {
            sampled.entry(sort).or_default().push(transfer);
        }
        let mut totals = self.totals.clone();
        for (sort, transfers) in sampled {
            let Some(totals) = totals.get_mut(sort) else { continue };
            let scale = totals.runs as f64 / transfers.len() as f64;
            totals.transfer = transfers.iter().sum::<Duration>().mul_f64(scale).min(totals.exposed);
        }
        Measured { wall, point_to_point: self.point_to_point, totals: totals.into_iter().collect() }
    }
}
