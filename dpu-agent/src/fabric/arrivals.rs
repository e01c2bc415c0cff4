//! A peer's bulk frames, from their headers until they have been read. Reads finish in any order, and arrivals in theirs.

use crate::transfer::{Finished, WorkId};
use std::collections::VecDeque;

struct Arrival {
    /// `None` if the body is discarded.
    work: Option<WorkId>,
    bytes: usize,
    is_done: bool,
}

#[derive(Default)]
pub struct Arrivals {
    all: VecDeque<Arrival>,
    /// The number of the first.
    retired: u64,
}

impl Arrivals {
    /// Returns its number.
    pub fn expect(&mut self, work: Option<WorkId>, bytes: usize) -> u64 {
        self.all.push_back(Arrival { work, bytes, is_done: work.is_none() });
        self.retired + self.all.len() as u64 - 1
    }

    pub fn note_read(&mut self, number: u64) {
        self.all[(number - self.retired) as usize].is_done = true;
    }

    /// Returns how many have finished, and their bytes.
    pub fn finish(&mut self, finished: &mut Vec<Finished>) -> (usize, usize) {
        let (before, mut bytes) = (self.retired, 0);
        while let Some(arrival) = self.all.pop_front_if(|arrival| arrival.is_done) {
            self.retired += 1;
            bytes += arrival.bytes;
            finished.extend(arrival.work.map(|work| Finished { work, outcome: Ok(()) }));
        }
        ((self.retired - before) as usize, bytes)
    }

    /// The work that was never reported.
    pub fn into_unfinished(self) -> impl Iterator<Item = WorkId> {
        self.all.into_iter().filter_map(|arrival| arrival.work)
    }
}
