//! Turns steps into instructions. A mapped buffer is used where it lies, and results are produced
//! straight into it. Any other buffer passes through a *slot* of staging memory.

use super::builder::{Flow, Side, Span, Step, Value};
use super::select::Choice;
use super::topology::{NodeId, Topology};
use dpucoll_common::call::Call;
use dpucoll_reduce::{Form, Stage};
use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Mapped(Span),
    Slot(usize),
}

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
    pub instructions: Vec<Instruction>,
}

/// All that one node does for one operation.
pub struct Program {
    pub choice: Choice,
    /// In order of id.
    pub routines: Vec<Routine>,
}

impl Program {
    pub fn new(
        choice: Choice,
        site: (&Topology, NodeId),
        calls: &[Call],
        is_mapped: impl Fn(usize, Side) -> bool,
    ) -> Self {
        let mut routines = Vec::new();
        choice.describe(site, calls, None, &mut |flow| {
            routines.push(Routine::new(&flow, &is_mapped))
        });
        routines.retain(|routine| !routine.instructions.is_empty());
        routines.sort_unstable_by_key(|routine| routine.id);
        Self { choice, routines }
    }

    /// The nodes that it sends to or receives from, some of them several times.
    pub fn peers(&self) -> impl Iterator<Item = NodeId> {
        let instructions = self.routines.iter().flat_map(|routine| &routine.instructions);
        instructions.filter_map(|instruction| match instruction.action {
            Action::Send { to: node, .. } | Action::Receive { from: node, .. } => Some(node),
            _ => None,
        })
    }
}

impl Routine {
    pub(super) fn new(flow: &Flow<'_>, is_mapped: &dyn Fn(usize, Side) -> bool) -> Self {
        let routine = Self { id: flow.id, count: flow.count, slots: 0, instructions: Vec::new() };
        let mut lowering =
            Lowering { flow, is_mapped, routine, values: Vec::new(), readers: Vec::new() };
        for (index, step) in flow.steps.iter().enumerate() {
            let lowered = lowering.step(Value(index), step);
            lowering.values.push(lowered);
        }
        lowering.routine
    }
}

/// Where a value is, and the instruction that puts it there.
#[derive(Clone, Copy)]
struct Lowered {
    place: Place,
    producer: Option<usize>,
}

struct Lowering<'a> {
    flow: &'a Flow<'a>,
    is_mapped: &'a dyn Fn(usize, Side) -> bool,
    routine: Routine,
    values: Vec<Option<Lowered>>,
    /// The instructions so far that read a buffer which is also written.
    readers: Vec<(Span, usize)>,
}

impl Lowering<'_> {
    fn step(&mut self, value: Value, step: &Step) -> Option<Lowered> {
        match step {
            Step::Read(span) if self.mapped(span) && !self.is_swapped_here(value, span) => {
                Some(Lowered { place: Place::Mapped(*span), producer: None })
            }
            Step::Read(span) => {
                let place = self.slot();
                let fetch = self.emit(Action::Fetch { from: *span, to: place }, &[]);
                self.note_read(*span, fetch);
                Some(Lowered { place, producer: Some(fetch) })
            }
            Step::Reduce(operands, stage) => {
                let mut outputs: Vec<_> =
                    self.direct_writes(value).into_iter().map(Place::Mapped).collect();
                if self.has_other_uses(value, outputs.len()) {
                    outputs.push(self.slot());
                }
                let place = *outputs.last()?;
                let inputs = operands.iter().filter_map(|operand| self.place(*operand)).collect();
                let reduce = self.emit(Action::Reduce { stage: *stage, inputs, outputs }, operands);
                Some(Lowered { place, producer: Some(reduce) })
            }
            Step::Receive(from, form) => {
                let place = self
                    .direct_writes(value)
                    .first()
                    .map_or_else(|| self.slot(), |span| Place::Mapped(*span));
                let receive =
                    self.emit(Action::Receive { from: *from, to: place, form: *form }, &[]);
                Some(Lowered { place, producer: Some(receive) })
            }
            Step::Send(value, to, form) => {
                self.emit(
                    Action::Send { from: self.place(*value)?, to: *to, form: *form },
                    &[*value],
                );
                None
            }
            Step::Write(value, spans) => {
                self.write(*value, spans);
                None
            }
        }
    }

    fn write(&mut self, value: Value, spans: &[Span]) -> Option<()> {
        let written = self.direct_writes(value);
        let spans: Vec<Span> =
            spans.iter().filter(|span| !written.contains(span)).copied().collect();
        let from = self.place(value)?;
        let (mapped, unmapped): (Vec<Span>, Vec<Span>) =
            spans.into_iter().partition(|span| self.mapped(span));
        if !mapped.is_empty() {
            let to = mapped.iter().copied().map(Place::Mapped).collect();
            self.emit_write(Action::Copy { from, to }, value, &mapped);
        }
        unmapped
            .into_iter()
            .for_each(|to| self.emit_write(Action::Store { from, to }, value, &[to]));
        Some(())
    }

    fn emit_write(&mut self, action: Action, value: Value, spans: &[Span]) {
        let hazards = self
            .readers
            .iter()
            .filter(|(read, _)| spans.iter().any(|span| self.overlap(read, span)));
        let hazards: Vec<usize> = hazards.map(|(_, reader)| *reader).collect();
        let index = self.emit(action, &[value]);
        let instruction = &mut self.routine.instructions[index];
        instruction.after.extend(hazards);
        instruction.fenced = self.flow.overwrites_input;
    }

    fn emit(&mut self, action: Action, operands: &[Value]) -> usize {
        let index = self.routine.instructions.len();
        let mut after = SmallVec::new();
        for operand in operands {
            match self.values[operand.0] {
                Some(Lowered { producer: Some(producer), .. }) => after.push(producer),
                Some(Lowered { place: Place::Mapped(span), .. }) => self.note_read(span, index),
                _ => {}
            }
        }
        self.routine.instructions.push(Instruction { action, after, fenced: false });
        index
    }

    fn note_read(&mut self, span: Span, reader: usize) {
        if span.side == Side::Output {
            self.readers.push((span, reader));
        }
    }

    fn slot(&mut self) -> Place {
        self.routine.slots += 1;
        Place::Slot(self.routine.slots - 1)
    }

    fn place(&self, value: Value) -> Option<Place> {
        Some(self.values[value.0]?.place)
    }

    fn mapped(&self, span: &Span) -> bool {
        (self.is_mapped)(span.local, span.side)
    }

    fn overlap(&self, a: &Span, b: &Span) -> bool {
        a.local == b.local && a.side == b.side && a.offset.abs_diff(b.offset) < self.flow.count
    }

    /// Whether a block that is copied on this node is also overwritten, so must be set aside first.
    fn is_swapped_here(&self, value: Value, read: &Span) -> bool {
        let overwrites = |step: &Step| matches!(step, Step::Write(_, spans) if spans.iter().any(|span| self.overlap(read, span)));
        read.side == Side::Output
            && !self.destinations(value).is_empty()
            && self.flow.steps.iter().any(overwrites)
    }

    fn destinations(&self, value: Value) -> &[Span] {
        // Writes come last in a flow, which keeps this search short.
        let last_steps =
            self.flow.steps.iter().rev().take_while(|step| matches!(step, Step::Write(..)));
        let mut writes = last_steps.filter_map(|step| match step {
            Step::Write(written, spans) if *written == value => Some(&spans[..]),
            _ => None,
        });
        writes.next().unwrap_or(&[])
    }

    /// The mapped destinations of `value` that its producer can write itself.
    fn direct_writes(&self, value: Value) -> Vec<Span> {
        let (most, operands) = match &self.flow.steps[value.0] {
            _ if self.flow.overwrites_input => return Vec::new(),
            Step::Reduce(operands, _) => (usize::MAX, &operands[..]),
            Step::Receive(..) => (1, &[][..]),
            _ => return Vec::new(),
        };
        // What lies there must be needed by no step but the producer and those that feed it.
        let is_spent = |span: &Span| {
            let is_that = |read: Value| matches!(&self.flow.steps[read.0], Step::Read(read) if self.overlap(read, span));
            let mut steps = self.flow.steps.iter().zip((0..).map(Value));
            steps.all(|(step, user)| {
                user == value || operands.contains(&user) || !uses(step).iter().any(|v| is_that(*v))
            })
        };
        let is_free = |span: &&Span| {
            self.mapped(span) && (!self.flow.site.calls[span.local].in_place || is_spent(span))
        };
        self.destinations(value).iter().filter(is_free).take(most).copied().collect()
    }

    fn has_other_uses(&self, value: Value, written: usize) -> bool {
        let is_operand =
            |step: &Step| !matches!(step, Step::Write(..)) && uses(step).contains(&value);
        written < self.destinations(value).len() || self.flow.steps.iter().any(is_operand)
    }
}

fn uses(step: &Step) -> &[Value] {
    match step {
        Step::Reduce(operands, _) => operands,
        Step::Send(value, ..) | Step::Write(value, _) => std::slice::from_ref(value),
        Step::Read(_) | Step::Receive(..) => &[],
    }
}
