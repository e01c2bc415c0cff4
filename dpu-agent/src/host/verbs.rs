//! The link to a host on another computer, whose memory only RDMA reaches.
//!
//! A completion is a message, since only a receive's completion promises that earlier writes have landed.

use super::{Direction, HostLink, Mover, Region, Transfer, VerbsMover};
use crate::transfer::RdmaCounters;
use crate::transfer::{Finished, Readiness, WorkId};
use crate::wire::ShardId;
use dpucoll_common::descriptor::{Area, Completion, Descriptor, Space};
use dpucoll_common::limits::MAX_IN_FLIGHT;
use dpucoll_common::memory::Window;
use dpucoll_common::rdma::{Access, Bell, Bond, Capacity, Event, RemoteCopy, Shape};
use dpucoll_common::{Error, ErrorKind, Result, ensure};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

pub struct VerbsLink {
    /// Once it has ended, why.
    bond: Result<Bond<WorkId>>,
    bell: Bell,
    /// By shard, until that takes it. They go on for as long as `permit` is held.
    movers: Vec<Option<VerbsMover>>,
    permit: Option<Arc<()>>,
    requests: VecDeque<Descriptor>,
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
    pub const CAPACITY: Capacity = Capacity {
        receives: 256,
        large_sends: 0,
        message_bytes: size_of::<Descriptor>(),
        sends: Self::SHAPE.depth,
    };

    pub fn new(
        bond: Bond<WorkId>,
        movers: impl Iterator<Item = VerbsMover>,
        counters: RdmaCounters,
    ) -> Result<Self> {
        let (permit, requests, completions, message, finished) = Default::default();
        let permitted = |mut mover: VerbsMover| {
            mover.permit = Arc::downgrade(&permit);
            Some(mover)
        };
        let (bell, movers) = (bond.bell()?, movers.map(permitted).collect());
        Ok(Self {
            bond: Ok(bond),
            bell,
            movers,
            permit: Some(permit),
            requests,
            completions,
            message,
            finished,
            counters,
        })
    }

    fn stop_movers(&mut self) {
        self.permit = None;
        self.movers.clear();
    }

    fn receive(&mut self) -> Result<()> {
        let Ok(bond) = &mut self.bond else { return Ok(()) };
        let mut is_whole = true;
        bond.poll(|event| match event {
            Event::Finished(work) => self.finished.push(Finished { work, outcome: Ok(()) }),
            Event::Message { body: [], .. } => {}
            Event::Message { body, .. } => match bytemuck::try_pod_read_unaligned(body) {
                Ok(descriptor) if self.requests.len() < 4 * MAX_IN_FLIGHT as usize => {
                    self.requests.push_back(descriptor)
                }
                _ => is_whole = false,
            },
        })?;
        if !bond.has_first_pair() {
            self.stop_movers();
        }
        ensure!(is_whole, Protocol, "it sent a broken descriptor, or far too many");
        Ok(())
    }

    fn send_completions(&mut self) {
        let Ok(bond) = &mut self.bond else { return };
        while !self.completions.is_empty() && bond.can_send() {
            self.message.clear();
            while let Some((slot, completion)) = self.completions.pop_front_if(|(_, next)| {
                self.message.len() + 4 + 8 * next.used_words() <= Completion::MESSAGE_BYTES
            }) {
                completion.append_to(slot, &mut self.message);
            }
            bond.send(&self.message, 0, None);
        }
    }

    fn transmit(&mut self) -> Result<()> {
        self.send_completions();
        let Ok(bond) = &mut self.bond else { return Ok(()) };
        bond.ring()?.into_iter().for_each(|requests| self.counters.count(requests));
        let refused = bond.refused.drain(..);
        self.finished.extend(
            refused.map(|(work, error)| Finished { work, outcome: Err(error.within("its agent")) }),
        );
        Ok(())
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
        Some(self.bell.as_fd())
    }

    /// The control connection shows when the host has gone.
    fn note_wakeup(&mut self) -> bool {
        match &self.bell {
            Bell::One(hub) => hub.answer(),
            Bell::Either(_) => self.bond.iter().for_each(Bond::answer_bell),
        }
        true
    }

    fn arm(&mut self) -> Readiness {
        if let Ok(bond) = &self.bond {
            bond.ways().for_each(|(_, way)| way.queues.registry.sweep());
            bond.arm();
        }
        self.attempt(Self::receive);
        self.attempt(Self::transmit);
        if self.requests.is_empty() && self.finished.is_empty() && self.bond.is_ok() {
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
        self.bond.as_ref().map(|_| self.requests.pop_front()).map_err(Error::clone)
    }

    /// The host's own device checks every access against what it has registered.
    fn resolve(&self, area: &Area) -> Result<Region> {
        ensure!(area.space()? == Space::Remote, Protocol, "a remote session has only RDMA memory");
        Ok(Region::Deferred(*area))
    }

    fn start(&mut self, transfer: Transfer) {
        let Transfer { direction, area, offset, window, work } = transfer;
        let (address, keys) = (area.address.wrapping_add(offset), [area.key, area.second_key]);
        let copy = RemoteCopy { window, address, keys, token: work };
        match (&mut self.bond, direction) {
            (Err(error), _) => self.finished.push(Finished { work, outcome: Err(error.clone()) }),
            (Ok(bond), Direction::FromHost) => bond.read(copy),
            (Ok(bond), Direction::ToHost) => bond.write(copy),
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

    fn tick(&mut self, now: std::time::Instant) {
        if self.bond.as_mut().is_ok_and(|bond| bond.tend(now)) {
            self.attempt(Self::receive);
        }
    }

    fn take_mover(&mut self, shard: ShardId) -> Option<Box<dyn Mover>> {
        Some(Box::new(self.movers.get_mut(shard.index())?.take()?))
    }

    fn close(&mut self, cause: &Error) {
        self.stop_movers();
        if self.bond.is_ok() {
            let left = std::mem::replace(&mut self.bond, Err(cause.clone()))
                .map_or(Vec::new(), Bond::close);
            self.finished.extend(
                left.into_iter().map(|work| Finished { work, outcome: Err(cause.clone()) }),
            );
        }
    }
}
