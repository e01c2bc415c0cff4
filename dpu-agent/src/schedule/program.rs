//! What one node does for one operation: a routine of instructions for each flow.

use super::builder::Span;
use super::select::Choice;
use super::topology::NodeId;
use dpucoll_reduce::{Form, Reducer, Stage};
use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Mapped(Span),
    Slot(usize),
    /// In a batch's staging, at this byte.
    Packed(usize),
}

/// A batch counts as one element, so its slots have this size.
pub const BATCH_SLOT_BYTES: usize = 64;

#[derive(Clone, Debug)]
pub enum Action {
    Fetch {
        from: Span,
        to: Place,
    },
    Store {
        from: Place,
        to: Span,
    },
    /// Mapped outputs come first.
    Reduce {
        stage: Stage,
        inputs: Vec<Place>,
        outputs: Vec<Place>,
    },
    Copy {
        from: Place,
        to: Vec<Place>,
    },
    Send {
        from: Place,
        to: NodeId,
        form: Form,
    },
    Receive {
        from: NodeId,
        to: Place,
        form: Form,
    },
}

#[derive(Clone, Debug)]
pub struct Instruction {
    pub action: Action,
    /// In a batch, the elements that it handles. Otherwise it handles its chunk's.
    pub count: Option<u64>,
    /// Earlier instructions that must have finished.
    pub after: SmallVec<[usize; 2]>,
    /// Every earlier chunk of the operation must have finished too.
    pub fenced: bool,
}

/// One flow, lowered.
#[derive(Clone, Debug)]
pub struct Routine {
    pub id: u64,
    pub count: u64,
    pub slots: usize,
    pub is_batch: bool,
    pub instructions: Vec<Instruction>,
}

/// All that one node does for one operation.
pub struct Program {
    pub choice: Choice,
    /// In order of id.
    pub routines: Vec<Routine>,
}

impl Program {
    /// The nodes that it sends to or receives from, some of them several times.
    pub fn peers(&self) -> impl Iterator<Item = NodeId> {
        self.peers_of(Stripe::WHOLE)
    }

    pub fn peers_of(&self, stripe: Stripe) -> impl Iterator<Item = NodeId> {
        let has_part =
            move |routine: &&Routine| self.has_chunk(routine, self.first_chunk(routine, stripe));
        let instructions = self.routines.iter().filter(has_part).flat_map(|own| &own.instructions);
        instructions.filter_map(Instruction::peer)
    }

    /// So that each stripe gets its part of every node's heavy flows, though each flow be one chunk.
    pub fn first_chunk(&self, routine: &Routine, stripe: Stripe) -> u64 {
        let phase = match self.choice.flows_in_a_round {
            Some(flows) => routine.id / u64::from(flows),
            None => [0x9e37_79b9_7f4a_7c15, 0xbf58_476d_1ce4_e5b9]
                .iter()
                .fold(routine.id, |mixed, odd| mixed.wrapping_mul(*odd) >> 32),
        };
        (phase + u64::from(stripe.index)) % u64::from(stripe.count)
    }

    pub fn has_chunk(&self, routine: &Routine, chunk: u64) -> bool {
        routine.count > chunk * self.choice.chunk
    }
}

impl Instruction {
    pub fn peer(&self) -> Option<NodeId> {
        match self.action {
            Action::Send { to: node, .. } | Action::Receive { from: node, .. } => Some(node),
            _ => None,
        }
    }

    /// What it reads and writes of this agent's machine's memory, for a chunk of this many elements.
    pub fn memory_bytes(&self, reducer: &Reducer, elements: u64) -> u64 {
        let width = match &self.action {
            Action::Fetch { .. } | Action::Store { .. } => reducer.width(Form::Element),
            Action::Copy { to, .. } => reducer.width(Form::Element) * (1 + to.len()),
            Action::Reduce { stage, inputs, outputs } => {
                reducer.width(stage.from) * inputs.len() + reducer.width(stage.to) * outputs.len()
            }
            Action::Send { form, .. } | Action::Receive { form, .. } => reducer.width(*form),
        };
        self.count.unwrap_or(elements) * width as u64
    }
}

/// Every `count`th chunk of each flow.
#[derive(Clone, Copy)]
pub struct Stripe {
    pub index: u8,
    pub count: u8,
}

impl Stripe {
    pub const WHOLE: Self = Self { index: 0, count: 1 };
}
