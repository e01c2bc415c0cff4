//! The virtual clock, what is due when, and the one source of chance.

use crate::wire::ShardId;
use dpucoll_common::memory::Window;
use fastrand::Rng;
use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;

/// Nanoseconds since the run began.
pub type Time = u64;

pub const MICROSECOND: Time = 1000;
pub const MILLISECOND: Time = 1000 * MICROSECOND;
pub const SECOND: Time = 1000 * MILLISECOND;
pub const NEVER: Time = Time::MAX;

/// Each has the index of what it is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    Turn(usize),
    /// With the agent that something has come from, and the shard whose link it is.
    Arrival(usize, usize, ShardId),
    Tick(usize),
    Rank(usize),
    Dial(usize),
    Adoption(usize),
    Fault(usize),
}

pub struct Agenda {
    now: Cell<Time>,
    rng: RefCell<Rng>,
    later: RefCell<BTreeMap<Time, Vec<Due>>>,
    /// What is left of those that are due now, the last first.
    due: RefCell<Vec<Due>>,
    /// Of every delay.
    usual_delay: Time,
    /// All that a run's hosts and agents use, and how much of it is taken.
    memory: (Window, Cell<usize>),
    violation: RefCell<Option<String>>,
}

impl Agenda {
    pub fn new(seed: u64, usual_delay: Time, memory: Window) -> Self {
        let (now, later, due, violation) = Default::default();
        let (rng, memory) = (Rng::with_seed(!seed).into(), (memory, Cell::new(0)));
        Self { now, rng, later, due, usual_delay, memory, violation }
    }

    pub fn now(&self) -> Time {
        self.now.get()
    }

    pub fn rng(&self) -> RefMut<'_, Rng> {
        self.rng.borrow_mut()
    }

    pub fn one_in(&self, odds: u32) -> bool {
        self.rng().u32(..odds) == 0
    }

    /// A time soon, and now and then much later, so that one link's news overtakes another's.
    pub fn soon(&self) -> Time {
        let most = if self.one_in(16) { 30 * self.usual_delay } else { self.usual_delay };
        self.now() + MICROSECOND * self.rng().u64(1..=most / MICROSECOND)
    }

    pub fn schedule(&self, at: Time, due: Due) {
        if at != NEVER {
            self.later.borrow_mut().entry(at).or_default().push(due);
        }
    }

    pub fn next(&self) -> Option<Due> {
        let due = &mut *self.due.borrow_mut();
        if due.is_empty() {
            let now;
            (now, *due) = self.later.borrow_mut().pop_first()?;
            self.now.set(now);
            due.sort_unstable_by(|a, b| b.cmp(a));
            due.dedup();
        }
        due.pop()
    }

    pub fn memory(&self) -> &Window {
        &self.memory.0
    }

    /// Returns where it starts too. It holds whatever an earlier run left.
    pub fn allocate(&self, bytes: usize) -> (u64, Window) {
        let start = self.memory.1.replace(self.memory.1.get() + bytes.next_multiple_of(64));
        self.check(start + bytes <= self.memory().len(), || {
            "the run is too large for its memory".into()
        });
        (start as u64, self.memory().part(start, bytes))
    }

    pub fn check(&self, holds: bool, otherwise: impl FnOnce() -> String) {
        if !holds {
            self.violation.borrow_mut().get_or_insert_with(otherwise);
        }
    }

    pub fn violation(&self) -> Option<String> {
        self.violation.borrow().clone()
    }
}
