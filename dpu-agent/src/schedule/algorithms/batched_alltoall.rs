//! Alltoall of small blocks for large teams. All that one node has for another is a *parcel*, and travels whole.
//!
//! Where parcels are small too, a distance is written as a + r b, with r = √n. A node sends the node a places on all
//! its parcels with that a, and that node sends on together all that it then holds with the same b. Two rounds, 2 S
//! bytes, and 2 √n messages. Each flow is a tile of that grid, which bounds its memory.

use crate::schedule::builder::{Builder, Flow, Piece};
use crate::schedule::topology::{NodeId, Topology};
use dpucoll_common::call::Call;
use std::ops::Range;

/// In a tile.
const CHUNKS: u64 = 8;

/// The largest parcel, in elements.
fn parcel(topology: &Topology, call: &Call) -> u64 {
    call.count.saturating_mul(topology.widest().pow(2) as u64)
}

/// A swap in place cannot be relayed, and larger blocks gain less than their copies cost.
pub fn suits(topology: &Topology, call: &Call, chunk: u64) -> bool {
    !call.in_place && call.count <= chunk / 4 && parcel(topology, call) <= CHUNKS * chunk
}

pub fn describe(builder: &mut Builder<'_, '_>) {
    let (site, nodes) = (builder.site, builder.site.topology.node_count());
    let parcel = parcel(site.topology, site.shared()).max(1);
    let fitting = (CHUNKS * site.chunk / parcel).clamp(1, nodes.into()) as u32;
    let (radix, side) = match parcel <= site.chunk / 8 {
        true => ((nodes - 1).isqrt() + 1, (fitting - 1).isqrt() + 1),
        false => (nodes, fitting.min(CHUNKS as u32)),
    };
    let tiles = |end: u32| (0..end).step_by(side as usize).map(move |at| at..end.min(at + side));
    let grid = tiles(nodes.div_ceil(radix)).flat_map(|b| tiles(radix).map(move |a| (a, b.clone())));
    for (id, (near, far)) in (0..).zip(grid) {
        builder.batch(id, site.shared().count, |flow| exchange(flow, radix, near, far));
    }
}

fn exchange(flow: &mut Flow<'_>, radix: u32, near: Range<u32>, far: Range<u32>) {
    let (site, topology, count) = (flow.site, flow.site.topology, flow.count);
    let (node, exists) = (site.node, |a: u32, b: u32| a + radix * b < topology.node_count());
    let ranks = |node| topology.ranks_on(node).len() as u64;
    let length = |from, to| ranks(from) * ranks(to) * count;

    // By b, the parcels that this node holds after the first round.
    let mut held = vec![Vec::new(); far.len()];
    for a in near.clone().filter(|a| exists(*a, far.start)) {
        let steps = far.clone().filter(|b| exists(a, *b));
        let mut blocks = Vec::new();
        for to in steps.clone().map(|b| topology.after(node, a + radix * b)) {
            read_parcel(flow, to, &mut blocks);
        }
        let from = topology.before(node, a);
        let lengths = steps.map(|b| length(from, topology.after(node, radix * b)));
        let parcels = flow.shift(blocks, a, lengths.clone().sum());
        held.iter_mut().zip(parcels.cut(lengths)).for_each(|(held, parcel)| held.push(parcel));
    }

    let mut places = Vec::new();
    for (b, parcels) in far.zip(held).filter(|(_, parcels)| !parcels.is_empty()) {
        let steps = near.clone().filter(|a| exists(*a, b));
        let sources = steps.map(|a| topology.before(node, a + radix * b));
        let total = sources.clone().map(|from| length(from, node)).sum();
        let mut blocks = flow.shift(parcels, radix * b, total).cut(std::iter::repeat(count));
        for sender in sources.flat_map(|from| topology.ranks_on(from)) {
            for ((receiver, call), block) in
                site.local_ranks().iter().zip(site.calls).zip(&mut blocks)
            {
                places.push((block, *receiver, call.output_block(*sender).offset));
            }
        }
    }
    flow.write_pieces(places);
}

/// Sender by sender, and for each, receiver by receiver.
fn read_parcel(flow: &mut Flow<'_>, to: NodeId, blocks: &mut Vec<Piece>) {
    let site = flow.site;
    for (sender, call) in site.local_ranks().iter().zip(site.calls) {
        for run in site.topology.ranks_on(to).chunk_by(|a, b| a.0 + 1 == b.0) {
            let (offset, count) = (call.input_block(run[0]).offset, run.len() as u64 * call.count);
            blocks.push(Piece::of(flow.read_run(*sender, offset, count), 0, count));
        }
    }
}
