//! One agent's layers, joined: what the links report becomes the protocol's events, and its effects become calls.
//! It makes no system call of its own, so the simulator runs it too.

use crate::datapath::{self, DataPath, Handover, Io, Job, Order, Step, Striped};
use crate::fabric::{Fabric, Link, Linked, Loss};
use crate::host::Transfer;
use crate::protocol::{Effect, Effects, Event, News, Protocol, SessionId, Start, Usage};
use crate::sessions::Sessions;
use crate::transfer::{Finished, Staging, WorkId};
use crate::wire::{FrameKind, ShardId};
use dpucoll_common::memory::Window;
use std::collections::VecDeque;
use std::time::Instant;

/// The parts of a node that its driver makes.
pub struct Parts {
    pub protocol: Protocol,
    pub sessions: Sessions,
    pub fabric: Fabric,
    pub staging: Staging,
    pub scratch: Window,
    pub job_depth: usize,
}

pub struct Node {
    pub parts: Parts,
    pub datapath: DataPath,
    pub striped: Striped,
    effects: Effects,
    transfers: VecDeque<(SessionId, Transfer)>,
    now: Instant,
    /// For the driver to have done, and to report in `finished`.
    pub jobs: VecDeque<Job>,
    pub finished: Vec<Finished>,
    /// For the driver to take.
    pub news: Vec<News>,
}

impl Node {
    pub fn new(parts: Parts, now: Instant) -> Self {
        let (datapath, striped, effects, transfers, jobs, finished, news) = Default::default();
        Self { parts, datapath, striped, effects, transfers, now, jobs, finished, news }
    }

    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
        self.parts.sessions.set_time(now);
    }

    fn split(&mut self) -> (&mut DataPath, Io<'_>) {
        let Parts { fabric, staging, scratch, job_depth, .. } = &mut self.parts;
        let (transfers, jobs, job_depth, now) =
            (&mut self.transfers, &mut self.jobs, *job_depth, self.now);
        (
            &mut self.datapath,
            Io {
                transfers,
                finished: &mut self.finished,
                fabric,
                staging,
                jobs,
                job_depth,
                scratch,
                now,
            },
        )
    }

    pub fn handle(&mut self, event: Event) {
        self.parts.protocol.handle(self.now, event, &mut self.effects);
        while let Some(effect) = self.effects.pop_front() {
            let Parts { sessions, fabric, .. } = &mut self.parts;
            match effect {
                Effect::Reply(request, reply) => sessions.reply(request, reply),
                Effect::Release(request) => sessions.release(request),
                Effect::Connect { peer, team, credential, expectation } => {
                    fabric.connect(peer, team, (credential, expectation))
                }
                Effect::Withdraw(peer, team) => fabric.withdraw(&peer, team),
                Effect::Send(peer, header, body) => fabric.send(&peer, header, &body),
                Effect::Start(start) => self.start(start),
                Effect::Pace(key, pace) => {
                    self.striped.set_pace(key, pace);
                    let (datapath, mut io) = self.split();
                    datapath.set_pace(key, pace, &mut io)
                }
                Effect::Chunk(chunk) => self.datapath.take_chunk(chunk),
                Effect::Cancel(key) => {
                    self.striped.cancel(key);
                    self.datapath.cancel(key)
                }
                Effect::News(news) => self.news.push(news),
            }
        }
    }

    fn start(&mut self, mut start: Start) {
        let credential = start.credential.take();
        let run = datapath::bind(start, &mut self.parts.sessions);
        match credential {
            Some(credential) => self.striped.start(run, credential),
            None => {
                let (datapath, mut io) = self.split();
                datapath.start(run, &mut io)
            }
        }
    }

    /// Reads every link once, and does all that follows. Returns whether anything happened.
    pub fn turn(&mut self) -> bool {
        // Lost connections come first, so that a new team is not failed by an old loss.
        let mut worked = !self.parts.fabric.is_idle() && self.read_fabric();
        worked |= self.parts.sessions.poll(&mut self.parts.staging, &mut self.finished);
        worked | self.settle()
    }

    /// Follows up all that has finished, and sends what that gives. Returns whether there was anything.
    pub fn settle(&mut self) -> bool {
        let worked = self.follow_up();
        self.parts.sessions.flush();
        // A small job is done next, and its data goes in one message with the signature.
        if !self.parts.fabric.is_idle() && self.jobs.front().is_none_or(|job| !job.is_small) {
            self.parts.fabric.flush(self.now);
        }
        worked
    }

    fn follow_up(&mut self) -> bool {
        let mut worked = false;
        loop {
            if let Some((key, progress)) = self.striped.next_progress(&mut self.transfers) {
                self.handle(Event::Progress(key, progress));
            } else if let Some(event) = self.parts.sessions.next_event() {
                self.handle(event);
            } else {
                let (datapath, mut io) = self.split();
                match datapath.step(&mut io) {
                    Some(Step::Progress(key, progress)) => {
                        self.handle(Event::Progress(key, progress))
                    }
                    Some(Step::Transfer(session, transfer)) => {
                        self.start_transfer(session, transfer)
                    }
                    Some(Step::Finished(finished)) => self.report(finished),
                    Some(Step::Advanced) => {}
                    None => return worked,
                }
            }
            worked = true;
        }
    }

    /// A shard gets its own way to a host's memory when it first needs one.
    fn start_transfer(&mut self, session: SessionId, transfer: Transfer) {
        if let WorkId::Instruction { shard: shard @ ShardId(1..), .. } = transfer.work
            && let Some(mover) =
                self.parts.sessions.link(session).and_then(|link| link.take_mover(shard))
        {
            self.striped.order(shard, Order::Adopt(session, Handover(mover)));
        }
        self.parts.sessions.start(session, transfer);
    }

    fn report(&mut self, Finished { work, outcome }: Finished) {
        let Parts { sessions, staging, .. } = &mut self.parts;
        match work {
            WorkId::Instruction { shard, .. } => {
                self.striped.order(shard, Order::Finished(Finished { work, outcome }))
            }
            WorkId::SideArea(session) => sessions.note_side_area(session, outcome, staging),
            WorkId::Trigger(request) => sessions.note_trigger(request, outcome),
        }
    }

    fn read_fabric(&mut self) -> bool {
        let Self { parts, datapath, now, .. } = self;
        let worked =
            parts.fabric.receive(*now, &mut |peer, header| datapath.destination(peer, header));
        self.hear_fabric() | worked
    }

    /// Bad news must not fail an operation that the frames before it have finished.
    fn hear_fabric(&mut self) -> bool {
        let mut messages = std::mem::take(&mut self.parts.fabric.new.messages);
        let worked = !(messages.is_empty() && self.parts.fabric.new.losses.is_empty());
        for message in messages.drain(..) {
            match message.kind {
                FrameKind::Credit => self.datapath.take_credit(&message),
                FrameKind::Notice => {
                    self.follow_up();
                    self.handle(Event::Frame(message));
                }
                _ => self.handle(Event::Frame(message)),
            }
        }
        self.parts.fabric.new.messages = messages;
        if self.parts.fabric.new.losses.is_empty() {
            return worked;
        }
        self.follow_up();
        let mut unfinished = Vec::new();
        for Loss { peer, cause, diallers, unfinished: more } in
            std::mem::take(&mut self.parts.fabric.new.losses)
        {
            unfinished.extend(more);
            self.handle(match diallers {
                Some(teams) => Event::Unreachable(peer, teams, cause),
                None => Event::LinkLost(peer, cause),
            });
        }
        self.finished.append(&mut unfinished);
        worked
    }

    pub fn adopt(&mut self, link: Box<dyn Link>, terms: Linked) {
        // The loss of an earlier connection to the same peer must not be taken for this one's.
        self.hear_fabric();
        let connected = Event::Connected(terms.peer.clone(), terms.latency);
        self.parts.fabric.adopt(link, terms, self.now);
        self.handle(connected);
    }

    /// `how` completes "rank 3 …".
    pub fn close_session(&mut self, session: SessionId, how: &str) {
        self.parts.sessions.close(session, how, &mut self.parts.staging);
        self.follow_up();
    }

    pub fn tick(&mut self) {
        self.parts.fabric.tick(self.now);
        self.parts.sessions.tick();
        self.handle(Event::Tick);
    }

    /// Whether any operation has all its local posts, so that the next news may come from anywhere.
    pub fn is_running(&self) -> bool {
        !self.datapath.is_empty()
    }

    pub fn usage(&self) -> Usage {
        let usage = self.parts.protocol.usage();
        Usage { buffered_bytes: usage.buffered_bytes + self.datapath.buffered_bytes(), ..usage }
    }
}
