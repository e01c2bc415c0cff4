//! Alltoall: a block goes from every rank to every rank. Pairwise, it takes one round and n - 1
//! connections. In hops (Bruck's pattern), it takes log n of each and sends each block (log n) / 2
//! times. In place, each pair of ranks swaps directly, so that neither block is lost.

use crate::schedule::builder::{Builder, Flow, Site, Value};
use crate::schedule::routes::Path;
use crate::schedule::topology::NodeId;
use dpucoll_common::types::Rank;

pub fn describe(builder: &mut Builder<'_, '_>, path: Path) {
    let (site, topology) = (builder.site, builder.site.topology);
    let in_place = site.shared().in_place;
    let path = if in_place { Path::Direct } else { path };
    let size = u64::from(topology.size());
    for distance in 0..topology.node_count() {
        for covered in stops(path, distance) {
            let from = topology.before(site.node, covered);
            let ends = [from, topology.after(from, distance)];
            for &sender in topology.ranks_on(ends[0]) {
                for &receiver in
                    topology.ranks_on(ends[1]).iter().filter(|other| !in_place || sender < **other)
                {
                    let id = (u64::from(distance) * size + u64::from(sender.0)) * size
                        + u64::from(receiver.0);
                    builder.flow(id, count(site, sender, receiver), |flow| match in_place {
                        true => swap(flow, [sender, receiver]),
                        false => deliver(flow, path, ends, [sender, receiver]),
                    });
                }
            }
        }
    }
}

/// How far along its way a block is at each node that it visits.
fn stops(path: Path, distance: u32) -> Vec<u32> {
    let mut stops = match path {
        Path::Direct => vec![0, distance],
        Path::Hops => (0..u32::BITS).map(|bits| distance % (1 << bits)).collect(),
    };
    stops.dedup();
    stops
}

fn count(site: Site<'_>, sender: Rank, receiver: Rank) -> u64 {
    match (site.call(sender), site.call(receiver)) {
        (Some(call), _) => call.input_block(receiver).count,
        (_, Some(call)) => call.output_block(sender).count,
        _ => site.shared().count,
    }
}

fn read(flow: &mut Flow<'_>, sender: Rank, receiver: Rank) -> Value {
    let offset = flow.site.call(sender).map_or(0, |call| call.input_block(receiver).offset);
    flow.read(sender, offset)
}

fn write(flow: &mut Flow<'_>, block: Option<Value>, [sender, receiver]: [Rank; 2]) {
    if let (Some(block), Some(call)) = (block, flow.site.call(receiver)) {
        flow.write(block, [(receiver, call.output_block(sender).offset)]);
    }
}

fn deliver(flow: &mut Flow<'_>, path: Path, ends: [NodeId; 2], [sender, receiver]: [Rank; 2]) {
    let block = flow.carry(path, ends, |flow| read(flow, sender, receiver));
    write(flow, block, [sender, receiver]);
}

fn swap(flow: &mut Flow<'_>, [a, b]: [Rank; 2]) {
    let blocks = [[a, b], [b, a]].map(|[sender, receiver]| {
        let ends = [sender, receiver].map(|rank| flow.site.topology.node_of(rank));
        (flow.carry(Path::Direct, ends, |flow| read(flow, sender, receiver)), [sender, receiver])
    });
    blocks.into_iter().for_each(|(block, pair)| write(flow, block, pair));
}
