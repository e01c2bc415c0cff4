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
        self.routines.iter().flat_map(Routine::peers)
    }

    /// Those that one of its stripes does.
    pub fn peers_of(&self, stripe: u8) -> impl Iterator<Item = NodeId> {
        let first = move |routine: &Routine| self.choice.striping.first_chunk(routine.id, stripe);
        self.routines
            .iter()
            .filter(move |own| self.has_chunk(own, first(own)))
            .flat_map(Routine::peers)
    }

    pub fn has_chunk(&self, routine: &Routine, chunk: u64) -> bool {
        routine.count > chunk * self.choice.chunk
    }
}

impl Routine {
    pub fn peers(&self) -> impl Iterator<Item = NodeId> {
        self.instructions.iter().filter_map(Instruction::peer)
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
        let bytes = |form| reducer.bytes(form, self.count.unwrap_or(elements) as usize);
        let total = match &self.action {
            Action::Fetch { .. } | Action::Store { .. } => bytes(Form::Element),
            Action::Copy { to, .. } => bytes(Form::Element) * (1 + to.len()),
            Action::Reduce { stage, inputs, outputs } => {
                bytes(stage.from) * inputs.len() + bytes(stage.to) * outputs.len()
            }
            Action::Send { form, .. } | Action::Receive { form, .. } => bytes(*form),
        };
        total as u64
    }
}
