//! What the links, the sessions and the data path share: work that finishes later, and memory for it.

mod staging;
mod throttle;

pub use staging::{ALIASING_BYTES, Lease, Need, Staging};
pub use throttle::Throttle;

use crate::protocol::{RequestId, SessionId};
use crate::wire::ShardId;
use dpucoll_common::Result;

/// Names work that finishes later. What it refers to lives until it has been reported.
#[derive(Clone, Copy, Debug)]
pub enum WorkId {
    Instruction { shard: ShardId, execution: usize, task: u64, instruction: u32 },
    SideArea(SessionId),
    Trigger(RequestId),
}

pub struct Finished {
    pub work: WorkId,
    pub outcome: Result<()>,
}

/// Whether a link lets the driver sleep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    /// Its descriptor will become readable when there is work.
    Armed,
    Busy,
}

/// Work requests, and the batches in which they were posted.
pub struct RdmaCounters(pub [prometheus::IntCounter; 2]);

impl RdmaCounters {
    /// Counts one batch.
    pub fn count(&self, requests: usize) {
        if requests > 0 {
            self.0[0].inc_by(requests as u64);
            self.0[1].inc();
        }
    }
}
