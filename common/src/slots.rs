//! A host's completion slots. Each use of one has a new serial, so that an earlier completion is not taken for its own.

use crate::descriptor::Receipt;
use smallvec::SmallVec;
use std::ops::Range;

pub type Receipts = SmallVec<[Receipt; 1]>;

pub struct Slots {
    free: Vec<Receipt>,
    /// Those that have never been used.
    fresh: Range<u32>,
}

impl Slots {
    pub fn new(fresh: Range<u32>) -> Self {
        Self { free: Vec::with_capacity(fresh.len()), fresh }
    }

    pub fn give_back(&mut self, receipt: Receipt) {
        self.free.push(receipt);
    }

    /// So many, or none.
    pub fn take(&mut self, count: usize) -> Option<Receipts> {
        if self.free.len() + self.fresh.len() < count {
            return None;
        }
        let next = |_| match self.free.pop() {
            Some(last) => Some(Receipt { serial: last.serial.wrapping_add(1), ..last }),
            None => self.fresh.next().map(|slot| Receipt { slot, serial: 1 }),
        };
        (0..count).map(next).collect()
    }
}
