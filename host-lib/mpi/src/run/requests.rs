//! Our requests, by the [`Receipt`] that the program holds for each.

use super::offload::Offload;
use super::receipt::Receipt;
use crate::call::Form;
use crate::host::{Code, Handles, Word};
use crate::job::{JOB, Job};
use dpucoll::{Error, Result};
use dpucoll_common::lock;
use foldhash::HashMap;
use smallvec::SmallVec;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

enum State {
    Idle,
    Running,
    /// Its receipt has completed, and the program has yet to be told why.
    Failed(Error),
}

pub struct Entry {
    receipt: Receipt,
    offload: Offload,
    state: State,
    /// How long the agent had it, the last time.
    pub time_on_agent: Duration,
}

static ENTRIES: LazyLock<Mutex<HashMap<Word, Box<Entry>>>> = LazyLock::new(Mutex::default);
/// Entries that are not idle. While there are none, a wait or test costs one load.
static ACTIVE: AtomicUsize = AtomicUsize::new(0);

pub fn any_active() -> bool {
    ACTIVE.load(Relaxed) > 0
}

/// Ours among an array of requests, with their places in it.
///
/// They are out of the table until this is dropped. The moment that MPI completes a request, it may give
/// its handle to another thread, which must not find our entry under it.
pub struct Taken(pub SmallVec<[(usize, Box<Entry>); 4]>);

impl Taken {
    pub fn from(requests: Handles) -> Self {
        if JOB.get().is_none() {
            return Self(SmallVec::new());
        }
        let mut entries = lock(&ENTRIES);
        let count = if entries.is_empty() { 0 } else { requests.len() };
        Self(
            (0..count)
                .filter_map(|index| Some((index, entries.remove(&requests.at(index))?)))
                .collect(),
        )
    }

    /// Completes MPI's request for each that has finished. Returns the first that is still running.
    pub fn advance(&mut self) -> Option<usize> {
        self.0.iter_mut().for_each(|(_, entry)| entry.advance());
        self.0.iter().position(|(_, entry)| matches!(entry.state, State::Running))
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        self.0.retain(|(_, entry)| {
            entry.receipt.is_persistent() || !matches!(entry.state, State::Idle)
        });
        if !self.0.is_empty() {
            lock(&ENTRIES).extend(self.0.drain(..).map(|(_, entry)| (entry.receipt.handle, entry)));
        }
    }
}

/// Gives the program its request. One that is not persistent starts.
pub fn enter(job: &Job, offload: Offload, form: Form, place: Handles) -> Result<()> {
    let receipt = Receipt::new(job, form, place)?;
    let mut entry =
        Box::new(Entry { receipt, offload, state: State::Idle, time_on_agent: Duration::ZERO });
    if !entry.receipt.is_persistent() {
        entry.start();
    }
    lock(&ENTRIES).insert(entry.receipt.handle, entry);
    Ok(())
}

impl Entry {
    /// A failure is reported when the request is waited for.
    pub fn start(&mut self) {
        if let State::Idle = self.state {
            ACTIVE.fetch_add(1, Relaxed);
            self.state = State::Running;
            if let Err(error) = self.offload.start() {
                self.offload.communicator.abort();
                self.finish(Err(error));
            }
        }
    }

    fn advance(&mut self) {
        if matches!(self.state, State::Running) && self.offload.wait(Duration::ZERO) {
            let outcome = self.offload.deliver();
            self.finish(outcome);
        }
    }

    fn finish(&mut self, outcome: Result<Duration>) {
        self.receipt.complete();
        ACTIVE.fetch_sub(outcome.is_ok().into(), Relaxed);
        self.time_on_agent = *outcome.as_ref().unwrap_or(&Duration::ZERO);
        self.state = outcome.map_or_else(State::Failed, |_| State::Idle);
    }

    /// Whether it has stopped running within `patience`.
    pub fn wait(&mut self, patience: Duration) -> bool {
        !matches!(self.state, State::Running) || self.offload.wait(patience)
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.state, State::Failed(_))
    }

    /// Called once MPI has completed the request: raises its error, if it had one.
    pub fn report(&mut self) -> Option<Code> {
        let State::Failed(error) = &self.state else { return None };
        let code = self.offload.communicator.fail(error);
        ACTIVE.fetch_sub(1, Relaxed);
        self.state = State::Idle;
        Some(code)
    }
}
