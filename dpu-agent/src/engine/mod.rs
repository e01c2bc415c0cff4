//! The engine: one thread that owns every session, team, operation and connection.
//!
//! An operation's way through it: `intake` reads the descriptor, `matching` pairs it with the other
//! ranks', `verdict` checks it against the other nodes', `execution` runs it a `task` at a time, and
//! `completion` answers the host. `membership` forms teams, `failure` ends them, and `shrink` makes a new one
//! of the survivors.

mod aggregation;
mod commands;
mod completion;
mod election;
mod execution;
mod failure;
mod group;
mod intake;
mod job;
mod matching;
mod membership;
mod operation;
mod pipeline;
mod poller;
mod probes;
mod rendezvous;
mod report;
mod scheduling;
mod session;
mod shrink;
mod signature;
mod staging;
mod task;
mod team;
mod timeouts;
mod triggers;
mod verdict;
mod workers;

pub use commands::{Command, Handle};
pub use group::Group;
pub use poller::{Poller, Source};
pub use session::Host;
pub use signature::Signature;

use crate::fabric::{Dial, Directory, Fabric, FrameKind, Header, Message, Notice, Peer};
use crate::host::Readiness;
use crate::settings::Settings;
use crate::telemetry::{Metrics, Recorder};
use dpucoll_common::auth::Key;
use dpucoll_common::error::Context;
use dpucoll_common::{Error, ErrorKind, Result};
use foldhash::HashMap;
use operation::Operation;
use rendezvous::Rendezvous;
use session::{Post, Session};
use slab::Slab;
use staging::Staging;
use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use team::Team;
use tokio::sync::{mpsc::UnboundedSender, oneshot};
use workers::Workers;

const TICK: Duration = Duration::from_millis(100);
/// How long a stopping agent waits for its last frames to be delivered.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SessionId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OperationKey(usize);

/// Stands for something that finishes later. What it names lives until it has come back.
#[derive(Clone, Copy, Debug)]
pub enum Ticket {
    Instruction { operation: OperationKey, task: u64, instruction: u32 },
    SideArea(SessionId),
    Trigger { session: SessionId, slot: u32 },
}

pub struct Finished {
    pub ticket: Ticket,
    pub outcome: Result<()>,
}

/// What operations act on.
struct Io {
    sessions: Slab<Session>,
    fabric: Fabric,
    staging: Staging,
    workers: Workers,
}

struct Engine {
    io: Io,
    teams: HashMap<Key, Team>,
    operations: Slab<Operation>,
    /// Operations that may be able to advance.
    runnable: VecDeque<OperationKey>,
    /// Posts that have come out from behind a chain, with their predecessor's outcome.
    released: VecDeque<(Post, Result<()>)>,
    finished: Vec<Finished>,
    rendezvous: Rendezvous,
    uplink: aggregation::Uplink,
    directory: Arc<Directory>,
    settings: Arc<Settings>,
    metrics: Arc<Metrics>,
    recorder: Recorder,
    poller: Poller,
    commands: mpsc::Receiver<Command>,
    life: Life,
    now: Instant,
}

enum Life {
    Serving,
    Draining(Option<oneshot::Sender<()>>),
    Stopping { _stopped: oneshot::Sender<()>, since: Instant },
}

/// What the engine shares with the control plane.
pub struct Surroundings {
    pub address: Peer,
    pub settings: Arc<Settings>,
    pub metrics: Arc<Metrics>,
    pub directory: Arc<Directory>,
    pub dials: UnboundedSender<Dial>,
}

/// Starts the engine's threads.
pub fn start(surroundings: Surroundings) -> Result<Handle> {
    let (commands, receiver) = mpsc::channel();
    let (report, started) = mpsc::channel();
    let run = move || {
        scheduling::yield_to_hosts();
        let engine = Engine::new(surroundings, receiver);
        let _ = report
            .send(engine.as_ref().map(|engine| engine.poller.alarm.clone()).map_err(Error::clone));
        engine.into_iter().for_each(Engine::run);
    };
    std::thread::Builder::new()
        .name("engine".into())
        .spawn(run)
        .or_fail(ErrorKind::System, "cannot start the engine")?;
    started
        .recv()
        .or_fail(ErrorKind::System, "the engine did not start")?
        .map(|alarm| Handle { commands, alarm })
}

impl Engine {
    fn new(surroundings: Surroundings, commands: mpsc::Receiver<Command>) -> Result<Self> {
        let Surroundings { address, settings, metrics, directory, dials } = surroundings;
        let poller = Poller::new()?;
        let io = Io {
            sessions: Slab::new(),
            fabric: Fabric::new(address, dials, settings.fabric.timeout, metrics.clone()),
            staging: Staging::new(settings.engine.pool_size)?,
            workers: Workers::new(
                settings.engine.threads - 1,
                settings.engine.spin,
                poller.alarm.clone(),
            )?,
        };
        Ok(Self {
            io,
            teams: HashMap::default(),
            operations: Slab::new(),
            runnable: VecDeque::new(),
            released: VecDeque::new(),
            finished: Vec::new(),
            rendezvous: Rendezvous::default(),
            uplink: Default::default(),
            directory,
            settings,
            metrics,
            recorder: Recorder::default(),
            poller,
            commands,
            life: Life::Serving,
            now: Instant::now(),
        })
    }

    fn run(mut self) {
        let (mut last_work, mut next_tick) = (self.now, self.now);
        let mut busy = Duration::ZERO;
        loop {
            let worked = self.turn();
            let started = std::mem::replace(&mut self.now, Instant::now());
            if worked {
                (last_work, busy) = (self.now, busy + (self.now - started));
            }
            if self.now >= next_tick {
                self.metrics.engine_busy_seconds.inc_by(std::mem::take(&mut busy).as_secs_f64());
                self.tick();
                next_tick = self.now + TICK;
                continue;
            }
            if self.has_stopped() {
                return;
            }
            // With nothing left in flight, the next request has to come from a host.
            if worked && !self.operations.is_empty() {
                self.listen(Duration::ZERO);
            } else if worked
                || (self.now - last_work < self.settings.engine.spin
                    && !self.io.fabric.is_streaming())
            {
                // Cores are often oversubscribed, and the host that we wait for may need this one.
                std::thread::yield_now();
                self.listen(Duration::ZERO);
            } else {
                self.sleep(next_tick - self.now, self.now - last_work);
            }
        }
    }

    /// Gives everything one go. Returns whether anything happened.
    fn turn(&mut self) -> bool {
        // Lost connections come first, so that a new team is not failed by an old loss.
        let mut worked = self.obey_commands() | self.read_fabric() | self.read_sessions();
        worked |= self.settle();
        self.io.fabric.flush(self.now);
        worked |= self.io.workers.turn(&mut self.finished);
        if self.settle() {
            self.io.fabric.flush(self.now);
            worked = true;
        }
        worked
    }

    /// Follows up all that has finished, until nothing more follows.
    fn settle(&mut self) -> bool {
        let mut worked = false;
        loop {
            self.finished.append(&mut self.io.fabric.finished);
            if let Some(finished) = self.finished.pop() {
                self.redeem(finished);
            } else if let Some((post, predecessor)) = self.released.pop_front() {
                self.release(post, predecessor);
            } else if let Some(operation) = self.runnable.pop_front() {
                self.advance(operation);
            } else {
                break;
            }
            worked = true;
        }
        self.io.sessions.iter_mut().for_each(|(_, session)| session.link.flush());
        worked
    }

    fn redeem(&mut self, Finished { ticket, outcome }: Finished) {
        match ticket {
            Ticket::Instruction { operation, task, instruction } => {
                self.redeem_instruction(operation, task, instruction, outcome)
            }
            Ticket::SideArea(session) => self.redeem_side_area(session, outcome),
            Ticket::Trigger { session, slot } => self.redeem_trigger(session, slot, outcome),
        }
    }

    fn read_fabric(&mut self) -> bool {
        let (teams, operations) = (&self.teams, &mut self.operations);
        let mut land = |peer: &Peer, header: &Header| {
            operations[teams.get(&header.team)?.operations.get(&header.operation)?.0]
                .landing(peer, header)
        };
        let worked = self.io.fabric.receive(self.now, &mut land);
        if self.io.fabric.messages.is_empty() && self.io.fabric.lost.is_empty() {
            return worked;
        }
        let (messages, lost) = (
            std::mem::take(&mut self.io.fabric.messages),
            std::mem::take(&mut self.io.fabric.lost),
        );
        // Bad news must not fail an operation that the frames before it have finished.
        for message in messages {
            if message.kind == FrameKind::Notice {
                self.settle();
            }
            self.hear(message);
        }
        for loss in lost {
            self.settle();
            self.lose_peer(&loss.peer, &loss.cause);
            self.finished.extend(loss.unfinished);
        }
        true
    }

    fn hear(&mut self, message: Message) {
        let Message { peer, header, .. } = &message;
        match message.kind {
            FrameKind::Notice => match serde_json::from_slice(&message.body) {
                Ok(notice) => self.hear_notice(notice, message),
                Err(cause) => self.io.fabric.lose(
                    peer,
                    ErrorKind::Protocol.because(format!("it sent a bad notice: {cause}")),
                ),
            },
            _ if self.teams.contains_key(&header.team) => self.hear_of_operation(message),
            FrameKind::Signature | FrameKind::Counts => {
                self.disown(peer, header.team, Notice::Failed)
            }
            _ => {}
        }
    }

    fn has_stopped(&mut self) -> bool {
        match &mut self.life {
            Life::Serving => false,
            Life::Draining(drained) => {
                if let Some(drained) = drained
                    .take_if(|_| self.io.sessions.iter().all(|(_, session)| session.pending == 0))
                {
                    let _ = drained.send(());
                }
                false
            }
            Life::Stopping { since, .. } => {
                self.io.fabric.hang_up();
                !self.io.fabric.is_connected() || self.now - *since > LINGER
            }
        }
    }

    fn tick(&mut self) {
        self.io.fabric.tick(self.now);
        self.rendezvous.expire(self.now, self.settings.limits.join_timeout, &mut self.io.fabric);
        self.check_deadlines();
        self.advance_shrinks();
        self.io.workers.tick();
        self.update_gauges();
    }

    fn listen(&mut self, timeout: Duration) {
        if timeout.is_zero() && !self.io.fabric.is_connected() {
            return;
        }
        let mut gone = Vec::new();
        for source in self.poller.wait(timeout) {
            match source {
                Source::Alarm => {}
                Source::Peer(index) => self.io.fabric.answer_bell(index),
                Source::Session(index) => gone.extend(
                    (!self.io.sessions[index].link.answer_bell()).then_some(SessionId(index)),
                ),
            }
        }
        gone.into_iter().for_each(|session| self.host_has_gone(session));
    }

    fn sleep(&mut self, mut timeout: Duration, idle: Duration) {
        self.poller.alarm.set();
        let mut is_busy = self.io.workers.has_news()
            || self.io.fabric.arm() == Readiness::Busy
            || self.obey_commands();
        for (_, session) in &mut self.io.sessions {
            is_busy |= session.arm() == Readiness::Busy;
            if !session.triggered.is_empty() {
                // A store wakes nobody, so triggers are polled, less often the longer they wait.
                timeout = timeout
                    .min((idle / 8).clamp(Duration::from_micros(20), Duration::from_millis(1)));
            }
        }
        self.listen(if is_busy { Duration::ZERO } else { timeout });
        self.poller.alarm.clear();
        self.io.sessions.iter_mut().for_each(|(_, session)| session.link.disarm());
        self.now = Instant::now();
    }
}
