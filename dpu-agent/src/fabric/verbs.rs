//! Frames over an RDMA reliable connection.
//!
//! Messages form a stream of sends. A bulk frame puts only its header and its body's address in that
//! stream; the receiver reads the body straight into its destination, and then says how many it is done
//! with. The TCP connection that set the link up stays open, to show the other agent's death at once,
//! and to carry the reason when the other agent is the first to find that RDMA has failed.

use super::link::{Inbound, Link, check_backlog, closed_by_peer};
use crate::transfer::RdmaCounters;
use crate::transfer::{Finished, Readiness, WorkId};
use crate::wire::{FrameKind, HEADER_BYTES, Header, Message};
use dpucoll_common::memory::Window;
use dpucoll_common::rdma::{Access, Connection, Event, Registry, Remote, Shape};
use dpucoll_common::{Result, ensure};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

const ADDRESS_BYTES: usize = 16;
const MAX_LAST_WORDS_BYTES: usize = 1024;

pub enum Work {
    Read,
    /// A send that must have arrived before the link hangs up.
    Farewell,
}

/// A bulk frame from the other end, until it has been acknowledged.
struct Arrival {
    remote: Remote,
    /// `None` if the body is discarded.
    destination: Option<(Window, WorkId)>,
}

pub struct VerbsLink {
    pair: Connection<Work>,
    registry: Arc<Registry>,
    control: OwnedFd,
    last_words: Vec<u8>,
    has_closed: bool,
    outgoing: VecDeque<u8>,
    /// Bulk frames that are not in the stream yet, and those that the other end is not done with.
    unsent: VecDeque<(Header, Window, WorkId)>,
    offered: VecDeque<(Window, WorkId)>,
    incoming: Vec<u8>,
    arrivals: VecDeque<Arrival>,
    /// How many of the first arrivals have been started, how many reads have finished and how many
    /// of the offers the other end has finished, that have not been followed up.
    started: usize,
    arrived: usize,
    taken: usize,
    unacknowledged: usize,
    /// Sends still under way, once it is hanging up.
    farewells: Option<usize>,
    failure: Result<()>,
    counters: RdmaCounters,
}

impl VerbsLink {
    pub const SHAPE: Shape = Shape { depth: 64, message_bytes: 4096, access: Access::Read };

    pub fn new(
        pair: Connection<Work>,
        registry: Arc<Registry>,
        control: OwnedFd,
        counters: RdmaCounters,
    ) -> Self {
        let (outgoing, unsent, offered, incoming, arrivals) = Default::default();
        let (started, arrived, taken, unacknowledged) = Default::default();
        Self {
            pair,
            registry,
            control,
            last_words: Vec::new(),
            has_closed: false,
            outgoing,
            unsent,
            offered,
            incoming,
            arrivals,
            started,
            arrived,
            taken,
            unacknowledged,
            farewells: None,
            failure: Ok(()),
            counters,
        }
    }

    fn poll(&mut self) -> bool {
        let polled = self.failure.clone().and_then(|()| {
            self.pair.poll(|event| match event {
                Event::Finished(Work::Read) => self.arrived += 1,
                Event::Finished(Work::Farewell) => {
                    self.farewells = self.farewells.map(|left| left - 1)
                }
                Event::Message { body, note } => {
                    self.incoming.extend_from_slice(body);
                    self.taken += usize::from(note);
                }
            })
        });
        polled.unwrap_or_else(|error| {
            self.failure = Err(error);
            true
        })
    }

    /// Takes the whole frames out of the stream, and returns how many bytes they were.
    fn parse(&mut self, inbound: &mut Inbound<'_>) -> Result<usize> {
        let mut rest = &self.incoming[..];
        while let Some((header, after)) = rest.split_first_chunk::<HEADER_BYTES>() {
            let (header, kind) = Header::parse(header)?;
            let len = if kind == FrameKind::Bulk { ADDRESS_BYTES } else { header.len as usize };
            let Some((body, after)) = after.split_at_checked(len) else { break };
            match kind {
                FrameKind::Heartbeat => {}
                FrameKind::Bulk => {
                    let [address, key]: [u64; 2] = bytemuck::pod_read_unaligned(body);
                    self.arrivals.push_back(Arrival {
                        remote: Remote { address, key: key as u32 },
                        destination: (inbound.destination_of)(inbound.peer, &header),
                    });
                }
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

    /// Starts reads in order of arrival, and finishes arrivals in that order. Returns their bytes.
    fn advance_arrivals(&mut self, finished: &mut Vec<Finished>) -> Result<usize> {
        while let Some(Arrival { remote, destination }) =
            self.arrivals.get(self.started).filter(|_| self.pair.can_read())
        {
            if let Some((window, _)) = destination {
                self.pair.read(self.registry.local(window.clone())?, *remote, Work::Read);
            }
            self.started += 1;
        }
        let mut bytes = 0;
        while let Some(arrival) = self.arrivals.pop_front_if(|arrival| {
            self.started > 0 && (arrival.destination.is_none() || self.arrived > 0)
        }) {
            (self.started, self.unacknowledged) = (self.started - 1, self.unacknowledged + 1);
            if let Some((window, work)) = arrival.destination {
                (self.arrived, bytes) = (self.arrived - 1, bytes + window.len());
                finished.push(Finished { work, outcome: Ok(()) });
            }
        }
        Ok(bytes)
    }
}

impl Link for VerbsLink {
    fn wakeup_files(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.pair.bell().as_fd(), self.control.as_fd()]
    }

    fn note_wakeup(&mut self) {
        self.pair.bell().answer();
        let mut bytes = [0; MAX_LAST_WORDS_BYTES];
        while !self.has_closed {
            let room = &mut bytes[self.last_words.len()..];
            match net::recv(&self.control, &mut *room, RecvFlags::DONTWAIT) {
                Ok((len @ 1.., _)) => self.last_words.extend(&room[..len]),
                Err(Errno::AGAIN) => break,
                _ => self.has_closed = true,
            }
            self.has_closed |= self.last_words.len() == MAX_LAST_WORDS_BYTES;
        }
    }

    fn arm(&mut self) -> Readiness {
        self.registry.sweep();
        self.pair.arm();
        let can_send =
            self.pair.can_send(true) && !(self.outgoing.is_empty() && self.unsent.is_empty());
        if self.poll() || self.has_closed || can_send { Readiness::Busy } else { Readiness::Armed }
    }

    fn send(&mut self, header: &Header, body: &[u8]) {
        self.outgoing.extend(bytemuck::bytes_of(header));
        self.outgoing.extend(body);
    }

    fn send_bulk(&mut self, header: &Header, window: Window, work: WorkId) {
        self.unsent.push_back((*header, window, work));
    }

    fn flush(&mut self, _: &mut Vec<Finished>) -> Result<usize> {
        self.failure.clone()?;
        check_backlog(self.outgoing.len())?;
        let mut bytes = 0;
        while let Some((header, window, work)) = self.unsent.pop_front() {
            self.offered.push_back((window.clone(), work));
            bytes += window.len();
            let remote = self.registry.local(window)?.remote();
            self.send(&header, bytemuck::bytes_of(&[remote.address, remote.key.into()]));
        }
        loop {
            let len = if self.pair.can_send(true) {
                self.outgoing.as_slices().0.len().min(Self::SHAPE.message_bytes)
            } else {
                0
            };
            let note = self.unacknowledged.min(u16::MAX.into());
            if len == 0 && !(note > 0 && self.pair.can_send(false)) {
                break;
            }
            self.farewells = self.farewells.map(|left| left + 1);
            self.pair.send(
                &self.outgoing.as_slices().0[..len],
                note as u16,
                self.farewells.map(|_| Work::Farewell),
            );
            self.outgoing.drain(..len);
            (self.unacknowledged, bytes) = (self.unacknowledged - note, bytes + len);
        }
        self.counters.count(self.pair.ring()?);
        if self.farewells == Some(0) && self.outgoing.is_empty() {
            let _ = net::shutdown(&self.control, net::Shutdown::Write);
        }
        Ok(bytes)
    }

    fn receive(&mut self, inbound: &mut Inbound<'_>) -> Result<usize> {
        self.poll();
        let bytes = self.parse(inbound)? + self.advance_arrivals(inbound.finished)?;
        ensure!(
            self.taken <= self.offered.len(),
            Protocol,
            "it acknowledged chunks that were never sent"
        );
        inbound.finished.extend(
            self.offered
                .drain(..std::mem::take(&mut self.taken))
                .map(|(_, work)| Finished { work, outcome: Ok(()) }),
        );
        if self.has_closed {
            return Err(closed_by_peer(&self.last_words));
        }
        self.failure.clone().map(|()| bytes)
    }

    fn hang_up(&mut self) {
        if self.farewells.is_none() {
            self.farewells = Some(0);
            self.send(&Header::new(FrameKind::Heartbeat, Default::default()), &[]);
        }
    }

    fn close(self: Box<Self>, why: &str) -> Vec<WorkId> {
        if !self.has_closed {
            let _ =
                net::send(&self.control, why.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
        self.pair.close();
        let destinations = self.arrivals.into_iter().filter_map(|arrival| arrival.destination);
        self.offered
            .into_iter()
            .chain(destinations)
            .map(|(_, work)| work)
            .chain(self.unsent.into_iter().map(|(.., work)| work))
            .collect()
    }
}
