//! The link to a host on another computer, whose memory only RDMA reaches.
//!
//! A completion is a message, since only a receive's completion promises that earlier writes have landed.

use super::{Direction, HostLink, Region, Transfer};
use crate::transfer::RdmaCounters;
use crate::transfer::{Finished, Readiness, WorkId};
use dpucoll_common::descriptor::{Area, Completion, Descriptor, Space};
use dpucoll_common::limits::MAX_IN_FLIGHT;
use dpucoll_common::memory::Window;
use dpucoll_common::rdma::{Access, Capacity, Connection, Event, Hub, Registry, Remote, Shape};
use dpucoll_common::{Error, ErrorKind, Result, ensure};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

pub struct VerbsLink {
    /// Once it has ended, why.
    pair: Result<Connection<WorkId>>,
    hub: Arc<Hub>,
    registry: Arc<Registry>,
    requests: VecDeque<Descriptor>,
    /// Work that the send queue has had no room for.
    reads: VecDeque<Transfer>,
    writes: VecDeque<Transfer>,
    completions: VecDeque<(u32, Completion)>,
    message: Vec<u8>,
    finished: Vec<Finished>,
    counters: RdmaCounters,
}

impl VerbsLink {
    pub const SHAPE: Shape = Shape {
        depth: 256,
        slot_bytes: Completion::MESSAGE_BYTES,
        inline_bytes: 256,
        has_credits: true,
        access: Access::Nothing,
    };
    pub const CAPACITY: Capacity =
        Capacity { receives: 256, large_sends: 0, message_bytes: size_of::<Descriptor>() };

    pub fn new(pair: Connection<WorkId>, registry: Arc<Registry>, counters: RdmaCounters) -> Self {
        let (requests, reads, writes, completions, message, finished) = Default::default();
        Self {
            hub: pair.hub().clone(),
            pair: Ok(pair),
            registry,
            requests,
            reads,
            writes,
            completions,
            message,
            finished,
            counters,
        }
    }

    fn receive(&mut self) -> Result<()> {
        let Ok(pair) = &mut self.pair else { return Ok(()) };
        let mut is_whole = true;
        pair.poll(|event| match event {
            Event::Finished(work) => self.finished.push(Finished { work, outcome: Ok(()) }),
            Event::Message { body: [], .. } => {}
            Event::Message { body, .. } => match bytemuck::try_pod_read_unaligned(body) {
                Ok(descriptor) if self.requests.len() < 4 * MAX_IN_FLIGHT as usize => {
                    self.requests.push_back(descriptor)
                }
                _ => is_whole = false,
            },
        })?;
        ensure!(is_whole, Protocol, "it sent a broken descriptor, or far too many");
        Ok(())
    }

    fn send_completions(&mut self) {
        let Ok(pair) = &mut self.pair else { return };
        while !self.completions.is_empty() && pair.can_send(true) {
            self.message.clear();
            while let Some((slot, completion)) = self.completions.pop_front_if(|(_, next)| {
                self.message.len() + 4 + 8 * next.used_words() <= Completion::MESSAGE_BYTES
            }) {
                completion.append_to(slot, &mut self.message);
            }
            pair.send(&self.message, 0, None);
        }
    }

    fn transmit(&mut self) -> Result<()> {
        self.send_completions();
        let Ok(pair) = &mut self.pair else { return Ok(()) };
        while let Some(transfer) = self
            .writes
            .pop_front_if(|_| pair.has_room(1))
            .or_else(|| self.reads.pop_front_if(|_| pair.can_read()))
        {
            let Transfer { direction, area, offset, window, work } = transfer;
            let remote = Remote { address: area.address, key: area.key }.plus(offset);
            match (self.registry.local(window), direction) {
                (Ok(local), Direction::FromHost) => pair.read(local, remote, work),
                (Ok(local), Direction::ToHost) => pair.write(local, remote, work),
                (Err(error), _) => {
                    self.finished.push(Finished { work, outcome: Err(error.within("its agent")) })
                }
            }
        }
        pair.ring().map(|requests| self.counters.count(requests))
    }

    fn attempt(&mut self, step: fn(&mut Self) -> Result<()>) {
        if let Err(error) = step(self) {
            self.close(&if error.kind() == ErrorKind::NodeLost {
                ErrorKind::RankLost.because(error.to_string())
            } else {
                error
            });
        }
    }
}

impl HostLink for VerbsLink {
    fn wakeup_file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.hub.as_fd())
    }

    /// The control connection shows when the host has gone.
    fn note_wakeup(&mut self) -> bool {
        self.hub.answer();
        true
    }

    fn arm(&mut self) -> Readiness {
        self.registry.sweep();
        self.hub.arm();
        self.attempt(Self::receive);
        self.attempt(Self::transmit);
        if self.requests.is_empty() && self.finished.is_empty() && self.pair.is_ok() {
            Readiness::Armed
        } else {
            Readiness::Busy
        }
    }

    fn disarm(&mut self) {}

    fn next_request(&mut self) -> Result<Option<Descriptor>> {
        if self.requests.is_empty() {
            self.attempt(Self::receive);
        }
        self.pair.as_ref().map(|_| self.requests.pop_front()).map_err(Error::clone)
    }

    /// The host's own device checks every access against what it has registered.
    fn resolve(&self, area: &Area) -> Result<Region> {
        ensure!(area.space()? == Space::Remote, Protocol, "a remote session has only RDMA memory");
        Ok(Region::Deferred(*area))
    }

    fn start(&mut self, transfer: Transfer) {
        match (&self.pair, transfer.direction) {
            (Err(error), _) => {
                self.finished.push(Finished { work: transfer.work, outcome: Err(error.clone()) })
            }
            (_, Direction::FromHost) => self.reads.push_back(transfer),
            (_, Direction::ToHost) => self.writes.push_back(transfer),
        }
    }

    fn poll(&mut self, finished: &mut Vec<Finished>) {
        self.attempt(Self::receive);
        finished.append(&mut self.finished);
    }

    fn complete(&mut self, slot: u32, completion: &Completion) {
        self.completions.push_back((slot, *completion));
    }

    fn flush(&mut self) {
        self.attempt(Self::transmit);
    }

    fn share(&mut self, _: u32, _: Option<Window>) {}

    fn close(&mut self, cause: &Error) {
        if self.pair.is_ok() {
            let posted = std::mem::replace(&mut self.pair, Err(cause.clone()))
                .map_or(Vec::new(), Connection::close);
            let waiting =
                self.reads.drain(..).chain(self.writes.drain(..)).map(|transfer| transfer.work);
            self.finished.extend(
                waiting.chain(posted).map(|work| Finished { work, outcome: Err(cause.clone()) }),
            );
        }
    }
}
