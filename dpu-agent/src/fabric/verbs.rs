//! Frames over an RDMA reliable connection.
//!
//! Messages form a stream of sends. A bulk frame puts only its header and its body's address in that
//! stream; the receiver reads the body straight into its destination, and then says how many it is done
//! with. The TCP connection that set the link up stays open, to show the other agent's death at once,
//! and to carry the reason when the other agent is the first to find that RDMA has failed.

use super::link::{Inbound, Link, SharedQueue, check_backlog, closed_by_peer};
use super::rails::{Rail, Rails, Source, Work};
use crate::transfer::{Finished, RdmaCounters, Readiness, WorkId};
use crate::wire::{FrameKind, HEADER_BYTES, Header, Message, ShardId};
use dpucoll_common::line::Line;
use dpucoll_common::memory::Window;
use dpucoll_common::rdma::{Access, Capacity, Event, Shape};
use dpucoll_common::{Result, ensure};
use rustix::net;
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

const MAX_LAST_WORDS_BYTES: usize = 1024;

pub struct VerbsLink {
    rails: Rails,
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
        Capacity { receives: 512, large_sends: 256, message_bytes }
    }

    pub fn new(first: Rail, second: Option<Rail>, control: Line, counters: RdmaCounters) -> Self {
        let (last_words, outgoing, unsent, offered, incoming) = Default::default();
        Self {
            rails: Rails::new(first, second),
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
                FrameKind::Bulk => self.rails.expect(
                    bytemuck::pod_read_unaligned(body),
                    (inbound.destination_of)(inbound.peer, &header),
                ),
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

    fn has_output(&self) -> bool {
        !self.outgoing.is_empty() || !self.unsent.is_empty() || self.unacknowledged > 0
    }
}

impl Link for VerbsLink {
    fn wakeup_file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.control.as_fd())
    }

    fn shared_queues(&self) -> Vec<Arc<dyn SharedQueue>> {
        self.rails.all().map(|rail| rail.port.clone() as _).collect()
    }

    fn set_number(&mut self, number: usize) {
        self.rails.all().for_each(|rail| rail.pair.set_label(number));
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
        let can_send = self.rails.first.pair.can_send(true) && self.has_output();
        let has_news = self.has_closed || self.may_have_news;
        if has_news || can_send { Readiness::Busy } else { Readiness::Armed }
    }

    fn is_idle(&self) -> bool {
        !(self.has_output()
            || self.has_closed
            || self.may_have_news
            || self.rails.has_unstarted_reads())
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
            let source = self.rails.offer(window)?;
            self.send(&header, bytemuck::bytes_of(&source));
        }
        while self.has_output() && self.rails.first.pair.can_send(true) {
            let note = self.unacknowledged.min(u16::MAX.into());
            self.farewells = self.farewells.map(|left| left + 1);
            let (body, token) =
                (self.outgoing.as_slices().0, self.farewells.map(|_| Work::Awaited));
            let len = self.rails.first.pair.send(body, note as u16, token);
            self.outgoing.drain(..len);
            (self.unacknowledged, bytes) = (self.unacknowledged - note, bytes + len);
        }
        self.rails.ring()?.into_iter().for_each(|requests| self.counters.count(requests));
        if self.farewells == Some(0) && self.outgoing.is_empty() {
            let _ = net::shutdown(&self.control, net::Shutdown::Write);
        }
        Ok(bytes)
    }

    fn receive(&mut self, inbound: &mut Inbound<'_>) -> Result<usize> {
        let mut taken = 0;
        self.may_have_news = false;
        let health = self.rails.take_news(|event| match event {
            Event::Finished(_) => self.farewells = self.farewells.map(|left| left - 1),
            Event::Message { body, note } => {
                self.incoming.extend_from_slice(body);
                taken += usize::from(note);
            }
        });
        let parsed = self.parse(inbound)?;
        let (arrivals, bytes) = self.rails.finish(inbound.finished);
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
        health.and_then(|()| self.rails.start_reads()).map(|()| parsed + bytes)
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
        let arrivals = self.rails.close();
        let offered = self.offered.into_iter().map(|(_, work)| work);
        offered.chain(arrivals).chain(self.unsent.into_iter().map(|(.., work)| work)).collect()
    }
}
