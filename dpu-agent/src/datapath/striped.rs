//! The main thread's side of the shards: it deals an operation's stripes to them, and joins what they report.

use super::Run;
use super::shard::{Mailbox, Order, Report};
use crate::host::Transfer;
use crate::protocol::{OperationKey, Pace, Progress, SessionId};
use crate::wire::{Credential, ShardId};
use foldhash::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};

struct Operation {
    shards: Vec<ShardId>,
    /// Stripes that have yet to say their last word.
    running: usize,
    is_whole: bool,
}

pub struct Striped {
    operations: HashMap<OperationKey, Operation>,
    /// By shard, from the first.
    orders: Vec<Sender<Order>>,
    reports: (Sender<Report>, Receiver<Report>),
    /// Shards for the driver to start.
    pub new: Vec<Mailbox>,
    /// A bit for each shard that has orders, for the driver to wake.
    pub to_wake: u64,
}

impl Default for Striped {
    fn default() -> Self {
        let (operations, orders, new) = Default::default();
        Self { operations, orders, reports: channel(), new, to_wake: 0 }
    }
}

impl Striped {
    pub fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    /// Shards start on first need.
    pub fn need(&mut self, shard: ShardId) {
        while self.orders.len() < shard.0.into() {
            let (sender, orders) = channel();
            self.orders.push(sender);
            let id = ShardId(self.orders.len() as u8);
            self.new.push(Mailbox { id, orders, reports: self.reports.0.clone() });
        }
    }

    pub fn order(&mut self, shard: ShardId, order: Order) {
        self.need(shard);
        let _ = self.orders[shard.index()].send(order);
        self.to_wake |= 1 << shard.index();
    }

    pub fn start(&mut self, run: Run, credential: Credential) {
        let (count, all) =
            (run.binding.program.choice.striping.stripes, u64::from(run.group.tuning.shards));
        // Every node must choose alike. Operations that are in flight together start on different shards.
        let first = run.key.1.sequence.wrapping_add(run.key.1.lane.tag) % all * u64::from(count);
        let shards: Vec<_> =
            (first..).take(count.into()).map(|at| ShardId(1 + (at % all) as u8)).collect();
        for (shard, index) in shards.iter().zip(0..) {
            let stripe = Run { stripe: index, ..run.clone() };
            self.order(*shard, Order::Start(Box::new(stripe), credential.clone()));
        }
        let operation = Operation { running: shards.len(), shards, is_whole: true };
        self.operations.insert(run.key, operation);
    }

    fn tell_all(&mut self, key: OperationKey, order: impl Fn() -> Order) {
        let shards = self.operations.get(&key).map(|operation| operation.shards.clone());
        shards.into_iter().flatten().for_each(|shard| self.order(shard, order()));
    }

    pub fn set_pace(&mut self, key: OperationKey, pace: Pace) {
        self.tell_all(key, || Order::Pace(key, pace));
    }

    pub fn cancel(&mut self, key: OperationKey) {
        self.tell_all(key, || Order::Cancel(key));
        if let Some(operation) = self.operations.get_mut(&key).filter(|own| own.running == 0) {
            operation.running = 1;
            let _ = self.reports.0.send(Report::Progress(key, Progress::Drained));
        }
    }

    /// The next news of a whole operation. Transfers for the host link go into `transfers`.
    pub fn next_progress(
        &mut self,
        transfers: &mut std::collections::VecDeque<(SessionId, Transfer)>,
    ) -> Option<(OperationKey, Progress)> {
        while !self.operations.is_empty() {
            let (key, progress) = match self.reports.1.try_recv().ok()? {
                Report::Progress(key, progress) => (key, progress),
                Report::Transfer(session, transfer) => {
                    transfers.push_back((session, transfer));
                    continue;
                }
            };
            let Some(operation) = self.operations.get_mut(&key) else { continue };
            if let Progress::Broke(_) = progress {
                return Some((key, progress));
            }
            operation.is_whole &= matches!(progress, Progress::Finished);
            operation.running -= 1;
            if operation.running > 0 {
                continue;
            }
            let is_whole = operation.is_whole;
            self.operations.remove(&key);
            return Some((key, if is_whole { Progress::Finished } else { Progress::Drained }));
        }
        None
    }
}
