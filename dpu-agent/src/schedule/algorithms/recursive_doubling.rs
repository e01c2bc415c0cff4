//! Recursive-doubling allreduce: in each round a group of nodes swap their partials, and each adds them up. That is
//! log n rounds of S bytes, or fewer and wider ones where the network is slow. `Rounds` has the groups.

use crate::schedule::builder::{Builder, Flow, Value};
use crate::schedule::topology::NodeId;
use dpucoll_reduce::Form;

pub fn describe(builder: &mut Builder<'_, '_>) {
    builder.flow(0, builder.site.shared().count, |flow| {
        let result = result(flow);
        flow.write_everywhere(result, 0);
    });
}

fn result(flow: &mut Flow<'_>) -> Value {
    let (rounds, node) = (flow.site.rounds, flow.site.node.0);
    if rounds.all().is_empty() {
        return flow.reduce_locally(0, Form::Element);
    }
    let mut partial = flow.reduce_locally(0, Form::Partial);
    for round in rounds.all() {
        rounds.targets(node, round).for_each(|to| flow.send(partial, NodeId(to), Form::Partial));
        partial = flow.add_up(round, &rounds.sources(node, round), partial);
    }
    partial
}
