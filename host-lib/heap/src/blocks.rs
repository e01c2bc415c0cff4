//! Every live block, and the freed ones that are kept so that they need not be exposed again.
//!
//! Kept blocks fill only room that the program has used before: live and kept blocks together stay
//! within [`SLACK_BYTES`] of the most that was ever live. Other memory is not counted, so once the program
//! has asked for [`GROWTH_BYTES`] of that, no more than the slack stays.

use crate::block::Block;
use crate::next::Word;
use dpucoll_common::lock;
use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

const SLACK_BYTES: usize = 32 << 20;
const GROWTH_BYTES: usize = 16 << 20;
const MAX_KEPT: usize = 64;
const MAX_KEPT_BYTES: usize = 1 << 30;

/// What became of freed blocks of about one size.
#[derive(Clone, Copy, PartialEq, Eq)]
enum History {
    /// A collective used one, so the next is exposed at its first use.
    Used,
    /// One was exposed and then let go before it was needed again.
    Wasted,
}

pub struct Blocks {
    live: BTreeMap<Word, Block>,
    /// Oldest first.
    kept: VecDeque<Block>,
    live_bytes: usize,
    peak_bytes: usize,
    history: BTreeMap<usize, History>,
}

static BLOCKS: Mutex<Blocks> = Mutex::new(Blocks {
    live: BTreeMap::new(),
    kept: VecDeque::new(),
    live_bytes: 0,
    peak_bytes: 0,
    history: BTreeMap::new(),
});
/// While more than the slack is kept: how much other memory the program may still ask for. Else zero.
static ALLOWANCE: AtomicUsize = AtomicUsize::new(0);

thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });

/// The table's lock, and the caller's `errno`.
pub struct Held(pub MutexGuard<'static, Blocks>, i32);

/// `None` in a signal handler or a library's hook that has interrupted this thread's own use of it.
pub fn hold() -> Option<Held> {
    let errno = errno::errno().0;
    (!IS_INSIDE.replace(true)).then(|| Held(lock(&BLOCKS), errno))
}

impl Drop for Held {
    fn drop(&mut self) {
        IS_INSIDE.set(false);
        errno::set_errno(errno::Errno(self.1));
    }
}

pub fn with_blocks<T>(action: impl FnOnce(&mut Blocks) -> T) -> Option<T> {
    hold().map(|mut held| action(&mut held.0))
}

/// The program has asked for memory that is no block.
#[inline(always)]
pub fn note_growth(bytes: usize) {
    match ALLOWANCE.load(Relaxed) {
        0 => {}
        left if left > bytes => ALLOWANCE.store(left - bytes, Relaxed),
        _ => _ = with_blocks(|blocks| blocks.keep_at_most(SLACK_BYTES)),
    }
}

/// Sizes within an eighth of each other are mostly alike.
fn class(bytes: usize) -> usize {
    let shift = bytes.max(8).ilog2() - 3;
    bytes >> shift << shift
}

impl Blocks {
    /// A kept block for this request. Failing that, it makes room for a new one.
    pub fn reuse(&mut self, bytes: usize, alignment: usize) -> Option<Word> {
        let fits = |block: &Block| {
            (bytes..=bytes.saturating_add(bytes / 8)).contains(&block.room.len())
                && alignment.is_power_of_two()
                && block.room.start.is_multiple_of(alignment)
        };
        let Some(mut block) = self.kept.iter().rposition(fits).and_then(|at| self.kept.remove(at))
        else {
            let unused = self.peak_bytes.saturating_sub(self.live_bytes.saturating_add(bytes));
            self.keep_at_most(unused + SLACK_BYTES);
            return None;
        };
        (block.len, block.was_reused) = (bytes, true);
        self.history.insert(class(bytes), History::Used);
        self.keep_at_most(MAX_KEPT_BYTES);
        Some(self.enter(block))
    }

    pub fn insert(&mut self, start: Word, bytes: usize, has_own_mapping: bool) {
        // Any block here was freed behind our back, by a library that binds straight to glibc.
        let stale: Vec<_> =
            self.overlapping(start..start + bytes).map(|block| block.room.start).collect();
        stale.into_iter().for_each(|start| _ = self.remove(start));
        let patience = u32::from(self.history.get(&class(bytes)) != Some(&History::Used));
        self.enter(Block::new(start..start + bytes, has_own_mapping, patience));
    }

    fn enter(&mut self, block: Block) -> Word {
        let start = block.room.start;
        self.live_bytes += block.room.len();
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        self.live.insert(start, block);
        start
    }

    fn remove(&mut self, start: Word) -> Option<Block> {
        self.live.remove(&start).inspect(|block| self.live_bytes -= block.room.len())
    }

    /// Returns false if the caller must free it.
    pub fn free(&mut self, start: Word) -> bool {
        let Some(block) = self.remove(start) else { return false };
        if block.was_used {
            self.history.entry(class(block.len)).or_insert(History::Used);
        }
        if block.is_worth_keeping() {
            self.kept.push_back(block);
            self.keep_at_most(MAX_KEPT_BYTES);
        } else if block.has_file_pages {
            block.release();
        } else {
            return false;
        }
        true
    }

    /// Returns whether it has file pages, and so is still a block.
    pub fn forget_unless_moved(&mut self, start: Word) -> bool {
        let is_moved = self.live.get(&start).is_some_and(|block| block.has_file_pages);
        if !is_moved {
            self.remove(start);
        }
        is_moved
    }

    pub fn clear(&mut self, start: Word) {
        self.live.get_mut(&start).into_iter().for_each(Block::clear);
    }

    pub fn keep_at_most(&mut self, most: usize) {
        let mut bytes: usize = self.kept.iter().map(|block| block.room.len()).sum();
        while (bytes > most || self.kept.len() > MAX_KEPT)
            && let Some(block) = self.kept.pop_front()
        {
            bytes -= block.room.len();
            if !block.was_reused {
                self.history.insert(class(block.len), History::Wasted);
            }
            block.release();
        }
        ALLOWANCE.store(if bytes > SLACK_BYTES { GROWTH_BYTES } else { 0 }, Relaxed);
    }

    pub fn overlapping(&mut self, range: Range<usize>) -> impl Iterator<Item = &mut Block> {
        let before_end = self.live.range_mut(..range.end).rev().map(|(_, block)| block);
        before_end.take_while(move |block| block.room.end > range.start)
    }

    pub fn end_loan(&mut self, start: Word, id: u64) {
        let is_it = |block: &&mut Block| block.id() == Some(id);
        let live = self.live.get_mut(&start).into_iter();
        live.chain(&mut self.kept).find(is_it).into_iter().for_each(Block::end_loan);
    }

    pub fn is_current(&self, start: Word, id: u64) -> bool {
        self.live.get(&start).into_iter().chain(&self.kept).any(|block| block.id() == Some(id))
    }
}
