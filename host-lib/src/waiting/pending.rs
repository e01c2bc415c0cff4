//! Operations that the agent has.

use crate::link::Guard;
use crate::memory::copies::Copied;
use crate::memory::valgrind;
use crate::node::LocalTeam;
use crate::posting::prepare::Prepared;
use crate::posting::queue::{Queue, Receipts};
use dpucoll_common::types::Kind;
use dpucoll_common::{Error, Result, lock};
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

/// An operation this small may finish sooner than a sleeping thread wakes, so waiting spins first.
const SPIN_BELOW_BYTES: u64 = 2 << 20;
const SPIN: Duration = Duration::from_micros(200);

/// What a team's requests share with it.
#[derive(Default)]
pub struct Standing {
    pub name: String,
    pub new_name: Mutex<Option<String>>,
    has_failed: AtomicBool,
    /// The node engine does not hear of the agent's errors by itself.
    pub local: OnceLock<Weak<LocalTeam>>,
}

impl Standing {
    pub fn named(name: String) -> Arc<Self> {
        Arc::new(Self { name, ..Self::default() })
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// For a team that has failed on the agent.
    pub fn note_failure(&self) {
        self.has_failed.store(true, Relaxed);
        self.local.get().and_then(Weak::upgrade).inspect(|local| local.fail());
    }

    /// Notes an operation's error, and says whose it is.
    pub fn blame(&self, error: Error, kind: Kind, sequence: u64) -> Error {
        self.note_failure();
        let new_name = lock(&self.new_name);
        let name = new_name.as_ref().unwrap_or(&self.name);
        error.within(format_args!("{kind} {sequence} on team {name:?}"))
    }
}

/// What a request knows of each of its operations.
pub struct Label {
    team: Arc<Standing>,
    kind: Kind,
    sequence: u64,
    bytes: u64,
    written: Range<usize>,
    copied_output: Copied,
    guards: Option<Arc<[Guard]>>,
}

impl Label {
    pub fn new(prepared: &Prepared, team: Arc<Standing>, sequence: u64) -> Self {
        let (written, copied_output) = (prepared.written.clone(), prepared.copied_output.clone());
        let (kind, bytes, guards) = (prepared.call.kind, prepared.bytes, prepared.guards.clone());
        Self { team, kind, sequence, bytes, written, copied_output, guards }
    }

    pub fn of_probe(team: Arc<Standing>) -> Self {
        let (sequence, bytes, written, copied_output, guards) = Default::default();
        Self { team, kind: Kind::Receive, sequence, bytes, written, copied_output, guards }
    }
}

pub struct Pending {
    queue: Arc<Queue>,
    receipts: Receipts,
    labels: SmallVec<[Label; 1]>,
    is_awaited: bool,
}

impl Pending {
    pub fn new(queue: Arc<Queue>, receipts: Receipts, labels: SmallVec<[Label; 1]>) -> Self {
        Self { queue, receipts, labels, is_awaited: false }
    }

    pub fn receipts(&self) -> &Receipts {
        &self.receipts
    }

    /// Makes `guard` live as long as the operation.
    pub fn guard(&mut self, guard: Guard) {
        if let Some(label) = self.labels.first_mut() {
            label.guards = Some([guard, Box::new(label.guards.take())].into());
        }
    }

    pub fn test(&self) -> bool {
        self.queue.test(&self.receipts)
    }

    /// Returns whether it has settled before the deadline.
    pub fn settle(&self, deadline: Option<Instant>) -> bool {
        let is_small = self.labels.iter().map(|label| label.bytes).sum::<u64>() < SPIN_BELOW_BYTES;
        self.queue.wait(&self.receipts, if is_small { SPIN } else { Duration::ZERO }, deadline)
    }

    /// Returns whether it has settled, and otherwise has the task woken when it does.
    pub fn poll(&mut self, waker: &Waker) -> bool {
        while !self.test()
            && let Some(receipt) = self.queue.unsettled(&self.receipts)
        {
            self.is_awaited = true;
            // With no thread to be had, the task polls instead.
            if self.queue.notifier.watch(&self.queue, receipt, waker).is_err() {
                waker.wake_by_ref();
            }
            if !self.queue.is_settled(&[receipt]) {
                return false;
            }
        }
        true
    }

    /// The word that the agent answered with, unless a result lies there.
    pub fn answer(&self) -> Option<u64> {
        if self.labels.first()?.copied_output.is_inline() {
            return None;
        }
        let completion = self.queue.completion(*self.receipts.first()?).ok()?;
        Some(u64::from_le_bytes(*completion.outcome().ok()?.first_chunk()?))
    }

    /// The outcome, once settled: that of the first operation that failed.
    pub fn collect(&mut self) -> Result<()> {
        let outcome = self.receipts.iter().zip(&self.labels).try_for_each(|(receipt, label)| {
            let delivered = self.queue.completion(*receipt).and_then(|completion| {
                completion.outcome().map(|result| label.copied_output.fill(result))
            });
            valgrind::mark_defined(label.written.start, label.written.len());
            delivered.map_err(|error| label.team.blame(error, label.kind, label.sequence))
        });
        self.hand_over(());
        outcome
    }

    /// Gives up the slots. If the agent is not done, the queue keeps them and `data` until it is.
    pub fn hand_over(&mut self, data: impl Send + 'static) {
        let receipts = std::mem::take(&mut self.receipts);
        if receipts.is_empty() || !self.queue.connection.owner.is_this_process() {
            return;
        }
        if self.is_awaited {
            receipts.iter().for_each(|receipt| self.queue.notifier.forget(*receipt));
        }
        match self.queue.is_settled(&receipts) {
            true => self.queue.release(&receipts),
            false => {
                self.queue.abandon(receipts, Box::new((data, std::mem::take(&mut self.labels))))
            }
        }
    }
}
