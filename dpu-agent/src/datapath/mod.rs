//! The data path: runs the operations that the protocol has started, an `execution` for each and a `task` for
//! each of its chunks. Copies and reductions become `job`s, which any thread can do. A large operation is
//! `striped` over `shard`s, each of which is a data path of its own.

mod cursor;
mod execution;
mod io;
mod job;
mod movers;
mod pipeline;
mod shard;
mod striped;
mod task;

pub use execution::Run;
pub use io::Io;
pub use job::{Job, SCRATCH_BYTES};
pub use movers::Handover;
pub use shard::{Mailbox, Order, Shard};
pub use striped::Striped;

use crate::fabric::Destination;
use crate::host::Transfer;
use crate::protocol::{OperationKey, Pace, Progress, SessionId, Start};
use crate::sessions::Sessions;
use crate::transfer::{Finished, WorkId};
use crate::wire::{Header, Message, Peer, TeamKey};
use dpucoll_common::processor::caches;
use dpucoll_common::{Error, Result};
use dpucoll_reduce::FloatModes;
use execution::Execution;
use foldhash::HashMap;
use job::Binding;
use slab::Slab;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running,
    /// It has reported an error, and waits to be cancelled.
    Broken,
    /// It starts nothing more, and waits for what it has started.
    Cancelled,
}

struct Entry {
    execution: Execution,
    state: State,
    is_queued: bool,
}

/// What a step leaves to the thread that owns the data path.
pub enum Step {
    Progress(OperationKey, Progress),
    Transfer(SessionId, Transfer),
    /// Work that is not of its own operations.
    Finished(Finished),
    /// It needs nothing but another step.
    Advanced,
}

#[derive(Default)]
pub struct DataPath {
    entries: Slab<Entry>,
    indices: HashMap<OperationKey, usize>,
    /// Those that may be able to advance.
    runnable: VecDeque<usize>,
    progress: VecDeque<(OperationKey, Progress)>,
    /// When the first of those that are throttled may go on.
    pub resumes_at: Option<Instant>,
    /// What finished operations have read and written of this machine's memory, for the driver to take.
    pub memory_bytes: u64,
}

/// Takes an operation's buffers from its sessions.
pub fn bind(start: Start, sessions: &mut Sessions) -> Run {
    let Start { key, group, program, requests, is_early, pace, .. } = start;
    let locals: SmallVec<[_; 2]> =
        requests.into_iter().filter_map(|request| sessions.take_buffers(request)).collect();
    let float_modes = FloatModes::of_bits(locals.iter().fold(0, |all, own| all | own.float_modes));
    // Results this large would only push other data out of the cache.
    let streams =
        locals.iter().map(|local| local.bytes).sum::<u64>() >= caches().shared_bytes as u64 / 2;
    let mut instructions = program.routines.iter().flat_map(|routine| &routine.instructions);
    let fenced = Some(program.choice.striping.stripes)
        .filter(|count| *count > 1 && instructions.any(|own| own.fenced));
    let frontiers = (0..fenced.unwrap_or(0)).map(|_| 0.into()).collect();
    let sender = locals.first().filter(|_| group.topology.node_count() > 1 && !is_early);
    let throttle = sender.and_then(|local| sessions.throttle(local.session)?.clone());
    let binding = Arc::new(Binding { program, locals, streams, float_modes, frontiers, throttle });
    Run { key, group, binding, stripe: 0, is_early, pace }
}

impl DataPath {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Does the next thing that is due. `None` if nothing is.
    pub fn step(&mut self, io: &mut Io<'_>) -> Option<Step> {
        if !io.fabric.new.finished.is_empty() {
            io.finished.append(&mut io.fabric.new.finished);
        }
        if let Some((key, progress)) = self.progress.pop_front() {
            return Some(Step::Progress(key, progress));
        } else if let Some((session, transfer)) = io.transfers.pop_front() {
            return Some(Step::Transfer(session, transfer));
        }
        match io.finished.pop() {
            Some(Finished {
                work: WorkId::Instruction { shard, execution, task, instruction },
                outcome,
            }) if shard == io.fabric.shard => {
                self.note_finished(execution, task, instruction, outcome);
                Some(Step::Advanced)
            }
            Some(finished) => Some(Step::Finished(finished)),
            None => self.advance(io).then_some(Step::Advanced),
        }
    }

    pub fn start(&mut self, run: Run, io: &mut Io<'_>) {
        let (index, key, pace) = (self.entries.vacant_key(), run.key, run.pace);
        let mut execution = Execution::new(run, io.fabric.shard, index);
        execution.set_pace(pace, io);
        self.entries.insert(Entry { execution, state: State::Running, is_queued: false });
        self.indices.insert(key, index);
        self.make_runnable(index);
    }

    fn make_runnable(&mut self, index: usize) -> &mut Entry {
        let entry = &mut self.entries[index];
        if !std::mem::replace(&mut entry.is_queued, true) {
            self.runnable.push_back(index);
        }
        entry
    }

    /// `None` for an operation that has ended here, which credit and news may outlive.
    fn running(&mut self, key: OperationKey) -> Option<&mut Execution> {
        let entry = self.make_runnable(*self.indices.get(&key)?);
        (entry.state == State::Running).then_some(&mut entry.execution)
    }

    pub fn set_pace(&mut self, key: OperationKey, pace: Pace, io: &mut Io<'_>) {
        self.running(key).into_iter().for_each(|execution| execution.set_pace(pace, io));
    }

    pub fn take_credit(&mut self, Message { peer, header, .. }: &Message) {
        let execution = self.running((header.team, header.operation));
        execution.into_iter().for_each(|execution| execution.take_credit(peer, header.position));
    }

    pub fn take_chunk(&mut self, chunk: Message) {
        if let Some(execution) = self.running((chunk.header.team, chunk.header.operation)) {
            execution.take_chunk(chunk);
        }
    }

    pub fn destination(&mut self, peer: &Peer, header: &Header) -> Option<Destination> {
        self.running((header.team, header.operation))?.destination(peer, header)
    }

    pub fn cancel(&mut self, key: OperationKey) {
        if let Some(index) = self.indices.get(&key) {
            self.make_runnable(*index).state = State::Cancelled;
        }
    }

    fn note_finished(&mut self, index: usize, task: u64, instruction: u32, outcome: Result<()>) {
        let noted = self.make_runnable(index).execution.note_finished(task, instruction, outcome);
        noted.unwrap_or_else(|cause| self.report_error(index, cause));
    }

    /// Has the stripes that wait for others look again. Returns whether there are any.
    pub fn poll_fences(&mut self) -> bool {
        let waits = |entry: &Entry| entry.state == State::Running && entry.execution.is_fenced_off;
        let waiting: SmallVec<[_; 4]> =
            self.entries.iter().filter(|own| waits(own.1)).map(|own| own.0).collect();
        waiting.iter().for_each(|index| _ = self.make_runnable(*index));
        !waiting.is_empty()
    }

    /// A shard has lost its connection to a peer, or failed to make one for the teams `diallers`.
    pub fn lose(&mut self, peer: &Peer, cause: &Error, diallers: Option<&[TeamKey]>) {
        let is_hit =
            |entry: &Entry| diallers.is_none_or(|teams| teams.contains(&entry.execution.key.0));
        let hit = self.entries.iter().filter(|(_, entry)| is_hit(entry));
        let broken: Vec<_> = hit
            .filter_map(|(at, own)| Some((at, own.execution.do_without(peer, cause).err()?)))
            .collect();
        broken.into_iter().for_each(|(index, fault)| self.report_error(index, fault));
    }

    fn report_error(&mut self, index: usize, cause: Error) {
        let Entry { execution, state, .. } = &mut self.entries[index];
        if *state == State::Running {
            *state = State::Broken;
            self.progress.push_back((execution.key, Progress::Broke(cause)));
        }
    }

    /// Gives one operation its turn. Returns false if none needs one.
    fn advance(&mut self, io: &mut Io<'_>) -> bool {
        if self.resumes_at.take_if(|due| *due <= io.now).is_some() {
            let held =
                self.entries.iter().filter(|(_, entry)| entry.execution.resumes_at.is_some());
            held.map(|(index, _)| index)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|index| _ = self.make_runnable(index));
        }
        let Some(index) = self.runnable.pop_front() else { return false };
        let Entry { execution, state, is_queued } = &mut self.entries[index];
        *is_queued = false;
        let outcome = match state {
            State::Running => {
                execution.advance(io).map(|is_finished| is_finished.then_some(Progress::Finished))
            }
            State::Broken => Ok(None),
            // Buffers go back to their hosts only when nothing touches them any more.
            State::Cancelled => Ok(execution.is_idle().then_some(Progress::Drained)),
        };
        match outcome {
            Ok(None) if *state == State::Running => {
                self.resumes_at = self.resumes_at.into_iter().chain(execution.resumes_at).min()
            }
            Ok(None) => {}
            Ok(Some(progress)) => {
                execution.give_back(io.staging);
                self.indices.remove(&execution.key);
                self.memory_bytes += execution.memory_bytes;
                self.progress.push_back((execution.key, progress));
                self.entries.remove(index);
            }
            Err(cause) => self.report_error(index, cause),
        }
        true
    }

    /// In chunks that came before there was room for them.
    pub fn buffered_bytes(&self) -> usize {
        self.entries.iter().map(|(_, entry)| entry.execution.buffered_bytes()).sum()
    }
}
