//! A shard's queue pair to a host on another computer.
//!
//! The completion goes on another queue pair, which promises nothing about this one's writes. So a write counts as
//! finished only once a later read has.

use super::{Direction, Mover, Transfer};
use crate::transfer::{Finished, RdmaCounters};
use crate::wire::ShardId;
use dpucoll_common::Result;
use dpucoll_common::rdma::{
    Access, Capacity, Connection, Endpoint, Event, Hub, Registry, Remote, Shape, Way,
};
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

const SHAPE: Shape = Shape {
    depth: 64,
    slot_bytes: 8,
    inline_bytes: 0,
    has_credits: false,
    access: Access::Nothing,
};
const CAPACITY: Capacity =
    Capacity { receives: 1, large_sends: 0, message_bytes: 64, sends: SHAPE.depth };

pub struct VerbsMover {
    /// A read's token is how many transfers finish with it.
    pair: Connection<usize>,
    registry: Arc<Registry>,
    waiting: VecDeque<Transfer>,
    posted: VecDeque<Transfer>,
    /// The session's link holds it, for as long as this may go on.
    pub(super) permit: Weak<()>,
    counters: RdmaCounters,
}

impl VerbsMover {
    pub fn new(
        way: &Way,
        shard: ShardId,
        theirs: &Endpoint,
        counters: RdmaCounters,
    ) -> Result<(Self, Endpoint)> {
        let registry = way.queues.registry.clone();
        let mut pair = Connection::new(
            &Hub::new(registry.domain.clone(), CAPACITY, shard.0.into())?,
            &way.place,
            SHAPE,
        )?;
        pair.connect(theirs)?;
        let (own, (waiting, posted, permit)) = (pair.endpoint(), Default::default());
        Ok((Self { pair, registry, waiting, posted, permit, counters }, own))
    }

    fn post(&mut self) -> Result<()> {
        let (mut unconfirmed, mut last_write) = (0, None);
        while self.pair.can_read()
            && self.pair.has_room(2)
            && let Some(Transfer { direction, area, offset, window, .. }) = self.waiting.front()
        {
            let local = self.registry.local(window.clone())?;
            let remote = Remote { address: area.address, key: area.key }.plus(*offset);
            if *direction == Direction::FromHost {
                self.pair.read(local, remote, std::mem::take(&mut unconfirmed) + 1);
                last_write = None;
            } else {
                self.pair.write(local, remote, 0);
                (unconfirmed, last_write) = (unconfirmed + 1, Some(remote));
            }
            self.posted.extend(self.waiting.pop_front());
        }
        last_write.inspect(|remote| self.pair.flush_writes(*remote, unconfirmed));
        self.pair.ring().map(|requests| self.counters.count(requests))
    }
}

impl Mover for VerbsMover {
    fn start(&mut self, transfer: Transfer) {
        self.waiting.push_back(transfer);
    }

    fn turn(&mut self, finished: &mut Vec<Finished>) -> bool {
        let is_permitted = self.permit.strong_count() > 0;
        if !is_permitted || !self.is_busy() {
            return is_permitted;
        }
        let health = self.pair.poll(|event| {
            if let Event::Finished(count) = event {
                let done = self.posted.drain(..count);
                finished
                    .extend(done.map(|transfer| Finished { work: transfer.work, outcome: Ok(()) }));
            }
        });
        health.and_then(|_| self.post()).is_ok()
    }

    fn is_busy(&self) -> bool {
        !(self.waiting.is_empty() && self.posted.is_empty())
    }

    fn close(self: Box<Self>) -> Vec<Transfer> {
        drop(self.pair);
        self.posted.into_iter().chain(self.waiting).collect()
    }
}
