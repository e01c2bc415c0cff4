//! Who does the work of a collective whose ranks are all on one node, and of a node's part in a larger one. This only decides.
//!
//! | The call | Done by |
//! |---|---|
//! | Small | The ranks: each copies its input in as it posts, and takes the result when it tests or waits |
//! | Larger, and every rank blocks in it | The ranks |
//! | Larger, and some rank only posts it; triggered or chained | The agent, which finishes it with every rank frozen |

use super::flags::Wish;
use super::layout::POSTED_BYTES;
use dpucoll_common::call::Call;
use dpucoll_common::types::Kind;
use dpucoll_reduce::Reducer;

/// In library buffers of this size, the agent's one pass beats the two copies of a few ranks.
const MAPPED_FROM_BYTES: usize = 2 << 20;
/// As many as an agent has threads, by default.
const FEW_RANKS: u32 = 4;

/// Below this, two more meetings of the ranks cost more than the card's copies.
const COMBINED_FROM_BYTES: u64 = 32 << 10;

/// From this size each piece is a MiB or more, which hides what one more operation costs.
const PIECES_FROM_BYTES: u64 = 8 << 20;
const PIECES: u64 = 8;

/// What one rank knows of its own call.
#[derive(Clone, Copy)]
pub struct Circumstances {
    /// It will do nothing but wait.
    pub blocks: bool,
    /// Its input is there now, in memory that it can touch.
    pub is_at_hand: bool,
    /// Bytes in its larger buffer, if the agent maps both.
    pub mapped_bytes: Option<usize>,
}

/// Whether what each rank sends fits in a slot. Every rank finds the same.
#[inline]
pub fn is_small(call: &Call, size: u32) -> bool {
    let count = match call.input_blocks.as_ref().or(call.output_blocks.as_ref()) {
        _ if call.kind.has_private_counts() => return false,
        Some(blocks) => blocks.iter().map(|block| block.count).max().unwrap_or(0),
        None => call.count,
    };
    let blocks = if call.divides_input() { size as usize - 1 } else { 1 };
    (count as usize * call.dtype.size()).next_multiple_of(8).saturating_mul(blocks) <= POSTED_BYTES
}

/// This rank's say. The ranks do the work only if all are for it.
#[inline]
pub fn wish(call: &Call, size: u32, own: Circumstances) -> Wish {
    let is_agent_faster =
        size <= FEW_RANKS && own.mapped_bytes.is_some_and(|bytes| bytes >= MAPPED_FROM_BYTES);
    match own.is_at_hand && (is_small(call, size) || (own.blocks && !is_agent_faster)) {
        true => Wish::Here,
        false => Wish::Agent,
    }
}

/// For a team of `size` on several nodes with cards: whether this rank is for combining the node's ranks first.
pub fn combines_first(call: &Call, size: u32, own: Circumstances) -> bool {
    let reducer = Reducer {
        dtype: call.dtype,
        op: call.op,
        ranks: size,
        wide: true,
        wire: Default::default(),
    };
    let is_large = call.count.saturating_mul(call.dtype.size() as u64) >= COMBINED_FROM_BYTES;
    call.kind == Kind::Allreduce
        && is_large
        && own.blocks
        && own.is_at_hand
        && reducer.input_is_partial()
}

/// Into how many pieces to cut an allreduce across nodes, so that the ranks' work on one overlaps the agents' on another.
/// Every rank must cut it alike, so this is only for calls in which all are known to block, as in MPI.
pub fn overlapping_pieces(call: &Call) -> u64 {
    let bytes = call.count.saturating_mul(call.dtype.size() as u64);
    if bytes >= PIECES_FROM_BYTES { PIECES } else { 1 }
}
