//! Broadcast: the root's buffer spreads to every node. Down a tree it takes log n rounds and the
//! root sends S log n. Round a ring each node sends S once, and chunks fill the n - 1 links together.

use crate::schedule::builder::{Builder, Flow, Value};
use crate::schedule::routes::Spread;

pub fn describe(builder: &mut Builder<'_, '_>, how: Spread) {
    let site = builder.site;
    let root = site.shared().root;
    builder.flow(0, site.shared().count, |flow| {
        let message = flow.spread(how, site.root_node(), |flow| flow.read(root, 0));
        deliver(flow, message, 0);
    });
}

pub fn deliver(flow: &mut Flow<'_>, message: Value, offset: u64) {
    let (site, root) = (flow.site, flow.site.shared().root);
    let root_has_it = site.call(root).is_some_and(|call| call.in_place);
    let receivers = site.local_ranks().iter().filter(|rank| **rank != root || !root_has_it);
    flow.write(message, receivers.map(|rank| (*rank, offset)));
}
