//! Tells a collective's transfer from its waiting for late ranks, without making the ranks meet.
//!
//! Every rank gives a call the same tag, and keeps the times of the call with the highest tag in each of a fixed number
//! of slots. At the end one maximum over all ranks gives, for each slot, when the last rank entered that call. Only the
//! time after that was transfer.

use crate::host::{ABI, array};
use foldhash::HashMap;
use foldhash::quality::FixedState;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

const SLOTS: usize = 1 << 14;
const TIME_BITS: u32 = 40;
const HASH_BITS: u32 = 17;

/// The same on every rank that makes the call.
#[derive(Clone, Copy, Hash)]
pub struct CallId {
    /// Calls that are alike, on one communicator.
    pub series: u64,
    pub index: u64,
}

/// Since the ranks left `MPI_Init` together.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: Duration,
    pub end: Duration,
    /// The part of it that the program spent in MPI.
    pub exposed: Duration,
}

pub struct Samples<Sort>(HashMap<usize, (u64, Sort, Span)>);

pub fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

impl<Sort> Samples<Sort> {
    pub fn new() -> Self {
        Self(HashMap::default())
    }

    pub fn note(&mut self, call: CallId, sort: Sort, span: Span) {
        let hash = hash(call);
        // A series' early calls win, so that a million of one kind cannot crowd out the few of another.
        let earliness = u64::from((call.index + 1).leading_zeros());
        let (slot, tag) =
            (hash as usize % SLOTS, earliness << HASH_BITS | hash >> (64 - HASH_BITS));
        if self.0.get(&slot).is_none_or(|held| held.0 < tag) {
            self.0.insert(slot, (tag, sort, span));
        }
    }

    /// Every rank calls this, with the time at which they all left a barrier. Times go as shares of that, so that the
    /// nodes' clocks need not agree.
    pub fn transfers(&self, end: Duration) -> impl Iterator<Item = (&Sort, Duration)> {
        let whole = ((1u64 << TIME_BITS) - 1) as f64;
        let mut latest = vec![0u64; SLOTS];
        for (slot, (tag, _, span)) in &self.0 {
            latest[*slot] = tag << TIME_BITS | (span.start.div_duration_f64(end) * whole) as u64;
        }
        host!("Allreduce", ABI.in_place, array(&mut latest), SLOTS, ABI.int64, ABI.max, ABI.world);
        self.0.iter().filter_map(move |(slot, (tag, sort, span))| {
            let entered = end.mul_f64((latest[*slot] % (1 << TIME_BITS)) as f64 / whole);
            let transfer = span.end.saturating_sub(entered).min(span.exposed);
            (latest[*slot] >> TIME_BITS == *tag).then_some((sort, transfer))
        })
    }
}
