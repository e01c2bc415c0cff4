//! Turns steps into instructions. A mapped buffer is used where it lies, and results are produced
//! straight into it. Any other buffer passes through a *slot* of staging memory.

use super::builder::{Flow, Piece, Side, Span, Step, Value};
use super::program::{Action, BATCH_SLOT_BYTES, Instruction, Place, Program, Routine};
use super::select::Choice;
use super::topology::{NodeId, Topology};
use dpucoll_common::call::Call;
use dpucoll_common::types::Kind;
use dpucoll_reduce::Form;
use foldhash::HashMap;
use smallvec::SmallVec;
use std::ops::Range;

impl Program {
    pub fn new(
        choice: Choice,
        topology: &Topology,
        node: NodeId,
        calls: &[Call],
        is_mapped: impl Fn(usize, Side) -> bool,
    ) -> Self {
        let mut routines = Vec::new();
        choice.describe(topology, node, calls, None, &mut |flow| {
            routines.push(Routine::new(&flow, &is_mapped))
        });
        routines.retain(|routine| !routine.instructions.is_empty());
        routines.sort_unstable_by_key(|routine| routine.id);
        Self { choice, routines }
    }
}

impl Routine {
    pub(super) fn new(flow: &Flow<'_>, is_mapped: &dyn Fn(usize, Side) -> bool) -> Self {
        let (id, is_batch) = (flow.id, flow.is_batch);
        let count = if is_batch { 1 } else { flow.count };
        let routine = Self { id, count, slots: 0, is_batch, instructions: Vec::new() };
        let writes = flow.steps.iter().filter_map(|step| match step {
            Step::Write(value, spans) => Some((value.0, &spans[..])),
            _ => None,
        });
        let (values, readers) = Default::default();
        let mut lowering =
            Lowering { flow, is_mapped, routine, writes: writes.collect(), values, readers, count };
        for (index, step) in flow.steps.iter().enumerate() {
            lowering.count = flow.counts[index];
            let lowered = lowering.step(Value(index), step);
            lowering.values.push(lowered);
        }
        lowering.routine
    }
}

/// Where a value is, and the instructions that put it there.
#[derive(Clone)]
struct Lowered {
    place: Place,
    producers: Range<usize>,
}

impl Lowered {
    fn by(place: Place, producer: usize) -> Option<Self> {
        Some(Self { place, producers: producer..producer + 1 })
    }
}

struct Lowering<'a> {
    flow: &'a Flow<'a>,
    is_mapped: &'a dyn Fn(usize, Side) -> bool,
    routine: Routine,
    /// By value.
    writes: HashMap<usize, &'a [Span]>,
    values: Vec<Option<Lowered>>,
    /// The instructions so far that read a buffer which is also written.
    readers: Vec<(Span, usize)>,
    /// Of the instruction that comes next.
    count: u64,
}

impl Lowering<'_> {
    fn step(&mut self, value: Value, step: &Step) -> Option<Lowered> {
        match step {
            Step::Read(span) if self.mapped(span) && !self.is_swapped_here(value, span) => {
                Some(Lowered { place: Place::Mapped(*span), producers: 0..0 })
            }
            Step::Read(span) => {
                let place = self.slot();
                let fetch = self.emit(Action::Fetch { from: *span, to: place }, &[]);
                self.note_read(*span, fetch);
                Lowered::by(place, fetch)
            }
            Step::Join(pieces) => self.join(pieces),
            Step::Reduce(operands, stage) => {
                let mut outputs: Vec<_> =
                    self.direct_writes(value).into_iter().map(Place::Mapped).collect();
                if self.has_other_uses(value, outputs.len()) {
                    outputs.push(self.slot());
                }
                let place = *outputs.last()?;
                let inputs = operands.iter().filter_map(|operand| self.place(*operand)).collect();
                let reduce = self.emit(Action::Reduce { stage: *stage, inputs, outputs }, operands);
                Lowered::by(place, reduce)
            }
            Step::Receive(from, form) => {
                let place = self
                    .direct_writes(value)
                    .first()
                    .map_or_else(|| self.slot(), |span| Place::Mapped(*span));
                let receive =
                    self.emit(Action::Receive { from: *from, to: place, form: *form }, &[]);
                Lowered::by(place, receive)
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

    fn join(&mut self, pieces: &[Piece]) -> Option<Lowered> {
        if let [Piece { value, start, .. }] = pieces {
            let whole = self.values[value.0].clone()?;
            return Some(Lowered { place: self.within(whole.place, *start), ..whole });
        }
        let (place, first, mut filled) = (self.slot(), self.routine.instructions.len(), 0);
        for Piece { value, start, count } in pieces {
            let (from, to) = (self.within(self.place(*value)?, *start), self.within(place, filled));
            (self.count, filled) = (*count, filled + count);
            self.emit(Action::Copy { from, to: vec![to] }, &[*value]);
        }
        Some(Lowered { place, producers: first..self.routine.instructions.len() })
    }

    fn within(&self, place: Place, start: u64) -> Place {
        let width = self.flow.site.reducer.width(Form::Element);
        match place {
            Place::Mapped(span) => Place::Mapped(Span { offset: span.offset + start, ..span }),
            Place::Packed(byte) => Place::Packed(byte + start as usize * width),
            Place::Slot(_) => place,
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
            match self.values[operand.0].clone() {
                Some(Lowered { producers, .. }) if !producers.is_empty() => after.extend(producers),
                Some(Lowered { place: Place::Mapped(span), .. }) => self.note_read(span, index),
                _ => {}
            }
        }
        let count = self.flow.is_batch.then_some(self.count);
        self.routine.instructions.push(Instruction { action, count, after, fenced: false });
        index
    }

    fn note_read(&mut self, span: Span, reader: usize) {
        if span.side == Side::Output {
            self.readers.push((span, reader));
        }
    }

    fn slot(&mut self) -> Place {
        let first = self.routine.slots;
        if !self.flow.is_batch {
            self.routine.slots += 1;
            return Place::Slot(first);
        }
        let reducer = self.flow.site.reducer;
        let form =
            if self.flow.site.shared().kind.reduces() { Form::Partial } else { Form::Element };
        self.routine.slots +=
            (self.count as usize * reducer.width(form)).div_ceil(BATCH_SLOT_BYTES);
        Place::Packed(first * BATCH_SLOT_BYTES)
    }

    fn place(&self, value: Value) -> Option<Place> {
        Some(self.values[value.0].as_ref()?.place)
    }

    fn mapped(&self, span: &Span) -> bool {
        (self.is_mapped)(span.local, span.side)
    }

    fn overlap(&self, a: &Span, b: &Span) -> bool {
        let is_near = self.flow.is_batch || a.offset.abs_diff(b.offset) < self.flow.count;
        a.local == b.local && a.side == b.side && is_near
    }

    /// Whether a block that is copied on this node is also overwritten, so must be set aside first.
    fn is_swapped_here(&self, value: Value, read: &Span) -> bool {
        let overwrites = |step: &Step| matches!(step, Step::Write(_, spans) if spans.iter().any(|span| self.overlap(read, span)));
        read.side == Side::Output
            && !self.destinations(value).is_empty()
            && self.flow.steps.iter().any(overwrites)
    }

    fn destinations(&self, value: Value) -> &[Span] {
        self.writes.get(&value.0).copied().unwrap_or(&[])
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
                user == value || operands.contains(&user) || !uses(step, is_that)
            })
        };
        // A reduction's result can come back only once this node's part in it has been read.
        let is_unpacked = matches!(&self.flow.steps[value.0], Step::Reduce(_, stage) if stage.from == Form::Packed);
        let is_result = (operands.is_empty() || is_unpacked)
            && matches!(self.flow.site.shared().kind, Kind::Allreduce | Kind::Reduce);
        let is_free = |span: &&Span| {
            let is_in_place = self.flow.site.calls[span.local].in_place;
            self.mapped(span) && (!is_in_place || is_result || is_spent(span))
        };
        self.destinations(value).iter().filter(is_free).take(most).copied().collect()
    }

    fn has_other_uses(&self, value: Value, written: usize) -> bool {
        let is_operand =
            |step: &Step| !matches!(step, Step::Write(..)) && uses(step, |used| used == value);
        written < self.destinations(value).len() || self.flow.steps.iter().any(is_operand)
    }
}

fn uses(step: &Step, is_wanted: impl Fn(Value) -> bool) -> bool {
    match step {
        Step::Join(pieces) => pieces.iter().any(|piece| is_wanted(piece.value)),
        Step::Reduce(operands, _) => operands.iter().copied().any(is_wanted),
        Step::Send(value, ..) | Step::Write(value, _) => is_wanted(*value),
        Step::Read(_) | Step::Receive(..) => false,
    }
}
