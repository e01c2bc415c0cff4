//! Chooses an algorithm and a chunk size, from nothing but what every rank knows.

use super::algorithms::{self, Algorithm};
use super::builder::{Builder, Flow, Site};
use super::compression::compress;
use super::helpers::Helpers;
use super::levels::{CIRCLE, FEW_NODES};
use super::striping::{Striping, WINDOW_BYTES};
use super::topology::{NodeId, Topology};
pub use crate::wire::{Overrides, Tuning};
use dpucoll_common::call::{Block, Call};
use dpucoll_common::rounds::{Latency, Rounds};
use dpucoll_common::types::{Kind, Wire};
use dpucoll_common::{Error, Result, error};
use dpucoll_reduce::{Form, Reducer};
use std::str::FromStr;
use std::sync::Arc;

/// An operation that moves no more than this through a node may be sent without waiting for credit.
pub const EAGER_BYTES: u64 = 64 << 10;
/// A smaller one would gain nothing, and is often a loss or a count that its program wants exact.
const LEAST_COMPRESSED_BYTES: u64 = 4 << 10;
const MIN_CHUNK_BYTES: usize = 4 << 10;
/// Where a flow has two ends, this many chunks in flight keep a node's link busy.
const ENOUGH_CHUNKS: usize = 48;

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
    pub striping: Striping,
    rounds: Rounds,
}

/// Why an algorithm was chosen.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    Latency,
    Bandwidth,
    AtScale,
    Aggregators,
    Cards,
}

impl Family {
    /// Whether the sum of some nodes' partials is a partial again.
    fn combines_often(self, topology: &Topology) -> bool {
        self != Self::Bandwidth && (self != Self::Aggregators || topology.helper_count() > 1)
    }
}

impl Tuning {
    pub const DEFAULT_CHUNK_BYTES: usize = 256 << 10;
    pub const CHUNK_BYTES: std::ops::RangeInclusive<usize> = MIN_CHUNK_BYTES..=4 << 20;

    /// Those of the agreement.
    pub fn rounds(&self, topology: &Topology) -> Rounds {
        Rounds::new(topology.node_count(), self.latency)
    }

    pub fn choose(&self, topology: &Topology, call: &Call) -> Choice {
        let (dtype, op, kind) = (call.dtype, call.op, call.kind);
        let mut reducer =
            Reducer { dtype, op, ranks: topology.size(), wide: true, wire: Wire::Exact };
        let form = if kind.reduces() { Form::Partial } else { Form::Element };
        let bytes = volume(topology, call).saturating_mul(reducer.width(form) as u64);
        let (algorithm, family) = self.algorithm(topology, call, bytes);
        let (eager, is_alone) = (bytes <= EAGER_BYTES, topology.node_count() == 1);
        reducer.wide = kind.scans() || family.combines_often(topology);
        reducer.wire =
            if is_alone || bytes < LEAST_COMPRESSED_BYTES { Wire::Exact } else { call.wire };
        let widest = reducer.width(form);
        let shards =
            if eager || is_alone || family == Family::Aggregators { 0 } else { self.shards };
        let is_in_levels = matches!(family, Family::AtScale | Family::Cards);
        let chunks = bytes / self.chunk_bytes as u64;
        // What is compressed is rounded each time that it is sent, so its rounds must not depend on a measurement.
        let is_exact = reducer.wire == Wire::Exact;
        let latency = if is_exact { self.latency.for_bytes(bytes) } else { Latency(0) };
        Choice {
            rounds: Rounds::new(topology.node_count(), latency),
            algorithm,
            name: if is_alone { "single-pass" } else { algorithm.name },
            reducer,
            widest,
            chunk: (self.chunk_bytes_for(breadth(topology, kind, family), bytes) / widest) as u64,
            eager,
            bytes,
            uses_helpers: matches!(family, Family::Aggregators | Family::Cards),
            striping: Striping::new(topology, kind, chunks, shards, is_in_levels),
        }
    }

    fn algorithm(&self, topology: &Topology, call: &Call, bytes: u64) -> (Algorithm, Family) {
        let (kind, is_small) = (call.kind, bytes <= EAGER_BYTES);
        let (pair, forced) = (algorithms::of(kind), self.overrides.0.get(&kind));
        let helped = algorithms::with_helpers(topology.helpers(), kind, is_small);
        if let Some(algorithm) = helped.filter(|_| forced.is_none() && topology.node_count() > 1) {
            let has_cards = matches!(topology.helpers(), Helpers::Cards);
            return (algorithm, if has_cards { Family::Cards } else { Family::Aggregators });
        }
        let chunk = self.chunk_bytes_for(ENOUGH_CHUNKS, bytes) / call.dtype.size();
        if let Some(algorithm) = algorithms::at_scale(kind)
            && forced.map_or(needs_scale(topology, call, is_small), |name| name == algorithm.name)
            && (kind != Kind::Alltoall || algorithms::suits_batching(topology, call, chunk as u64))
        {
            return (algorithm, Family::AtScale);
        }
        let for_latency = match forced {
            // A swap in place cannot be relayed.
            _ if kind == Kind::Alltoall && call.in_place => false,
            Some(name) => name == pair.latency.name,
            None => is_small || (kind == Kind::Broadcast && !self.fills_ring(topology, bytes)),
        };
        if for_latency {
            (pair.latency, Family::Latency)
        } else {
            (pair.bandwidth, Family::Bandwidth)
        }
    }

    /// Several chunks of every flow that must move at once have to fit in the window.
    fn chunk_bytes_for(&self, breadth: usize, bytes: u64) -> usize {
        let fitting = (WINDOW_BYTES / 4 / breadth).max(MIN_CHUNK_BYTES);
        match bytes <= EAGER_BYTES {
            true => EAGER_BYTES as usize,
            false => self.chunk_bytes.min(1 << fitting.ilog2()),
        }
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
fn breadth(topology: &Topology, kind: Kind, family: Family) -> usize {
    let (nodes, size, widest) =
        (topology.node_count() as usize, topology.size() as usize, topology.widest());
    if let (Family::Aggregators, Helpers::Aggregators(tree)) = (family, topology.helpers()) {
        return widest.max(tree.most_children()) + 2;
    }
    let is_in_levels = matches!(family, Family::AtScale | Family::Cards);
    match kind {
        _ if is_in_levels && kind.reduces() => CIRCLE as usize * (widest + 3),
        _ if is_in_levels => ENOUGH_CHUNKS,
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
        topology: &'a Topology,
        node: NodeId,
        calls: &'a [Call],
        only: Option<u64>,
        consume: &mut dyn FnMut(Flow<'a>),
    ) {
        let uses_cards = self.uses_helpers && matches!(topology.helpers(), Helpers::Cards);
        let Self { reducer, chunk, eager: is_small, rounds, .. } = *self;
        let site = Site { topology, node, calls, reducer, chunk, uses_cards, is_small, rounds };
        if self.uses_helpers || !topology.is_helper(node) {
            let consume = &mut |flow| {
                consume(if reducer.wire == Wire::Exact { flow } else { compress(flow) })
            };
            (self.algorithm.describe)(&mut Builder { site, only, consume });
        }
    }
}
