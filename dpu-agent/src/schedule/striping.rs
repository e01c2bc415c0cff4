//! How an operation's chunks are dealt to shards. Every node deals alike.

use super::topology::Topology;
use dpucoll_common::types::Kind;

/// How much one operation may have in flight on one node, for each level.
pub const WINDOW_BYTES: usize = 12 << 20;
/// In flight, for one operation or one stripe of it.
pub const MOST_CHUNKS: usize = 1024;
/// At least. Fewer would not repay the hand-over to another thread.
const CHUNKS_IN_A_STRIPE: u64 = 4;

#[derive(Clone, Copy)]
pub struct Striping {
    /// With none, the main thread runs the operation.
    pub stripes: u8,
    /// How much each stripe may have in flight.
    pub window_bytes: usize,
    /// In which each node has one heavy flow. `None` where flows' ids follow no such pattern.
    flows_in_a_round: Option<u32>,
}

impl Striping {
    /// `chunks` is about how many pass through the busiest node.
    pub fn new(
        topology: &Topology,
        kind: Kind,
        chunks: u64,
        shards: u8,
        is_in_levels: bool,
    ) -> Self {
        let is_per_rank =
            kind.reduces() || matches!(kind, Kind::Broadcast | Kind::Allgather | Kind::Allgatherv);
        let passes = if is_per_rank { topology.widest().min(16) as u64 } else { 1 };
        // No node knows the size of these.
        let most = if kind.has_private_counts() { shards.min(1) } else { shards };
        let stripes = (chunks.saturating_mul(passes) / CHUNKS_IN_A_STRIPE).min(most.into()) as u8;
        let (levels, round) = match is_in_levels {
            true => (topology.levels().count(), topology.levels().round_of_turns()),
            false => (1, 1),
        };
        Self {
            stripes,
            // A chunk's way is longer by each level, and a top holder's chunk alone can fill a small window.
            window_bytes: WINDOW_BYTES * levels / usize::from(stripes).clamp(1, 4),
            flows_in_a_round: if kind == Kind::Alltoall {
                is_in_levels.then_some(1)
            } else {
                Some(round)
            },
        }
    }

    /// From one of a stripe's chunks in a flow to its next.
    pub fn step(&self) -> u64 {
        self.stripes.max(1).into()
    }

    /// So that each stripe gets its part of every node's heavy flows, though each flow be one chunk.
    pub fn first_chunk(&self, flow: u64, stripe: u8) -> u64 {
        let mix = |bits: u64, odd: u64| bits.wrapping_mul(odd) >> 32;
        let phase = match self.flows_in_a_round {
            Some(flows) => flow / u64::from(flows),
            None => mix(mix(flow, 0x9e37_79b9_7f4a_7c15), 0xbf58_476d_1ce4_e5b9),
        };
        (phase + u64::from(stripe)) % self.step()
    }

    pub fn is_in(&self, stripe: u8, flow: u64, chunk: u64) -> bool {
        self.stripes <= 1 || chunk % self.step() == self.first_chunk(flow, stripe)
    }
}
