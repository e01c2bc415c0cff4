//! Runs one operation's program on this node, chunk by chunk.
//!
//! Every node starts its chunks in the same order, and gives each all its staging at once. So the
//! earliest unfinished chunk has what it needs everywhere, and no node can wait on another for ever.

use super::group::Group;
use super::job::Binding;
use super::pipeline::{self, Pipeline};
use super::staging::Need;
use super::task::{Context, Task};
use super::{Io, OperationKey, Ticket};
use crate::fabric::{FrameKind, Header, Landing, Position};
use crate::schedule::{NodeId, Program, WINDOW_BYTES};
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::{Error, Result};
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::sync::Arc;

/// Walks a program's chunks in order of [`Position`].
struct Cursor {
    chunk: u64,
    /// The routines that have this chunk.
    routines: SmallVec<[u32; 8]>,
    next: usize,
}

impl Cursor {
    fn peek(&self) -> Option<(usize, u64)> {
        self.routines.get(self.next).map(|routine| (*routine as usize, self.chunk))
    }

    fn step(&mut self, program: &Program) {
        self.next += 1;
        if self.next == self.routines.len() {
            (self.chunk, self.next) = (self.chunk + 1, 0);
            self.routines.retain(|routine| {
                program.routines[*routine as usize].count > self.chunk * program.choice.chunk
            });
        }
    }
}

/// Where an operation stands among its team's large ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precedence {
    First,
    Following,
    /// It may finish the chunks that it has, and start no more.
    Waiting,
}

pub struct Execution {
    key: OperationKey,
    id: OperationId,
    pub binding: Arc<Binding>,
    cursor: Cursor,
    /// Started chunks, from the earliest that has not finished. `tasks[0]` has number `retired`.
    tasks: VecDeque<Task>,
    retired: u64,
    /// Tasks in which something may have become ready.
    stirred: Vec<u64>,
    window_bytes: usize,
    pipeline: Pipeline,
    /// Chunks that are wholly with the workers.
    local_tasks: usize,
    /// Tickets that have yet to come back. Until then, buffers and staging are still in use.
    pub outstanding: usize,
    /// By node, the last chunk that it has room for.
    credits: Vec<Option<Position>>,
}

impl Execution {
    pub fn new(key: OperationKey, id: OperationId, binding: Binding, group: &Group) -> Self {
        let program = &binding.program;
        let nodes = if program.choice.eager { 0 } else { group.topology.aggregator().index() + 1 };
        Self {
            key,
            id,
            cursor: Cursor {
                chunk: 0,
                routines: (0..program.routines.len() as u32).collect(),
                next: 0,
            },
            pipeline: Pipeline::new(program.routines.len()),
            binding: Arc::new(binding),
            tasks: VecDeque::new(),
            retired: 0,
            stirred: Vec::new(),
            window_bytes: 0,
            local_tasks: 0,
            outstanding: 0,
            credits: vec![None; nodes],
        }
    }

    pub fn is_eager(&self) -> bool {
        self.binding.program.choice.eager
    }

    pub fn is_finished(&self) -> bool {
        self.tasks.is_empty() && self.cursor.peek().is_none()
    }

    /// Starts whatever can start.
    pub fn advance(&mut self, group: &Group, precedence: Precedence, io: &mut Io) -> Result<()> {
        loop {
            while let Some(number) = self.stirred.pop() {
                self.drive(number, group, io)?;
            }
            self.admit(group, precedence, io)?;
            if self.stirred.is_empty() {
                return Ok(());
            }
            // Earliest first.
            self.stirred.reverse();
        }
    }

    fn drive(&mut self, number: u64, group: &Group, io: &mut Io) -> Result<()> {
        let Some(index) = number.checked_sub(self.retired).map(|index| index as usize) else {
            return Ok(());
        };
        let Some(task) = self.tasks.get_mut(index) else { return Ok(()) };
        let mut context = Context {
            binding: &self.binding,
            group,
            credits: &self.credits,
            operation: (self.key, self.id),
            number,
            is_earliest: index == 0,
            outstanding: &mut self.outstanding,
        };
        task.drive(&mut context, io)?;
        if let Some(weight) = task.release(&mut io.staging) {
            self.window_bytes -= weight;
            match task.is_local {
                true => self.local_tasks -= 1,
                false => self.pipeline.finish_chunk(std::time::Instant::now()),
            }
        }
        if index == 0 && task.is_finished() {
            self.tasks.pop_front();
            self.retired += 1;
            self.stirred.push(self.retired);
        }
        Ok(())
    }

    fn admit(&mut self, group: &Group, precedence: Precedence, io: &mut Io) -> Result<()> {
        let mut credited: SmallVec<[NodeId; 8]> = SmallVec::new();
        while let Some((routine, chunk)) = self.cursor.peek() {
            let is_full = self.window_bytes >= WINDOW_BYTES
                || self.tasks.len() >= pipeline::MOST
                || self.pipeline.is_full()
                || self.local_tasks >= io.workers.depth();
            let need = match precedence {
                _ if self.is_eager() => Need::Eager,
                _ if is_full => break,
                Precedence::First if self.tasks.is_empty() => Need::Essential,
                Precedence::First => Need::Pipelined,
                Precedence::Following => Need::Speculative,
                Precedence::Waiting => break,
            };
            let Some(task) =
                Task::new(&self.binding, routine, chunk, |bytes| io.staging.lease(bytes, need))?
            else {
                break;
            };
            if !self.is_eager() {
                credited.extend(task.senders(&self.binding));
            }
            self.window_bytes += task.weight;
            match task.is_local {
                true => self.local_tasks += 1,
                false => self.pipeline.start_chunk(),
            }
            self.stirred.push(self.retired + self.tasks.len() as u64);
            self.tasks.push_back(task);
            self.cursor.step(&self.binding.program);
        }
        credited.sort_unstable();
        credited.dedup();
        for (node, last) in credited.into_iter().filter_map(|node| Some((node, self.tasks.back()?)))
        {
            let mut header = group.header(FrameKind::Credit, self.id);
            header.position = last.position;
            let peer = group.reach(&mut io.fabric, node);
            io.fabric.send(peer, header, &[]);
        }
        Ok(())
    }

    pub fn credit(&mut self, from: NodeId, position: Position) {
        let Some(credit) = self.credits.get_mut(from.index()) else { return };
        let first = self.tasks.partition_point(|task| Some(task.position) <= *credit);
        let end = self.tasks.partition_point(|task| task.position <= position);
        self.stirred.extend((first..end).rev().map(|index| self.retired + index as u64));
        *credit = Some(position).max(*credit);
    }

    /// Where a chunk that has arrived belongs, if it is expected. Its ticket must be redeemed.
    pub fn landing(&mut self, from: NodeId, header: &Header) -> Option<Landing> {
        let index = self.tasks.binary_search_by_key(&header.position, |task| task.position).ok()?;
        let (window, instruction) =
            self.tasks[index].landing(&self.binding, from, header.len as usize)?;
        self.outstanding += 1;
        Some((
            window,
            Ticket::Instruction {
                operation: self.key,
                task: self.retired + index as u64,
                instruction,
            },
        ))
    }

    /// Takes a ticket back. `instruction` is the first of those that it stood for.
    pub fn redeem(&mut self, number: u64, instruction: u32, outcome: Result<()>) -> Result<()> {
        self.outstanding -= 1;
        let task = &mut self.tasks[(number - self.retired) as usize];
        outcome.map_err(|error: Error| task.blame(&self.binding, instruction, error))?;
        task.finish(instruction);
        self.stirred.push(number);
        Ok(())
    }

    /// Gives back the staging of an operation that has failed and has no ticket outstanding.
    pub fn abandon(&mut self, io: &mut Io) {
        self.tasks
            .drain(..)
            .filter_map(|task| task.lease)
            .for_each(|lease| io.staging.release(lease));
    }
}
