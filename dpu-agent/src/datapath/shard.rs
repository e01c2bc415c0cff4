//! One thread's part of the data path. It has its own staging and its own connection to the same shard of each peer,
//! and runs *stripes* of large operations from first byte to last, so a chunk meets no other thread on its way.
//! It makes no system call of its own, so the simulator runs it too.

use super::io::Io;
use super::job::Job;
use super::movers::{Handover, Movers};
use super::{DataPath, Run, Step};
use crate::fabric::{Fabric, Loss};
use crate::host::Transfer;
use crate::protocol::{Expectation, OperationKey, Pace, Progress, SessionId};
use crate::transfer::{Finished, Staging};
use crate::wire::{Credential, FrameKind, ShardId};
use dpucoll_common::memory::Window;
use dpucoll_common::{Error, ErrorKind};
use std::collections::{BTreeSet, VecDeque};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

/// The main connection may be about to bring the reason why a peer has gone.
const WAIT_FOR_REASON: Duration = Duration::from_millis(200);

pub enum Order {
    Start(Box<Run>, Credential),
    Pace(OperationKey, Pace),
    Cancel(OperationKey),
    /// A transfer that the host link has made.
    Finished(Finished),
    Adopt(SessionId, Handover),
}

pub enum Report {
    Progress(OperationKey, Progress),
    /// For the session's link, since the shard has no mover for it.
    Transfer(SessionId, Transfer),
}

/// A shard's ends of its channels to the main thread.
pub struct Mailbox {
    pub id: ShardId,
    pub orders: Receiver<Order>,
    pub reports: Sender<Report>,
}

pub struct Shard {
    mailbox: Mailbox,
    pub fabric: Fabric,
    pub staging: Staging,
    pub scratch: Window,
    pub datapath: DataPath,
    transfers: VecDeque<(SessionId, Transfer)>,
    movers: Movers,
    /// Each with when it will be reported.
    losses: Vec<(Instant, OperationKey, Error)>,
    /// For its driver to have done, and to report in `finished`.
    pub jobs: VecDeque<Job>,
    pub finished: Vec<Finished>,
    /// For its driver to take, and wake the main thread.
    pub has_reported: bool,
    /// It waits for another shard or for a mover, which will not wake it.
    pub must_poll: bool,
}

impl Shard {
    pub fn new(mailbox: Mailbox, timeout: Duration, staging: Staging, scratch: Window) -> Self {
        let (fabric, datapath) = (Fabric::new(mailbox.id, timeout), DataPath::default());
        let (transfers, losses, jobs, finished, has_reported, must_poll) = Default::default();
        Self {
            mailbox,
            fabric,
            staging,
            scratch,
            datapath,
            transfers,
            movers: Movers::default(),
            losses,
            jobs,
            finished,
            has_reported,
            must_poll,
        }
    }

    fn split(&mut self, now: Instant) -> (&mut DataPath, Io<'_>) {
        let Self { fabric, staging, scratch, transfers, finished, jobs, .. } = self;
        (
            &mut self.datapath,
            Io { transfers, finished, fabric, staging, jobs, job_depth: 2, scratch, now },
        )
    }

    fn report(&mut self, report: Report) {
        self.has_reported = true;
        let _ = self.mailbox.reports.send(report);
    }

    /// Reads every link once, and does all that follows. Returns whether anything happened.
    pub fn turn(&mut self, now: Instant) -> bool {
        let Self { fabric, datapath, .. } = self;
        let mut worked =
            fabric.receive(now, &mut |peer, header| datapath.destination(peer, header));
        // An operation's start was ordered before its signature left, and so before any credit that has come.
        worked |= self.obey(now);
        self.movers.turn(&mut self.finished);
        worked |= self.follow_up(now);
        self.must_poll = self.datapath.poll_fences();
        if self.must_poll {
            self.advance(now);
        }
        self.movers.turn(&mut self.finished);
        self.must_poll |= self.movers.is_busy();
        worked |= !(self.finished.is_empty() && self.movers.declined.is_empty());
        self.fabric.flush(now);
        worked
    }

    /// Returns whether there were any orders.
    pub fn obey(&mut self, now: Instant) -> bool {
        let mut worked = false;
        while let Ok(order) = self.mailbox.orders.try_recv() {
            // A loss that came before the order must not break what that starts.
            if let Order::Start(..) = order {
                self.hear_losses(now);
            }
            let (datapath, mut io) = self.split(now);
            match order {
                Order::Start(run, credential) => {
                    for node in run.binding.program.peers_of(run.stripe).collect::<BTreeSet<_>>() {
                        let wish = (credential.clone(), Expectation::Member);
                        io.fabric.connect(run.group.peer(node).clone(), run.key.0, wish);
                    }
                    datapath.start(*run, &mut io)
                }
                Order::Pace(key, pace) => datapath.set_pace(key, pace, &mut io),
                Order::Cancel(key) => {
                    datapath.cancel(key);
                    self.losses.retain(|(_, broken, _)| *broken != key);
                }
                Order::Finished(finished) => self.finished.push(finished),
                Order::Adopt(session, mover) => self.movers.adopt(session, mover),
            }
            worked = true;
        }
        worked
    }

    pub fn hear_losses(&mut self, now: Instant) {
        while !self.fabric.new.losses.is_empty() {
            // What came before the loss may be all that an operation needed.
            self.advance(now);
            for Loss { peer, cause, diallers, unfinished } in
                std::mem::take(&mut self.fabric.new.losses)
            {
                self.datapath.lose(&peer, &cause, diallers.as_deref());
                self.finished.extend(unfinished);
            }
        }
    }

    fn follow_up(&mut self, now: Instant) -> bool {
        let worked = self.fabric.has_news();
        for credit in
            self.fabric.new.messages.drain(..).filter(|frame| frame.kind == FrameKind::Credit)
        {
            self.datapath.take_credit(&credit);
        }
        self.hear_losses(now);
        self.advance(now) | worked
    }

    fn advance(&mut self, now: Instant) -> bool {
        let mut worked = false;
        while let (datapath, mut io) = self.split(now)
            && let Some(step) = datapath.step(&mut io)
        {
            match step {
                Step::Progress(key, Progress::Broke(cause))
                    if cause.kind() == ErrorKind::NodeLost =>
                {
                    self.losses.push((now + WAIT_FOR_REASON, key, cause))
                }
                Step::Progress(key, progress) => self.report(Report::Progress(key, progress)),
                Step::Transfer(session, transfer) => self.movers.start(session, transfer),
                Step::Finished(_) | Step::Advanced => {}
            }
            worked = true;
        }
        for (session, transfer) in std::mem::take(&mut self.movers.declined) {
            self.report(Report::Transfer(session, transfer));
        }
        worked
    }

    pub fn tick(&mut self, now: Instant) {
        self.fabric.tick(now);
        for (_, key, cause) in
            self.losses.extract_if(.., |(due, ..)| *due <= now).collect::<Vec<_>>()
        {
            self.report(Report::Progress(key, Progress::Broke(cause)));
        }
    }
}
