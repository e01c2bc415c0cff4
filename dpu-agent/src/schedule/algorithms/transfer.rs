//! Send and receive, as a team of two: rank 0 sends S bytes to rank 1 in one round.

use crate::schedule::builder::Builder;
use crate::schedule::routes::Path;
use dpucoll_common::types::Rank;

pub fn describe(builder: &mut Builder<'_, '_>) {
    let site = builder.site;
    let [sender, receiver] = [Rank(0), Rank(1)];
    builder.flow(0, site.shared().count, |flow| {
        let ends = [sender, receiver].map(|rank| site.topology.node_of(rank));
        if let Some(message) = flow.carry(Path::Direct, ends, |flow| flow.read(sender, 0)) {
            flow.write(message, [(receiver, 0)]);
        }
    });
}
