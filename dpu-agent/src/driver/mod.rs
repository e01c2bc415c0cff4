//! The driver: one thread that turns a `node`, sleeps when that has nothing to do, and obeys the control plane.

mod commands;
mod hosts;
mod inquiries;
mod node;
mod poller;
mod relay;
mod reporter;
mod scheduling;
mod shards;
mod workers;

pub use commands::{Command, Handle, Surroundings};
pub use inquiries::Inquiry;
pub use node::{Node, Parts};

use crate::datapath::SCRATCH_BYTES;
use crate::fabric::{Dial, Directory, Fabric};
use crate::host::HostLink;
use crate::protocol::{Config, Event, Protocol, SessionId};
use crate::sessions::{INLINE_BYTES_PER_SLOT, Limits, Sessions};
use crate::settings::{Role, Settings};
use crate::transfer::{Finished, Readiness, Staging};
use crate::wire::{Peer, ShardId};
use dpucoll_common::auth::Key;
use dpucoll_common::error::Context;
use dpucoll_common::limits::SLOTS;
use dpucoll_common::memory::Mapping;
use dpucoll_common::{ErrorKind, Result, ensure, error};
use hosts::Hosts;
use inquiries::Inquiries;
use poller::{Poller, Source, TICK};
use relay::{Errand, Relay, Station};
use reporter::{Gauges, Reporter};
use shards::{Mail, Shards};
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
    inquiries: Inquiries,
    settings: Arc<Settings>,
    commands: mpsc::Receiver<Command>,
    dials: UnboundedSender<Dial>,
    life: Life,
    has_uncounted: bool,
    /// Set while it waits for its errands.
    turn: Option<Turn>,
    now: Instant,
    last_work: Instant,
    next_tick: Instant,
    /// Since the last tick.
    busy: Duration,
}

struct Turn {
    started: Instant,
    worked: bool,
    /// It has handed out its jobs, and taken its own.
    has_shared: bool,
}

/// Starts the driver's threads.
pub fn start(surroundings: Surroundings) -> Result<Handle> {
    let (commands, receiver) = mpsc::channel();
    // Threads take their scheduling from the one that starts them.
    let start = move || {
        scheduling::yield_to_hosts();
        let relay = Relay::start()?;
        let driver = Driver::new(surroundings, receiver, &relay)?;
        let (alarm, late) = (driver.poller.alarm.clone(), driver.workers.late_reports());
        relay.add("engine".into(), driver, late).map(|()| alarm)
    };
    let thread = std::thread::Builder::new().spawn(start);
    let started = thread.or_fail(ErrorKind::System, "cannot start the engine")?.join();
    let alarm = started.unwrap_or_else(|_| Err(error!(System, "the engine did not start")))?;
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

impl Station for Driver {
    fn next(&mut self) -> Option<Errand> {
        loop {
            let mut turn = match self.turn.take() {
                Some(turn) => turn,
                None if self.has_stopped() => return None,
                None => self.begin_turn(),
            };
            if let Some(errand) = self.next_errand(&mut turn) {
                self.turn = Some(Turn { worked: true, ..turn });
                return Some(errand);
            }
            self.end_turn(turn.worked);
            self.pause(turn);
        }
    }

    fn report(&mut self, finished: Finished) {
        self.node.finished.push(finished);
    }
}

impl Driver {
    fn new(
        surroundings: Surroundings,
        commands: mpsc::Receiver<Command>,
        relay: &Arc<Relay>,
    ) -> Result<Self> {
        let Surroundings { address, settings, metrics, directory, dials } = surroundings.clone();
        let (poller, now) = (Poller::new()?, Instant::now());
        Ok(Self {
            node: Node::new(parts(address.clone(), &settings, directory, now)?, now),
            workers: Workers::new(
                settings.engine.threads - 1,
                settings.engine.spin,
                poller.alarm.clone(),
                relay,
            )?,
            shards: Shards::new(Arc::new(surroundings), poller.alarm.clone(), relay.clone()),
            poller,
            hosts: Hosts::default(),
            reporter: Reporter::new(address, metrics),
            settings,
            commands,
            dials,
            life: Life::Serving,
            inquiries: Inquiries::default(),
            has_uncounted: false,
            turn: None,
            now,
            last_work: now,
            next_tick: now,
            busy: Duration::ZERO,
        })
    }

    fn read_clock(&mut self) {
        self.now = Instant::now();
        self.node.set_time(self.now);
    }

    /// Reads every link once.
    fn begin_turn(&mut self) -> Turn {
        Turn {
            started: self.now,
            worked: self.obey_commands() | self.node.turn(),
            has_shared: false,
        }
    }

    /// Small copies go first. A turn has one large job, so that nothing else waits for long.
    fn next_errand(&mut self, turn: &mut Turn) -> Option<Errand> {
        loop {
            if let Some(job) = self.node.jobs.pop_front_if(|job| job.is_small) {
                return Some(Errand::Job(job));
            } else if let Some(copy) = self.node.parts.sessions.next_copy() {
                return Some(Errand::Copy(copy));
            }
            self.workers.collect(&mut self.node.finished);
            if !(self.node.finished.is_empty() && self.node.parts.fabric.new.finished.is_empty()) {
                self.read_clock();
                turn.worked |= self.node.settle();
            } else if std::mem::replace(&mut turn.has_shared, true) {
                return None;
            } else {
                return self.workers.share(&mut self.node.jobs).map(Errand::Job);
            }
        }
    }

    /// Between turns: looks at its connections, for the longer the less it has to do.
    fn pause(&mut self, Turn { started, worked, .. }: Turn) {
        self.read_clock();
        if worked {
            (self.last_work, self.busy) = (self.now, self.busy + (self.now - started));
        }
        let idle = self.now - self.last_work;
        if self.now >= self.next_tick {
            self.tick();
            self.next_tick = self.now + TICK;
        } else if worked && self.node.is_running() {
            self.listen(Duration::ZERO);
        } else if worked
            || (idle < self.settings.engine.spin && !self.node.parts.fabric.is_streaming())
        {
            // Cores are often oversubscribed, and the host that we wait for may need this one.
            std::thread::yield_now();
            self.listen(Duration::ZERO);
        } else {
            let due = self.node.datapath.resumes_at.unwrap_or(self.next_tick).min(self.next_tick);
            self.sleep(due - self.now, idle);
        }
    }

    fn end_turn(&mut self, worked: bool) {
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
        self.inquiries.attend(&mut self.node, &mut self.reporter, self.now);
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
        if striped.to_wake == 0 && striped.new.is_empty() {
            return;
        }
        if let Err(cause) = striped.new.drain(..).try_for_each(|new| self.shards.start(new)) {
            // Its operations would wait for ever, and the agent's end is an error that every rank sees.
            tracing::error!(cause = ?cause.to_string(), "lower engine.shards");
            std::process::exit(1);
        }
        self.shards.wake(std::mem::take(&mut striped.to_wake));
    }

    fn call_shard(&mut self, shard: ShardId, call: Mail) {
        self.node.striped.need(shard);
        self.start_and_wake_shards();
        self.shards.call(shard, call);
    }

    fn tick(&mut self) {
        self.node.tick();
        self.node.settle();
        self.reporter.settle_accounts(&mut self.node);
        self.inquiries.forget_abandoned();
        self.shards.tick();
        self.reap();
        self.reporter.set_gauges(
            &self.node,
            &self.settings,
            Gauges {
                registered_bytes: self.hosts.most_registered(),
                shards_staging_bytes: self.shards.staging_bytes(),
                busy: std::mem::take(&mut self.busy),
            },
            self.now,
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
                    !is_connected && !self.node.is_running() && self.node.striped.is_empty();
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
            || self.node.striped.to_wake != 0
            || (!self.node.striped.is_empty() && self.node.settle())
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
                let session = self.open_session(link, host.clone()).inspect(|session| {
                    self.hosts.insert(*session, ended);
                    self.reporter.jobs.open(*session, tenant, &host, self.now);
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
                self.call_shard(shard, Mail::Linked(link, terms))
            }
            Command::Unreachable(dial, denied, cause) => match dial.shard {
                ShardId::MAIN => node.parts.fabric.end_dial(dial, denied, cause),
                shard => self.call_shard(shard, Mail::Unreachable(dial, denied, cause)),
            },
            Command::Ping(reply) => _ = reply.send(!self.shards.is_stuck()),
            Command::Status(viewer, reply) => {
                self.reporter.settle_accounts(node);
                _ = reply.send(self.reporter.status(node, viewer, self.now));
            }
            Command::Trace(viewer, reply) => _ = reply.send(self.reporter.trace(viewer)),
            Command::FindJob(viewer, name, reply) => {
                _ = reply.send(self.reporter.find_job(node, viewer, &name))
            }
            Command::Inquire(inquiry) => self.inquiries.send(inquiry, node),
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
