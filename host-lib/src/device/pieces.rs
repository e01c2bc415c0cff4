//! Cuts a collective into smaller ones, which every rank does alike. Each takes the same columns of every block.

use crate::posting::operation::Operation;
use crate::{Block, Collective, DataType, Result};
use dpucoll_common::call::Call;
use dpucoll_common::types::{Kind, Rank};
use std::ffi::c_void;

/// Small enough to stay in the cache between the device's copy and the agent.
const PIECE_BYTES: u64 = 2 << 20;
/// A smaller copy would not keep a copy engine busy.
const LEAST_COPY_BYTES: u64 = 256 << 10;
/// A driver's queue holds only so many commands.
const MOST_PIECES: u64 = 64;

/// Some elements in a device's memory. The default stands for a side that this rank does not use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    pub(super) handle: usize,
    pub(super) offset: u64,
    len: u64,
}

impl Memory {
    /// `len` elements, from `offset` bytes into a `cl_mem`.
    pub fn opencl(buffer: *mut c_void, offset: usize, len: usize) -> Self {
        Self { handle: buffer.expose_provenance(), offset: offset as u64, len: len as u64 }
    }

    /// `len` elements at a `CUdeviceptr`.
    pub fn cuda(address: u64, len: usize) -> Self {
        Self { handle: address as usize, offset: 0, len: len as u64 }
    }
}

/// Runs of the input and of the output, in elements. In staging, each side's lie end to end.
pub struct Piece {
    pub inputs: Vec<Block>,
    pub outputs: Vec<Block>,
}

pub struct Plan {
    collective: Collective,
    dtype: DataType,
    pub pieces: Vec<Piece>,
}

fn total(runs: &[Block]) -> usize {
    runs.iter().map(|run| run.count as usize).sum()
}

impl Plan {
    pub fn new(
        mut collective: Collective,
        dtype: DataType,
        [input, output]: [Memory; 2],
        rank: Rank,
        size: u32,
    ) -> Result<Self> {
        let (kind, root) = (collective.kind, Rank(collective.root));
        let mut call = Call { op: collective.op, root, ..Call::new(kind, dtype, 0) };
        let (uses, lists) = (call.uses(rank), call.lists(rank));
        call.input_blocks = collective.input_blocks.clone().filter(|_| lists.0);
        call.output_blocks = collective.output_blocks.clone().filter(|_| lists.1);
        call.in_place = uses == (true, true) && input == output;
        call.fit(rank, size, [input.len, output.len])?;

        use Kind::*;
        let gathers = matches!(kind, Allgather | Allgatherv | Gather | Gatherv);
        let scatters = matches!(kind, Scatter | Scatterv | ReduceScatter | ReduceScatterv);
        let exchanges = matches!(kind, Alltoall | Alltoallv);
        let own = |offset| vec![Block { offset, count: call.count }];
        let each = |block: fn(&Call, Rank) -> Block| {
            (0..size).map(|peer| block(&call, Rank(peer))).collect()
        };
        let inputs: Vec<_> = match () {
            () if !uses.0 => Vec::new(),
            () if scatters || exchanges => each(Call::input_block),
            () => own(if gathers && call.in_place { call.output_block(rank).offset } else { 0 }),
        };
        let stays = call.in_place && matches!(kind, Scatter | Scatterv);
        let outputs: Vec<_> = match () {
            () if !uses.1 => Vec::new(),
            () if gathers || exchanges => each(Call::output_block),
            () => own(if stays { call.input_block(rank).offset } else { 0 }),
        };

        let packed = |runs: &[Block]| Some(Block::packed(runs.iter().map(|run| run.count)).into());
        let pieces = if kind.is_point_to_point() {
            // The other rank may have host memory, which is not cut.
            vec![Piece { inputs, outputs }]
        } else if kind.has_private_counts() || lists != (false, false) {
            (collective.input_blocks, collective.output_blocks) =
                (packed(&inputs), packed(&outputs));
            vec![Piece { inputs, outputs }]
        } else {
            let blocks = if gathers || scatters || exchanges { size.into() } else { 1 };
            let least = (PIECE_BYTES / blocks).max(LEAST_COPY_BYTES) / dtype.size() as u64;
            let step = least.max(call.count.div_ceil(MOST_PIECES)).next_multiple_of(64);
            let columns = |runs: &[Block], start: u64| {
                let count = step.min(call.count - start);
                runs.iter().map(|run| Block { offset: run.offset + start, count }).collect()
            };
            let piece = |start| Piece {
                inputs: columns(&inputs, start),
                outputs: columns(&outputs, start),
            };
            (0..call.count.max(1)).step_by(step as usize).map(piece).collect()
        };
        Ok(Self { collective, dtype, pieces })
    }

    fn is_in_place(&self) -> bool {
        matches!(self.collective.kind, Kind::Allreduce | Kind::Broadcast)
    }

    /// Where a piece's output starts in its slot.
    pub fn output_offset(&self) -> usize {
        let input = total(&self.pieces[0].inputs) * self.dtype.size();
        if self.is_in_place() { 0 } else { input.next_multiple_of(128) }
    }

    pub fn slot_bytes(&self) -> usize {
        (self.output_offset() + total(&self.pieces[0].outputs) * self.dtype.size())
            .next_multiple_of(128)
    }

    /// How far into the input and the output it reaches, in bytes.
    pub fn extents(&self) -> [u64; 2] {
        let end = |side: fn(&Piece) -> &Vec<Block>| {
            let runs = self.pieces.iter().flat_map(side).filter(|run| run.count > 0);
            runs.map(|run| run.offset + run.count).max().unwrap_or(0) * self.dtype.size() as u64
        };
        [end(|piece| &piece.inputs), end(|piece| &piece.outputs)]
    }

    pub fn operation(&self, piece: &Piece, slot: *mut u8) -> Operation {
        let operation = Operation::new(self.collective.clone(), self.dtype);
        let output = slot.wrapping_add(self.output_offset());
        match self.is_in_place() {
            true => operation.in_place(output, total(&piece.outputs)),
            false => {
                operation.input(slot, total(&piece.inputs)).output(output, total(&piece.outputs))
            }
        }
    }

    /// The copies for some runs: each one's offset on the device, its offset in staging and its length, in bytes.
    pub fn copies(&self, runs: &[Block]) -> Vec<(u64, usize, usize)> {
        let (mut copies, mut staged) = (Vec::<(u64, usize, usize)>::new(), 0);
        for run in runs.iter().filter(|run| run.count > 0) {
            let (offset, len) =
                (run.offset * self.dtype.size() as u64, run.count as usize * self.dtype.size());
            match copies.last_mut().filter(|last| last.0 + last.2 as u64 == offset) {
                Some(last) => last.2 += len,
                None => copies.push((offset, staged, len)),
            }
            staged += len;
        }
        copies
    }
}
