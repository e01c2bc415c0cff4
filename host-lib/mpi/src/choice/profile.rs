//! What `DPUCOLL_MPI_REPORT=1` measures on each rank.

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
    /// `auto` would take it.
    pub would_gain: bool,
    pub function: std::borrow::Cow<'static, str>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    /// Of the function. A persistent request's starts add only bytes and time.
    pub calls: u64,
    pub bytes: u64,
    /// In the call, and in waits and tests for its request.
    pub exposed: Duration,
    /// The agent had it while the program was in none of those.
    pub hidden: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Measured {
    pub wall: Duration,
    pub totals: Vec<(Sort, Totals)>,
}

struct Pending {
    sort: Sort,
    bytes: u64,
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
}

static PROFILE: OnceLock<Mutex<Profile>> = OnceLock::new();

pub fn start() {
    PROFILE.get_or_init(|| {
        Mutex::new(Profile {
            since: Instant::now(),
            totals: BTreeMap::new(),
            pending: HashMap::default(),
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

impl Profile {
    /// `form` is blocking for a call that failed, and so has no request.
    pub fn note_call(&mut self, sort: Sort, bytes: u64, form: Form, exposed: Duration) {
        let is_persistent = matches!(form, Form::Persistent(_));
        let totals = self.totals.entry(sort.clone()).or_default();
        totals.calls += 1;
        totals.bytes = totals.bytes.saturating_add(if is_persistent { 0 } else { bytes });
        totals.exposed += exposed;
        if let Some(place) = form.request() {
            let exposed = (!is_persistent).then_some(exposed);
            let pending =
                Pending { sort, bytes, is_persistent, exposed, time_on_agent: Duration::ZERO };
            self.pending.insert(ABI.handle_at(place, 0), pending);
        }
    }

    pub fn note_start(&mut self, request: Word, time: Duration) {
        if let Some(pending) = self.pending.get_mut(&request) {
            pending.exposed = Some(time);
            let totals = self.totals.entry(pending.sort.clone()).or_default();
            (totals.bytes, totals.exposed) =
                (totals.bytes.saturating_add(pending.bytes), totals.exposed + time);
        }
    }

    pub fn is_pending(&self, request: Word) -> bool {
        self.pending.get(&request).is_some_and(|pending| pending.exposed.is_some())
    }

    pub fn note_time_on_agent(&mut self, request: Word, time: Duration) {
        self.pending.get_mut(&request).into_iter().for_each(|pending| pending.time_on_agent = time);
    }

    pub fn note_wait(&mut self, request: Word, time: Duration, has_completed: bool) {
        let Some(pending) = self.pending.get_mut(&request) else { return };
        let (totals, exposed) = (
            self.totals.entry(pending.sort.clone()).or_default(),
            pending.exposed.unwrap_or_default() + time,
        );
        totals.exposed += time;
        pending.exposed = (!has_completed).then_some(exposed);
        if has_completed {
            totals.hidden += pending.time_on_agent.saturating_sub(exposed);
            if !pending.is_persistent {
                self.forget(request);
            }
        }
    }

    pub fn forget(&mut self, request: Word) {
        self.pending.remove(&request);
    }

    pub fn measured(&self) -> Measured {
        Measured { wall: self.since.elapsed(), totals: self.totals.clone().into_iter().collect() }
    }
}
