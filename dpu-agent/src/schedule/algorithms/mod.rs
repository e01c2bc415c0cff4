//! The algorithms of each collective. In their costs, n is the number of nodes and S the message.

mod aggregator;
mod allgather;
mod alltoall;
mod batched_alltoall;
mod broadcast;
mod gather_scatter;
mod multi_level;
mod multi_level_blocks;
mod recursive_doubling;
mod reduce;
mod reduce_scatter;
mod reduce_scatter_allgather;
mod scan;
mod transfer;

pub use batched_alltoall::suits as suits_batching;

use super::builder::Builder;
use super::helpers::Helpers;
use super::routes::{Collect, Path, Spread};
use dpucoll_common::types::Kind;

#[derive(Clone, Copy)]
pub struct Algorithm {
    pub name: &'static str,
    pub describe: fn(&mut Builder<'_, '_>),
}

/// A collective's algorithms for few rounds and for few bytes. They may be the same.
pub struct Pair {
    pub latency: Algorithm,
    pub bandwidth: Algorithm,
}

fn named(name: &'static str, describe: fn(&mut Builder<'_, '_>)) -> Algorithm {
    Algorithm { name, describe }
}

/// The algorithm of a team that has helpers, for the collectives that gain from them.
pub fn with_helpers(helpers: &Helpers, kind: Kind, is_small: bool) -> Option<Algorithm> {
    use Kind::*;
    match (helpers, kind) {
        (Helpers::Aggregators(_), Allreduce | Reduce | Broadcast | Barrier) => {
            Some(named("aggregator", aggregator::describe))
        }
        // A small one costs the host less than two more crossings of PCIe would.
        (Helpers::Cards, Allreduce | Reduce) if !is_small => {
            at_scale(kind).map(|algorithm| named("cards", algorithm.describe))
        }
        _ => None,
    }
}

/// The algorithm of a team that has many nodes, or several racks.
pub fn at_scale(kind: Kind) -> Option<Algorithm> {
    let in_levels = |describe| named("multi-level", describe);
    Some(match kind {
        Kind::Allreduce => in_levels(multi_level::allreduce),
        Kind::Reduce => in_levels(multi_level::reduce),
        Kind::Broadcast => in_levels(multi_level::broadcast),
        Kind::ReduceScatter | Kind::ReduceScatterv => in_levels(multi_level_blocks::reduce_scatter),
        Kind::Allgather | Kind::Allgatherv => in_levels(multi_level_blocks::allgather),
        Kind::Alltoall => named("batched", batched_alltoall::describe),
        _ => return None,
    })
}

pub fn of(kind: Kind) -> Pair {
    let only = |algorithm| (algorithm, algorithm);
    let (latency, bandwidth) = match kind {
        Kind::Allreduce => (
            named("recursive-doubling", recursive_doubling::describe),
            named("reduce-scatter-allgather", reduce_scatter_allgather::describe),
        ),
        Kind::Allgather | Kind::Allgatherv => (
            named("bruck", |b| allgather::describe(b, Spread::Tree)),
            named("ring", |b| allgather::describe(b, Spread::Ring)),
        ),
        Kind::Alltoall => (
            named("bruck", |b| alltoall::describe(b, Path::Hops)),
            named("pairwise", |b| alltoall::describe(b, Path::Direct)),
        ),
        Kind::Alltoallv => only(named("pairwise", |b| alltoall::describe(b, Path::Direct))),
        Kind::Broadcast => (
            named("tree", |b| broadcast::describe(b, Spread::Tree)),
            named("ring", |b| broadcast::describe(b, Spread::Ring)),
        ),
        Kind::Gather | Kind::Scatter => (
            named("tree", |b| gather_scatter::describe(b, Path::Hops)),
            named("direct", |b| gather_scatter::describe(b, Path::Direct)),
        ),
        Kind::Gatherv | Kind::Scatterv => {
            only(named("direct", |b| gather_scatter::describe(b, Path::Direct)))
        }
        Kind::Reduce => (
            named("tree", reduce::tree),
            named("reduce-scatter-gather", reduce::scatter_then_gather),
        ),
        Kind::ReduceScatter | Kind::ReduceScatterv => (
            named("tree", |b| reduce_scatter::describe(b, Collect::Tree)),
            named("direct", |b| reduce_scatter::describe(b, Collect::Direct)),
        ),
        Kind::Scan | Kind::Exscan => {
            (named("doubling", scan::doubling), named("chain", scan::chain))
        }
        Kind::Send | Kind::Receive => only(named("direct", transfer::describe)),
        // The agreement that every operation waits for is already a barrier.
        _ => only(named("dissemination", |_| ())),
    };
    Pair { latency, bandwidth }
}
