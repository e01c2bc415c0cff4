//! Posting descriptors, and waiting for their completions.

use crate::connecting::connection::Connection;
use crate::link::{Guard, Link};
use crate::memory::allocator::{Allocation, Allocator};
use crate::waiting::notifier::{Completions, Notifier};
use dpucoll_common::descriptor::{Completion, Descriptor, Receipt};
use dpucoll_common::limits::{MAX_IN_FLIGHT, SLOTS};
pub use dpucoll_common::slots::Receipts;
use dpucoll_common::slots::Slots;
use dpucoll_common::{Error, Result, error, lock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{ClockId, clock_gettime};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

/// A test that keeps finding nothing looks this often for the agent's death.
const LIVENESS_EVERY_MS: i64 = 50;

/// A request that was dropped while pending, with what the agent may still touch.
struct Orphan(
    Receipts,
    #[expect(dead_code, reason = "held only to be dropped later")] Box<dyn Send>,
);

pub struct Queue {
    pub connection: Arc<Connection>,
    pub link: Box<dyn Link>,
    pub allocator: Arc<Allocator>,
    pub notifier: Arc<Notifier>,
    /// As its user knows it: the launcher's, or else that in its first team.
    pub job_rank: OnceLock<u32>,
    /// Set once a GPU can see the board.
    pub board_pin: Mutex<Option<Guard>>,
    /// For operations, and the spare ones for commands.
    slots: Mutex<[Slots; 2]>,
    orphans: Mutex<VecDeque<Orphan>>,
    orphan_count: AtomicUsize,
    /// One waiting thread watches the bell, and wakes the others.
    has_watcher: Mutex<bool>,
    news: Condvar,
    /// For the agent's accounts: time in waits that it has not been told of.
    waited_ns: AtomicU64,
    is_dead: AtomicBool,
    cause_of_death: OnceLock<Option<Error>>,
    last_liveness_ms: AtomicI64,
}

impl Queue {
    pub fn new(connection: Arc<Connection>, link: Box<dyn Link>) -> Arc<Self> {
        Arc::new(Self {
            allocator: Allocator::new(connection.owner, link.copy_below()),
            connection,
            link,
            notifier: Arc::default(),
            job_rank: OnceLock::new(),
            board_pin: Mutex::default(),
            slots: Mutex::new([0..MAX_IN_FLIGHT, MAX_IN_FLIGHT..SLOTS].map(Slots::new)),
            orphans: Mutex::default(),
            orphan_count: AtomicUsize::new(0),
            has_watcher: Mutex::new(false),
            news: Condvar::new(),
            waited_ns: AtomicU64::new(0),
            is_dead: AtomicBool::new(false),
            cause_of_death: OnceLock::new(),
            last_liveness_ms: AtomicI64::new(0),
        })
    }

    /// Takes `count` completion slots, or none.
    pub fn reserve(&self, count: usize) -> Result<Receipts> {
        self.connection.owner.check()?;
        for orphans_to_check in [2, usize::MAX] {
            self.reap(orphans_to_check);
            if let Some(receipts) = lock(&self.slots)[0].take(count) {
                return Ok(receipts);
            }
        }
        Err(error!(
            LimitReached,
            "a session has at most {MAX_IN_FLIGHT} operations in flight; wait for some first"
        ))
    }

    /// Takes a slot, even if as many operations as may be are in flight.
    pub fn reserve_for_command(&self) -> Result<Receipts> {
        self.connection.owner.check()?;
        self.reap(2);
        let spare = lock(&self.slots)[1].take(1);
        spare.map_or_else(|| self.reserve(1), Ok)
    }

    pub fn release(&self, receipts: &[Receipt]) {
        let mut slots = lock(&self.slots);
        receipts
            .iter()
            .for_each(|own| slots[usize::from(own.slot >= MAX_IN_FLIGHT)].give_back(*own));
    }

    /// Waits while the ring is full, which the agent never leaves it for long. If the agent has
    /// gone, the descriptor's receipt says so.
    pub fn push(&self, descriptor: &Descriptor) {
        let waited_us = (self.waited_ns.swap(0, Relaxed) + 500) / 1000;
        let hints = descriptor.hints | waited_us.min(u32::MAX.into()) << Descriptor::WAITED_SHIFT;
        let (descriptor, mut attempts) = (&Descriptor { hints, ..*descriptor }, 0u32);
        while !self.is_dead.load(Relaxed) {
            match self.link.push(descriptor) {
                Ok(true) => return,
                Ok(false) if attempts < 100 => std::thread::yield_now(),
                Ok(false) => {
                    self.watch(None, Some(Duration::from_micros(attempts.min(10_000).into())))
                }
                Err(_) => self.note_agent_gone(),
            }
            attempts = attempts.saturating_add(1);
        }
    }

    pub fn side_area(&self, bytes: &[u8]) -> Result<Allocation> {
        self.allocator
            .allocate_scratch(&*self.link, bytes.len())
            .inspect(|room| room.window.write(bytes))
    }

    /// Posts a request with a side area, whose answer nobody waits for.
    pub fn tell(&self, descriptor: Descriptor, side: &[u8]) -> Result<()> {
        let room = self.side_area(side)?;
        let receipts = self.reserve(1)?;
        self.push(&Descriptor { receipt: receipts[0], side: room.area, ..descriptor });
        self.abandon(receipts, Box::new(room));
        Ok(())
    }

    /// Whether the agent is done with these operations' buffers.
    pub fn is_settled(&self, receipts: &[Receipt]) -> bool {
        self.unsettled(receipts).is_none()
    }

    /// The last of these that has not settled.
    pub fn unsettled(&self, receipts: &[Receipt]) -> Option<Receipt> {
        let is_pending = |receipt: &&Receipt| !self.link.board().is_complete(**receipt);
        receipts.iter().rfind(is_pending)?;
        self.link.collect();
        receipts.iter().rfind(is_pending).copied().filter(|_| !self.is_dead.load(Acquire))
    }

    /// Like `is_settled`, and now and then also looks whether the agent has gone.
    pub fn test(&self, receipts: &[Receipt]) -> bool {
        if self.is_settled(receipts) || !self.connection.owner.is_this_process() {
            return true;
        }
        self.is_agent_alive();
        false
    }

    /// It looks only now and then.
    pub fn is_agent_alive(&self) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let now_ms = now.tv_sec * 1000 + now.tv_nsec / 1_000_000;
        if now_ms - self.last_liveness_ms.load(Relaxed) >= LIVENESS_EVERY_MS {
            self.last_liveness_ms.store(now_ms, Relaxed);
            self.watch(None, Some(Duration::ZERO));
        }
        !self.is_dead.load(Acquire)
    }

    /// The outcome of a settled operation.
    pub fn completion(&self, receipt: Receipt) -> Result<Completion> {
        self.connection.owner.check()?;
        self.link.board().completion(receipt).ok_or_else(|| self.death())
    }

    pub fn death(&self) -> Error {
        let address = &self.connection.address;
        match self.cause_of_death.get().and_then(Option::as_ref) {
            Some(cause) => error!(AgentUnavailable, "lost the agent at {address}: {cause}"),
            None => error!(
                AgentUnavailable,
                "the agent at {address} has ended, or has ended this session; see its log"
            ),
        }
    }

    /// Returns whether the operations settled before the deadline. The time counts as exposed.
    pub fn wait(&self, receipts: &[Receipt], spin: Duration, deadline: Option<Instant>) -> bool {
        if self.is_settled(receipts) || !self.connection.owner.is_this_process() {
            return true;
        }
        let since = Instant::now();
        let spin_until = deadline.map_or(since + spin, |deadline| deadline.min(since + spin));
        let (mut now, mut has_settled) = (since, false);
        while !has_settled && now < spin_until {
            // Cores are often oversubscribed, and the agent may need this one.
            std::thread::yield_now();
            (has_settled, now) = (self.is_settled(receipts), Instant::now());
        }
        if !has_settled {
            has_settled = self.sleep_until(|| self.is_settled(receipts), deadline);
            now = Instant::now();
        }
        self.waited_ns.fetch_add((now - since).as_nanos() as u64, Relaxed);
        has_settled
    }

    /// For whoever does not own the receipt: sleeps until the board shows that it has completed. If the agent
    /// goes, it is completed here, since a device may be watching it.
    pub fn await_or_fail(&self, receipt: Receipt) {
        let has_passed = || self.link.board().has_passed(receipt);
        let is_over = || {
            self.link.collect();
            has_passed() || self.is_dead.load(Acquire)
        };
        if !is_over() {
            self.sleep_until(is_over, None);
        }
        let _one_at_a_time = lock(&self.slots);
        if !has_passed() {
            self.link
                .board()
                .complete(receipt.slot, &Completion::new(receipt.serial, Err(&self.death())));
        }
    }

    pub fn sleep_until(&self, is_done: impl Fn() -> bool, deadline: Option<Instant>) -> bool {
        let mut has_watcher = lock(&self.has_watcher);
        loop {
            if !*has_watcher {
                // Armed under the lock: a thread that finds a watcher knows that any completion
                // after its own check will ring the bell.
                self.link.arm();
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if is_done() {
                return true;
            } else if left == Some(Duration::ZERO) {
                return false;
            } else if *has_watcher {
                let left = left.unwrap_or(Duration::MAX);
                has_watcher = self
                    .news
                    .wait_timeout(has_watcher, left)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0;
                continue;
            }
            *has_watcher = true;
            drop(has_watcher);
            self.watch(Some(PollFlags::IN), left);
            has_watcher = lock(&self.has_watcher);
            *has_watcher = false;
            self.news.notify_all();
            if is_done() {
                return true;
            }
        }
    }

    /// Sleeps until the agent goes, the time is up or, if asked, the bell rings.
    fn watch(&self, bell: Option<PollFlags>, timeout: Option<Duration>) {
        let timeout = timeout.into_iter().chain(self.link.longest_sleep()).min();
        let bell_file = self.link.bell();
        let mut files = [
            PollFd::new(&bell_file, bell.unwrap_or(PollFlags::empty())),
            PollFd::new(&self.connection.socket, PollFlags::RDHUP),
        ];
        let _ =
            poll(&mut files, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
        if files.iter().any(|file| {
            file.revents().intersects(PollFlags::HUP | PollFlags::RDHUP | PollFlags::ERR)
        }) {
            self.note_agent_gone();
        } else if files[0].revents().contains(PollFlags::IN) {
            self.link.answer_bell();
        }
    }

    fn note_agent_gone(&self) {
        self.cause_of_death.get_or_init(|| self.link.sever());
        self.is_dead.store(true, Release);
    }

    /// Keeps `held` until the operations have settled.
    pub fn abandon(&self, receipts: Receipts, held: Box<dyn Send>) {
        let mut orphans = lock(&self.orphans);
        orphans.push_back(Orphan(receipts, held));
        self.orphan_count.store(orphans.len(), Relaxed);
    }

    fn reap(&self, most: usize) {
        for _ in 0..self.orphan_count.load(Relaxed).min(most) {
            let mut orphans = lock(&self.orphans);
            let Some(orphan) = orphans.pop_front_if(|orphan| self.is_settled(&orphan.0)) else {
                let by = orphans.len().min(1);
                orphans.rotate_left(by);
                continue;
            };
            self.orphan_count.store(orphans.len(), Relaxed);
            drop(orphans);
            self.release(&orphan.0);
        }
    }
}

impl Completions for Queue {
    fn is_settled(&self, receipts: &[Receipt]) -> bool {
        self.is_settled(receipts)
    }

    fn sleep_until(&self, is_done: impl Fn() -> bool, deadline: Option<Instant>) -> bool {
        self.sleep_until(is_done, deadline)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.connection.owner.is_this_process() {
            self.reap(usize::MAX);
            self.notifier.stop();
            let _ = rustix::net::shutdown(&self.connection.socket, rustix::net::Shutdown::Both);
        }
        // The agent may still be writing to these, and waiting for it could take for ever.
        std::mem::forget(std::mem::take(
            self.orphans.get_mut().unwrap_or_else(PoisonError::into_inner),
        ));
    }
}
