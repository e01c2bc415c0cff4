//! The words that algorithms are written in.

use super::topology::{NodeId, Topology};
use dpucoll_common::call::Call;
use dpucoll_common::types::Rank;
use dpucoll_reduce::{Form, Reducer, Stage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Input,
    Output,
}

/// Where a flow's elements start in a local rank's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The rank's position among those on this node.
    pub local: usize,
    pub side: Side,
    pub offset: u64,
}

/// What a step produced, named by the step's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value(pub usize);

#[derive(Clone, Debug)]
pub enum Step {
    Read(Span),
    /// Operands combine in the order given.
    Reduce(Vec<Value>, Stage),
    /// A second message to the same node in a flow must depend on that node's having received the first.
    Send(Value, NodeId, Form),
    Receive(NodeId, Form),
    /// Writes come last in a flow, and at most one names each value.
    Write(Value, Vec<Span>),
}

/// What an algorithm knows: the team, this node, and the calls of the ranks on it.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub topology: &'a Topology,
    pub node: NodeId,
    pub calls: &'a [Call],
    pub reducer: Reducer,
}

impl<'a> Site<'a> {
    /// Any local call, for the arguments that all ranks share.
    pub fn shared(&self) -> &'a Call {
        &self.calls[0]
    }

    pub fn root_node(&self) -> NodeId {
        self.topology.node_of(self.shared().root)
    }

    pub fn local_ranks(&self) -> &'a [Rank] {
        self.topology.ranks_on(self.node)
    }

    /// The call of `rank`, if it is on this node.
    pub fn call(&self, rank: Rank) -> Option<&'a Call> {
        (self.topology.node_of(rank) == self.node)
            .then(|| &self.calls[self.topology.local_index(rank)])
    }
}

/// One node's steps in one flow.
pub struct Flow<'a> {
    pub site: Site<'a>,
    pub id: u64,
    pub count: u64,
    pub steps: Vec<Step>,
    /// Its writes may land on input that earlier chunks, of any flow, read.
    pub overwrites_input: bool,
}

/// Hands each flow that an algorithm describes to a consumer.
pub struct Builder<'a, 'b> {
    pub site: Site<'a>,
    /// Leaves out all flows but this one.
    pub only: Option<u64>,
    pub consume: &'b mut dyn FnMut(Flow<'a>),
}

impl<'a> Builder<'a, '_> {
    /// Every node starts its flows' chunks in order of id, so ids should spread load over links.
    pub fn flow(&mut self, id: u64, count: u64, describe: impl FnOnce(&mut Flow<'a>)) {
        if count == 0 || self.only.is_some_and(|only| only != id) {
            return;
        }
        let mut flow =
            Flow { site: self.site, id, count, steps: Vec::new(), overwrites_input: false };
        describe(&mut flow);
        if !flow.steps.is_empty() {
            (self.consume)(flow);
        }
    }
}

impl Flow<'_> {
    fn push(&mut self, step: Step) -> Value {
        self.steps.push(step);
        Value(self.steps.len() - 1)
    }

    pub fn read(&mut self, rank: Rank, offset: u64) -> Value {
        let local = self.site.topology.local_index(rank);
        let side = if self.site.calls[local].in_place { Side::Output } else { Side::Input };
        self.push(Step::Read(Span { local, side, offset }))
    }

    pub fn write(&mut self, value: Value, places: impl IntoIterator<Item = (Rank, u64)>) {
        let topology = self.site.topology;
        let span =
            |(rank, offset)| Span { local: topology.local_index(rank), side: Side::Output, offset };
        let spans: Vec<_> = places.into_iter().map(span).collect();
        if !spans.is_empty() {
            self.push(Step::Write(value, spans));
        }
    }

    /// Writes to the same offset of every local rank.
    pub fn write_everywhere(&mut self, value: Value, offset: u64) {
        self.write(value, self.site.local_ranks().iter().map(|rank| (*rank, offset)));
    }

    pub fn send(&mut self, value: Value, to: NodeId, form: Form) {
        self.push(Step::Send(value, to, form));
    }

    pub fn receive(&mut self, from: NodeId, form: Form) -> Value {
        self.push(Step::Receive(from, form))
    }

    /// Combines partials.
    pub fn reduce(&mut self, partials: Vec<Value>, to: Form) -> Value {
        self.push(Step::Reduce(partials, Stage { from: Form::Partial, to }))
    }

    /// One local rank's input, as a partial.
    pub fn partial_of(&mut self, rank: Rank) -> Value {
        let input = self.read(rank, 0);
        if self.site.reducer.input_is_partial() {
            return input;
        }
        self.push(Step::Reduce(vec![input], Stage { from: Form::Element, to: Form::Partial }))
    }

    /// Combines the local ranks' inputs, so that the fabric carries one copy for the node.
    pub fn reduce_locally(&mut self, offset: u64, to: Form) -> Value {
        let inputs: Vec<_> =
            self.site.local_ranks().iter().map(|rank| self.read(*rank, offset)).collect();
        match inputs[..] {
            [only] if to == Form::Partial && self.site.reducer.input_is_partial() => only,
            _ => self.push(Step::Reduce(inputs, Stage { from: Form::Element, to })),
        }
    }
}
