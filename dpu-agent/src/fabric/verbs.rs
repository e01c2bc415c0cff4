//! Frames over an RDMA reliable connection.
//!
//! Messages form a stream of sends. A bulk frame puts only its header and its body's address in that
//! stream; the receiver reads the body straight into its destination, and then says how many it is done
//! with. The TCP connection that set the link up stays open, to show the other agent's death at once,
//! and to carry the reason when the other agent is the first to find that RDMA has failed.

use super::arrivals::Arrivals;
use super::link::{Inbound, Link, SharedQueue, check_backlog, closed_by_peer};
use crate::transfer::{Finished, RdmaCounters, Readiness, WorkId};
use crate::wire::{FrameKind, HEADER_BYTES, Header, Message, ShardId};
use dpucoll_common::line::Line;
use dpucoll_common::memory::Window;
use dpucoll_common::rdma::{Access, Bond, Capacity, Event, Queues, RemoteCopy, Shape};
use dpucoll_common::{Result, ensure};
use rustix::net;
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

const MAX_LAST_WORDS_BYTES: usize = 1024;

pub enum Work {
    /// Of the arrival with this number.
    Read(u64),
    /// A send that must have arrived before the link hangs up.
    Farewell,
}

/// Where a bulk frame's body is, with its key on each port, or zero.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Source {
    address: u64,
    keys: [u32; 2],
}

impl SharedQueue for Queues {
    fn wakeup_file(&self) -> BorrowedFd<'_> {
        self.hub.as_fd()
    }

    fn note_wakeup(&self) {
        self.hub.answer();
    }

    fn arm(&self) {
        self.registry.sweep();
        self.hub.arm();
    }

    fn poll(&self, with_news: &mut dyn FnMut(usize)) {
        self.hub.poll(with_news);
    }
}

pub struct VerbsLink {
    bond: Bond<Work>,
    arrivals: Arrivals,
    control: Line,
    last_words: Vec<u8>,
    has_closed: bool,
    /// Its queues may have found something before they knew its number.
    may_have_news: bool,
    outgoing: VecDeque<u8>,
    /// Bulk frames that are not in the stream yet, and those that the other end is not done with.
    unsent: VecDeque<(Header, Window, WorkId)>,
    offered: VecDeque<(Window, WorkId)>,
    incoming: Vec<u8>,
    /// Bulk frames that this end is done with, and has not said so.
    unacknowledged: usize,
    /// Sends still under way, once it is hanging up.
    farewells: Option<usize>,
    counters: RdmaCounters,
}

impl VerbsLink {
    /// On mlx5 that is a page of slots, two of send queue and under one of completion queue. A credit or a bulk
    /// frame goes inline.
    pub const SHAPE: Shape = Shape {
        depth: 24,
        slot_bytes: 168,
        inline_bytes: 124,
        has_credits: false,
        access: Access::Read,
    };

    /// A shard sends only credits and bulk frames.
    pub fn capacity(shard: ShardId) -> Capacity {
        let message_bytes = if shard == ShardId::MAIN { 4096 } else { 512 };
        Capacity { receives: 512, large_sends: 256, message_bytes, sends: 3584 }
    }

    pub fn new(bond: Bond<Work>, control: Line, counters: RdmaCounters) -> Self {
        let (last_words, outgoing, unsent, offered, incoming) = Default::default();
        Self {
            bond,
            arrivals: Arrivals::default(),
            control,
            last_words,
            has_closed: false,
            may_have_news: true,
            outgoing,
            unsent,
            offered,
            incoming,
            unacknowledged: 0,
            farewells: None,
            counters,
        }
    }

    /// Takes the whole frames out of the stream, and returns how many bytes they were.
    fn parse(&mut self, inbound: &mut Inbound<'_>) -> Result<usize> {
        let mut rest = &self.incoming[..];
        while let Some((header, after)) = rest.split_first_chunk::<HEADER_BYTES>() {
            let (header, kind) = Header::parse(header)?;
            let len =
                if kind == FrameKind::Bulk { size_of::<Source>() } else { header.len as usize };
            let Some((body, after)) = after.split_at_checked(len) else { break };
            match kind {
                FrameKind::Heartbeat => {}
                FrameKind::Bulk => match (inbound.destination_of)(inbound.peer, &header) {
                    Some((window, work)) => {
                        let Source { address, keys } = bytemuck::pod_read_unaligned(body);
                        let token = Work::Read(self.arrivals.expect(Some(work), window.len()));
                        self.bond.read(RemoteCopy { window, address, keys, token });
                    }
                    None => _ = self.arrivals.expect(None, 0),
                },
                _ => inbound.messages.push(Message {
                    peer: inbound.peer.clone(),
                    kind,
                    header,
                    body: body.into(),
                }),
            }
            rest = after;
        }
        let parsed = self.incoming.len() - rest.len();
        self.incoming.drain(..parsed);
        Ok(parsed)
    }

    /// Lets the other end read `window`. One port will do.
    fn offer(&self, window: &Window) -> Result<Source> {
        let (mut source, mut refusal) =
            (Source { address: window.as_ptr().addr() as u64, keys: [0; 2] }, None);
        for (rail, way) in self.bond.ways() {
            match way.queues.registry.local(window.clone()) {
                Ok(local) => source.keys[rail] = local.remote().key,
                Err(error) => refusal = Some(error),
            }
        }
        refusal.filter(|_| source.keys == [0; 2]).map_or(Ok(source), Err)
    }

    fn has_output(&self) -> bool {
        !self.outgoing.is_empty() || !self.unsent.is_empty() || self.unacknowledged > 0
    }
}

impl Link for VerbsLink {
    fn wakeup_file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.control.as_fd())
    }

    fn shared_queues(&self) -> Vec<Arc<dyn SharedQueue>> {
        self.bond.ways().map(|(_, way)| way.queues.clone() as _).collect()
    }

    fn set_number(&mut self, number: usize) {
        self.bond.set_label(number);
    }

    fn note_wakeup(&mut self) {
        let mut bytes = [0; MAX_LAST_WORDS_BYTES];
        while !self.has_closed {
            let room = &mut bytes[self.last_words.len()..];
            match self.control.receive(room, &mut Vec::new()) {
                Ok(len @ 1..) => self.last_words.extend(&room[..len]),
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => break,
                _ => self.has_closed = true,
            }
            self.has_closed |= self.last_words.len() == MAX_LAST_WORDS_BYTES;
        }
    }

    fn arm(&mut self) -> Readiness {
        let can_send = self.bond.can_send() && self.has_output();
        let has_news = self.has_closed || self.may_have_news;
        if has_news || can_send { Readiness::Busy } else { Readiness::Armed }
    }

    fn is_idle(&self) -> bool {
        !(self.has_output()
            || self.has_closed
            || self.may_have_news
            || self.bond.has_waiting_work())
    }

    fn tick(&mut self, now: std::time::Instant) -> bool {
        self.may_have_news |= self.bond.tend(now);
        self.may_have_news
    }

    fn send(&mut self, header: &Header, body: &[u8]) {
        self.outgoing.extend(bytemuck::bytes_of(header));
        self.outgoing.extend(body);
    }

    fn send_bulk(&mut self, header: &Header, window: Window, work: WorkId) {
        self.unsent.push_back((*header, window, work));
    }

    fn flush(&mut self, _: &mut Vec<Finished>) -> Result<usize> {
        check_backlog(self.outgoing.len())?;
        let mut bytes = 0;
        while let Some((header, window, work)) = self.unsent.pop_front() {
            self.offered.push_back((window.clone(), work));
            bytes += window.len();
            let source = self.offer(&window)?;
            self.send(&header, bytemuck::bytes_of(&source));
        }
        while self.has_output() && self.bond.can_send() {
            let note = self.unacknowledged.min(u8::MAX.into());
            self.farewells = self.farewells.map(|left| left + 1);
            let (body, token) =
                (self.outgoing.as_slices().0, self.farewells.map(|_| Work::Farewell));
            let len = self.bond.send(body, note as u8, token);
            self.outgoing.drain(..len);
            (self.unacknowledged, bytes) = (self.unacknowledged - note, bytes + len);
        }
        self.bond.ring()?.into_iter().for_each(|requests| self.counters.count(requests));
        if let Some((_, cause)) = self.bond.refused.pop() {
            return Err(cause);
        }
        if self.farewells == Some(0) && self.outgoing.is_empty() {
            let _ = net::shutdown(&self.control, net::Shutdown::Write);
        }
        Ok(bytes)
    }

    fn receive(&mut self, inbound: &mut Inbound<'_>) -> Result<usize> {
        let mut taken = 0;
        self.may_have_news = false;
        let health = self.bond.take_news(|event| match event {
            Event::Finished(Work::Read(number)) => self.arrivals.note_read(number),
            Event::Finished(Work::Farewell) => self.farewells = self.farewells.map(|left| left - 1),
            Event::Message { body, note } => {
                self.incoming.extend_from_slice(body);
                taken += note as usize;
            }
        });
        let parsed = self.parse(inbound)?;
        let (arrivals, bytes) = self.arrivals.finish(inbound.finished);
        self.unacknowledged += arrivals;
        ensure!(
            taken <= self.offered.len(),
            Protocol,
            "it acknowledged chunks that were never sent"
        );
        let sent = self.offered.drain(..taken);
        inbound.finished.extend(sent.map(|(_, work)| Finished { work, outcome: Ok(()) }));
        if self.has_closed {
            return Err(closed_by_peer(&self.last_words));
        }
        health.map(|()| parsed + bytes)
    }

    fn hang_up(&mut self) {
        if self.farewells.is_none() {
            self.farewells = Some(0);
            self.send(&Header::new(FrameKind::Heartbeat, Default::default()), &[]);
        }
    }

    fn close(self: Box<Self>, why: &str) -> Vec<WorkId> {
        if !self.has_closed {
            let _ = self.control.send(why.as_bytes(), &[]).and_then(|_| self.control.flush());
        }
        self.bond.close();
        let arrivals = self.arrivals.into_unfinished();
        let offered = self.offered.into_iter().map(|(_, work)| work);
        offered.chain(arrivals).chain(self.unsent.into_iter().map(|(.., work)| work)).collect()
    }
}
