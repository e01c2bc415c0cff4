//! The agent's own memory, through which chunks pass.
//!
//! The pool only adds speed: a chunk that its team cannot do without gets memory beyond it.

use dpucoll_common::Result;
use dpucoll_common::memory::{HUGE_PAGE_BYTES, Mapping, Window};
use range_alloc::RangeAllocator;
use std::ops::Range;

/// Some processors copy several times slower to just past the source's place within this span, as from the
/// start of a page to `malloc`'s memory. So staging lies half of it away.
pub const ALIASING_BYTES: usize = 4096;
/// Small operations have an arena of their own, so that they do not break up the pool.
const SMALL_ARENA_BYTES: usize = 2 << 20;
/// Memory from beyond the arenas is kept for reuse, up to this much.
const SPARE_BYTES: usize = 4 << 20;

/// How much a chunk matters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// It is part of a small operation.
    Eager,
    /// Its team makes no progress without it.
    Essential,
    /// It is a further chunk of its team's first operation.
    Pipelined,
    /// It belongs to a later operation, and gets nothing from a pool that is half full.
    Speculative,
}

enum Origin {
    Small(Range<usize>),
    Pool(Range<usize>),
    Beyond,
}

pub struct Lease {
    pub window: Window,
    origin: Origin,
}

struct Arena {
    memory: Window,
    free: RangeAllocator<usize>,
    used: usize,
}

impl Arena {
    fn new(memory: Window) -> Self {
        Self { free: RangeAllocator::new(0..memory.len()), memory, used: 0 }
    }

    fn take(&mut self, bytes: usize, origin: fn(Range<usize>) -> Origin) -> Option<Lease> {
        let range = self.free.allocate_range(bytes).ok()?;
        self.used += bytes;
        Some(Lease { window: self.memory.part(range.start, bytes), origin: origin(range) })
    }

    fn give_back(&mut self, range: Range<usize>) {
        self.used -= range.len();
        self.free.free_range(range);
    }
}

pub struct Staging {
    small: Arena,
    pool: Arena,
    spares: Vec<Window>,
    beyond: usize,
}

impl Staging {
    pub fn new(pool_bytes: usize) -> Result<Self> {
        Ok(Self::within(Self::memory(SMALL_ARENA_BYTES)?, Self::memory(pool_bytes)?))
    }

    /// On huge pages, where the kernel has them.
    pub fn memory(bytes: usize) -> Result<Window> {
        let mapping = Mapping::anonymous((bytes + ALIASING_BYTES).max(HUGE_PAGE_BYTES))?;
        mapping.prefer_huge_pages();
        Ok(Window::from(mapping).part(ALIASING_BYTES / 2, bytes))
    }

    pub fn within(small: Window, pool: Window) -> Self {
        Self { small: Arena::new(small), pool: Arena::new(pool), spares: Vec::new(), beyond: 0 }
    }

    /// `None` means that the chunk must wait.
    pub fn lease(&mut self, bytes: usize, need: Need) -> Result<Option<Lease>> {
        let bytes = bytes.max(1).next_multiple_of(64);
        let lease = match need {
            Need::Eager => self.small.take(bytes, Origin::Small),
            Need::Speculative if 2 * self.pool.used >= self.pool.memory.len() => None,
            _ => self.pool.take(bytes, Origin::Pool),
        };
        if lease.is_some() || matches!(need, Need::Pipelined | Need::Speculative) {
            return Ok(lease);
        }
        let window = match self.spares.iter().position(|spare| spare.len() >= bytes) {
            Some(index) => self.spares.swap_remove(index),
            None => Mapping::anonymous(bytes)?.into(),
        };
        self.beyond += window.len();
        Ok(Some(Lease { window, origin: Origin::Beyond }))
    }

    pub fn release(&mut self, lease: Lease) {
        match lease.origin {
            Origin::Small(range) => self.small.give_back(range),
            Origin::Pool(range) => self.pool.give_back(range),
            Origin::Beyond => {
                self.beyond -= lease.window.len();
                self.spares.push(lease.window);
                while self.spares.len() > 16
                    || self.spares.iter().map(Window::len).sum::<usize>() > SPARE_BYTES
                {
                    self.spares.remove(0);
                }
            }
        }
    }

    pub fn bytes_in_use(&self) -> usize {
        self.small.used + self.pool.used + self.beyond
    }
}
