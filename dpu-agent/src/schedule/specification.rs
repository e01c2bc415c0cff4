//! What each collective must give, for the checker.

use super::{NodeId, Topology};
use dpucoll_common::call::Call;
use dpucoll_common::types::{Kind, Rank};

/// The input elements that a value combines, in order, for a flow's first element.
pub type Terms = Vec<(Rank, u64)>;

/// What MPI defines that `rank` gets: runs of output, each with its count and its first terms.
pub fn specification(
    topology: &Topology,
    order: &[NodeId],
    calls: &[Call],
    rank: Rank,
) -> Vec<(u64, u64, Terms)> {
    let call = &calls[rank.index()];
    if call.kind == Kind::Receive {
        return vec![(0, call.count, vec![(Rank(0), 0)])];
    }
    let senders = call.senders(rank, topology.size());
    let term = |from: Rank| (from, calls[from.index()].sent_block(from, rank).offset);
    if !call.kind.reduces() {
        let run = |from: Rank| {
            let block = call.received_block(from);
            (block.offset, block.count, vec![term(from)])
        };
        let is_moved = |from: &Rank| !(call.keeps_own_block() && *from == rank);
        return senders.map(Rank).filter(is_moved).map(run).collect();
    }
    let terms: Terms = match call.kind.scans() {
        true => senders.map(Rank).map(term).collect(),
        false => {
            let by_node = order.iter().flat_map(|node| topology.ranks_on(*node)).copied();
            by_node.filter(|from| senders.contains(&from.0)).map(term).collect()
        }
    };
    if terms.is_empty() { vec![] } else { vec![(0, call.count, terms)] }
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
