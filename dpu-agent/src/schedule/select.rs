//! Chooses an algorithm and a chunk size, from nothing but what every rank knows.

use super::algorithms::{self, Algorithm};
use super::builder::{Builder, Flow, Site};
use super::helpers::Helpers;
use super::levels::{CIRCLE, FEW_NODES};
use super::topology::{NodeId, Topology};
pub use crate::wire::{Overrides, Tuning};
use dpucoll_common::call::{Block, Call};
use dpucoll_common::types::Kind;
use dpucoll_common::{Error, Result, error};
use dpucoll_reduce::{Form, Reducer};
use std::str::FromStr;
use std::sync::Arc;

/// An operation that moves no more than this through a node may be sent without waiting for credit.
pub const EAGER_BYTES: u64 = 64 << 10;
/// How much one operation may have in flight on one node, for each level.
const WINDOW_BYTES: usize = 12 << 20;
/// In flight, for one operation or one stripe of it.
pub const MOST_CHUNKS: usize = 1024;
const MIN_CHUNK_BYTES: usize = 4 << 10;
/// Where a flow has two ends, this many chunks in flight keep a node's link busy.
const ENOUGH_CHUNKS: usize = 48;
/// At least. Fewer would not repay the hand-over to another thread.
const CHUNKS_IN_A_STRIPE: u64 = 4;

impl FromStr for Overrides {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |entry: &str| {
            let malformed =
                || error!(InvalidArgument, "expected collective=algorithm, found {entry:?}");
            let (kind, name) = entry.split_once('=').ok_or_else(malformed)?;
            let (kind, name) = (kind.trim(), name.trim());
            let kind = kind
                .parse()
                .map_err(|_| error!(InvalidArgument, "there is no collective {kind:?}"))?;
            let pair = algorithms::of(kind);
            let mut known = vec![pair.latency.name, pair.bandwidth.name];
            known.dedup();
            known.extend(algorithms::at_scale(kind).map(|algorithm| algorithm.name));
            match known.contains(&name) {
                true => Ok((kind, name.to_owned())),
                false => Err(error!(
                    InvalidArgument,
                    "{kind} has no algorithm {name:?}; use {}",
                    known.join(" or ")
                )),
            }
        };
        text.split(',')
            .filter(|entry| !entry.trim().is_empty())
            .map(parse)
            .collect::<Result<_>>()
            .map(Self)
    }
}

#[derive(Clone, Copy)]
pub struct Choice {
    algorithm: Algorithm,
    /// The name that users see.
    pub name: &'static str,
    pub reducer: Reducer,
    /// Bytes in the widest value.
    pub widest: usize,
    /// Elements in a chunk.
    pub chunk: u64,
    /// Every flow is one small chunk, which may travel beside the agreement.
    pub eager: bool,
    /// About how much passes through the busiest node.
    pub bytes: u64,
    pub uses_helpers: bool,
    /// How many shards it is divided among. With none, the main thread runs it.
    pub stripes: u8,
    /// In which each node has one heavy flow. `None` where flows' ids follow no such pattern.
    pub flows_in_a_round: Option<u32>,
    /// How much each stripe may have in flight.
    pub window_bytes: usize,
}

impl Tuning {
    pub const DEFAULT_CHUNK_BYTES: usize = 256 << 10;
    pub const CHUNK_BYTES: std::ops::RangeInclusive<usize> = MIN_CHUNK_BYTES..=4 << 20;

    pub fn choose(&self, topology: &Topology, call: &Call) -> Choice {
        let pair = algorithms::of(call.kind);
        let mut reducer =
            Reducer { dtype: call.dtype, op: call.op, ranks: topology.size(), wide: true };
        let width = |reducer: &Reducer| {
            reducer.width(if call.kind.reduces() { Form::Partial } else { Form::Element })
        };
        let volume = volume(topology, call).saturating_mul(width(&reducer) as u64);
        let eager = volume <= EAGER_BYTES;
        let forced = self.overrides.0.get(&call.kind);
        let for_latency = match forced {
            Some(name) => name == pair.latency.name,
            None if call.kind == Kind::Broadcast => eager || !self.fills_ring(topology, volume),
            None => eager,
        };
        // A swap in place cannot be relayed.
        let for_latency = for_latency && !(call.kind == Kind::Alltoall && call.in_place);
        let helped = algorithms::with_helpers(topology.helpers(), call.kind, eager)
            .filter(|_| forced.is_none() && topology.node_count() > 1);
        // Several chunks of every flow that must move at once have to fit in the window.
        let chunk_bytes = |breadth: usize| match eager {
            true => EAGER_BYTES as usize,
            false => {
                let fitting = (WINDOW_BYTES / 4 / breadth).max(MIN_CHUNK_BYTES);
                self.chunk_bytes.min(1 << fitting.ilog2())
            }
        };
        let level_chunk_bytes = match call.kind.reduces() {
            true => chunk_bytes(CIRCLE as usize * (topology.widest() + 3)),
            false => chunk_bytes(ENOUGH_CHUNKS),
        };
        let at_scale = algorithms::at_scale(call.kind).filter(|algorithm| {
            let chunk = (level_chunk_bytes / width(&reducer)) as u64;
            forced.map_or_else(|| needs_scale(topology, call, eager), |name| name == algorithm.name)
                && (call.kind != Kind::Alltoall
                    || algorithms::suits_batching(topology, call, chunk))
        });

        let (algorithm, chunk_bytes, combines_often) = match (helped, at_scale, topology.helpers())
        {
            (Some(algorithm), _, Helpers::Aggregators(tree)) => {
                let breadth = topology.widest().max(tree.most_children()) + 2;
                (algorithm, chunk_bytes(breadth), tree.count() > 1)
            }
            (Some(algorithm), ..) | (_, Some(algorithm), _) => (algorithm, level_chunk_bytes, true),
            (None, None, _) => {
                let algorithm = if for_latency { pair.latency } else { pair.bandwidth };
                (algorithm, chunk_bytes(breadth(topology, call.kind)), for_latency)
            }
        };
        reducer.wide = combines_often || call.kind.scans();
        let widest = width(&reducer);
        let is_aggregated =
            helped.is_some() && matches!(topology.helpers(), Helpers::Aggregators(_));
        let stays = eager || topology.node_count() == 1 || is_aggregated;
        let stripes = if stays { 0 } else { self.stripes(topology, call.kind, volume) };
        // A chunk's way is longer by each level, and a top holder's chunk alone can fill a small window.
        let is_in_levels = !is_aggregated && helped.or(at_scale).is_some();
        let levels = if is_in_levels { topology.levels().count() } else { 1 };
        Choice {
            stripes,
            flows_in_a_round: match call.kind {
                Kind::Alltoall => is_in_levels.then_some(1),
                _ => Some(if is_in_levels { topology.levels().round_of_turns() } else { 1 }),
            },
            window_bytes: WINDOW_BYTES * levels / usize::from(stripes).clamp(1, 4),
            algorithm,
            name: if topology.node_count() == 1 { "single-pass" } else { algorithm.name },
            reducer,
            widest,
            chunk: (chunk_bytes / widest) as u64,
            eager,
            bytes: volume,
            uses_helpers: helped.is_some(),
        }
    }

    fn stripes(&self, topology: &Topology, kind: Kind, volume: u64) -> u8 {
        // Each local rank adds a pass over these.
        let is_whole =
            kind.reduces() || matches!(kind, Kind::Broadcast | Kind::Allgather | Kind::Allgatherv);
        let bytes =
            volume.saturating_mul(if is_whole { topology.widest().min(16) as u64 } else { 1 });
        // No node knows the size of these.
        let most = if kind.has_private_counts() { self.shards.min(1) } else { self.shards };
        (bytes / (CHUNKS_IN_A_STRIPE * self.chunk_bytes as u64)).min(most.into()) as u8
    }

    /// Whether a message has enough chunks for a ring's pipeline to beat a tree's repeated sends.
    fn fills_ring(&self, topology: &Topology, bytes: u64) -> bool {
        let chunks = bytes.div_ceil(self.chunk_bytes as u64);
        chunks.saturating_add(topology.node_count().into())
            <= chunks.saturating_mul(topology.doublings().count() as u64) + 2
    }
}

fn needs_scale(topology: &Topology, call: &Call, is_small: bool) -> bool {
    let is_large = topology.node_count() > FEW_NODES;
    let crosses_racks = !is_small && topology.levels().has_racks();
    match call.kind {
        // A small one is a single flow of log n rounds already.
        Kind::Allreduce | Kind::Reduce | Kind::Broadcast => {
            crosses_racks || (is_large && !is_small)
        }
        Kind::Alltoall => is_large,
        _ => crosses_racks || is_large,
    }
}

/// About how many elements pass through the busiest node.
fn volume(topology: &Topology, call: &Call) -> u64 {
    let size = u64::from(topology.size());
    let total = |blocks: &Option<Arc<[Block]>>| {
        blocks.iter().flat_map(|blocks| blocks.iter()).map(|block| block.count).sum()
    };
    match call.kind {
        kind if kind.has_private_counts() => u64::MAX,
        Kind::Allgatherv => total(&call.output_blocks),
        Kind::ReduceScatterv => total(&call.input_blocks),
        Kind::Allgather | Kind::Gather | Kind::Scatter | Kind::ReduceScatter => {
            call.count.saturating_mul(size)
        }
        Kind::Alltoall => call.count.saturating_mul(size * topology.widest() as u64),
        _ => call.count,
    }
}

/// About how many chunks a node holds when every link is busy with one.
fn breadth(topology: &Topology, kind: Kind) -> usize {
    let (nodes, size, widest) =
        (topology.node_count() as usize, topology.size() as usize, topology.widest());
    match kind {
        Kind::Scan | Kind::Exscan => 4 * widest + 2 * topology.doublings().count(),
        _ if nodes == 1 && kind.reduces() => widest + 1,
        _ if nodes == 1 => 2,
        Kind::Allreduce | Kind::Reduce => nodes * (widest + 3),
        Kind::ReduceScatter | Kind::ReduceScatterv => size * (widest + 2),
        Kind::Alltoall | Kind::Alltoallv => (2 * size * widest).min(ENOUGH_CHUNKS),
        Kind::Send | Kind::Receive | Kind::Broadcast => nodes.min(ENOUGH_CHUNKS),
        Kind::Allgather | Kind::Allgatherv => size,
        _ => size.min(ENOUGH_CHUNKS),
    }
}

impl Choice {
    /// Describes one node's flows, or `only` one of them, given its ranks' calls in rank order.
    pub(super) fn describe<'a>(
        &self,
        (topology, node): (&'a Topology, NodeId),
        calls: &'a [Call],
        only: Option<u64>,
        consume: &mut dyn FnMut(Flow<'a>),
    ) {
        let uses_cards = self.uses_helpers && matches!(topology.helpers(), Helpers::Cards);
        let Self { reducer, chunk, .. } = *self;
        let site = Site { topology, node, calls, reducer, chunk, uses_cards };
        if self.uses_helpers || !topology.is_helper(node) {
            (self.algorithm.describe)(&mut Builder { site, only, consume });
        }
    }
}
