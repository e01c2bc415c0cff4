//! What each collective means: whose data a rank gets, and which part of each buffer that is.
//!
//! The schedule checker holds the agent's algorithms to this, and the node engine runs it.

use crate::call::{Block, Call};
use crate::types::{Kind, Rank};
use std::ops::Range;

impl Call {
    /// The ranks whose data `rank` gets. A reduction combines them in this order.
    #[inline]
    pub fn senders(&self, rank: Rank, size: u32) -> Range<u32> {
        match self.kind {
            Kind::Barrier | Kind::Send => 0..0,
            Kind::Broadcast | Kind::Scatter | Kind::Scatterv | Kind::Receive => {
                self.root.0..self.root.0 + 1
            }
            Kind::Gather | Kind::Gatherv | Kind::Reduce if rank != self.root => 0..0,
            Kind::Scan => 0..rank.0 + 1,
            Kind::Exscan => 0..rank.0,
            _ => 0..size,
        }
    }

    /// The ranks that have `rank` among their senders.
    #[inline]
    pub fn receivers(&self, rank: Rank, size: u32) -> Range<u32> {
        match self.kind {
            Kind::Barrier | Kind::Receive => 0..0,
            Kind::Gather | Kind::Gatherv | Kind::Reduce | Kind::Send => {
                self.root.0..self.root.0 + 1
            }
            Kind::Broadcast | Kind::Scatter | Kind::Scatterv if rank != self.root => 0..0,
            Kind::Scan => rank.0..size,
            Kind::Exscan => rank.0 + 1..size,
            _ => 0..size,
        }
    }

    /// Whether each rank gets a different part of a sender's input.
    #[inline]
    pub fn divides_input(&self) -> bool {
        use Kind::*;
        matches!(
            self.kind,
            Alltoall | Alltoallv | ReduceScatter | ReduceScatterv | Scatter | Scatterv
        )
    }

    #[inline]
    fn divides_output(&self) -> bool {
        use Kind::*;
        matches!(self.kind, Allgather | Allgatherv | Alltoall | Alltoallv | Gather | Gatherv)
    }

    /// What `rank`, whose call this is, sends to `receiver`: a part of its input or, in place, of its one buffer.
    #[inline]
    pub fn sent_block(&self, rank: Rank, receiver: Rank) -> Block {
        if self.divides_input() {
            self.input_block(receiver)
        } else if self.in_place && self.divides_output() && self.uses(rank).1 {
            self.output_block(rank)
        } else {
            Block { offset: 0, count: self.count }
        }
    }

    /// The part of the output that `sender`'s data goes to.
    #[inline]
    pub fn received_block(&self, sender: Rank) -> Block {
        match self.divides_output() {
            true => self.output_block(sender),
            false => Block { offset: 0, count: self.count },
        }
    }

    /// Whether what a rank sends to itself is where it belongs already.
    #[inline]
    pub fn keeps_own_block(&self) -> bool {
        self.in_place && !self.kind.reduces()
    }
}

#[test]
fn a_rank_sends_to_exactly_those_that_receive_from_it() {
    for &kind in
        <Kind as strum::VariantArray>::VARIANTS.iter().filter(|kind| !kind.is_point_to_point())
    {
        let call = Call { root: Rank(2), ..Call::new(kind, crate::types::DataType::U8, 1) };
        for (from, to) in (0..25).map(|pair| (pair / 5, pair % 5)) {
            let is_sent = call.receivers(Rank(from), 5).contains(&to);
            assert_eq!(
                is_sent,
                call.senders(Rank(to), 5).contains(&from),
                "{kind}, {from} to {to}"
            );
        }
    }
}
