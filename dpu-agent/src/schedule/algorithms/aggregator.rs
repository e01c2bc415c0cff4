//! Through an aggregator, which stands where a switch would: each node sends it the message or
//! receives the result, or both. Two hops, and S bytes each way on each node's link. The aggregator's
//! own link carries n S, as a switch's backplane does.

use crate::schedule::builder::{Builder, Flow, Value};
use crate::schedule::topology::NodeId;
use dpucoll_common::types::Kind;
use dpucoll_reduce::Form;

pub fn describe(builder: &mut Builder<'_, '_>) {
    let (site, call) = (builder.site, builder.site.shared());
    let (hub, root) = (site.topology.aggregator(), site.root_node());
    let sends = |node: &NodeId| call.kind != Kind::Broadcast || *node == root;
    let receives = |node: &NodeId| match call.kind {
        Kind::Reduce => *node == root,
        Kind::Broadcast => *node != root,
        _ => true,
    };
    let form = if call.kind.reduces() { Form::Partial } else { Form::Element };

    builder.flow(0, if call.kind == Kind::Barrier { 0 } else { call.count }, |flow| {
        if site.node == hub {
            let parts: Vec<_> =
                site.topology.nodes().filter(sends).map(|node| flow.receive(node, form)).collect();
            let result =
                if call.kind.reduces() { flow.reduce(parts, Form::Element) } else { parts[0] };
            return site
                .topology
                .nodes()
                .filter(receives)
                .for_each(|node| flow.send(result, node, Form::Element));
        }
        let own = sends(&site.node).then(|| contribution(flow));
        own.into_iter().for_each(|own| flow.send(own, hub, form));
        let result = receives(&site.node).then(|| flow.receive(hub, Form::Element));
        match (call.kind, result.or(own)) {
            (Kind::Broadcast, Some(message)) => super::broadcast::deliver(flow, message),
            (Kind::Reduce, Some(result)) if site.node == root => {
                flow.write(result, [(call.root, 0)])
            }
            (Kind::Allreduce, Some(result)) => flow.write_everywhere(result, 0),
            _ => {}
        }
    });
}

fn contribution(flow: &mut Flow<'_>) -> Value {
    let call = flow.site.shared();
    if call.kind.reduces() {
        flow.reduce_locally(0, Form::Partial)
    } else {
        flow.read(call.root, 0)
    }
}
