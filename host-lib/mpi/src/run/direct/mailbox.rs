//! The words through which the ranks of a communicator tell each other about one call.
//!
//! A rank that is slow to look may find a mailbox in use for a later call. The counters of chunks carry the
//! call's number, so it then takes no chunk, and knows that its own call has finished.

use crate::job::node::{LINE, Slot};
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

const NUMBER: usize = 0;
const BYTES: usize = 1;
const MEMORY: usize = 2;
/// Zero where there is no offer.
const SIGNATURE: usize = 3;
const CHUNKS: usize = 4;
/// A [`Place`] for the input, and one for the output.
const PLACES: usize = 8;
const UNTAKEN: usize = LINE;
const UNFINISHED: usize = LINE + 1;
/// For each rank: the start and end of what is sent to it, and of what is received from it.
const BLOCKS: usize = 2 * LINE;
const COUNT_BITS: u32 = 24;
const COUNT_MASK: u64 = (1 << COUNT_BITS) - 1;

/// What only some ranks know of a call, or the most of that over all ranks.
#[derive(Clone, Copy, Default)]
pub struct Worst {
    pub bytes: i64,
    pub memory: i64,
}

/// Where a buffer is. With an id of 0 it is in its rank's bounce room.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub id: u64,
    pub file: u64,
    pub offset: u64,
    pub len: u64,
}

/// What a rank's offer tells the others.
pub struct Terms<'a> {
    pub signature: u64,
    pub chunks: u64,
    pub places: [Place; 2],
    pub blocks: &'a [[Range<usize>; 2]],
}

/// One call, as one rank sees it.
pub struct Round<'a> {
    pub slot: &'a Slot,
    index: usize,
    number: u64,
    pub rank: usize,
}

impl<'a> Round<'a> {
    pub fn new(slot: &'a Slot, index: usize, number: u64, rank: u32) -> Self {
        Self { slot, index, number, rank: rank as usize }
    }

    pub fn ranks(&self) -> Range<usize> {
        0..self.slot.places.len()
    }

    fn word(&self, rank: usize, index: usize) -> &AtomicU64 {
        &self.slot.mailbox(self.index, rank)[index]
    }

    fn read<const N: usize>(&self, rank: usize, first: usize) -> [u64; N] {
        std::array::from_fn(|index| self.word(rank, first + index).load(Relaxed))
    }

    fn write(&self, first: usize, words: impl IntoIterator<Item = u64>) {
        let own = &self.slot.mailbox(self.index, self.rank)[first..];
        own.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
    }

    pub fn arrive(&self, own: Worst, offer: Option<Terms<'_>>) {
        // Whoever reads some of what follows, and then this word, knows that the last call is over.
        self.word(self.rank, NUMBER).store(0, Relaxed);
        fence(Release);
        let chunks = offer.as_ref().map_or(0, |offer| offer.chunks);
        self.write(UNTAKEN, [self.number << COUNT_BITS | chunks; 2]);
        let signature = offer.as_ref().map_or(0, |offer| offer.signature);
        self.write(BYTES, [own.bytes as u64, own.memory as u64, signature, chunks]);
        if let Some(offer) = offer {
            let words = |Place { id, file, offset, len }| [id, file, offset, len];
            self.write(PLACES, offer.places.into_iter().flat_map(words));
            let ends = offer.blocks.iter().flatten().flat_map(|block| [block.start, block.end]);
            self.write(BLOCKS, ends.map(|end| end as u64));
        }
        self.word(self.rank, NUMBER).store(self.number, Release);
    }

    pub fn have_all_arrived(&self) -> bool {
        fence(Acquire);
        self.ranks().all(|rank| self.word(rank, NUMBER).load(Acquire) == self.number)
    }

    pub fn worst(&self) -> Worst {
        let most = |index| self.ranks().map(|rank| self.read::<1>(rank, index)[0]).max();
        let [bytes, memory] = [BYTES, MEMORY].map(|index| most(index).unwrap_or(0) as i64);
        Worst { bytes, memory }
    }

    pub fn do_all_offer_the_same(&self) -> bool {
        let own: [u64; 1] = self.read(self.rank, SIGNATURE);
        self.ranks().all(|rank| self.read(rank, SIGNATURE) == own)
    }

    pub fn is_settled(&self) -> bool {
        self.slot.decision(self.index).0.load(Acquire) >= 2 * self.number
    }

    /// The first proposal holds. Returns whether the ranks are known to do the work.
    pub fn propose(&self, is_for_ranks: bool) -> bool {
        let (open, own) = (2 * self.number, 2 * self.number + u64::from(is_for_ranks));
        let word = self.slot.decision(self.index).0;
        let before = word.fetch_update(AcqRel, Acquire, |now| (now < open).then_some(own));
        before.map_or_else(|standing| standing, |_| own) == open + 1
    }

    pub fn place(&self, rank: usize, side: usize) -> Place {
        let [id, file, offset, len] = self.read(rank, PLACES + 4 * side);
        Place { id, file, offset, len }
    }

    /// The bytes of `rank`'s input that go to `peer`, or of its output that come from there.
    pub fn block(&self, rank: usize, side: usize, peer: usize) -> Range<usize> {
        let [start, end] = self.read(rank, BLOCKS + 4 * peer + 2 * side);
        start as usize..end as usize
    }

    fn left(&self, counter: u64) -> u64 {
        let is_current = counter & !COUNT_MASK == self.number << COUNT_BITS;
        if is_current { counter & COUNT_MASK } else { 0 }
    }

    /// The next chunk of a rank's part. The call cannot finish until that is given to `finish_chunk`.
    pub fn take_chunk(&self, part: usize) -> Option<usize> {
        let take = |counter| (self.left(counter) > 0).then(|| counter - 1);
        let counter = self.word(part, UNTAKEN).fetch_update(AcqRel, Acquire, take).ok()?;
        Some(self.read::<1>(part, CHUNKS)[0].saturating_sub(self.left(counter)) as usize)
    }

    pub fn finish_chunk(&self, part: usize) {
        self.word(part, UNFINISHED).fetch_sub(1, AcqRel);
    }

    pub fn is_finished(&self) -> bool {
        self.ranks().all(|part| self.left(self.word(part, UNFINISHED).load(Acquire)) == 0)
    }
}
