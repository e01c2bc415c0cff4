//! A call whose arguments have been read and found valid.

use crate::call::arguments::{Arguments, Piece, Pieces, Sides};
use crate::call::elements::Reduction;
use crate::call::{Name, Reason, datatypes};
use crate::host::ABI;
use crate::job::communicators::Communicator;
use dpucoll_common::types::{Kind, Op};
use smallvec::SmallVec;
use std::sync::Arc;

/// A valid call that the agent could run.
pub struct ValidCall<'a> {
    pub arguments: &'a Arguments,
    pub communicator: Arc<Communicator>,
    pub sides: Sides,
    /// For each of the sides.
    pub pieces: SmallVec<[Pieces; 2]>,
    pub reduction: Reduction,
    /// It is a small allreduce with the program's own op, whose data counts as bytes.
    pub has_user_op: bool,
}

/// Of all ranks' inputs together.
const MOST_GATHERED_BYTES: u64 = 64 << 10;

/// Whether ranks' copies of it can lie side by side, for the program's op to combine.
fn suits_user_op(arguments: &Arguments, piece: &Piece, ranks: u32) -> bool {
    let op = ABI.handle(arguments.op);
    arguments.name == Name::Allreduce
        && !(op == 0 || op == ABI.no_op || ABI.one_sided_ops.contains(&op))
        && (1..=MOST_GATHERED_BYTES / u64::from(ranks)).contains(&piece.bytes)
        && datatypes::run(piece.datatype, 2) == Some(0)
}

impl<'a> ValidCall<'a> {
    pub fn new(
        arguments: &'a Arguments,
        communicator: Arc<Communicator>,
        sides: Sides,
        peers: [usize; 2],
    ) -> Result<Self, Reason> {
        let pieces: SmallVec<[Pieces; 2]> = sides
            .all()
            .zip(peers)
            .map(|(side, peers)| arguments.pieces(side, communicator.rank, peers))
            .collect::<Result<_, _>>()?;
        let reduced =
            sides.all().next().filter(|_| arguments.name.kind().is_some_and(Kind::reduces));
        let reduction =
            reduced.map_or(Ok(Reduction::NONE), |side| datatypes::reduction(side.2, arguments.op));
        let has_user_op = matches!(reduction, Err(Reason::UserOp))
            && pieces
                .iter()
                .flatten()
                .next()
                .is_some_and(|piece| suits_user_op(arguments, piece, communicator.size()));
        let reduction = if has_user_op { Reduction::NONE } else { reduction? };
        // MPIs copy a lone rank's input, which a logical op would make 0 or 1.
        let is_logical = matches!(reduction.op, Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor);
        let op = if is_logical && communicator.size() == 1 { Op::Max } else { reduction.op };
        Ok(Self {
            arguments,
            pieces,
            has_user_op,
            communicator,
            sides,
            reduction: Reduction { op, ..reduction },
        })
    }
}
