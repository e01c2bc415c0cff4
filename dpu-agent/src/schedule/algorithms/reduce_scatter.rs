//! Reduce-scatter: each rank's block is reduced onto its node. Each node sends (n - 1) / n of the
//! input: straight to the owners in one round, or up a tree for each block in log n.

use crate::schedule::builder::Builder;
use crate::schedule::routes::Collect;

pub fn describe(builder: &mut Builder<'_, '_>, how: Collect) {
    let site = builder.site;
    for rank in site.topology.ranks() {
        let block = site.shared().input_block(rank);
        builder.flow(rank.0.into(), block.count, |flow| {
            if let Some(result) = flow.collect(how, site.topology.node_of(rank), block.offset) {
                // In place, the result moves to the front, onto the blocks of lower ranks.
                flow.overwrites_input =
                    block.offset > 0 && site.call(rank).is_some_and(|call| call.in_place);
                flow.write(result, [(rank, 0)]);
            }
        });
    }
}
