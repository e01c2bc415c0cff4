//! A call whose arguments have been read and found valid.

use crate::call::arguments::{Arguments, Pieces, Sides};
use crate::call::elements::Reduction;
use crate::call::{Reason, datatypes};
use crate::job::communicators::Communicator;
use dpucoll_common::types::{Kind, Op};
use smallvec::SmallVec;
use std::sync::Arc;

/// A valid call that the agent could run.
pub struct Call<'a> {
    pub arguments: &'a Arguments,
    pub communicator: Arc<Communicator>,
    pub sides: Sides,
    /// For each of the sides.
    pub pieces: SmallVec<[Pieces; 2]>,
    pub reduction: Reduction,
}

impl<'a> Call<'a> {
    pub fn new(
        arguments: &'a Arguments,
        communicator: Arc<Communicator>,
        (sides, peers): (Sides, [usize; 2]),
    ) -> Result<Self, Reason> {
        let pieces = sides
            .all()
            .zip(peers)
            .map(|(side, peers)| arguments.pieces(side, communicator.rank, peers));
        let reduction =
            match sides.all().next().filter(|_| arguments.name.kind().is_some_and(Kind::reduces)) {
                Some(side) => datatypes::reduction(side.2, arguments.op)?,
                None => Reduction::NONE,
            };
        // MPIs copy a lone rank's input, which a logical op would make 0 or 1.
        let is_logical = matches!(reduction.op, Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor);
        let op = if is_logical && communicator.size() == 1 { Op::Max } else { reduction.op };
        Ok(Self {
            arguments,
            pieces: pieces.collect::<Result<_, _>>()?,
            communicator,
            sides,
            reduction: Reduction { op, ..reduction },
        })
    }
}
