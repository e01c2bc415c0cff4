//! Bandwidth-optimal allreduce: each node owns 1/n of the message, reduces everyone's share of it,
//! and sends the result back. Two rounds, and each node sends 2 S (n - 1) / n.
//!
//! Shares go straight to their owner, not round a ring, so that operands combine in order and
//! 16-bit floats are rounded only twice. On one node this is a single pass over the buffers.

use crate::schedule::builder::Builder;
use crate::schedule::routes::{Collect, share};
use dpucoll_reduce::Form;

pub fn describe(builder: &mut Builder<'_, '_>) {
    let site = builder.site;
    for owner in site.topology.nodes() {
        let block = share(site.shared().count, site.topology.node_count(), owner.0);
        builder.flow(owner.0.into(), block.count, |flow| {
            let Some(result) = flow.collect(Collect::Direct, owner, block.offset) else {
                let result = flow.receive(owner, Form::Element);
                return flow.write_everywhere(result, block.offset);
            };
            for distance in 1..site.topology.node_count() {
                flow.send(result, site.topology.after(owner, distance), Form::Element);
            }
            flow.write_everywhere(result, block.offset);
        });
    }
}
