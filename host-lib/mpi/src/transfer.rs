//! From MPI's buffers to the agent's. A dense buffer is used where it lies; any other is packed into
//! registered memory, so that no rank's datatype changes what the ranks do together.

use crate::abi::{ABI, SUCCESS, Word, out};
use crate::arguments::{Pieces, Shape, Side};
use crate::datatypes::{self, Element};
use dpucoll::{Block, Buffer, Result, Session};
use dpucoll_common::limits::MAX_BUFFER_BYTES;
use dpucoll_common::{ensure, error};
use std::ops::Range;

/// One side of an operation, as the agent sees it.
pub struct View {
    pub start: Word,
    /// In the agent's elements, as the blocks are.
    pub len: usize,
    pub blocks: Option<Vec<Block>>,
    width: usize,
    packed: Option<Packed>,
}

struct Packed {
    memory: Buffer<u8>,
    buffer: Word,
    /// Our own, because the program may free its datatype while the operation runs.
    datatype: Word,
    size: u64,
    pieces: Pieces,
    widens: bool,
}

impl View {
    /// It is packed if its bytes would lie in `taken`.
    pub fn new(
        session: &Session,
        Side(buffer, shape, datatype): Side,
        pieces: Pieces,
        element: Element,
        taken: Range<Word>,
    ) -> Result<Self> {
        let used = || pieces.iter().filter(|piece| piece.1 > 0);
        let size = if used().next().is_some() { datatypes::size(datatype).unwrap_or(0) } else { 0 };
        let (width, widens) = (element.dtype().size(), matches!(element, Element::ShortIndex(_)));
        let elements =
            |count: u64| count.saturating_mul(size / if widens { 12 } else { width as u64 });

        let first = used().map(|piece| piece.0).min().unwrap_or(0);
        let block = |(place, count): &(i64, u64)| Block {
            offset: elements(place.abs_diff(first)),
            count: elements(*count),
        };
        let end = |blocks: &[Block]| {
            blocks
                .iter()
                .filter(|block| block.count > 0)
                .map(|block| block.offset.saturating_add(block.count))
                .max()
                .unwrap_or(0) as usize
        };
        let mut blocks: Vec<_> = pieces.iter().map(block).collect();
        if let Shape::Packed(_) = shape {
            blocks = Block::packed(blocks.iter().map(|block| block.count));
        }
        ensure!(
            end(&blocks) as u64 <= MAX_BUFFER_BYTES,
            LimitReached,
            "a buffer is larger than 256 TiB"
        );
        let mut start = buffer.wrapping_add_signed(first.wrapping_mul(size as i64) as isize);
        let is_apart =
            start >= taken.end || start.saturating_add(end(&blocks) * width) <= taken.start;

        let mut packed = None;
        if size > 0 && !(is_apart && datatypes::dissect(datatype).is_dense) {
            blocks = Block::packed(blocks.iter().map(|block| block.count));
            let (mut memory, mut own): (_, Word) =
                (session.alloc::<u8>(end(&blocks).saturating_mul(width))?, 0);
            // MPICH refuses to pack from MPI_BOTTOM, so the address moves up and the type down.
            let shift: Word = if buffer == 0 { 64 } else { 0 };
            let buffer = buffer + shift;
            host!(
                "Type_create_hindexed",
                1,
                out(&mut 1i32),
                out(&mut shift.wrapping_neg()),
                datatype,
                out(&mut own)
            );
            host!("Type_commit", out(&mut own));
            start = memory.as_mut_ptr().expose_provenance();
            packed = Some(Packed { memory, buffer, datatype: own, size, pieces, widens });
        }
        let len = end(&blocks);
        Ok(Self {
            start,
            len,
            blocks: matches!(shape, Shape::Listed(..) | Shape::Packed(_)).then_some(blocks),
            width,
            packed,
        })
    }

    pub fn bytes(&self) -> Range<Word> {
        self.start..self.start.saturating_add(self.len * self.width)
    }

    pub fn pack(&mut self) -> Result<()> {
        let Some(packed) = &mut self.packed else { return Ok(()) };
        let datatype = packed.datatype;
        packed.in_runs(|theirs, count, ours, bytes| {
            host!("Pack", theirs, count, datatype, ours, bytes, out(&mut 0i32), ABI.own)
        })?;
        for index in (0..self.len).rev().take_while(|_| packed.widens) {
            let memory = &mut packed.memory[..];
            memory.copy_within(12 * index..12 * index + 12, 16 * index);
            let sign = if memory[16 * index + 11] >= 0x80 { 0xff } else { 0 };
            memory[16 * index + 12..][..4].fill(sign);
        }
        Ok(())
    }

    pub fn unpack(&mut self) -> Result<()> {
        let Some(packed) = &mut self.packed else { return Ok(()) };
        for index in 0..if packed.widens { self.len } else { 0 } {
            packed.memory.copy_within(16 * index..16 * index + 12, 12 * index);
        }
        let datatype = packed.datatype;
        packed.in_runs(|theirs, count, ours, bytes| {
            host!("Unpack", ours, bytes, out(&mut 0i32), theirs, count, datatype, ABI.own)
        })
    }
}

impl Packed {
    /// Calls `copy` with the program's address and count, and our address and bytes, for runs whose
    /// sizes fit an `int`.
    fn in_runs(&mut self, copy: impl Fn(Word, u64, Word, u64) -> i32) -> Result<()> {
        let (most, extent) = (i32::MAX as u64 / self.size, datatypes::extent(self.datatype));
        ensure!(
            most > 0,
            LimitReached,
            "one element of a datatype with gaps may hold at most 2 GiB"
        );
        let mut ours = self.memory.as_mut_ptr().expose_provenance();
        for (place, count) in self.pieces.iter().copied() {
            for done in (0..count).step_by(most as usize) {
                let (theirs, count) = (
                    self.buffer
                        .wrapping_add_signed((place + done as i64).wrapping_mul(extent) as isize),
                    most.min(count - done),
                );
                if copy(theirs, count, ours, count * self.size) != SUCCESS {
                    return Err(error!(InvalidArgument, "MPI cannot pack the datatype"));
                }
                ours += (count * self.size) as usize;
            }
        }
        Ok(())
    }
}

impl Drop for Packed {
    fn drop(&mut self) {
        host!("Type_free", out(&mut self.datatype));
    }
}
