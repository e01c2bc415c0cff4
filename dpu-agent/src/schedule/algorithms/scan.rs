//! Scan and exscan: each rank gets the reduction of the ranks up to it, or before it. Along a chain, the
//! running total visits the ranks in order: n - 1 rounds, and S bytes on each link, which chunks fill
//! together. By doubling, each node first learns the total of all earlier nodes: log n rounds of S bytes.

use crate::schedule::builder::{Builder, Flow, Site, Value};
use crate::schedule::topology::NodeId;
use dpucoll_common::types::{Kind, Rank};
use dpucoll_reduce::Form;

/// The form in which the total of earlier ranks reaches this one. Rank 0's input travels as it is.
fn form_for(site: Site<'_>, rank: Rank) -> Form {
    if rank.0 == 1 && site.reducer.input_is_partial() { Form::Element } else { Form::Partial }
}

pub fn chain(builder: &mut Builder<'_, '_>) {
    let (site, topology) = (builder.site, builder.site.topology);
    let home = |rank: Option<u32>| {
        rank.filter(|rank| *rank < topology.size()).map(|rank| topology.node_of(Rank(rank)))
    };
    builder.flow(0, site.shared().count, |flow| {
        let mut results = Vec::new();
        // Where ranks are dealt round the nodes, the total comes back for each run of them.
        for run in site.local_ranks().chunk_by(|a, b| a.0 + 1 == b.0) {
            let earlier = home(run[0].0.checked_sub(1))
                .map(|node| flow.receive(node, form_for(site, run[0])));
            let after = Rank(run[run.len() - 1].0 + 1);
            let next = home(Some(after.0));
            let total = extend(flow, earlier, run, next.is_some(), &mut results);
            next.zip(total)
                .into_iter()
                .for_each(|(node, total)| flow.send(total, node, form_for(site, after)));
        }
        write(flow, results);
    });
}

pub fn doubling(builder: &mut Builder<'_, '_>) {
    let (site, topology) = (builder.site, builder.site.topology);
    if !topology.is_in_blocks() {
        return chain(builder);
    }
    builder.flow(0, site.shared().count, |flow| {
        let (node, nodes) = (site.node.0, topology.node_count());
        let own = (node + 1 < nodes).then(|| flow.reduce_locally(0, Form::Partial));
        let form_at = |node| form_for(site, topology.ranks_on(NodeId(node))[0]);
        let mut earlier: Option<Value> = None;
        for distance in topology.doublings() {
            if let Some(own) = own.filter(|_| node + distance < nodes) {
                let so_far =
                    earlier.map_or(own, |earlier| flow.reduce(vec![earlier, own], Form::Partial));
                flow.send(so_far, NodeId(node + distance), form_at(node + distance));
            }
            if let Some(from) = node.checked_sub(distance) {
                let theirs = flow.receive(NodeId(from), form_at(node));
                earlier =
                    Some(earlier.map_or(theirs, |earlier| {
                        flow.reduce(vec![theirs, earlier], Form::Partial)
                    }));
            }
        }
        let mut results = Vec::new();
        extend(flow, earlier, site.local_ranks(), false, &mut results);
        write(flow, results);
    });
}

/// Carries a total through consecutive local ranks, and notes each one's result.
fn extend(
    flow: &mut Flow<'_>,
    mut total: Option<Value>,
    ranks: &[Rank],
    is_passed_on: bool,
    results: &mut Vec<(Rank, Value)>,
) -> Option<Value> {
    let is_inclusive = flow.site.shared().kind == Kind::Scan;
    // Where a result can serve as a partial, one step makes both.
    let is_plain = flow.site.reducer.input_is_partial();
    let mut finished = total.filter(|_| form_for(flow.site, ranks[0]) == Form::Element);
    for (&rank, place) in ranks.iter().zip(1..) {
        let before = (total, finished);
        if is_inclusive || is_passed_on || place < ranks.len() {
            let (own, form) =
                (flow.partial_of(rank), if is_plain { Form::Element } else { Form::Partial });
            // As in every MPI, a first input is passed on as it is, where a logical op would make it 0 or 1.
            total = Some(total.map_or(own, |total| flow.reduce(vec![total, own], form)));
            finished = total.filter(|_| is_plain);
        }
        let (partial, result) = if is_inclusive { (total, finished) } else { before };
        let result = result.or_else(|| Some(flow.reduce(vec![partial?], Form::Element)));
        results.extend(result.map(|result| (rank, result)));
    }
    total
}

fn write(flow: &mut Flow<'_>, results: Vec<(Rank, Value)>) {
    results.into_iter().for_each(|(rank, result)| flow.write(result, [(rank, 0)]));
}
