//! A round's flags: each rank raises its own, and learns when all are up and what they say together.
//!
//! A flag has one writer in a round. It is up when it holds the round's *stamp*, which no other round of any team
//! has, so nothing is ever reset.

use super::layout::{FLAG_HEADER, LINE};
use super::machine::Words;
use super::tree::{Group, Tree};
use dpucoll_reduce::FloatModes;

const STAMP: usize = 0;
const CHECK: usize = 8;
/// The pieces, the marks, and the line at which the rank's piece is.
const PACKED: usize = 16;
/// In a group's flag: the stamp, once a rank has taken on raising it.
const CLAIM: usize = 24;
const MARKS_SHIFT: u32 = 16;
const PIECES_SHIFT: u32 = 28;
const MOST_PIECES: u64 = u64::MAX >> PIECES_SHIFT;

/// Where a rank would have an operation run. It runs in the engine if some rank says `Here` and none says elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wish {
    Here = 1 << 4,
    Anywhere = 0,
    Agent = 1 << 5,
    /// By the caller's own means, which is the host MPI. It holds even if the calls disagree.
    Caller = 1 << 6,
}

/// Some rank's block is pulled from its memory. The marks below a [`Wish`] are the float modes.
pub const PULLS: u16 = 1 << 7;
pub const PULL_FAILED: u16 = 1 << 8;

/// What a flag says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// They add up to zero if the calls agree.
    pub check: u64,
    /// The most of any rank.
    pub pieces: u64,
    /// Those of all ranks.
    pub marks: u16,
}

impl Terms {
    #[inline(always)]
    fn join(self, other: Self) -> Self {
        Self {
            check: self.check.wrapping_add(other.check),
            pieces: self.pieces.max(other.pieces),
            marks: self.marks | other.marks,
        }
    }

    #[inline(always)]
    pub fn float_modes(self) -> FloatModes {
        FloatModes::of_bits(self.marks as u8)
    }

    #[inline(always)]
    pub fn wish(self) -> Wish {
        let has = |wish: Wish| self.marks & wish as u16 != 0;
        if has(Wish::Caller) {
            Wish::Caller
        } else if has(Wish::Agent) {
            Wish::Agent
        } else if has(Wish::Here) {
            Wish::Here
        } else {
            Wish::Caller
        }
    }
}

#[derive(Clone, Copy)]
pub struct Round {
    /// Where its flags lie within each area.
    pub offset: usize,
    pub stamp: u64,
}

impl Round {
    /// Where a piece that is small enough lies, within each area.
    #[inline(always)]
    pub fn inline_piece(self) -> usize {
        self.offset + FLAG_HEADER
    }

    /// Raises the flag in `area`, and that of each group which this completes. `piece` is within the area. The last
    /// rank of a tree calls `when_last` before anyone can go on. Returns whether anyone may be able to.
    #[inline(always)]
    pub fn raise(
        self,
        words: &impl Words,
        tree: &Tree,
        area: usize,
        piece: usize,
        terms: Terms,
        when_last: impl FnOnce(Terms),
    ) -> bool {
        self.write(words, area, terms, piece);
        tree.groups.is_empty() || self.climb(words, tree, terms, when_last)
    }

    #[inline(never)]
    fn climb(
        self,
        words: &impl Words,
        tree: &Tree,
        mut terms: Terms,
        when_last: impl FnOnce(Terms),
    ) -> bool {
        let Some((root, below)) = tree.groups.split_last() else { return true };
        let complete = |group: &Group, own: Terms| {
            words.fence();
            let all = self.gather(words, &group.others, own)?;
            let claim = |before| (before != self.stamp).then_some(self.stamp);
            words.update(self.offset + group.flag + CLAIM, claim).ok().map(|_| all)
        };
        for group in below {
            let Some(all) = complete(group, terms) else { return false };
            self.write(words, group.flag, all, 0);
            terms = all;
        }
        let Some(all) = complete(root, terms) else { return false };
        when_last(all);
        self.write(words, root.flag, all, 0);
        true
    }

    /// What all flags say together, once they are up. `own` is what this rank's says.
    #[inline(always)]
    pub fn poll(self, words: &impl Words, tree: &Tree, own: Terms) -> Option<Terms> {
        self.gather(
            words,
            &tree.watched,
            if tree.groups.is_empty() { own } else { Terms::default() },
        )
    }

    #[inline(always)]
    pub fn is_up(self, words: &impl Words, flag: usize) -> bool {
        words.load(self.offset + flag + STAMP) == self.stamp
    }

    /// Where in the segment a rank's piece is, once its flag is up.
    #[inline(always)]
    pub fn piece(self, words: &impl Words, area: usize) -> usize {
        match words.load(self.offset + area + PACKED) as u16 as usize * LINE {
            line if line == self.offset => area + self.inline_piece(),
            line => area + line,
        }
    }

    #[inline(always)]
    fn write(self, words: &impl Words, flag: usize, terms: Terms, piece: usize) {
        let packed = terms.pieces.min(MOST_PIECES) << PIECES_SHIFT
            | u64::from(terms.marks) << MARKS_SHIFT
            | (piece / LINE) as u64;
        words.store(self.offset + flag + CHECK, terms.check);
        words.store(self.offset + flag + PACKED, packed);
        words.store(self.offset + flag + STAMP, self.stamp);
    }

    #[inline(always)]
    fn gather(self, words: &impl Words, flags: &[usize], mut all: Terms) -> Option<Terms> {
        for &flag in flags {
            if !self.is_up(words, flag) {
                return None;
            }
            let packed = words.load(self.offset + flag + PACKED);
            all = all.join(Terms {
                check: words.load(self.offset + flag + CHECK),
                pieces: packed >> PIECES_SHIFT,
                marks: (packed as u32 >> MARKS_SHIFT) as u16
                    & !(!0 << (PIECES_SHIFT - MARKS_SHIFT)),
            });
        }
        Some(all)
    }
}
