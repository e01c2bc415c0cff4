//! Whether a call that is posted gets a slot in the segment, or goes to the agent.
//!
//! Posting never waits, and ranks may be thousands of calls apart, so the first rank to make a call decides for all.
//! It writes that in the call's *gate*, which later calls share. A call that finds its gate still held by an earlier
//! one, or no slot free, goes to the agent. So do all calls until every rank of the team has the segment.

use super::layout::{self, GATES, SLOTS, entry};
use super::machine::Words;

/// Attendance is how many ranks have the segment, below the first call that none of them has sent to the agent.
const COUNT_BITS: u32 = 16;
/// Calls are told apart by this many bits of their numbers. No rank is half of that ahead.
const NUMBER_BITS: u32 = 28;
const NUMBER_MASK: u64 = (1 << NUMBER_BITS) - 1;

/// What the first rank asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bid {
    Slot,
    /// That every rank leaves the call to its caller's own means.
    Caller,
    Nothing,
}

/// A slot that every rank must [`leave`](Gates::leave).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Held {
    pub slot: usize,
    pub is_for_caller: bool,
    gate: usize,
}

#[derive(Clone, Copy)]
struct Gate {
    /// One more than the last call that was decided, and than the one that holds it.
    decided: u64,
    holder: u64,
    /// Zero, or one more than the slot, above a bit for [`Bid::Caller`].
    grant: u64,
}

impl Gate {
    fn of(word: u64) -> Self {
        let (decided, holder) = (word & NUMBER_MASK, word >> NUMBER_BITS & NUMBER_MASK);
        Self { decided, holder, grant: word >> (2 * NUMBER_BITS) }
    }

    fn word(self) -> u64 {
        self.decided | self.holder << NUMBER_BITS | self.grant << (2 * NUMBER_BITS)
    }

    fn has_decided(self, call: u64) -> bool {
        self.decided.wrapping_sub(call) & NUMBER_MASK < NUMBER_MASK / 2
    }
}

/// One team's.
#[derive(Clone, Copy)]
pub struct Gates {
    pub team: usize,
    pub size: u32,
}

impl Gates {
    fn at(self, word: usize) -> usize {
        layout::entry(self.team) + word
    }

    /// A rank calls it once, when it has the segment and has sent `next` calls to the agent.
    pub fn attend(self, words: &impl Words, next: u64) {
        let join = |word: u64| Some(with_first(word, next) + 1);
        let _ = words.update(self.at(entry::ATTENDANCE), join);
    }

    /// Every rank calls it for each call, in order. It may repeat one that got no slot.
    pub fn enter(self, words: &impl Words, number: u64, bid: Bid) -> Option<Held> {
        let is_short = |word: u64| word as u16 != self.size as u16;
        let pass = |word| is_short(word).then(|| with_first(word, number + 1));
        let first = words.update(self.at(entry::ATTENDANCE), pass).err()? >> COUNT_BITS;
        let count = number.checked_sub(first)?;
        let (gate, call) =
            (self.at(entry::GATES + 8 * (count as usize % GATES)), (count + 1) & NUMBER_MASK);

        let mut now = Gate::of(words.load(gate));
        if !now.has_decided(call) {
            let slot =
                (now.grant == 0 && bid != Bid::Nothing).then(|| self.take_slot(words)).flatten();
            let decide = |before: Gate| match slot {
                Some(slot) => {
                    let grant = (slot as u64 + 1) << 1 | u64::from(bid == Bid::Caller);
                    Gate { decided: call, holder: call, grant }
                }
                None => Gate { decided: call, ..before },
            };
            let change =
                |word| (!Gate::of(word).has_decided(call)).then(|| decide(Gate::of(word)).word());
            now = match words.update(gate, change) {
                Ok(before) => decide(Gate::of(before)),
                Err(theirs) => {
                    slot.inspect(|slot| words.store(layout::slot_users(*slot), 0));
                    Gate::of(theirs)
                }
            };
        }
        let slot = (now.grant as usize >> 1).checked_sub(1).filter(|_| now.holder == call)?;
        Some(Held { slot, is_for_caller: now.grant & 1 == 1, gate })
    }

    fn take_slot(self, words: &impl Words) -> Option<usize> {
        let take = |users| (users == 0).then_some(self.size.into());
        (0..SLOTS)
            .map(|turn| (4 * self.team + turn) % SLOTS)
            .find(|slot| words.update(layout::slot_users(*slot), take).is_ok())
    }

    /// This rank reads nothing more of the slot.
    pub fn leave(self, words: &impl Words, held: Held) {
        if words.update(layout::slot_users(held.slot), |users| users.checked_sub(1)) == Ok(1) {
            let _ =
                words.update(held.gate, |word| Some(Gate { grant: 0, ..Gate::of(word) }.word()));
        }
    }
}

fn with_first(attendance: u64, first: u64) -> u64 {
    (attendance >> COUNT_BITS).max(first) << COUNT_BITS | u64::from(attendance as u16)
}
