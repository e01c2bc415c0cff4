//! Recursive-doubling allreduce: in round k each node swaps its partial with the node whose number
//! differs in bit k. log n rounds of S bytes. Nodes beyond a power of two first hand their partial
//! to a neighbour, and get the result from it, in two more rounds.

use crate::schedule::builder::{Builder, Flow, Value};
use crate::schedule::topology::NodeId;
use dpucoll_common::doubling::Doubling;
use dpucoll_reduce::Form;

pub fn describe(builder: &mut Builder<'_, '_>) {
    builder.flow(0, builder.site.shared().count, |flow| {
        let result = result(flow);
        flow.write_everywhere(result, 0);
    });
}

fn result(flow: &mut Flow<'_>) -> Value {
    let (nodes, node) = (flow.site.topology.node_count(), flow.site.node.0);
    if nodes == 1 {
        return flow.reduce_locally(0, Form::Element);
    }
    let doubling = Doubling::new(nodes);
    let (rounds, twin) = (doubling.rounds, doubling.twin(node).map(NodeId));

    let mut partial = flow.reduce_locally(0, Form::Partial);
    if let Some(twin) = twin {
        if twin.0 < node {
            flow.send(partial, twin, Form::Partial);
            return flow.receive(twin, Form::Element);
        }
        let theirs = flow.receive(twin, Form::Partial);
        partial = flow.reduce(vec![partial, theirs], Form::Partial);
    }
    for round in 0..rounds {
        let partner = NodeId(doubling.partner(node, round));
        flow.send(partial, partner, Form::Partial);
        let theirs = flow.receive(partner, Form::Partial);
        let operands = if node < partner.0 { vec![partial, theirs] } else { vec![theirs, partial] };
        partial =
            flow.reduce(operands, if round + 1 == rounds { Form::Element } else { Form::Partial });
    }
    if let Some(twin) = twin {
        flow.send(partial, twin, Form::Element);
    }
    partial
}
