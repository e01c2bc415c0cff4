//! Runs one operation's program on this node, chunk by chunk.
//!
//! Every node starts its chunks in the same order, and gives each all its staging at once. So the
//! earliest unfinished chunk has what it needs everywhere, and no node can wait on another for ever.

use super::cursor::Cursor;
use super::io::Io;
use super::job::Binding;
use super::pipeline::Pipeline;
use super::task::{Context, Task};
use crate::fabric::Destination;
use crate::protocol::{Group, OperationKey, Pace, Precedence, agent_lost};
use crate::schedule::{Action, MOST_CHUNKS, Routine};
use crate::transfer::{Need, Staging, WorkId};
use crate::wire::{FrameKind, Header, Message, NodeId, Peer, Position, ShardId};
use dpucoll_common::{Error, Result, ensure};
use foldhash::HashMap;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

/// An operation, or one stripe of it, as it starts.
#[derive(Clone)]
pub struct Run {
    pub key: OperationKey,
    pub group: Arc<Group>,
    pub binding: Arc<Binding>,
    pub stripe: u8,
    pub is_early: bool,
    pub pace: Pace,
}

pub struct Execution {
    pub key: OperationKey,
    /// Its data path, and its place in that one's table.
    shard: ShardId,
    index: usize,
    group: Arc<Group>,
    binding: Arc<Binding>,
    stripe: u8,
    /// Its earliest chunk must not overtake another stripe's, and nothing will say when that has finished.
    pub is_fenced_off: bool,
    /// Its user's share of the fabric lets it start no chunk before then.
    not_before: Option<Instant>,
    /// Set while that holds it back.
    pub resumes_at: Option<Instant>,
    is_early: bool,
    pace: Pace,
    cursor: Cursor,
    /// Started chunks, from the earliest that has not finished. `tasks[0]` has number `retired`.
    tasks: VecDeque<Task>,
    retired: u64,
    /// Tasks in which something may have become ready.
    to_drive: Vec<u64>,
    /// What more it may have in flight.
    room_bytes: isize,
    /// What its finished chunks have read and written of this machine's memory.
    pub memory_bytes: u64,
    pipeline: Pipeline,
    /// Chunks that are wholly with the workers.
    local_tasks: usize,
    /// Work that has yet to be reported. Until then, buffers and staging are still in use.
    outstanding: usize,
    /// By node, the last chunk that it has room for.
    credits: HashMap<NodeId, Position>,
    /// From nodes where the operation is early, for tasks that have not started here.
    unplaced: Vec<Message>,
    /// A chunk came that fits nothing. Unless the agreement explains it, a peer is broken.
    stray: Option<NodeId>,
}

impl Execution {
    pub fn new(run: Run, shard: ShardId, index: usize) -> Self {
        let Run { key, group, binding, stripe, is_early, .. } = run;
        Self {
            key,
            shard,
            index,
            group,
            is_early,
            pace: Pace::Unagreed,
            cursor: Cursor::new(&binding.program, stripe),
            pipeline: Pipeline::new(binding.program.routines.len()),
            room_bytes: binding.program.choice.striping.window_bytes as isize,
            binding,
            stripe,
            is_fenced_off: false,
            not_before: None,
            resumes_at: None,
            tasks: VecDeque::new(),
            retired: 0,
            to_drive: Vec::new(),
            memory_bytes: 0,
            local_tasks: 0,
            outstanding: 0,
            credits: HashMap::default(),
            unplaced: Vec::new(),
            stray: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.outstanding == 0
    }

    pub fn set_pace(&mut self, pace: Pace, io: &mut Io<'_>) {
        if self.is_early && matches!((self.pace, pace), (Pace::Unagreed, Pace::Credited(_))) {
            let all = Position { chunk: u64::MAX, flow: u64::MAX };
            let senders = self.transfers().filter_map(|(_, action)| match action {
                Action::Receive { from, .. } => Some(*from),
                _ => None,
            });
            self.give_credit(senders.collect(), all, io);
        }
        self.pace = pace;
    }

    /// Of a small operation, whose flows are one chunk each.
    fn transfers(&self) -> impl Iterator<Item = (Position, &Action)> {
        self.binding.program.routines.iter().flat_map(|routine| {
            let position = Position { chunk: 0, flow: routine.id };
            routine.instructions.iter().map(move |instruction| (position, &instruction.action))
        })
    }

    /// Starts whatever can start. Returns whether the operation has finished.
    pub fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        if std::mem::take(&mut self.is_fenced_off) {
            self.to_drive.push(self.retired);
        }
        loop {
            self.admit(io)?;
            self.place_chunks();
            if self.to_drive.is_empty() {
                break;
            }
            // Earliest first.
            self.to_drive.sort_unstable_by(|a, b| b.cmp(a));
            while let Some(number) = self.to_drive.pop() {
                self.drive(number, io)?;
            }
        }
        if let Some(frontier) = self.binding.frontiers.get(usize::from(self.stripe)) {
            let earliest = self.tasks.front().map(Task::place).or(self.cursor.peek());
            frontier.store(earliest.map_or(u64::MAX, |place| self.ordinal(place)), Release);
        }
        if let Some(node) = self.stray {
            let peer = self.group.peer(node);
            ensure!(
                self.pace == Pace::Unagreed,
                Protocol,
                "the agent at {peer} sent a chunk that fits no step"
            );
        }
        Ok(self.tasks.is_empty() && self.cursor.peek().is_none() && self.may_finish())
    }

    /// Of a routine's chunk, among those of all stripes.
    fn ordinal(&self, (routine, chunk): (usize, u64)) -> u64 {
        chunk * self.binding.program.routines.len() as u64 + routine as u64
    }

    fn is_behind_another_stripe(&self, task: &Task) -> bool {
        let mut frontiers = self.binding.frontiers.iter().zip(0..);
        task.is_fenced(&self.binding)
            && frontiers.any(|(frontier, stripe)| {
                stripe != self.stripe && frontier.load(Acquire) < self.ordinal(task.place())
            })
    }

    fn may_finish(&self) -> bool {
        match self.pace {
            Pace::Unagreed => false,
            // What it has sent counts against its session until each receiver has room for it.
            Pace::Credited(_) if self.is_early => self.transfers().all(|(position, action)| {
                !matches!(action, Action::Send { to, .. } if self.credits.get(to) < Some(&position))
            }),
            Pace::Free | Pace::Credited(_) => true,
        }
    }

    /// Fails if it has yet to send to the peer, or receive from it.
    pub fn do_without(&self, peer: &Peer, cause: &Error) -> Result<()> {
        let Some(node) = self.group.node_at(peer) else { return Ok(()) };
        let mut later = self.cursor.routines_left(&self.binding.program).flat_map(Routine::peers);
        let is_needed = self.tasks.iter().any(|task| task.needs(&self.binding, node))
            || later.any(|peer| peer == node);
        if is_needed { Err(agent_lost(&self.group, node, cause)) } else { Ok(()) }
    }

    fn drive(&mut self, number: u64, io: &mut Io<'_>) -> Result<()> {
        let Some(index) = number.checked_sub(self.retired).map(|index| index as usize) else {
            return Ok(());
        };
        if index == 0 && !self.binding.frontiers.is_empty() {
            self.is_fenced_off =
                self.tasks.front().is_some_and(|task| self.is_behind_another_stripe(task));
        }
        let Some(task) = self.tasks.get_mut(index) else { return Ok(()) };
        let mut context = Context {
            binding: &self.binding,
            group: &self.group,
            credits: &self.credits,
            is_early: self.is_early,
            id: self.key.1,
            shard: self.shard,
            execution: self.index,
            number,
            is_earliest: index == 0 && !self.is_fenced_off,
            outstanding: &mut self.outstanding,
        };
        task.drive(&mut context, io)?;
        if let Some(weight) = task.release(io.staging) {
            self.room_bytes += weight as isize;
            self.memory_bytes += task.memory_bytes(&self.binding);
            match task.is_local {
                true => self.local_tasks -= 1,
                false => self.pipeline.finish_chunk(io.now),
            }
        }
        if index == 0 && task.is_finished() {
            self.tasks.pop_front();
            self.retired += 1;
            self.to_drive.push(self.retired);
        }
        Ok(())
    }

    fn admit(&mut self, io: &mut Io<'_>) -> Result<()> {
        let mut senders = SmallVec::new();
        self.resumes_at = None;
        while let Some((routine, chunk)) = self.cursor.peek() {
            let is_full = self.room_bytes <= 0
                || self.tasks.len() >= MOST_CHUNKS
                || self.pipeline.is_full()
                || self.local_tasks >= io.job_depth;
            let need = match self.pace {
                _ if self.is_early => Need::Eager,
                _ if is_full => break,
                Pace::Credited(Precedence::First) if self.tasks.is_empty() => Need::Essential,
                Pace::Credited(Precedence::First) => Need::Pipelined,
                Pace::Credited(Precedence::Following) => Need::Speculative,
                _ => break,
            };
            if let Some(throttle) = &self.binding.throttle {
                let due = *self.not_before.get_or_insert_with(|| throttle.book(0, io.now));
                self.resumes_at = Some(due).filter(|due| io.now < *due);
                if self.resumes_at.is_some() {
                    break;
                }
            }
            let Some(task) =
                Task::new(&self.binding, routine, chunk, |bytes| io.staging.lease(bytes, need))?
            else {
                break;
            };
            if !self.is_early {
                senders.extend(task.senders(&self.binding));
            }
            if let Some(throttle) = &self.binding.throttle {
                self.not_before = Some(throttle.book(task.sent_bytes(&self.binding), io.now));
            }
            self.room_bytes -= task.weight as isize;
            match task.is_local {
                true => self.local_tasks += 1,
                false => self.pipeline.start_chunk(),
            }
            self.to_drive.push(self.retired + self.tasks.len() as u64);
            self.tasks.push_back(task);
            self.cursor.step(&self.binding.program);
        }
        if let Some(last) = self.tasks.back() {
            self.give_credit(senders, last.position, io);
        }
        Ok(())
    }

    fn give_credit(&self, mut nodes: SmallVec<[NodeId; 8]>, position: Position, io: &mut Io<'_>) {
        nodes.sort_unstable();
        nodes.dedup();
        for node in nodes {
            let mut header = self.group.header(FrameKind::Credit, self.key.1);
            header.position = position;
            io.fabric.send(self.group.peer(node), header, &[]);
        }
    }

    pub fn take_credit(&mut self, peer: &Peer, position: Position) {
        let Some(node) = self.group.node_at(peer) else { return };
        let before = self.credits.get(&node).copied();
        let first = self.tasks.partition_point(|task| Some(task.position) <= before);
        let end = self.tasks.partition_point(|task| task.position <= position);
        self.to_drive.extend((first..end).map(|index| self.retired + index as u64));
        self.credits.insert(node, position.max(before.unwrap_or(position)));
    }

    pub fn take_chunk(&mut self, chunk: Message) {
        self.unplaced.push(chunk);
    }

    fn place_chunks(&mut self) {
        for chunk in std::mem::take(&mut self.unplaced) {
            if !self.cursor.has_passed(&self.binding.program, chunk.header.position) {
                self.unplaced.push(chunk);
            } else if let Some((window, WorkId::Instruction { task, instruction, .. })) =
                self.destination(&chunk.peer, &chunk.header)
            {
                window.write(&chunk.body);
                let _ = self.note_finished(task, instruction, Ok(()));
            }
        }
    }

    /// Where a chunk that has arrived belongs, if it is expected. Its work must be reported.
    pub fn destination(&mut self, peer: &Peer, header: &Header) -> Option<Destination> {
        let from = self.group.node_at(peer)?;
        let index = self.tasks.binary_search_by_key(&header.position, |task| task.position).ok();
        let found = index.and_then(|index| {
            let (window, instruction) =
                self.tasks[index].destination(&self.binding, from, header.len as usize)?;
            let task = self.retired + index as u64;
            Some((
                window,
                WorkId::Instruction { shard: self.shard, execution: self.index, task, instruction },
            ))
        });
        self.outstanding += usize::from(found.is_some());
        self.stray = self.stray.or(found.is_none().then_some(from));
        found
    }

    /// `instruction` is the first of those that the work stood for.
    pub fn note_finished(
        &mut self,
        number: u64,
        instruction: u32,
        outcome: Result<()>,
    ) -> Result<()> {
        self.outstanding -= 1;
        let task = &mut self.tasks[(number - self.retired) as usize];
        outcome.map_err(|error: Error| task.blame(&self.binding, instruction, error))?;
        task.finish(instruction);
        self.to_drive.push(number);
        Ok(())
    }

    /// It must be idle.
    pub fn give_back(&mut self, staging: &mut Staging) {
        self.tasks.drain(..).filter_map(|task| task.lease).for_each(|lease| staging.release(lease));
    }

    pub fn buffered_bytes(&self) -> usize {
        self.unplaced.iter().map(|chunk| chunk.body.len()).sum()
    }
}
