//! Reduce: up a tree in log n rounds, in which the root receives S log n; or in two rounds, in which
//! the other nodes each reduce a share and pass it to the root, so that no node receives over S.

use crate::schedule::builder::Builder;
use crate::schedule::routes::{Collect, share};
use dpucoll_reduce::Form;

pub fn tree(builder: &mut Builder<'_, '_>) {
    let site = builder.site;
    builder.flow(0, site.shared().count, |flow| {
        if let Some(result) = flow.collect(Collect::Tree, site.root_node(), 0) {
            flow.write(result, [(site.shared().root, 0)]);
        }
    });
}

pub fn scatter_then_gather(builder: &mut Builder<'_, '_>) {
    let (site, topology) = (builder.site, builder.site.topology);
    let (root, root_node) = (site.shared().root, site.root_node());
    // With one other node or none, the root may as well do the work itself.
    let distances = if topology.node_count() > 2 { 1..topology.node_count() } else { 0..1 };
    for (distance, index) in distances.clone().zip(0..) {
        let owner = topology.after(root_node, distance);
        let block = share(site.shared().count, distances.len() as u32, index);
        builder.flow(index.into(), block.count, |flow| {
            match (flow.collect(Collect::Direct, owner, block.offset), site.node == root_node) {
                (Some(result), true) => flow.write(result, [(root, block.offset)]),
                (Some(result), false) => flow.send(result, root_node, Form::Element),
                (None, true) => {
                    let result = flow.receive(owner, Form::Element);
                    flow.write(result, [(root, block.offset)]);
                }
                (None, false) => {}
            }
        });
    }
}
