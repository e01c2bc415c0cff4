//! What an operation does, apart from its buffers.

use crate::{Block, Op, Wire};
use dpucoll_common::descriptor::Descriptor;
use dpucoll_common::types::Kind;
use std::sync::Arc;
use std::time::Duration;

/// A collective and its arguments. Every rank of a team must post the same ones in the same order.
///
/// Each has MPI's meaning, in place too. Below, n is the team's size, and a *block* is one rank's part.
#[derive(Clone, Debug)]
pub struct Collective {
    pub(crate) kind: Kind,
    pub(crate) op: Op,
    pub(crate) root: u32,
    pub(crate) tag: u64,
    pub(crate) input_blocks: Option<Arc<[Block]>>,
    pub(crate) output_blocks: Option<Arc<[Block]>>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) wire: Option<Wire>,
    pub(crate) hints: u64,
}

impl Collective {
    fn of(kind: Kind) -> Self {
        Self {
            kind,
            op: Op::Sum,
            root: 0,
            tag: 0,
            input_blocks: None,
            output_blocks: None,
            timeout: None,
            wire: None,
            hints: 0,
        }
    }

    /// For dpucoll's bindings, which have the kind as a value. `root` is also a send's other end.
    #[doc(hidden)]
    pub fn from_parts(
        kind: Kind,
        op: Op,
        root: u32,
        tag: u64,
        [input, output]: [Option<&[Block]>; 2],
    ) -> Self {
        Self {
            op,
            root,
            tag,
            input_blocks: input.map(Into::into),
            output_blocks: output.map(Into::into),
            ..Self::of(kind)
        }
    }

    /// For the MPI layer's report: asks the agent how long it had the operation.
    #[doc(hidden)]
    pub fn timed(self, is_timed: bool) -> Self {
        Self { hints: self.hints | if is_timed { Descriptor::TIMED } else { 0 }, ..self }
    }

    /// For the torch backend: a timeout that, like Gloo's, does not run while the team makes progress.
    #[doc(hidden)]
    pub fn patient(self, is_patient: bool) -> Self {
        Self { hints: self.hints | if is_patient { Descriptor::PATIENT } else { 0 }, ..self }
    }

    /// Every rank gets the reduction of all inputs.
    pub fn allreduce(op: Op) -> Self {
        Self { op, ..Self::of(Kind::Allreduce) }
    }

    /// Every rank gets all n inputs, in rank order. In place, its own is in its block already.
    pub fn allgather() -> Self {
        Self::of(Kind::Allgather)
    }

    /// Like [`allgather`](Self::allgather), with each rank's input going to its block of the output.
    pub fn allgatherv(output: &[Block]) -> Self {
        Self { output_blocks: Some(output.into()), ..Self::of(Kind::Allgatherv) }
    }

    /// Block j of rank i's input becomes block i of rank j's output. Either all ranks are in place,
    /// or none.
    pub fn alltoall() -> Self {
        Self::of(Kind::Alltoall)
    }

    /// Like [`alltoall`](Self::alltoall), with the blocks given. In place, the two lists are equal.
    pub fn alltoallv(input: &[Block], output: &[Block]) -> Self {
        Self {
            input_blocks: Some(input.into()),
            output_blocks: Some(output.into()),
            ..Self::of(Kind::Alltoallv)
        }
    }

    /// Finishes once every rank has posted it.
    pub fn barrier() -> Self {
        Self::of(Kind::Barrier)
    }

    /// Every rank gets the root's input.
    pub fn broadcast(root: u32) -> Self {
        Self { root, ..Self::of(Kind::Broadcast) }
    }

    /// The root gets all n inputs, in rank order. In place, its own is in its block already.
    pub fn gather(root: u32) -> Self {
        Self { root, ..Self::of(Kind::Gather) }
    }

    /// Like [`gather`](Self::gather), with the blocks given. They count only at the root.
    pub fn gatherv(root: u32, output: &[Block]) -> Self {
        Self { root, output_blocks: Some(output.into()), ..Self::of(Kind::Gatherv) }
    }

    /// The root gets the reduction of all inputs.
    pub fn reduce(op: Op, root: u32) -> Self {
        Self { op, root, ..Self::of(Kind::Reduce) }
    }

    /// Rank i gets block i of the reduction. In place, it goes to the start of the buffer.
    pub fn reduce_scatter(op: Op) -> Self {
        Self { op, ..Self::of(Kind::ReduceScatter) }
    }

    /// Like [`reduce_scatter`](Self::reduce_scatter), with consecutive blocks of the given counts.
    pub fn reduce_scatterv(op: Op, counts: &[u64]) -> Self {
        Self {
            op,
            input_blocks: Some(Block::packed(counts.iter().copied()).into()),
            ..Self::of(Kind::ReduceScatterv)
        }
    }

    /// Rank i gets the reduction of the inputs of ranks 0 to i. There is no average.
    pub fn scan(op: Op) -> Self {
        Self { op, ..Self::of(Kind::Scan) }
    }

    /// Like [`scan`](Self::scan), without a rank's own input. Rank 0's output is left as it is.
    pub fn exscan(op: Op) -> Self {
        Self { op, ..Self::of(Kind::Exscan) }
    }

    /// Rank i gets block i of the root's input. In place, the root's own stays where it is.
    pub fn scatter(root: u32) -> Self {
        Self { root, ..Self::of(Kind::Scatter) }
    }

    /// Like [`scatter`](Self::scatter), with the blocks given. They count only at the root.
    pub fn scatterv(root: u32, input: &[Block]) -> Self {
        Self { root, input_blocks: Some(input.into()), ..Self::of(Kind::Scatterv) }
    }

    /// Matches the receiver's next [`receive`](Self::receive) from this rank with the same tag, which
    /// must have the same type and count. It finishes only once that has been posted.
    pub fn send(to: u32, tag: u64) -> Self {
        Self { root: to, tag, ..Self::of(Kind::Send) }
    }

    /// The other end of a [`send`](Self::send).
    pub fn receive(from: u32, tag: u64) -> Self {
        Self { root: from, tag, ..Self::of(Kind::Receive) }
    }

    /// Chooses how this operation travels between nodes, in place of [its team's choice](crate::Team::set_wire).
    /// All ranks must choose alike.
    pub fn wire(self, wire: Wire) -> Self {
        Self { wire: Some(wire), ..self }
    }

    /// Fails the team, naming the ranks that have not arrived, if the operation has not finished
    /// this long after it started. It is checked ten times a second.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}
