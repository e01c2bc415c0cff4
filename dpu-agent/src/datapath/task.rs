//! One chunk of one flow on this node: which of its instructions have run, and starting the rest.

use super::io::Io;
use super::job::{Binding, Chunk, Job, MAX_SCRATCH_SLOTS};
use crate::host::{Direction, Region, Transfer};
use crate::protocol::Group;
use crate::schedule::{Action, Instruction, Place, Span};
use crate::transfer::{Lease, Staging, WorkId};
use crate::wire::{FrameKind, NodeId, Position, ShardId};
use dpucoll_common::descriptor::{Area, OperationId};
use dpucoll_common::memory::Window;
use dpucoll_common::{Error, Result};
use dpucoll_reduce::Form;
use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};
use std::ops::Range;
use std::sync::Arc;

/// A job that touches less than this is done by the thread that makes it.
const SMALL_JOB_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Pending,
    /// Under the id that names this instruction, which is the first of its job.
    Started(u32),
    Finished,
}

/// What a task needs from its operation.
pub struct Context<'a> {
    pub binding: &'a Arc<Binding>,
    pub group: &'a Group,
    pub credits: &'a HashMap<NodeId, Position>,
    /// It sends without waiting for credit.
    pub is_early: bool,
    pub id: OperationId,
    pub shard: ShardId,
    pub execution: usize,
    pub number: u64,
    /// Every earlier chunk has finished.
    pub is_earliest: bool,
    pub outstanding: &'a mut usize,
}

impl Context<'_> {
    fn issue(&mut self, instruction: u32) -> WorkId {
        *self.outstanding += 1;
        WorkId::Instruction {
            shard: self.shard,
            execution: self.execution,
            task: self.number,
            instruction,
        }
    }
}

pub struct Task {
    pub position: Position,
    routine: usize,
    elements: Range<u64>,
    pub lease: Option<Lease>,
    /// What it counts against the operation's window, until it has finished.
    pub weight: usize,
    /// It is one job, which waits for nothing.
    pub is_local: bool,
    states: SmallVec<[State; 12]>,
    unfinished: usize,
}

/// The copy behind an instruction, if only the host link can make it.
fn deferred<'a>(
    binding: &Binding,
    action: &'a Action,
) -> Option<(Direction, Area, &'a Span, &'a Place)> {
    let (direction, span, place) = match action {
        Action::Fetch { from, to } => (Direction::FromHost, from, to),
        Action::Store { from, to } => (Direction::ToHost, to, from),
        _ => return None,
    };
    match binding.region(span) {
        Region::Deferred(area) => Some((direction, *area, span, place)),
        _ => None,
    }
}

fn is_for_a_job(binding: &Binding, action: &Action) -> bool {
    !matches!(action, Action::Send { .. } | Action::Receive { .. })
        && deferred(binding, action).is_none()
}

impl Task {
    /// `None` if `lease` has no staging for it yet.
    pub fn new(
        binding: &Binding,
        index: usize,
        chunk: u64,
        lease: impl FnOnce(usize) -> Result<Option<Lease>>,
    ) -> Result<Option<Self>> {
        let (routine, stride) = (&binding.program.routines[index], binding.program.choice.chunk);
        let elements = chunk * stride..routine.count.min((chunk + 1) * stride);
        let slot_bytes = binding.slot_bytes(elements.end - elements.start);
        let is_local = !routine.is_batch
            && routine.slots <= MAX_SCRATCH_SLOTS
            && routine.instructions.iter().all(|instruction| {
                !instruction.fenced && is_for_a_job(binding, &instruction.action)
            });
        let slots = if is_local { 0 } else { routine.slots };
        let lease = match slots {
            0 => None,
            _ => match lease(slots * slot_bytes)? {
                None => return Ok(None),
                granted => granted,
            },
        };
        Ok(Some(Self {
            position: Position { chunk, flow: routine.id },
            routine: index,
            elements,
            lease,
            weight: slots.max(1) * slot_bytes,
            is_local,
            states: smallvec![State::Pending; routine.instructions.len()],
            unfinished: routine.instructions.len(),
        }))
    }

    fn instructions<'a>(&self, binding: &'a Binding) -> &'a [Instruction] {
        &binding.program.routines[self.routine].instructions
    }

    fn chunk<'a>(&'a self, binding: &'a Binding, instruction: u32) -> Chunk<'a> {
        Chunk {
            binding,
            elements: self.elements.clone(),
            slots: self.lease.as_ref().map(|lease| &lease.window),
            routine: &binding.program.routines[self.routine],
            instruction: &self.instructions(binding)[instruction as usize],
        }
    }

    pub fn senders<'a>(&self, binding: &'a Binding) -> impl Iterator<Item = NodeId> + 'a {
        self.instructions(binding).iter().filter_map(|instruction| match instruction.action {
            Action::Receive { from, .. } => Some(from),
            _ => None,
        })
    }

    /// Its routine, and its chunk.
    pub fn place(&self) -> (usize, u64) {
        (self.routine, self.position.chunk)
    }

    pub fn is_fenced(&self, binding: &Binding) -> bool {
        self.instructions(binding).iter().any(|instruction| instruction.fenced)
    }

    pub fn needs(&self, binding: &Binding, node: NodeId) -> bool {
        let mut all = self.instructions(binding).iter().zip(&self.states);
        all.any(|(instruction, state)| {
            *state != State::Finished && instruction.peer() == Some(node)
        })
    }

    pub fn memory_bytes(&self, binding: &Binding) -> u64 {
        let (reducer, count) =
            (&binding.program.choice.reducer, self.elements.end - self.elements.start);
        self.instructions(binding).iter().map(|own| own.memory_bytes(reducer, count)).sum()
    }

    pub fn sent_bytes(&self, binding: &Binding) -> usize {
        let (reducer, count) =
            (&binding.program.choice.reducer, self.elements.end - self.elements.start);
        let sends = self
            .instructions(binding)
            .iter()
            .filter(|own| matches!(own.action, Action::Send { .. }));
        sends.map(|send| send.memory_bytes(reducer, count) as usize).sum()
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// Starts every instruction that is ready. Copies and reductions that follow from each other go
    /// into one job, so that the chunk stays in one core's cache.
    pub fn drive(&mut self, context: &mut Context<'_>, io: &mut Io<'_>) -> Result<()> {
        let binding = context.binding;
        loop {
            let mut batch: SmallVec<[u32; 12]> = SmallVec::new();
            for (instruction, index) in self.instructions(binding).iter().zip(0u32..) {
                if self.states[index as usize] != State::Pending
                    || (instruction.fenced && !context.is_earliest)
                {
                    continue;
                }
                let in_batch = State::Started(batch.first().copied().unwrap_or(index));
                let mut before = instruction.after.iter().map(|earlier| self.states[*earlier]);
                if !is_for_a_job(binding, &instruction.action) {
                    if before.all(|state| state == State::Finished) {
                        self.start_transfer(index, &instruction.action, context, io)?;
                    }
                } else if before.all(|state| state == State::Finished || state == in_batch) {
                    self.states[index as usize] = in_batch;
                    batch.push(index);
                }
            }
            if batch.is_empty() || !self.start_job(batch, context, io)? {
                return Ok(());
            }
        }
    }

    /// Returns whether the job has finished already.
    fn start_job(
        &mut self,
        instructions: SmallVec<[u32; 12]>,
        context: &mut Context<'_>,
        io: &mut Io<'_>,
    ) -> Result<bool> {
        let (binding, first) = (context.binding, instructions[0]);
        let bytes =
            binding.slot_bytes(self.elements.end - self.elements.start) * binding.locals.len();
        let job = Job {
            binding: binding.clone(),
            routine: self.routine,
            instructions,
            elements: self.elements.clone(),
            slots: self.lease.as_ref().map(|lease| lease.window.clone()),
            work: context.issue(first),
            is_small: bytes <= SMALL_JOB_BYTES && binding.program.choice.eager,
        };
        if !job.is_small {
            io.jobs.push_back(job);
            return Ok(false);
        } else if binding.process_memories().next().is_some() {
            io.jobs.push_front(job);
            return Ok(false);
        }
        *context.outstanding -= 1;
        job.run(io.scratch)?;
        self.finish(first);
        Ok(true)
    }

    fn start_transfer(
        &mut self,
        index: u32,
        action: &Action,
        context: &mut Context<'_>,
        io: &mut Io<'_>,
    ) -> Result<()> {
        let (binding, group) = (context.binding, context.group);
        let chunk = self.chunk(binding, index);
        let mut is_finished = false;
        if let Some((direction, area, span, place)) = deferred(binding, action) {
            let (offset, window) = (chunk.offset(span), chunk.window(place, Form::Element)?);
            let transfer = Transfer { direction, area, offset, window, work: context.issue(index) };
            io.transfers.push_back((binding.locals[span.local].session, transfer));
        } else if let Action::Send { from, to, form } = action {
            is_finished = context.is_early;
            if !is_finished && context.credits.get(to) < Some(&self.position) {
                return Ok(());
            }
            let (window, peer) = (chunk.window(from, *form)?, group.peer(*to));
            let mut header = group
                .header(if is_finished { FrameKind::Eager } else { FrameKind::Bulk }, context.id);
            header.position = self.position;
            if is_finished {
                let mut body = Vec::new();
                window.append_to(&mut body);
                io.fabric.send(peer, header, &body);
            } else {
                io.fabric.send_bulk(peer, header, window, context.issue(index));
            }
        } else {
            // A receive starts when its frame arrives.
            return Ok(());
        }
        self.states[index as usize] = State::Started(index);
        if is_finished {
            self.finish(index);
        }
        Ok(())
    }

    pub fn destination(
        &mut self,
        binding: &Binding,
        sender: NodeId,
        len: usize,
    ) -> Option<(Window, u32)> {
        let (to, form, index) =
            self.instructions(binding).iter().zip(0u32..).find_map(|(instruction, index)| {
                match &instruction.action {
                    Action::Receive { from, to, form }
                        if *from == sender && self.states[index as usize] == State::Pending =>
                    {
                        Some((to, *form, index))
                    }
                    _ => None,
                }
            })?;
        let window = self.chunk(binding, index).window(to, form).ok()?;
        (window.len() == len).then(|| {
            self.states[index as usize] = State::Started(index);
            (window, index)
        })
    }

    pub fn finish(&mut self, first: u32) {
        for state in self.states[first as usize..]
            .iter_mut()
            .filter(|state| **state == State::Started(first))
        {
            *state = State::Finished;
            self.unfinished -= 1;
        }
    }

    /// Names the rank whose memory the host link failed to reach.
    pub fn blame(&self, binding: &Binding, instruction: u32, error: Error) -> Error {
        match deferred(binding, &self.instructions(binding)[instruction as usize].action) {
            Some((.., span, _)) => error
                .within(binding.locals[span.local].rank)
                .blaming(binding.locals[span.local].rank.0),
            None => error,
        }
    }

    /// Once the task has finished, gives back its staging and returns its weight, once.
    pub fn release(&mut self, staging: &mut Staging) -> Option<usize> {
        if !self.is_finished() || self.weight == 0 {
            return None;
        }
        if let Some(lease) = self.lease.take() {
            staging.release(lease);
        }
        Some(std::mem::take(&mut self.weight))
    }
}
