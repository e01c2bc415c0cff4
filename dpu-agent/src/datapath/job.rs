//! A run of one chunk's copy and reduce instructions, which any thread can carry out.

use crate::host::{Direction, Region};
use crate::schedule::{Action, Instruction, Place, Program, Routine, Side, Span};
use crate::sessions::Buffers;
use crate::transfer::{ALIASING_BYTES, Throttle, WorkId};
use dpucoll_common::memory::{ProcessMemory, Window};
use dpucoll_common::{Result, error};
use dpucoll_reduce::{FloatModes, Form, Kernel, pack, unpack};
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

/// Each thread's own staging. It is used over and over, so it stays in that core's cache.
pub const SCRATCH_BYTES: usize = SLOTS_BYTES + ALIASING_BYTES;
const SLOTS_BYTES: usize = 384 << 10;
/// A routine with more slots than this would get pieces that are too small.
pub const MAX_SCRATCH_SLOTS: usize = 96;

/// A program, bound to one operation's buffers.
pub struct Binding {
    pub program: Arc<Program>,
    /// In rank order.
    pub locals: SmallVec<[Buffers; 2]>,
    /// The results are too large to stay in the cache.
    pub streams: bool,
    /// Those of all the local callers together.
    pub float_modes: FloatModes,
    /// By stripe, how far it has come. Empty unless some chunk must wait for all before it.
    pub frontiers: Vec<AtomicU64>,
    pub throttle: Option<Arc<Throttle>>,
}

impl Binding {
    pub fn region(&self, span: &Span) -> &Region {
        let local = &self.locals[span.local];
        if span.side == Side::Input { &local.input } else { &local.output }
    }

    /// A copy from or to these waits for the other process's pages.
    pub fn process_memories(&self) -> impl Iterator<Item = &Arc<ProcessMemory>> {
        self.locals.iter().filter_map(|local| local.input.process().or(local.output.process()))
    }

    pub fn width(&self, form: Form) -> usize {
        self.program.choice.reducer.width(form)
    }

    /// Bytes in a slot for this many elements.
    pub fn slot_bytes(&self, elements: u64) -> usize {
        (elements as usize * self.program.choice.widest).next_multiple_of(64)
    }
}

/// Some elements of one flow as an instruction sees them, and the memory for their slots.
pub struct Chunk<'a> {
    pub binding: &'a Binding,
    pub elements: Range<u64>,
    pub slots: Option<&'a Window>,
    pub routine: &'a Routine,
    pub instruction: &'a Instruction,
}

impl Chunk<'_> {
    /// Where this chunk starts in a buffer, in bytes.
    pub fn offset(&self, span: &Span) -> u64 {
        (span.offset + self.elements.start) * self.binding.width(Form::Element) as u64
    }

    pub fn window(&self, place: &Place, form: Form) -> Result<Window> {
        let count = self.elements.end - self.elements.start;
        let reducer = &self.binding.program.choice.reducer;
        let len = reducer.bytes(form, self.instruction.count.unwrap_or(count) as usize);
        let window = match place {
            Place::Slot(slot) => {
                self.slots.and_then(|slots| slots.get(slot * self.binding.slot_bytes(count), len))
            }
            Place::Packed(byte) => self.slots.and_then(|slots| slots.get(*byte, len)),
            Place::Mapped(span) => match self.binding.region(span) {
                Region::Mapped(buffer) => buffer.get(self.offset(span) as usize, len),
                _ => None,
            },
        };
        window.ok_or_else(|| error!(Protocol, "a schedule reached outside its buffers"))
    }

    fn windows(&self, places: &[Place], form: Form) -> Result<SmallVec<[Window; 8]>> {
        places.iter().map(|place| self.window(place, form)).collect()
    }

    fn apply(
        &self,
        kernel: Kernel,
        (inputs, from): (&[Place], Form),
        (outputs, to): (&[Place], Form),
    ) -> Result<()> {
        // Writing past the cache loses where the line has just been read, or is about to be sent.
        let is_sent = |place: &Place| {
            self.routine
                .instructions
                .iter()
                .any(|next| matches!(next.action, Action::Send { from, .. } if from == *place))
        };
        let streams = |place: &&Place| {
            self.binding.streams
                && !self.routine.is_batch
                && matches!(place, Place::Mapped(_))
                && !inputs.contains(place)
                && !is_sent(place)
        };
        kernel.apply(
            &self.windows(inputs, from)?,
            &self.windows(outputs, to)?,
            outputs.iter().take_while(streams).count(),
        );
        Ok(())
    }

    fn copy(&self, direction: Direction, span: &Span, place: &Place) -> Result<()> {
        let rank = self.binding.locals[span.local].rank;
        let copied = self.binding.region(span).copy(
            direction,
            self.offset(span),
            &self.window(place, Form::Element)?,
        );
        copied.map_err(|error| error.within(rank).blaming(rank.0))
    }

    fn run(&self) -> Result<()> {
        match &self.instruction.action {
            Action::Fetch { from, to } => self.copy(Direction::FromHost, from, to),
            Action::Store { from, to } => self.copy(Direction::ToHost, to, from),
            Action::Copy { from, to } => {
                self.apply(Kernel::copy(), (&[*from], Form::Element), (to, Form::Element))
            }
            Action::Reduce { stage, inputs, outputs }
                if [stage.from, stage.to].contains(&Form::Packed) =>
            {
                let (wire, input) = (self.binding.program.choice.reducer.wire, &inputs[0]);
                let (input, outputs) =
                    (self.window(input, stage.from)?, self.windows(outputs, stage.to)?);
                match stage.to {
                    Form::Packed => outputs.iter().for_each(|packed| pack(wire, &input, packed)),
                    _ => unpack(wire, &input, &outputs),
                }
                Ok(())
            }
            Action::Reduce { stage, inputs, outputs } => {
                let kernel = self.binding.program.choice.reducer.kernel(*stage);
                let kernel = kernel
                    .ok_or_else(|| error!(Protocol, "this agent has no kernel for the operator"))?;
                self.apply(kernel, (inputs, stage.from), (outputs, stage.to))
            }
            Action::Send { .. } | Action::Receive { .. } => {
                Err(error!(Protocol, "a job cannot use the fabric"))
            }
        }
    }
}

pub struct Job {
    pub binding: Arc<Binding>,
    pub routine: usize,
    pub instructions: SmallVec<[u32; 12]>,
    pub elements: Range<u64>,
    /// `None` where the job is the whole routine, and so can use the thread's scratch.
    pub slots: Option<Window>,
    pub work: WorkId,
    /// Handing it to another thread would cost more than doing it.
    pub is_small: bool,
}

impl Job {
    fn routine(&self) -> &Routine {
        &self.binding.program.routines[self.routine]
    }

    pub fn memory_bytes(&self) -> u64 {
        let (reducer, count) =
            (&self.binding.program.choice.reducer, self.elements.end - self.elements.start);
        let instructions =
            self.instructions.iter().map(|at| &self.routine().instructions[*at as usize]);
        instructions.map(|instruction| instruction.memory_bytes(reducer, count)).sum()
    }

    /// The scratch, from where it is half a page off the first buffer that the kernel will copy to.
    fn placed(&self, scratch: &Window) -> Window {
        let target = self.routine().instructions.iter().find_map(|instruction| {
            let Action::Store { to, .. } = &instruction.action else { return None };
            let Region::Process { address, .. } = self.binding.region(to) else { return None };
            let width = self.binding.width(Form::Element) as u64;
            Some(address.wrapping_add((to.offset + self.elements.start) * width) as usize)
        });
        let wanted = target.unwrap_or(0).wrapping_add(ALIASING_BYTES / 2);
        scratch.part(wanted.wrapping_sub(scratch.as_ptr().addr()) % ALIASING_BYTES, SLOTS_BYTES)
    }

    pub fn run(&self, scratch: &Window) -> Result<()> {
        self.binding.float_modes.apply_to(|| self.run_in(&self.placed(scratch)))
    }

    fn run_in(&self, scratch: &Window) -> Result<()> {
        let Range { start, end } = self.elements;
        let piece = match (&self.slots, self.routine().slots) {
            (None, slots @ 1..) => {
                let bytes = SLOTS_BYTES / slots / ALIASING_BYTES * ALIASING_BYTES;
                bytes / self.binding.program.choice.widest / 64 * 64
            }
            _ => usize::MAX,
        };
        for start in (start..end).step_by(piece.max(1)) {
            let elements = start..end.min(start.saturating_add(piece as u64));
            let (binding, routine) = (&*self.binding, self.routine());
            let slots = self.slots.as_ref().or(Some(scratch));
            for instruction in
                self.instructions.iter().map(|at| &routine.instructions[*at as usize])
            {
                Chunk { binding, elements: elements.clone(), slots, routine, instruction }.run()?;
            }
        }
        Ok(())
    }
}
