//! The driver: one thread that turns a `node`, sleeps when that has nothing to do, and obeys the control plane.

mod commands;
mod hosts;
mod node;
mod poller;
mod reporter;
mod scheduling;
mod shards;
mod workers;

pub use commands::{Command, Handle, Surroundings};
pub use node::{Node, Parts};

use crate::datapath::SCRATCH_BYTES;
use crate::fabric::{Dial, Directory, Fabric};
use crate::host::HostLink;
use crate::protocol::{Config, Event, Protocol, SessionId};
use crate::sessions::{INLINE_BYTES_PER_SLOT, Limits, Sessions};
use crate::settings::{Role, Settings};
use crate::transfer::{Readiness, Staging};
use crate::wire::{Peer, ShardId};
use dpucoll_common::auth::Key;
use dpucoll_common::error::Context;
use dpucoll_common::limits::SLOTS;
use dpucoll_common::memory::Mapping;
use dpucoll_common::{Error, ErrorKind, Result, ensure};
use hosts::Hosts;
use poller::{Poller, Source, TICK};
use reporter::Reporter;
use shards::{Call, Shards};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use tokio::sync::{mpsc::UnboundedSender, oneshot};
use workers::Workers;

const NEWS_AT_ONCE: usize = 64;
/// How long a stopping agent waits for its last frames to be delivered.
const LINGER: Duration = Duration::from_secs(2);
/// How much of one session's small operations may be under way without credit.
const EARLY_BYTES: u64 = 4 << 20;

enum Life {
    Serving,
    Draining(Option<oneshot::Sender<()>>),
    Stopping(Option<oneshot::Sender<()>>, Instant),
}

struct Driver {
    node: Node,
    workers: Workers,
    shards: Shards,
    poller: Poller,
    hosts: Hosts,
    reporter: Reporter,
    settings: Arc<Settings>,
    commands: mpsc::Receiver<Command>,
    dials: UnboundedSender<Dial>,
    life: Life,
    has_uncounted: bool,
    now: Instant,
}

/// Starts the driver's threads.
pub fn start(surroundings: Surroundings) -> Result<Handle> {
    let ((commands, receiver), (report, started)) = (mpsc::channel(), mpsc::channel());
    let run = move || {
        scheduling::yield_to_hosts();
        let driver = Driver::new(surroundings, receiver);
        let _ = report
            .send(driver.as_ref().map(|driver| driver.poller.alarm.clone()).map_err(Error::clone));
        if let Ok(mut driver) = driver {
            driver.run();
            // A host takes the closing of its sockets to mean that its buffers are its own again. If a
            // worker still has a job, that is true only once the process has gone.
            std::mem::forget(driver);
        }
    };
    let thread = std::thread::Builder::new().name("engine".into()).spawn(run);
    thread.or_fail(ErrorKind::System, "cannot start the engine")?;
    let alarm = started.recv().or_fail(ErrorKind::System, "the engine did not start")??;
    Ok(Handle { commands, alarm })
}

fn parts(
    address: Peer,
    settings: &Settings,
    directory: Arc<Directory>,
    now: Instant,
) -> Result<Parts> {
    let Settings { engine, fabric, limits, .. } = settings;
    let config = Config {
        address,
        is_helper: settings.role == Role::Aggregator || settings.is_on_card(),
        offer: fabric.offer(),
        rack: fabric.rack.clone(),
        chunk_bytes: engine.chunk_size,
        shards: settings.shards(),
        teams_per_session: limits.teams_per_session,
        aggregated_teams: limits.aggregated_teams,
        join_timeout: limits.join_timeout,
        early_bytes: EARLY_BYTES,
        first_serial: u128::from_le_bytes(Key::random()?.0) as u64,
    };
    let limits =
        Limits { teams: limits.teams_per_session, operations: limits.operations_per_session };
    Ok(Parts {
        protocol: Protocol::new(config, now),
        sessions: Sessions::new(limits, directory, now),
        fabric: Fabric::new(ShardId::MAIN, fabric.timeout),
        staging: Staging::new(engine.pool_size)?,
        scratch: Staging::memory(SCRATCH_BYTES)?,
        job_depth: 4 * engine.threads,
    })
}

impl Driver {
    fn new(surroundings: Surroundings, commands: mpsc::Receiver<Command>) -> Result<Self> {
        let Surroundings { address, settings, metrics, directory, dials } = surroundings.clone();
        let (poller, now) = (Poller::new()?, Instant::now());
        Ok(Self {
            node: Node::new(parts(address.clone(), &settings, directory, now)?, now),
            workers: Workers::new(
                settings.engine.threads - 1,
                settings.engine.spin,
                poller.alarm.clone(),
            )?,
            shards: Shards::new(Arc::new(surroundings), poller.alarm.clone()),
            poller,
            hosts: Hosts::default(),
            reporter: Reporter::new(address, metrics),
            settings,
            commands,
            dials,
            life: Life::Serving,
            has_uncounted: false,
            now,
        })
    }

    fn read_clock(&mut self) {
        self.now = Instant::now();
        self.node.set_time(self.now);
    }

    fn run(&mut self) {
        let (mut last_work, mut next_tick, mut busy) = (self.now, self.now, Duration::ZERO);
        while !self.has_stopped() {
            let (started, worked) = (self.now, self.turn());
            self.read_clock();
            if worked {
                (last_work, busy) = (self.now, busy + (self.now - started));
            }
            let idle = self.now - last_work;
            if self.now >= next_tick {
                self.tick(std::mem::take(&mut busy));
                next_tick = self.now + TICK;
            } else if worked && self.node.is_running() {
                self.listen(Duration::ZERO);
            } else if worked
                || (idle < self.settings.engine.spin && !self.node.parts.fabric.is_streaming())
            {
                // Cores are often oversubscribed, and the host that we wait for may need this one.
                std::thread::yield_now();
                self.listen(Duration::ZERO);
            } else {
                let due = self.node.datapath.resumes_at.unwrap_or(next_tick).min(next_tick);
                self.sleep(due - self.now, idle);
            }
        }
    }

    /// Gives everything one go. Returns whether anything happened.
    fn turn(&mut self) -> bool {
        let mut worked = self.obey_commands() | self.node.turn();
        worked |= self.workers.turn(&mut self.node.jobs, &mut self.node.finished);
        if !(self.node.finished.is_empty() && self.node.parts.fabric.new.finished.is_empty()) {
            self.read_clock();
            worked |= self.node.settle();
        }
        if worked {
            self.reap();
        }
        while let Some(dial) = self.node.parts.fabric.new.dials.pop() {
            let _ = self.dials.send(dial);
        }
        self.start_and_wake_shards();
        // Counting waits for a lull, since a rank that shares this core is waiting for its result.
        if (!worked && self.has_uncounted) || self.node.news.len() >= NEWS_AT_ONCE {
            self.reporter.take_news(&mut self.node);
        }
        self.has_uncounted = worked;
        worked
    }

    fn reap(&mut self) {
        for session in self.hosts.reap(&self.node.parts.sessions) {
            self.reporter.settle_accounts(&mut self.node);
            self.reporter.close_account(session, self.now);
            self.node.parts.sessions.remove(session);
        }
    }

    fn start_and_wake_shards(&mut self) {
        let striped = &mut self.node.striped;
        if striped.stirred == 0 && striped.new.is_empty() {
            return;
        }
        if let Err(cause) = striped.new.drain(..).try_for_each(|new| self.shards.start(new)) {
            // Its operations would wait for ever, and the agent's end is an error that every rank sees.
            tracing::error!(cause = ?cause.to_string(), "lower engine.shards");
            std::process::exit(1);
        }
        self.shards.wake(std::mem::take(&mut striped.stirred));
    }

    fn call_shard(&mut self, shard: ShardId, call: Call) {
        self.node.striped.need(shard);
        self.start_and_wake_shards();
        self.shards.call(shard, call);
    }

    fn tick(&mut self, busy: Duration) {
        self.node.tick();
        self.node.settle();
        self.reporter.settle_accounts(&mut self.node);
        self.workers.tick();
        self.shards.tick();
        self.reap();
        self.reporter.set_gauges(
            &self.node,
            &self.settings,
            [self.hosts.most_registered(), self.shards.staging_bytes()],
            (self.now, busy),
        );
    }

    fn has_stopped(&mut self) -> bool {
        let Parts { sessions, fabric, .. } = &mut self.node.parts;
        let (answer, is_stopping) = match &mut self.life {
            Life::Serving => return false,
            Life::Draining(drained) => {
                (drained.take_if(|_| sessions.pending().all(|count| count == 0)), false)
            }
            Life::Stopping(stopped, since) => {
                fabric.hang_up();
                let is_connected = fabric.connection_count() > 0 || self.shards.are_connected();
                let is_quiet =
                    !is_connected && self.workers.are_idle() && self.node.striped.is_empty();
                (stopped.take_if(|_| is_quiet || self.now - *since > LINGER), true)
            }
        };
        answer.map(|answer| answer.send(())).is_some() && is_stopping
    }

    fn listen(&mut self, timeout: Duration) {
        if timeout.is_zero() && self.node.parts.fabric.connection_count() == 0 {
            return;
        }
        for (source, has_closed) in self.poller.wait(timeout) {
            match source {
                Source::Peer(index) => self.node.parts.fabric.note_wakeup(index),
                Source::SharedQueues => self.node.parts.fabric.note_queues_wakeup(),
                Source::Session(session) => {
                    if has_closed
                        | !self
                            .node
                            .parts
                            .sessions
                            .link(session)
                            .is_none_or(|link| link.note_wakeup())
                    {
                        self.node.close_session(session, "has ended");
                    }
                }
            }
        }
    }

    fn sleep(&mut self, mut timeout: Duration, idle: Duration) {
        self.poller.alarm.set();
        let is_busy = self.workers.has_news()
            || !self.node.jobs.is_empty()
            || self.obey_commands()
            || self.node.striped.stirred != 0
            || (!self.node.striped.is_empty() && self.turn())
            || self.node.parts.fabric.arm() == Readiness::Busy
            || self.node.parts.sessions.arm() == Readiness::Busy;
        if self.node.parts.sessions.has_triggers() {
            // A store wakes nobody, so triggers are polled, less often the longer they wait.
            timeout =
                timeout.min((idle / 8).clamp(Duration::from_micros(20), Duration::from_millis(1)));
        }
        self.listen(if is_busy { Duration::ZERO } else { timeout });
        self.poller.alarm.clear();
        self.node.parts.sessions.disarm();
        self.read_clock();
    }

    fn obey_commands(&mut self) -> bool {
        if !self.poller.alarm.take_mail() {
            return false;
        }
        let mut worked = false;
        while let Ok(command) = self.commands.try_recv() {
            self.obey(command);
            worked = true;
        }
        worked
    }

    fn obey(&mut self, command: Command) {
        self.reporter.take_news(&mut self.node);
        let node = &mut self.node;
        match command {
            Command::Open { link, host, tenant, throttle, opened, ended } => {
                let session = self.open_session(link, host).inspect(|session| {
                    self.hosts.insert(*session, ended);
                    self.reporter.jobs.open(*session, tenant, self.now);
                    if let Some(own) = self.node.parts.sessions.throttle(*session) {
                        *own = throttle;
                    }
                });
                _ = opened.send(session);
            }
            Command::Share { session, key, window, total, done } => {
                self.hosts.set_registered(session, total);
                node.parts
                    .sessions
                    .link(session)
                    .map(|link| link.share(key, window))
                    .map(|()| done.send(()));
            }
            Command::Close(session) => {
                node.close_session(session, "has ended");
                self.hosts.release(session);
                self.reap();
            }
            Command::Linked(ShardId::MAIN, link, terms) => {
                match self.poller.watch_link(&*link, node.parts.fabric.next_index()) {
                    Ok(()) => node.adopt(link, terms),
                    Err(cause) => node.parts.fabric.lose(&terms.peer, cause),
                }
            }
            Command::Linked(shard, link, terms) => {
                self.call_shard(shard, Call::Linked(link, terms))
            }
            Command::Unreachable(dial, denied, cause) => match dial.shard {
                ShardId::MAIN => node.parts.fabric.end_dial(dial, denied, cause),
                shard => self.call_shard(shard, Call::Unreachable(dial, denied, cause)),
            },
            Command::Ping(reply) => {
                _ = reply.send(!(self.workers.is_stuck() || self.shards.is_stuck()))
            }
            Command::Status(viewer, reply) => {
                self.reporter.settle_accounts(node);
                _ = reply.send(self.reporter.status(node, viewer, self.now));
            }
            Command::Jobs(viewer, reply) => {
                self.reporter.settle_accounts(node);
                _ = reply.send(self.reporter.jobs(viewer, self.now));
            }
            Command::Records(viewer, reply) => _ = reply.send(self.reporter.records(viewer)),
            Command::IsIdle(reply) => {
                let usage = node.usage();
                _ = reply.send(node.parts.sessions.len() + usage.teams + usage.meetings == 0);
            }
            Command::Drain(drained) => {
                node.handle(Event::Draining);
                self.life = Life::Draining(Some(drained));
            }
            Command::Stop(stopped) => {
                node.handle(Event::Draining);
                for session in node.parts.sessions.ids() {
                    node.close_session(session, "lost its agent, which was stopped");
                }
                self.shards.hang_up();
                self.life = Life::Stopping(Some(stopped), self.now);
            }
        }
    }

    fn open_session(&mut self, link: Box<dyn HostLink>, host: String) -> Result<SessionId> {
        let (sessions, most) = (&mut self.node.parts.sessions, self.settings.limits.sessions);
        ensure!(
            self.settings.role == Role::Node,
            AgentUnavailable,
            "it is an aggregator, which has no ranks"
        );
        ensure!(matches!(self.life, Life::Serving), AgentUnavailable, "the agent is shutting down");
        ensure!(
            sessions.len() < most,
            LimitReached,
            "the agent has {most} sessions (limits.sessions)"
        );
        let inline = Mapping::anonymous(SLOTS as usize * INLINE_BYTES_PER_SLOT)?;
        let source = Source::Session(sessions.next_id());
        link.wakeup_file().map_or(Ok(()), |file| self.poller.watch(file, source))?;
        tracing::debug!(%host, "session opened");
        Ok(sessions.open(link, host, inline.into()))
    }
}
