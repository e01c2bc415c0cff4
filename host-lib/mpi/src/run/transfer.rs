//! From MPI's buffers to the agent's. A buffer is used where it lies if it can be, and is otherwise packed,
//! so that no rank's datatype or memory changes what the ranks do together.

use super::packing::Packed;
use crate::call::arguments::Piece;
use crate::call::datatypes;
use crate::call::elements::Reduction;
use crate::host::Word;
use dpucoll::{Block, Result, Session};
use dpucoll_common::heap::{self, SMALLEST_BLOCK_BYTES};
use dpucoll_common::memory::{Mapping, ProcessMemory, Window};
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::LazyLock;

/// Some pieces of a buffer, as the agent sees them.
pub struct View {
    pub start: Word,
    /// In the agent's elements, as the blocks are.
    pub len: usize,
    pub blocks: Vec<Block>,
    width: usize,
    pub packed: Option<Packed>,
}

/// Where each piece's data starts, if each is one run of bytes.
fn runs(pieces: &[Piece]) -> Option<SmallVec<[Word; 1]>> {
    let mut known = None;
    let start = |piece: &Piece| {
        let sort = (piece.datatype, piece.count > 1);
        if piece.bytes > 0 && known.is_none_or(|(known, _)| known != sort) {
            known = Some((sort, datatypes::run(piece.datatype, piece.count)?));
        }
        Some(piece.address.wrapping_add_signed(known.map_or(0, |(_, offset)| offset as isize)))
    };
    pieces.iter().map(start).collect()
}

/// From the first byte of data to the last.
fn span(pieces: &[Piece], starts: &[Word]) -> Range<Word> {
    let used = pieces.iter().zip(starts).filter(|(piece, _)| piece.bytes > 0);
    let ranges = used.map(|(piece, start)| *start..start.saturating_add(piece.bytes as usize));
    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

type Places = SmallVec<[Range<usize>; 4]>;

/// Their span and each one's place in it, if each is one run of bytes.
pub fn within_one_run(pieces: &[Piece]) -> Option<(Range<Word>, Places)> {
    let starts = runs(pieces)?;
    let span = span(pieces, &starts);
    let part = |(piece, start): (&Piece, &Word)| match piece.bytes as usize {
        0 => 0..0,
        bytes => start - span.start..(start - span.start).saturating_add(bytes),
    };
    let parts = pieces.iter().zip(&starts).map(part).collect();
    Some((span, parts))
}

fn is_on_heap(bytes: &Range<Word>) -> bool {
    heap::find().is_some_and(|heap| (heap.is_movable)(bytes.start, bytes.len()))
}

/// Asks the kernel, which refuses a GPU's address as it would refuse the agent. Nothing is dereferenced.
fn is_host_memory(address: Word) -> bool {
    static SINK: LazyLock<Option<Window>> =
        LazyLock::new(|| Mapping::anonymous(1).ok().map(Window::from));
    let own = || ProcessMemory::Attached(std::process::id() as i32);
    is_on_heap(&(address..address))
        || SINK.as_ref().is_some_and(|sink| own().read(address as u64, sink).is_ok())
}

/// Whether the host can touch the pieces. Only those of an alltoallw or of `MPI_BOTTOM` can be of several kinds.
pub fn are_host_memory(pieces: &[Piece]) -> bool {
    let mut used = pieces.iter().filter(|piece| piece.bytes > 0);
    let is_reachable = |piece: &Piece| {
        is_host_memory(
            piece.address.wrapping_add_signed(datatypes::true_extent(piece.datatype).0 as isize),
        )
    };
    used.next().into_iter().chain(used.next_back()).all(is_reachable)
}

/// Whether the agent will reach the pieces with no copy, or they are too small for that to matter.
pub fn are_direct(pieces: &[Piece]) -> bool {
    let data: u64 = pieces.iter().map(|piece| piece.bytes).sum();
    let is_mappable = |bytes: Range<Word>| data >= bytes.len() as u64 && is_on_heap(&bytes);
    data < SMALLEST_BLOCK_BYTES as u64
        || runs(pieces).is_some_and(|starts| is_mappable(span(pieces, &starts)))
}

impl View {
    /// It is packed if its bytes would lie in `taken`.
    pub fn new(
        session: &Session,
        pieces: &[Piece],
        reduction: Reduction,
        taken: Range<Word>,
    ) -> Result<Self> {
        let width = reduction.dtype.size();
        let counts = pieces.iter().map(|piece| reduction.elements(piece.bytes));
        let is_host = are_host_memory(pieces);
        if let Some(starts) = runs(pieces).filter(|_| is_host && reduction.pair.is_none())
            && let bytes = span(pieces, &starts)
            && (bytes.start >= taken.end || bytes.end <= taken.start)
        {
            let offset = |start: &Word| (start.saturating_sub(bytes.start) / width) as u64;
            let blocks = starts
                .iter()
                .zip(counts)
                .map(|(start, count)| Block { offset: offset(start), count });
            return Ok(Self {
                start: bytes.start,
                len: bytes.len() / width,
                blocks: blocks.collect(),
                width,
                packed: None,
            });
        }
        let len = counts.clone().fold(0, u64::saturating_add) as usize;
        let mut packed =
            Packed::new(session, pieces, len.saturating_mul(width), (reduction.pair, is_host))?;
        Ok(Self {
            start: packed.start(),
            len,
            blocks: Block::packed(counts),
            width,
            packed: Some(packed),
        })
    }

    pub fn bytes(&self) -> Range<Word> {
        self.start..self.start.saturating_add(self.len * self.width)
    }
}
