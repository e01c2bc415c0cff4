//! Links that behave as TCP's do: each keeps its order, has only so much room, and may lose its last frames.

use super::agenda::{Agenda, Due, Time};
use crate::fabric::{Destination, Inbound, Link};
use crate::transfer::{Finished, Readiness, WorkId};
use crate::wire::{FrameKind, HEADER_BYTES, Header, Message, ShardId};
use dpucoll_common::memory::Window;
use dpucoll_common::{Result, error};
use foldhash::HashMap;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::rc::{Rc, Weak};

/// Nothing passes from any of the first nodes to any of the second, until a time.
pub struct Cut(pub Vec<usize>, pub Vec<usize>, pub Time);

/// The lower agent first.
type Ends = ([usize; 2], ShardId);

pub struct Network {
    agenda: Rc<Agenda>,
    /// In bytes, for each direction of a link.
    room: usize,
    pub cuts: RefCell<Vec<Cut>>,
    /// All that have been sent, and their bytes.
    pub notices: Cell<(u64, u64)>,
    links: RefCell<HashMap<Ends, Weak<RefCell<Pipe>>>>,
}

enum Item {
    Frame(Header, Vec<u8>),
    /// The body of the bulk frame before it.
    Body(Vec<u8>),
    End,
}

#[derive(Default)]
struct Pipe {
    items: VecDeque<(Time, Item)>,
    bytes: usize,
    is_sender_blocked: bool,
}

impl Network {
    pub fn new(agenda: Rc<Agenda>, room: usize) -> Rc<Self> {
        Rc::new(Self {
            agenda,
            room,
            cuts: RefCell::default(),
            notices: Cell::default(),
            links: RefCell::default(),
        })
    }

    pub fn is_cut(&self, from: usize, to: usize) -> bool {
        let cuts = |Cut(near, far, until): &Cut| {
            self.agenda.now() < *until && near.contains(&from) && far.contains(&to)
        };
        self.cuts.borrow().iter().any(cuts)
    }

    /// The two ends of a new link. `None` while either end of an earlier one is left.
    pub fn link(self: &Rc<Self>, [a, b]: [usize; 2], shard: ShardId) -> Option<[SimulatedLink; 2]> {
        let mut links = self.links.borrow_mut();
        let known = links.entry(([a.min(b), a.max(b)], shard)).or_default();
        if known.strong_count() != 0 {
            return None;
        }
        let pipes: [Rc<RefCell<Pipe>>; 2] = Default::default();
        *known = Rc::downgrade(&pipes[0]);
        Some([(a, b, 0), (b, a, 1)].map(|(own, other, side)| SimulatedLink {
            network: self.clone(),
            own,
            other,
            shard,
            outgoing: pipes[side].clone(),
            incoming: pipes[1 - side].clone(),
            messages: VecDeque::new(),
            bulk: VecDeque::new(),
            filling: None,
        }))
    }
}

pub struct SimulatedLink {
    network: Rc<Network>,
    own: usize,
    other: usize,
    pub shard: ShardId,
    outgoing: Rc<RefCell<Pipe>>,
    incoming: Rc<RefCell<Pipe>>,
    messages: VecDeque<(Header, Vec<u8>)>,
    bulk: VecDeque<(Header, Window, WorkId)>,
    filling: Option<Destination>,
}

impl Item {
    fn bytes(&self) -> usize {
        match self {
            Self::Frame(_, body) => HEADER_BYTES + body.len(),
            Self::Body(body) => body.len(),
            Self::End => 0,
        }
    }
}

impl SimulatedLink {
    fn transmit(&self, item: Item) -> usize {
        let (agenda, mut pipe, bytes) =
            (&self.network.agenda, self.outgoing.borrow_mut(), item.bytes());
        let arrival = agenda.soon().max(pipe.items.back().map_or(0, |last| last.0));
        pipe.items.push_back((arrival, item));
        pipe.bytes += bytes;
        agenda.schedule(arrival, Due::Arrival(self.other, self.own, self.shard));
        bytes
    }
}

impl Link for SimulatedLink {
    fn wakeup_file(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn note_wakeup(&mut self) {}

    fn arm(&mut self) -> Readiness {
        Readiness::Armed
    }

    /// What a cut holds back must be looked for again when that ends.
    fn is_idle(&self) -> bool {
        let has_come = |(at, _): &(Time, _)| *at <= self.network.agenda.now();
        self.messages.is_empty()
            && self.bulk.is_empty()
            && !self.incoming.borrow().items.front().is_some_and(has_come)
    }

    fn send(&mut self, header: &Header, body: &[u8]) {
        if let Ok((_, FrameKind::Notice)) = Header::parse(bytemuck::cast_ref(header)) {
            self.network
                .notices
                .update(|(count, bytes)| (count + 1, bytes + (HEADER_BYTES + body.len()) as u64));
        }
        self.messages.push_back((*header, body.into()));
    }

    fn send_bulk(&mut self, header: &Header, window: Window, work: WorkId) {
        self.bulk.push_back((*header, window, work));
    }

    fn flush(&mut self, finished: &mut Vec<Finished>) -> Result<usize> {
        let mut sent = 0;
        while !(self.messages.is_empty() && self.bulk.is_empty()) {
            if self.outgoing.borrow().bytes >= self.network.room {
                self.outgoing.borrow_mut().is_sender_blocked = true;
                break;
            } else if let Some((header, body)) = self.messages.pop_front() {
                sent += self.transmit(Item::Frame(header, body));
            } else if let Some((header, window, work)) = self.bulk.pop_front() {
                let mut body = Vec::new();
                window.append_to(&mut body);
                sent += self.transmit(Item::Frame(header, Vec::new()))
                    + self.transmit(Item::Body(body));
                finished.push(Finished { work, outcome: Ok(()) });
            }
        }
        Ok(sent)
    }

    fn receive(&mut self, inbound: &mut Inbound<'_>) -> Result<usize> {
        let (network, mut pipe, mut received) = (&self.network, self.incoming.borrow_mut(), 0);
        let has_come = |(at, _): &mut (Time, _)| {
            *at <= network.agenda.now() && !network.is_cut(self.other, self.own)
        };
        while let Some((_, item)) = pipe.items.pop_front_if(has_come) {
            (received, pipe.bytes) = (received + item.bytes(), pipe.bytes - item.bytes());
            match item {
                Item::End => return Err(error!(NodeLost, "it closed the connection")),
                Item::Frame(header, body) => match Header::parse(bytemuck::cast_ref(&header))?.1 {
                    FrameKind::Heartbeat => {}
                    FrameKind::Bulk => {
                        self.filling = (inbound.destination_of)(inbound.peer, &header)
                    }
                    kind => inbound.messages.push(Message {
                        peer: inbound.peer.clone(),
                        kind,
                        header,
                        body,
                    }),
                },
                Item::Body(body) => {
                    inbound.finished.extend(self.filling.take().map(|(window, work)| {
                        window.write(&body);
                        Finished { work, outcome: Ok(()) }
                    }))
                }
            }
        }
        if received > 0 && std::mem::take(&mut pipe.is_sender_blocked) {
            network
                .agenda
                .schedule(network.agenda.soon(), Due::Arrival(self.other, self.own, self.shard));
        }
        Ok(received)
    }

    fn hang_up(&mut self) {}

    fn close(self: Box<Self>, _: &str) -> Vec<WorkId> {
        self.bulk
            .iter()
            .map(|frame| frame.2)
            .chain(self.filling.as_ref().map(|(_, work)| *work))
            .collect()
    }
}

impl Drop for SimulatedLink {
    fn drop(&mut self) {
        let mut pipe = self.outgoing.borrow_mut();
        let kept = self.network.agenda.rng().usize(..=pipe.items.len());
        pipe.items.truncate(kept);
        drop(pipe);
        self.transmit(Item::End);
    }
}
