//! Links that take the time which their bytes would, as the verbs links do, and move none of them.

use super::machine::{Resource, carry};
use crate::fabric::{Inbound, Link};
use crate::host::{Direction, HostLink, Mover, Region, Transfer};
use crate::sim::agenda::{Agenda, Due, Time};
use crate::transfer::{Finished, Readiness, WorkId};
use crate::wire::{FrameKind, Header, Message, ShardId};
use dpucoll_common::Result;
use dpucoll_common::descriptor::{Area, Completion, Descriptor};
use dpucoll_common::memory::Window;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

/// A signature and data of up to this size share a work request. Credit is charged for, as `cost` does.
const SHARING_BYTES: usize = 256;

/// One of an agent's threads.
pub struct Thread {
    pub agenda: Rc<Agenda>,
    pub index: usize,
    pub request_time: Time,
    pub busy_until: Cell<Time>,
}

impl Thread {
    /// Returns when it has been posted or taken.
    fn spend_request(&self) -> Time {
        self.busy_until.set(self.busy_until.get().max(self.agenda.now()) + self.request_time);
        self.busy_until.get()
    }
}

/// What is on its way to one end of a link, each with when it arrives.
#[derive(Default)]
pub struct Arrivals {
    messages: VecDeque<(Time, (Header, Vec<u8>))>,
    chunks: VecDeque<(Time, Header)>,
    acknowledgements: VecDeque<(Time, WorkId)>,
}

pub struct End {
    pub thread: Rc<Thread>,
    pub agent: usize,
    pub arrivals: RefCell<Arrivals>,
}

pub struct TimedLink {
    pub own: Rc<End>,
    pub other: Rc<End>,
    pub route: Vec<Rc<Resource>>,
    pub latency: Time,
    /// When this turn's work request is posted. Small frames share it.
    pub posted: Option<Time>,
}

fn come<T>(queue: &mut VecDeque<(Time, T)>, now: Time) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || Some(queue.pop_front_if(|(at, _)| *at <= now)?.1))
}

fn deliver<T>(queue: &mut VecDeque<(Time, T)>, (at, item): (Time, T), [from, to]: [&End; 2]) {
    let at = at.max(queue.back().map_or(0, |last| last.0));
    queue.push_back((at, item));
    to.thread.agenda.schedule(at, Due::Arrival(to.thread.index, from.agent, Default::default()));
}

impl Link for TimedLink {
    fn wakeup_file(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn note_wakeup(&mut self) {}

    fn arm(&mut self) -> Readiness {
        Readiness::Armed
    }

    fn is_idle(&self) -> bool {
        true
    }

    fn send(&mut self, header: &Header, body: &[u8]) {
        let (own, other) = (&*self.own, &*self.other);
        let shared = self.posted.filter(|_| (1..=SHARING_BYTES).contains(&body.len()));
        let mut sent = *self.posted.insert(shared.unwrap_or_else(|| own.thread.spend_request()));
        // Of the messages, only a small operation's data is enough to count.
        if body.len() > 64 {
            sent = sent.max(carry(&self.route, body.len() as u64, &own.thread.agenda));
        }
        let message = (sent + self.latency, (*header, body.into()));
        deliver(&mut other.arrivals.borrow_mut().messages, message, [own, other]);
    }

    fn send_bulk(&mut self, header: &Header, window: Window, work: WorkId) {
        let (own, other) = (&*self.own, &*self.other);
        let carried = carry(&self.route, window.len() as u64, &own.thread.agenda);
        let at = own.thread.spend_request().max(carried) + 3 * self.latency;
        deliver(&mut other.arrivals.borrow_mut().chunks, (at, *header), [own, other]);
        deliver(
            &mut own.arrivals.borrow_mut().acknowledgements,
            (at + self.latency, work),
            [other, own],
        );
    }

    fn flush(&mut self, _: &mut Vec<Finished>) -> Result<usize> {
        self.posted = None;
        Ok(0)
    }

    fn receive(&mut self, inbound: &mut Inbound<'_>) -> Result<usize> {
        let Arrivals { messages, chunks, acknowledgements } = &mut *self.own.arrivals.borrow_mut();
        let (thread, done) = (&self.own.thread, |work| Finished { work, outcome: Ok(()) });
        let mut taken = None;
        while let Some((at, (header, body))) =
            messages.pop_front_if(|(at, _)| *at <= thread.agenda.now())
        {
            let kind: FrameKind = Header::parse(bytemuck::cast_ref(&header))?.1;
            inbound.messages.push(Message { peer: inbound.peer.clone(), kind, header, body });
            if taken.replace(at) != Some(at) {
                thread.spend_request();
            }
        }
        for header in come(chunks, thread.agenda.now()) {
            let destination = (inbound.destination_of)(inbound.peer, &header);
            inbound.finished.extend(destination.map(|(_, work)| done(work)));
            thread.spend_request();
        }
        inbound.finished.extend(come(acknowledgements, thread.agenda.now()).map(done));
        Ok(0)
    }

    fn hang_up(&mut self) {}

    fn close(self: Box<Self>, _: &str) -> Vec<WorkId> {
        Vec::new()
    }
}

/// A rank's side of its session.
#[derive(Default)]
pub struct Host {
    pub ring: VecDeque<Descriptor>,
    /// When each completion came, or its error.
    pub completions: Vec<Result<Time>>,
}

/// One thread's transfers with one host.
pub struct TimedMover {
    pub thread: Rc<Thread>,
    /// For an agent on the card: the routes from the host and to it, and their latency.
    pub pcie: Option<([Vec<Rc<Resource>>; 2], Time)>,
    pub is_shards: bool,
    pub transfers: [VecDeque<(Time, WorkId)>; 2],
}

impl Mover for TimedMover {
    fn start(&mut self, Transfer { direction, window, work, .. }: Transfer) {
        let (Some((routes, latency)), thread) = (&self.pcie, &self.thread) else { return };
        let way = usize::from(direction == Direction::ToHost);
        let carried = carry(&routes[way], window.len() as u64, &thread.agenda);
        let mut at = thread.spend_request().max(carried) + 2 * latency;
        if direction == Direction::ToHost && self.is_shards {
            // The read that confirms it.
            at = at.max(thread.spend_request() + 2 * latency);
        }
        self.transfers[way].push_back((at, work));
        thread.agenda.schedule(at, Due::Turn(thread.index));
    }

    fn turn(&mut self, finished: &mut Vec<Finished>) -> bool {
        let works = self.transfers.iter_mut().flat_map(|own| come(own, self.thread.agenda.now()));
        finished.extend(works.map(|work| Finished { work, outcome: Ok(()) }));
        true
    }

    fn is_busy(&self) -> bool {
        self.transfers.iter().any(|own| !own.is_empty())
    }

    fn close(self: Box<Self>) -> Vec<Transfer> {
        Vec::new()
    }
}

pub struct TimedHostLink {
    pub host: Rc<RefCell<Host>>,
    pub own: TimedMover,
    /// By shard, until that takes it.
    pub movers: Vec<Option<TimedMover>>,
}

impl HostLink for TimedHostLink {
    fn wakeup_file(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn note_wakeup(&mut self) -> bool {
        true
    }

    fn arm(&mut self) -> Readiness {
        Readiness::Armed
    }

    fn disarm(&mut self) {}

    fn next_request(&mut self) -> Result<Option<Descriptor>> {
        Ok(self.host.borrow_mut().ring.pop_front())
    }

    /// Only a side area has a key, and only its bytes matter.
    fn resolve(&self, area: &Area) -> Result<Region> {
        let window =
            || self.own.thread.agenda.memory().part(area.address as usize, area.bytes() as usize);
        let is_deferred = self.own.pcie.is_some() && area.key == 0;
        Ok(if is_deferred { Region::Deferred(*area) } else { Region::Mapped(window()) })
    }

    fn start(&mut self, transfer: Transfer) {
        self.own.start(transfer);
    }

    fn poll(&mut self, finished: &mut Vec<Finished>) {
        self.own.turn(finished);
    }

    fn take_mover(&mut self, shard: ShardId) -> Option<Box<dyn Mover>> {
        Some(Box::new(self.movers.get_mut(shard.index())?.take()?))
    }

    fn complete(&mut self, _: u32, completion: &Completion) {
        // The descriptor crossed PCIe too.
        let at = self.own.thread.agenda.now() + self.own.pcie.as_ref().map_or(0, |pcie| 2 * pcie.1);
        self.host.borrow_mut().completions.push(completion.outcome().map(|_| at));
    }

    fn flush(&mut self) {}

    fn share(&mut self, _: u32, _: Option<Window>) {}
}
