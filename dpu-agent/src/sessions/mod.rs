//! Hosts' sessions: taking and checking their descriptors, their quotas, and their completions.

mod check;
mod held;
mod memory;
mod session;
mod slots;

pub use memory::{Buffers, INLINE_BYTES_PER_SLOT};
pub use session::Limits;

use crate::fabric::Directory;
use crate::host::{HostLink, ProcessCopy, Transfer};
use crate::protocol::{Event, Reply, RequestId, SessionId};
use crate::transfer::{Finished, Readiness, Staging, Throttle};
use dpucoll_common::Result;
use dpucoll_common::board::Board;
use dpucoll_common::limits::MAX_RING_ENTRIES;
use dpucoll_common::memory::{Window, Words};
use session::{Intake, Session};
use slab::Slab;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// One busy host does not keep the others waiting.
const REQUESTS_PER_TURN: u32 = 32;

pub struct Sessions {
    all: Slab<Session>,
    intake: Intake,
    copies: Vec<ProcessCopy>,
}

impl Sessions {
    pub fn new(limits: Limits, directory: Arc<Directory>, now: Instant) -> Self {
        Self {
            all: Slab::new(),
            copies: Vec::new(),
            intake: Intake { limits, directory, events: VecDeque::new(), now },
        }
    }

    pub fn set_time(&mut self, now: Instant) {
        self.intake.now = now;
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn next_id(&self) -> SessionId {
        SessionId(self.all.vacant_key())
    }

    pub fn ids(&self) -> Vec<SessionId> {
        self.all.iter().map(|(index, _)| SessionId(index)).collect()
    }

    /// `inline` has [`INLINE_BYTES_PER_SLOT`] for each slot that the host may use.
    pub fn open(&mut self, link: Box<dyn HostLink>, host: String, inline: Window) -> SessionId {
        let session = self.next_id();
        self.intake.events.push_back(Event::Opened { session, host: host.clone() });
        self.all.insert(Session::new(session, link, host, inline));
        session
    }

    fn with<T>(
        &mut self,
        id: SessionId,
        action: impl FnOnce(&mut Session, &mut Intake) -> T,
    ) -> Option<T> {
        self.all.get_mut(id.0).map(|session| action(session, &mut self.intake))
    }

    /// First reads what the host left behind: it may have left its teams in good order.
    pub fn close(&mut self, id: SessionId, how: &str, staging: &mut Staging) {
        self.with(id, |session, intake| {
            session.read_requests(MAX_RING_ENTRIES, staging, intake);
            session.close(how.into(), intake);
        });
    }

    /// Whether it has closed, and nothing touches its host's memory any more.
    pub fn is_drained(&self, id: SessionId) -> bool {
        self.all.get(id.0).is_none_or(|session| !session.is_open && session.pending() == 0)
    }

    /// It must have drained, and the protocol must have had all its events.
    pub fn remove(&mut self, id: SessionId) {
        self.all.try_remove(id.0);
    }

    pub fn link(&mut self, id: SessionId) -> Option<&mut dyn HostLink> {
        Some(&mut *self.all.get_mut(id.0)?.link)
    }

    /// Returns whether any host had a request.
    pub fn poll(&mut self, staging: &mut Staging, finished: &mut Vec<Finished>) -> bool {
        let mut worked = false;
        for (_, session) in &mut self.all {
            session.link.poll(finished);
            session.poll_triggers(&mut self.intake);
            worked |= session.read_requests(REQUESTS_PER_TURN, staging, &mut self.intake);
        }
        worked
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.intake.events.pop_front()
    }

    pub fn note_side_area(&mut self, id: SessionId, outcome: Result<()>, staging: &mut Staging) {
        self.with(id, |session, intake| session.note_side_area(outcome, staging, intake));
    }

    pub fn note_trigger(&mut self, request: RequestId, outcome: Result<()>) {
        self.with(request.session, |session, intake| {
            session.note_trigger(request.slot, outcome, intake)
        });
    }

    pub fn release(&mut self, request: RequestId) {
        self.with(request.session, |session, intake| session.release(request.slot, intake));
    }

    pub fn reply(&mut self, request: RequestId, reply: Reply) {
        self.with(request.session, |session, intake| session.reply(request.slot, reply, intake));
    }

    pub fn take_buffers(&mut self, request: RequestId) -> Option<Buffers> {
        self.with(request.session, |session, _| session.take_buffers(request.slot))?
    }

    pub fn start(&mut self, id: SessionId, transfer: Transfer) {
        self.with(id, |session, _| session.link.start(transfer));
    }

    pub fn flush(&mut self) {
        for (_, session) in &mut self.all {
            session.link.flush();
            session.link.take_copies(&mut self.copies);
        }
    }

    pub fn tick(&mut self) {
        self.all.iter_mut().for_each(|(_, session)| session.link.tick(self.intake.now));
    }

    pub fn next_copy(&mut self) -> Option<ProcessCopy> {
        self.copies.pop()
    }

    pub fn arm(&mut self) -> Readiness {
        let mut is_busy = !(self.intake.events.is_empty() && self.copies.is_empty());
        for (_, session) in self.all.iter_mut().filter(|(_, own)| own.is_open || own.pending() > 0)
        {
            is_busy |= session.link.arm() == Readiness::Busy;
        }
        if is_busy { Readiness::Busy } else { Readiness::Armed }
    }

    pub fn disarm(&mut self) {
        self.all.iter_mut().for_each(|(_, session)| session.link.disarm());
    }

    pub fn has_triggers(&self) -> bool {
        self.all.iter().any(|(_, session)| session.has_triggers())
    }

    /// What each host has waited, and its board, where it counts the operations of its node engine.
    pub fn take_waits(
        &mut self,
    ) -> impl Iterator<Item = (SessionId, Duration, Option<&Board<Words>>)> {
        self.all.iter_mut().map(|(index, session)| {
            let board = session.link.board();
            let in_engine = board.map_or(Duration::ZERO, Board::take_wait);
            (SessionId(index), std::mem::take(&mut session.waited) + in_engine, board)
        })
    }

    pub fn throttle(&mut self, id: SessionId) -> Option<&mut Option<Arc<Throttle>>> {
        Some(&mut self.all.get_mut(id.0)?.throttle)
    }

    /// Each session's requests in flight.
    pub fn pending(&self) -> impl Iterator<Item = usize> {
        self.all.iter().map(|(_, session)| session.pending())
    }
}
