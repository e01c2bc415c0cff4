//! A small allreduce as an allgather, whose blocks each rank adds up as it collects the result.
//!
//! That is how the program's own op is applied, in rank order and by the host MPI. And it lets a few ranks'
//! posted sum travel over the host MPI, and still have the bits that the agent would give it.
#![allow(unsafe_code)]

use super::sums::Adder;
use super::valid_call::ValidCall;
use crate::host::held::{Handle, Held};
use crate::host::{ABI, SUCCESS, Word, array};
use crate::job::Agent;
use crate::job::communicators::Communicator;
use crate::job::tiers::Members;
use dpucoll::raw::Operation;
use dpucoll::{Buffer, Collective, DataType, Result};
use dpucoll_common::rounds::Rounds;
use dpucoll_common::{ensure, error};
use dpucoll_reduce::FloatModes;
use smallvec::SmallVec;
use std::ptr::with_exposed_provenance_mut as pointer;

enum Combining {
    /// With the modes that it was posted in.
    Ours(Adder, FloatModes),
    Programs {
        op: Word,
        datatype: Word,
        count: u64,
        _held: [Held; 2],
    },
}

pub struct Gathered {
    /// Each rank's input.
    blocks: Buffer<u8>,
    /// The call's, which the caller has made contiguous and keeps.
    input: Word,
    output: Word,
    bytes: usize,
    combining: Combining,
}

impl Gathered {
    /// `allreduce` is the call as the agent would have run it.
    pub fn new(agent: &Agent, call: &ValidCall<'_>, allreduce: &Operation) -> Result<Self> {
        let (rank, size) = (call.communicator.rank, call.communicator.size());
        let (own, _, [input, output]) = allreduce.interpret(rank, size)?;
        let unknown = || error!(InvalidArgument, "the call has no op that can be applied");
        let combining = if call.has_user_op {
            let piece = call.pieces.iter().flatten().next().ok_or_else(unknown)?;
            let (op, datatype) = (ABI.handle(call.arguments.op), ABI.handle(piece.datatype));
            let _held = [Handle::Op(op), Handle::Datatype(datatype)].map(Held::new);
            Combining::Programs { op, datatype, count: piece.count, _held }
        } else {
            Combining::Ours(
                Adder::new(own.dtype, own.op, size).ok_or_else(unknown)?,
                FloatModes::current(),
            )
        };
        let bytes = own.count as usize * own.dtype.size();
        let blocks = agent.session.alloc(bytes * size as usize)?;
        Ok(Self {
            blocks,
            input: if own.in_place { output } else { input },
            output,
            bytes,
            combining,
        })
    }

    /// Where the blocks start, and the size of each.
    pub fn blocks(&mut self) -> (Word, usize) {
        (array(&mut self.blocks), self.bytes)
    }

    /// For the agent.
    pub fn allgather(&mut self, is_timed: bool) -> Operation {
        Operation::new(Collective::allgather().timed(is_timed), DataType::U8)
            .in_place(pointer(array(&mut self.blocks)), self.blocks.len())
    }

    pub fn take_input(&mut self, rank: u32) {
        let own = &mut self.blocks[rank as usize * self.bytes..][..self.bytes];
        // SAFETY: the call's input holds this much.
        unsafe { own.as_mut_ptr().copy_from(pointer(self.input), own.len()) };
    }

    pub fn give_result(&mut self, communicator: &Communicator) -> Result<()> {
        let (blocks, bytes, size) = (&mut self.blocks, self.bytes, communicator.size() as usize);
        let result = match &self.combining {
            Combining::Ours(adder, modes) => {
                let add = |first: usize, second: usize| {
                    adder.add(blocks, first * bytes..(first + 1) * bytes, second * bytes);
                    first
                };
                modes.apply_to(|| in_agents_order(&communicator.members, add))
            }
            &Combining::Programs { op, datatype, count, .. } => {
                for next in (1..size).map(|rank| array(blocks) + rank * bytes) {
                    let code = host!("Reduce_local", next - bytes, next, count, datatype, op);
                    ensure!(code == SUCCESS, InvalidArgument, "MPI cannot apply the op");
                }
                size - 1
            }
        };
        let result = &self.blocks[result * bytes..][..bytes];
        // SAFETY: the call's output holds this much.
        unsafe { result.as_ptr().copy_to(pointer(self.output), bytes) };
        Ok(())
    }
}

/// Each node's ranks in turn, and then the nodes' tree. `add` gives the rank whose block has the sum.
fn in_agents_order(members: &Members, mut add: impl FnMut(usize, usize) -> usize) -> usize {
    let leaders: SmallVec<[_; 8]> = members.leaders.iter().map(|leader| *leader as usize).collect();
    for (rank, node) in members.nodes.iter().enumerate() {
        if rank != leaders[*node as usize] {
            add(leaders[*node as usize], rank);
        }
    }
    let tree = Rounds::whole(leaders.len() as u32);
    tree.fold(0, (0..).zip(leaders), |first, second, _| add(first, second)).unwrap_or(0)
}
