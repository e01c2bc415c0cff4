//! The memory that a host and its agent share: the request ring, the completion slots, and the
//! flags by which each side says that it sleeps.
//!
//! Either side may be hostile, so every access is an atomic word and every index is reduced to the
//! board's own bounds. Each side keeps its own position privately and only publishes it.

use crate::atomic::{AtomicU64, fence};
use crate::descriptor::{Completion, Descriptor, Receipt};
use crate::limits::SLOTS;
use crate::types::Kind;
use crate::{Result, ensure};
use bytemuck::Zeroable;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

// Word indices, 128 bytes apart so that no two share a cache line on either architecture.
const PUBLISHED: usize = 0;
const CONSUMED: usize = 16;
/// Nanoseconds waited, and then operations and bytes for each kind, in the host's node engine.
const TALLIES: usize = 64;
/// One more than the kind of the last operation that it has finished there.
const LAST_KIND: usize = 127;
const RING: usize = 128;
const DESCRIPTOR_WORDS: usize = size_of::<Descriptor>() / 8;
const COMPLETION_WORDS: usize = size_of::<Completion>() / 8;

/// One of the two parties, as the index of its sleep flag.
#[derive(Clone, Copy)]
pub enum Sleeper {
    Agent = 32,
    Host = 48,
}

/// The sizes of a board's two tables.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub entries: u32,
    pub slots: u32,
}

impl Geometry {
    /// Over RDMA, descriptors are messages and the ring is not used.
    pub const REMOTE: Self = Self { entries: 1, slots: SLOTS };

    pub fn new(entries: u32) -> Self {
        Self { entries, slots: SLOTS }
    }

    pub fn bytes(&self) -> usize {
        self.slot_offset(self.slots)
    }

    /// Where a completion slot starts, in bytes.
    pub fn slot_offset(&self, slot: u32) -> usize {
        8 * (RING + self.entries as usize * DESCRIPTOR_WORDS + slot as usize * COMPLETION_WORDS)
    }
}

pub struct Board<W> {
    words: W,
    geometry: Geometry,
}

impl<W: Deref<Target = [AtomicU64]>> Board<W> {
    pub fn new(words: W, geometry: Geometry) -> Result<Self> {
        let fits =
            geometry.entries > 0 && geometry.slots > 0 && geometry.bytes() <= words.len() * 8;
        ensure!(fits, Protocol, "the shared ring is smaller than the agent said");
        Ok(Self { words, geometry })
    }

    fn entry(&self, position: u64) -> &[AtomicU64] {
        let index = (position % u64::from(self.geometry.entries)) as usize;
        &self.words[RING + index * DESCRIPTOR_WORDS..][..DESCRIPTOR_WORDS]
    }

    fn slot(&self, slot: u32) -> &[AtomicU64] {
        &self.words[self.geometry.slot_offset(slot % self.geometry.slots) / 8..][..COMPLETION_WORDS]
    }

    /// Host: publishes a descriptor at its own `position`. Returns false if the ring is full.
    pub fn push(&self, position: &mut u64, descriptor: &Descriptor) -> bool {
        // Acquire: the agent has finished copying the entries that it counts as consumed.
        let consumed = self.words[CONSUMED].load(Acquire);
        if position.wrapping_sub(consumed) >= self.geometry.entries.into() {
            return false;
        }
        store(self.entry(*position), bytemuck::cast_ref::<_, [u64; DESCRIPTOR_WORDS]>(descriptor));
        *position += 1;
        self.words[PUBLISHED].store(*position, Release);
        true
    }

    /// Agent: copies out the descriptor at its own `position`, so that the host cannot change it.
    pub fn pop(&self, position: &mut u64) -> Result<Option<Descriptor>> {
        let waiting = self.words[PUBLISHED].load(Acquire).wrapping_sub(*position);
        if waiting == 0 {
            return Ok(None);
        }
        ensure!(waiting <= self.geometry.entries.into(), Protocol, "its request ring is corrupt");
        let mut words = [0; DESCRIPTOR_WORDS];
        load(self.entry(*position), &mut words);
        *position += 1;
        self.words[CONSUMED].store(*position, Release);
        Ok(Some(bytemuck::cast(words)))
    }

    /// Agent: whether the host has published anything beyond `position`.
    pub fn has_requests(&self, position: u64) -> bool {
        self.words[PUBLISHED].load(Relaxed) != position
    }

    /// Agent: publishes a completion, and with it every earlier write to the host's buffers.
    pub fn complete(&self, slot: u32, completion: &Completion) {
        let words = bytemuck::cast_ref::<_, [u64; COMPLETION_WORDS]>(completion);
        let slot = self.slot(slot);
        store(&slot[1..], &words[1..completion.used_words()]);
        slot[0].store(words[0], Release);
    }

    /// Host: reads one word.
    pub fn is_complete(&self, receipt: Receipt) -> bool {
        self.slot(receipt.slot)[0].load(Acquire) as u32 == receipt.serial
    }

    /// Host: like `is_complete`, though the slot may have been used again since.
    pub fn has_passed(&self, receipt: Receipt) -> bool {
        (self.slot(receipt.slot)[0].load(Acquire) as u32).wrapping_sub(receipt.serial) as i32 >= 0
    }

    /// Host: its memory, and where a slot's serial is in that, for a device to watch.
    pub fn locate(&self, slot: u32) -> (&W, usize) {
        (&self.words, self.geometry.slot_offset(slot % self.geometry.slots))
    }

    /// Host: copies out a completion, if it has arrived.
    pub fn completion(&self, receipt: Receipt) -> Option<Completion> {
        let slot = self.slot(receipt.slot);
        let mut completion = Completion::zeroed();
        bytemuck::cast_mut::<_, [u64; COMPLETION_WORDS]>(&mut completion)[0] =
            slot[0].load(Acquire);
        if completion.serial != receipt.serial {
            return None;
        }
        let used = completion.used_words();
        load(
            &slot[1..],
            &mut bytemuck::cast_mut::<_, [u64; COMPLETION_WORDS]>(&mut completion)[1..used],
        );
        Some(completion)
    }

    /// Host: counts an operation that the ranks did themselves.
    #[inline]
    pub fn tally(&self, kind: Kind, bytes: u64) {
        self.words[TALLIES + 1 + 2 * kind as usize].fetch_add(1, Relaxed);
        self.words[TALLIES + 2 + 2 * kind as usize].fetch_add(bytes, Relaxed);
    }

    /// Host: every rank says what it has finished.
    #[inline]
    pub fn note_finished(&self, kind: Kind) {
        self.words[LAST_KIND].store(kind as u64 + 1, Relaxed);
    }

    /// Agent: the last of those since it last looked.
    pub fn take_finished(&self) -> Option<Kind> {
        Kind::from_repr((self.take(LAST_KIND) as u8).checked_sub(1)?)
    }

    /// Host: counts time that it has waited for other ranks.
    pub fn tally_wait(&self, time: Duration) {
        self.words[TALLIES].fetch_add(time.as_nanos() as u64, Relaxed);
    }

    /// Agent: takes the operations and the bytes that have been counted since it last did.
    pub fn take_tally(&self, kind: Kind) -> [u64; 2] {
        [1, 2].map(|word| self.take(TALLIES + word + 2 * kind as usize))
    }

    pub fn take_wait(&self) -> Duration {
        Duration::from_nanos(self.take(TALLIES))
    }

    /// Cut to a size that no sum of the agent's can overflow on.
    fn take(&self, word: usize) -> u64 {
        self.words[word].swap(0, Relaxed).min(1 << 44)
    }

    /// Says that `sleeper` is about to sleep. It must then look for work once more.
    pub fn announce_sleep(&self, sleeper: Sleeper) {
        self.words[sleeper as usize].store(1, Relaxed);
        // Pairs with the fence in `must_wake`: either the sleeper sees the work, or the other side
        // sees the flag.
        fence(SeqCst);
    }

    pub fn cancel_sleep(&self, sleeper: Sleeper) {
        self.words[sleeper as usize].store(0, Relaxed);
    }

    /// Called after publishing work: whether the caller must wake `sleeper`.
    pub fn must_wake(&self, sleeper: Sleeper) -> bool {
        fence(SeqCst);
        let flag = &self.words[sleeper as usize];
        flag.load(Relaxed) != 0 && flag.swap(0, Relaxed) != 0
    }
}

#[inline]
fn store(shared: &[AtomicU64], words: &[u64]) {
    shared.iter().zip(words).for_each(|(shared, word)| shared.store(*word, Relaxed));
}

#[inline]
fn load(shared: &[AtomicU64], words: &mut [u64]) {
    shared.iter().zip(words).for_each(|(shared, word)| *word = shared.load(Relaxed));
}
