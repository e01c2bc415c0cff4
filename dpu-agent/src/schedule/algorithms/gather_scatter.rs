//! Gather and scatter: one block moves between the root and each rank. The root's link carries
//! (n - 1) / n of the whole either way: directly over n - 1 connections, or in hops over log n.

use crate::schedule::builder::Builder;
use crate::schedule::routes::Path;
use dpucoll_common::call::Block;
use dpucoll_common::types::Kind;

pub fn describe(builder: &mut Builder<'_, '_>, path: Path) {
    let (site, topology) = (builder.site, builder.site.topology);
    let root = site.shared().root;
    let gathers = matches!(site.shared().kind, Kind::Gather | Kind::Gatherv);
    let root_call = site.call(root);
    let stays_put = |rank| rank == root && root_call.is_some_and(|call| call.in_place);
    for rank in topology.ranks().filter(|rank| !stays_put(*rank)) {
        let at_root = match root_call {
            Some(call) if gathers => call.output_block(rank),
            Some(call) => call.input_block(rank),
            None => Block { offset: 0, count: site.call(rank).unwrap_or(site.shared()).count },
        };
        let [(sender, source), (receiver, target)] = match gathers {
            true => [(rank, 0), (root, at_root.offset)],
            false => [(root, at_root.offset), (rank, 0)],
        };
        builder.flow(rank.0.into(), at_root.count, |flow| {
            let ends = [topology.node_of(sender), topology.node_of(receiver)];
            if let Some(block) = flow.carry(path, ends, |flow| flow.read(sender, source)) {
                flow.write(block, [(receiver, target)]);
            }
        });
    }
}
