//! The words that algorithms are written in.

use super::topology::{NodeId, Topology};
use dpucoll_common::call::Call;
use dpucoll_common::rounds::Rounds;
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

/// Some of a value's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub value: Value,
    pub start: u64,
    pub count: u64,
}

impl Piece {
    pub fn of(value: Value, start: u64, count: u64) -> Self {
        Self { value, start, count }
    }

    /// Cuts pieces of these lengths from its front.
    pub fn cut(self, counts: impl Iterator<Item = u64>) -> impl Iterator<Item = Self> {
        counts.scan(self.start, move |start, count| {
            Some(Self::of(self.value, std::mem::replace(start, *start + count), count))
        })
    }

    fn is_followed_by(&self, next: &Self) -> bool {
        (self.value, self.start + self.count) == (next.value, next.start)
    }
}

#[derive(Clone, Debug)]
pub enum Step {
    Read(Span),
    /// Lays pieces end to end. Only a batch has this step.
    Join(Vec<Piece>),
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
    /// Elements in a chunk.
    pub chunk: u64,
    /// The nodes' cards hold flows for them.
    pub uses_cards: bool,
    pub is_small: bool,
    pub rounds: Rounds,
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
    /// By step, the elements that it handles. Except in a batch, each is `count`.
    pub counts: Vec<u64>,
    /// It moves many small blocks together, so it is never cut into chunks.
    pub is_batch: bool,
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
        let (site, (steps, counts, is_batch, overwrites_input)) = (self.site, Default::default());
        let mut flow = Flow { site, id, count, steps, counts, is_batch, overwrites_input };
        describe(&mut flow);
        if !flow.steps.is_empty() {
            (self.consume)(flow);
        }
    }

    /// A flow whose values may have other lengths than `count`.
    pub fn batch(&mut self, id: u64, count: u64, describe: impl FnOnce(&mut Flow<'a>)) {
        self.flow(id, count, |flow| {
            flow.is_batch = true;
            describe(flow);
        });
    }
}

impl Flow<'_> {
    pub(super) fn push(&mut self, step: Step, count: u64) -> Value {
        self.steps.push(step);
        self.counts.push(count);
        Value(self.steps.len() - 1)
    }

    pub fn read(&mut self, rank: Rank, offset: u64) -> Value {
        self.read_run(rank, offset, self.count)
    }

    pub fn read_run(&mut self, rank: Rank, offset: u64, count: u64) -> Value {
        let local = self.site.topology.local_index(rank);
        let side = if self.site.calls[local].in_place { Side::Output } else { Side::Input };
        self.push(Step::Read(Span { local, side, offset }), count)
    }

    pub fn join(&mut self, pieces: impl IntoIterator<Item = Piece>) -> Value {
        let mut runs: Vec<Piece> = Vec::new();
        for piece in pieces {
            match runs.last_mut().filter(|last| last.is_followed_by(&piece)) {
                Some(last) => last.count += piece.count,
                None => runs.push(piece),
            }
        }
        match (&runs[..], runs.iter().map(|run| run.count).sum()) {
            ([only], count) if count == self.counts[only.value.0] => only.value,
            (_, count) => self.push(Step::Join(runs), count),
        }
    }

    /// Writes each piece to a rank's offset, in as few steps as it can.
    pub fn write_pieces(&mut self, mut places: Vec<(Piece, Rank, u64)>) {
        places.sort_by_key(|(_, rank, offset)| (*rank, *offset));
        places.dedup_by(|(next, to, at), (run, rank, offset)| {
            let continues = run.is_followed_by(next) && (*rank, *offset + run.count) == (*to, *at);
            run.count += if continues { next.count } else { 0 };
            continues
        });
        places.sort_by_key(|(piece, ..)| (piece.value.0, piece.start, piece.count));
        let alike = places.chunk_by(|a, b| a.0 == b.0);
        let values: Vec<_> = alike.clone().map(|places| self.join([places[0].0])).collect();
        for (value, places) in values.into_iter().zip(alike) {
            self.write(value, places.iter().map(|(_, rank, offset)| (*rank, *offset)));
        }
    }

    pub fn write(&mut self, value: Value, places: impl IntoIterator<Item = (Rank, u64)>) {
        let topology = self.site.topology;
        let span =
            |(rank, offset)| Span { local: topology.local_index(rank), side: Side::Output, offset };
        let spans: Vec<_> = places.into_iter().map(span).collect();
        if !spans.is_empty() {
            self.push(Step::Write(value, spans), self.counts[value.0]);
        }
    }

    /// Writes to the same offset of every local rank.
    pub fn write_everywhere(&mut self, value: Value, offset: u64) {
        self.write(value, self.site.local_ranks().iter().map(|rank| (*rank, offset)));
    }

    pub fn send(&mut self, value: Value, to: NodeId, form: Form) {
        self.push(Step::Send(value, to, form), self.counts[value.0]);
    }

    pub fn receive(&mut self, from: NodeId, form: Form) -> Value {
        self.push(Step::Receive(from, form), self.count)
    }

    pub fn receive_run(&mut self, from: NodeId, count: u64) -> Value {
        self.push(Step::Receive(from, Form::Element), count)
    }

    pub fn combine(&mut self, operands: Vec<Value>, from: Form, to: Form) -> Value {
        self.push(Step::Reduce(operands, Stage { from, to }), self.count)
    }

    /// Combines partials.
    pub fn reduce(&mut self, partials: Vec<Value>, to: Form) -> Value {
        self.combine(partials, Form::Partial, to)
    }

    /// One local rank's input, as a partial.
    pub fn partial_of(&mut self, rank: Rank) -> Value {
        let input = self.read(rank, 0);
        if self.site.reducer.input_is_partial() {
            return input;
        }
        self.combine(vec![input], Form::Element, Form::Partial)
    }

    /// Combines the local ranks' inputs, so that the fabric carries one copy for the node.
    pub fn reduce_locally(&mut self, offset: u64, to: Form) -> Value {
        let inputs: Vec<_> =
            self.site.local_ranks().iter().map(|rank| self.read(*rank, offset)).collect();
        match inputs[..] {
            [only] if to == Form::Partial && self.site.reducer.input_is_partial() => only,
            _ => self.combine(inputs, Form::Element, to),
        }
    }
}
