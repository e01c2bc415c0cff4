//! Allgather: each rank's block spreads from its node to all others, and is written to every rank
//! there. Each node receives (n - 1) / n of the result, round a ring in n - 1 rounds, or down a tree
//! from each node (Bruck's pattern) in log n.

use crate::schedule::builder::Builder;
use crate::schedule::routes::Spread;
use dpucoll_common::types::Rank;

pub fn describe(builder: &mut Builder<'_, '_>, how: Spread) {
    let (site, topology) = (builder.site, builder.site.topology);
    for home in topology.nodes() {
        for (&source, local) in topology.ranks_on(home).iter().zip(0u64..) {
            let id = local * u64::from(topology.node_count()) + u64::from(home.0);
            builder.flow(id, site.shared().output_block(source).count, |flow| {
                let resident = site.call(source).filter(|call| call.in_place);
                let offset = resident.map_or(0, |call| call.output_block(source).offset);
                let block = flow.spread(how, home, |flow| flow.read(source, offset));
                let lacks_it = |(rank, _): &(&Rank, _)| **rank != source || resident.is_none();
                let receivers = site.local_ranks().iter().zip(site.calls).filter(lacks_it);
                flow.write(
                    block,
                    receivers.map(|(rank, call)| (*rank, call.output_block(source).offset)),
                );
            });
        }
    }
}
