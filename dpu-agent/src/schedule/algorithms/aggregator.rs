//! Through a tree of aggregators, which stand where switches would. Each sums what its children send and passes
//! that up, and the result comes back down. Two hops for each level, and S bytes each way on every link of the tree,
//! so an aggregator with k children carries k S, as a switch's backplane does.

use crate::schedule::builder::{Builder, Flow, Value};
use crate::schedule::helpers::{Helpers, Tree};
use dpucoll_common::types::Kind;
use dpucoll_reduce::Form;

pub fn describe(builder: &mut Builder<'_, '_>) {
    let (site, call) = (builder.site, builder.site.shared());
    let Helpers::Aggregators(tree) = site.topology.helpers() else { return };
    builder.flow(0, call.count, |flow| match call.kind {
        Kind::Broadcast => broadcast(flow, tree),
        Kind::Allreduce | Kind::Reduce => reduce(flow, tree),
        _ => {}
    });
}

fn reduce(flow: &mut Flow<'_>, tree: &Tree) {
    let (site, call) = (flow.site, flow.site.shared());
    let to_root = tree.path(site.root_node());
    let is_wanted_by = |member| call.kind == Kind::Allreduce || to_root.contains(&member);
    let (mut value, form) = match site.topology.is_helper(site.node) {
        true => sum_of_children(flow, tree),
        false => (flow.first_operand(0), flow.first_form()),
    };
    if let Some(parent) = tree.parent(site.node) {
        flow.send(value, parent, form);
        if !is_wanted_by(site.node) {
            return;
        }
        value = flow.receive(parent, Form::Element);
    }
    for child in tree.children(site.node).iter().filter(|child| is_wanted_by(**child)) {
        flow.send(value, *child, Form::Element);
    }
    let is_owed = |rank: &&_| call.kind == Kind::Allreduce || **rank == call.root;
    flow.write(value, site.local_ranks().iter().filter(is_owed).map(|rank| (*rank, 0)));
}

fn sum_of_children(flow: &mut Flow<'_>, tree: &Tree) -> (Value, Form) {
    let (site, children) = (flow.site, tree.children(flow.site.node));
    let (nodes, aggregators) =
        children.split_at(children.partition_point(|child| !site.topology.is_helper(*child)));
    let to = if tree.parent(site.node).is_some() { Form::Partial } else { Form::Element };
    let form = flow.first_form();
    let mut parts: Vec<_> = nodes.iter().map(|node| flow.receive(*node, form)).collect();
    if aggregators.is_empty() {
        return (flow.combine(parts, form, to), to);
    } else if form != Form::Partial && !nodes.is_empty() {
        parts = vec![flow.combine(parts, form, Form::Partial)];
    }
    parts.extend(aggregators.iter().map(|child| flow.receive(*child, Form::Partial)));
    (flow.reduce(parts, to), to)
}

/// Each member gets the message from the neighbour that is nearer the root, and passes it to the others.
fn broadcast(flow: &mut Flow<'_>, tree: &Tree) {
    let (site, from_root) = (flow.site, tree.path(flow.site.root_node()));
    let source = match from_root.iter().position(|member| *member == site.node) {
        Some(place) => place.checked_sub(1).map(|below| from_root[below]),
        None => tree.parent(site.node),
    };
    let message = match source {
        Some(source) => flow.receive(source, Form::Element),
        None => flow.read(site.shared().root, 0),
    };
    let neighbours = tree.parent(site.node).into_iter().chain(tree.children(site.node).to_vec());
    for neighbour in neighbours.filter(|neighbour| Some(*neighbour) != source) {
        flow.send(message, neighbour, Form::Element);
    }
    super::broadcast::deliver(flow, message, 0);
}
