//! The ways in which one flow crosses nodes, which the algorithms share.

use super::builder::{Flow, Piece, Value};
use super::topology::NodeId;
use dpucoll_common::call::Block;
use dpucoll_reduce::Form;

/// How data gets from one node to one other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Path {
    Direct,
    /// One hop for each bit of the distance, lowest first, so that all traffic shares log n connections.
    Hops,
}

/// How data gets from one node to all others.
#[derive(Clone, Copy)]
pub enum Spread {
    /// For a small message, along the agreement's rounds. Otherwise a binomial tree, which sends the fewest copies.
    Tree,
    Ring,
}

/// How all nodes' partials get to one node.
#[derive(Clone, Copy)]
pub enum Collect {
    Direct,
    /// Along the agreement's rounds, in the order of a small allreduce.
    Tree,
}

/// Block `index` of `count` elements cut into `parts`. Blocks start on multiples of 64 elements,
/// which keeps vector stores aligned.
pub fn share(count: u64, parts: u32, index: u32) -> Block {
    let each = count.div_ceil(parts.into()).next_multiple_of(64);
    let offset = (each * u64::from(index)).min(count);
    Block { offset, count: each.min(count - offset) }
}

fn highest_bit(distance: u32) -> u32 {
    1 << distance.ilog2()
}

impl Flow<'_> {
    /// Moves what `source` gives on node `from` to node `to`, and returns it there.
    pub fn carry(
        &mut self,
        path: Path,
        [from, to]: [NodeId; 2],
        source: impl FnOnce(&mut Self) -> Value,
    ) -> Option<Value> {
        let (topology, node) = (self.site.topology, self.site.node);
        let (covered, whole) = (topology.distance(from, node), topology.distance(from, to));
        let on_path = match path {
            Path::Direct => covered == 0 || covered == whole,
            Path::Hops => whole % (covered + 1).next_power_of_two() == covered,
        };
        if !on_path {
            return None;
        }
        let value = match path {
            _ if covered == 0 => source(self),
            Path::Direct => self.receive(from, Form::Element),
            Path::Hops => self.receive(topology.before(node, highest_bit(covered)), Form::Element),
        };
        let next = match path {
            _ if covered == whole => return Some(value),
            Path::Direct => to,
            Path::Hops => topology.after(node, 1 << (whole - covered).trailing_zeros()),
        };
        self.send(value, next, Form::Element);
        None
    }

    /// Moves `value`, which node `from` has, straight to node `to`, and returns it there.
    pub fn hand_over(
        &mut self,
        value: Option<Value>,
        [from, to]: [NodeId; 2],
        count: u64,
    ) -> Option<Value> {
        match (self.site.node == from, self.site.node == to) {
            (true, true) => value,
            (false, true) => Some(self.receive_run(from, count)),
            (true, false) => {
                self.send(value?, to, Form::Element);
                None
            }
            (false, false) => None,
        }
    }

    /// Every node sends its pieces `distance` nodes on. Returns the `count` elements that come to this one.
    pub fn shift(&mut self, pieces: Vec<Piece>, distance: u32, count: u64) -> Piece {
        let (topology, node, mut value) = (self.site.topology, self.site.node, self.join(pieces));
        if distance > 0 {
            self.send(value, topology.after(node, distance), Form::Element);
            value = self.receive_run(topology.before(node, distance), count);
        }
        Piece::of(value, 0, count)
    }

    /// Moves what `source` gives on node `from` to every node.
    pub fn spread(
        &mut self,
        how: Spread,
        from: NodeId,
        source: impl FnOnce(&mut Self) -> Value,
    ) -> Value {
        if matches!(how, Spread::Tree) && self.site.is_small {
            return self.spread_in_rounds(from, source);
        }
        let (topology, node) = (self.site.topology, self.site.node);
        let (nodes, covered) = (topology.node_count(), topology.distance(from, node));
        let value = match how {
            _ if covered == 0 => source(self),
            Spread::Tree => {
                self.receive(topology.before(node, highest_bit(covered)), Form::Element)
            }
            Spread::Ring => self.receive(topology.before(node, 1), Form::Element),
        };
        let strides: Vec<u32> = match how {
            Spread::Tree => topology.doublings().filter(|stride| *stride > covered).collect(),
            Spread::Ring => vec![1],
        };
        for stride in strides.into_iter().filter(|stride| covered + stride < nodes) {
            self.send(value, topology.after(node, stride), Form::Element);
        }
        value
    }

    /// Reduces every rank's input at `offset`, and returns the result on node `owner`.
    pub fn collect(&mut self, how: Collect, owner: NodeId, offset: u64) -> Option<Value> {
        if self.site.topology.node_count() == 1 {
            return Some(self.reduce_locally(offset, Form::Element));
        }
        let partial = self.reduce_locally(offset, Form::Partial);
        match how {
            Collect::Direct => self.collect_directly(owner, partial),
            Collect::Tree => self.collect_up_tree(owner, partial),
        }
    }

    fn collect_directly(&mut self, owner: NodeId, own: Value) -> Option<Value> {
        if self.site.node != owner {
            self.send(own, owner, Form::Partial);
            return None;
        }
        let nodes = self.site.topology.nodes();
        let partials = nodes
            .map(|node| if node == owner { own } else { self.receive(node, Form::Partial) })
            .collect();
        Some(self.reduce(partials, Form::Element))
    }

    fn collect_up_tree(&mut self, owner: NodeId, mut partial: Value) -> Option<Value> {
        let (rounds, node) = (self.site.rounds, self.site.node.0);
        for round in rounds.all() {
            let holder = rounds.towards(owner.0, node, round);
            if holder != node {
                self.send(partial, NodeId(holder), Form::Partial);
                return None;
            }
            partial = self.add_up(round, &rounds.collected(owner.0, node, round), partial);
        }
        Some(partial)
    }

    /// Combines the partials of one round's `sources`. With none, this node keeps its `own`.
    pub fn add_up(&mut self, round: u32, sources: &[u32], own: Value) -> Value {
        let (rounds, node) = (self.site.rounds, self.site.node.0);
        let mut partial =
            |from| if from == node { own } else { self.receive(NodeId(from), Form::Partial) };
        let partials: Vec<_> = sources.iter().map(|from| (*from, partial(*from))).collect();
        let combine = |first, second, is_last| {
            self.reduce(vec![first, second], if is_last { Form::Element } else { Form::Partial })
        };
        rounds.fold(round, partials, combine).unwrap_or(own)
    }

    fn spread_in_rounds(&mut self, root: NodeId, source: impl FnOnce(&mut Self) -> Value) -> Value {
        let (rounds, root, node) = (self.site.rounds, root.0, self.site.node.0);
        let value = if node == root {
            source(self)
        } else {
            let parent = rounds.towards(root, node, rounds.reached(root, node));
            self.receive(NodeId(parent), Form::Element)
        };
        rounds.children(root, node).for_each(|to| self.send(value, NodeId(to), Form::Element));
        value
    }
}
