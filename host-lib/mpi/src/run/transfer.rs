//! From MPI's buffers to dpucoll's. A buffer is used where it lies if it can be, and is otherwise packed,
//! so that no rank's datatype or memory changes what the ranks do together.

use super::packing::Packed;
use crate::call::arguments::Piece;
use crate::call::datatypes;
use crate::call::elements::Reduction;
use crate::host::Word;
use dpucoll::node::is_host_memory;
use dpucoll::{Block, Result, Session};
use smallvec::SmallVec;
use std::ops::Range;

/// Some pieces of a buffer, as the agent sees them.
pub struct View {
    pub start: Word,
    /// In the agent's elements, as the blocks are.
    pub len: usize,
    pub blocks: SmallVec<[Block; 2]>,
    width: usize,
    pub packed: Option<Box<Packed>>,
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

/// Whether each is one run of bytes.
pub fn are_runs(pieces: &[Piece]) -> bool {
    runs(pieces).is_some()
}

/// Whether the host can touch the pieces. Only those of an alltoallw or of `MPI_BOTTOM` can be of several kinds.
pub fn are_host_memory(pieces: &[Piece]) -> bool {
    let mut used = pieces.iter().filter(|piece| piece.bytes > 0);
    let is_reachable = |piece: &Piece| {
        is_host_memory(
            piece.address.wrapping_add_signed(datatypes::true_extent(piece.datatype).0 as isize),
            piece.bytes as usize,
        )
    };
    used.next().into_iter().chain(used.next_back()).all(is_reachable)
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
            Packed::new(session, pieces, len.saturating_mul(width), reduction.pair, is_host)?;
        Ok(Self {
            start: packed.start(),
            len,
            blocks: Block::packed(counts).into(),
            width,
            packed: Some(Box::new(packed)),
        })
    }

    pub fn bytes(&self) -> Range<Word> {
        self.start..self.start.saturating_add(self.len * self.width)
    }
}
