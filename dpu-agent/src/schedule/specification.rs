//! What each collective must give, for the checker.

use super::{NodeId, Topology};
use dpucoll_common::call::Call;
use dpucoll_common::types::{Kind, Rank};

/// The input elements that a value combines, in order, for a flow's first element.
pub type Terms = Vec<(Rank, u64)>;

/// What MPI defines that `rank` gets: runs of output, each with its count and its first terms.
pub fn specification(
    (topology, order): (&Topology, &[NodeId]),
    calls: &[Call],
    rank: Rank,
) -> Vec<(u64, u64, Terms)> {
    let call = &calls[rank.index()];
    let (root, count, is_root) = (call.root, call.count, rank == call.root);
    let everyone = |offset| {
        order.iter().flat_map(|node| topology.ranks_on(*node)).map(|from| (*from, offset)).collect()
    };
    let below = |end| (0..end).map(|from| (Rank(from), 0)).collect();
    let from_each = |source: &dyn Fn(Rank, &Call) -> u64| {
        let run = |from: Rank| {
            let block = call.output_block(from);
            (block.offset, block.count, vec![(from, source(from, &calls[from.index()]))])
        };
        topology.ranks().filter(|from| !(call.in_place && *from == rank)).map(run).collect()
    };
    match call.kind {
        Kind::Broadcast | Kind::Scatter | Kind::Scatterv if is_root && call.in_place => vec![],
        Kind::Allreduce => vec![(0, count, everyone(0))],
        Kind::Scan => vec![(0, count, below(rank.0 + 1))],
        Kind::Exscan if rank.0 > 0 => vec![(0, count, below(rank.0))],
        Kind::Reduce if is_root => vec![(0, count, everyone(0))],
        Kind::ReduceScatter | Kind::ReduceScatterv => {
            vec![(0, count, everyone(call.input_block(rank).offset))]
        }
        Kind::Broadcast => vec![(0, count, vec![(root, 0)])],
        Kind::Scatter | Kind::Scatterv => {
            vec![(0, count, vec![(root, calls[root.index()].input_block(rank).offset)])]
        }
        Kind::Gather | Kind::Gatherv if is_root => from_each(&|_, _| 0),
        Kind::Allgather | Kind::Allgatherv => from_each(&|from, theirs| {
            if theirs.in_place { theirs.output_block(from).offset } else { 0 }
        }),
        Kind::Alltoall | Kind::Alltoallv => from_each(&|_, theirs| theirs.input_block(rank).offset),
        Kind::Receive => vec![(0, count, vec![(Rank(0), 0)])],
        _ => vec![],
    }
}

/// Joins runs that continue each other, so that two divisions of one result compare equal.
pub fn joined(mut runs: Vec<(u64, u64, Terms)>) -> Vec<(u64, u64, Terms)> {
    runs.retain(|(_, count, _)| *count > 0);
    runs.sort();
    runs.dedup_by(|(offset, count, terms), (start, length, first)| {
        let continues = *start + *length == *offset
            && first.iter().map(|(rank, at)| (*rank, at + *length)).eq(terms.iter().copied());
        *length += if continues { *count } else { 0 };
        continues
    });
    runs
}
