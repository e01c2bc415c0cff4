//! Deaths and timeouts. A rank that has waited for a while tells its agent for whom, and the agent says if one has gone.

use crate::memory::allocator::Allocation;
use crate::posting::queue::{Queue, Receipts};
use dpucoll_common::descriptor::{Descriptor, INLINE_BYTES, Verb};
use dpucoll_common::types::Kind;
use dpucoll_common::{Error, Result, lock};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// It first asks after the one, and then twice as late each time, up to the other.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// A name that its program may change.
pub type SharedName = Arc<Mutex<String>>;

/// The team on the agent through which a rank learns of the others.
#[derive(Clone)]
pub struct Witness {
    pub(crate) queue: Arc<Queue>,
    pub(crate) handle: u32,
    /// It is the same team, and fails with it. Otherwise it is that of all the segment's ranks.
    pub(crate) is_same_team: bool,
    /// If it is not, the name of the one that waits.
    pub(crate) name: Option<SharedName>,
}

/// How long an operation may take.
#[derive(Clone, Copy)]
pub struct Timeout {
    pub limit: Duration,
    /// `None` if it counts only the time without progress.
    pub since: Option<Instant>,
}

/// What a rank waits for.
#[derive(Clone, Copy)]
pub struct Stall {
    pub number: u64,
    pub kind: Kind,
    pub bytes: u64,
    pub waited: Duration,
    /// A bit for each of the witness's ranks on this node.
    pub missing: [u8; INLINE_BYTES],
}

/// A question that the agent has.
struct Asked {
    receipts: Receipts,
    name: Option<Allocation>,
}

impl Witness {
    fn send(&self, verb: Verb, stall: &Stall, timeout: Duration) -> Result<Asked> {
        let milliseconds = |time: Duration| time.as_millis().min(u32::MAX.into()) as u32;
        let name = self
            .name
            .as_ref()
            .map(|name| self.queue.side_area(lock(name).as_bytes()))
            .transpose()?;
        let receipts = self.queue.reserve_for_command()?;
        let mut descriptor = Descriptor {
            receipt: receipts[0],
            kind: stall.kind as u8,
            count: stall.bytes,
            after: milliseconds(stall.waited),
            timeout_ms: milliseconds(timeout),
            inline: stall.missing,
            side: name.as_ref().map(|name| name.area).unwrap_or_default(),
            ..Descriptor::new(verb, self.handle)
        };
        descriptor.id.sequence = stall.number;
        self.queue.push(&descriptor);
        Ok(Asked { receipts, name })
    }

    /// The team's ranks that have died.
    fn answer(&self, asked: Asked) -> Result<Vec<u32>> {
        let answer = self.queue.completion(asked.receipts[0]);
        self.queue.release(&asked.receipts);
        Ok(bytemuck::pod_collect_to_vec(answer?.outcome()?))
    }

    fn ask(&self, verb: Verb, stall: &Stall, timeout: Duration) -> Result<Vec<u32>> {
        let asked = self.send(verb, stall, timeout)?;
        self.queue.sleep_until(|| self.queue.is_settled(&asked.receipts), None);
        self.answer(asked)
    }

    fn abandon(&self, asked: Asked) {
        self.queue.abandon(asked.receipts, Box::new(asked.name));
    }

    /// Fails the team on every rank, and returns its error.
    pub(super) fn give_up(&self, stall: &Stall, timeout: Duration) -> Option<Error> {
        self.ask(Verb::GiveUp, stall, timeout).err()
    }

    /// For a rank that has waited for another node: the team's ranks that are known to have died, on any.
    pub fn deaths(&self, kind: Kind, waited: Duration) -> Result<Vec<u32>> {
        let stall = Stall { number: 0, kind, bytes: 0, waited, missing: [0; INLINE_BYTES] };
        self.ask(Verb::Stalled, &stall, Duration::ZERO)
    }
}

/// The questions of one wait.
pub struct Watch {
    witness: Witness,
    next: Duration,
    asked: Option<Asked>,
    /// What it has last said.
    told: Option<Stall>,
}

impl Watch {
    /// Whether a wait has been long enough to need one.
    pub fn is_due(waited: Duration) -> bool {
        waited >= FIRST_PAUSE
    }

    pub fn new(witness: Witness) -> Self {
        Self { witness, next: Duration::ZERO, asked: None, told: None }
    }

    /// Never waits. Gives the agent's answer when one has come, and is about the ranks that are still missing.
    pub fn poll(&mut self, waited: Duration, stall: impl Fn() -> Stall) -> Option<Result<()>> {
        if let Some(asked) = self.asked.take_if(|asked| self.witness.queue.test(&asked.receipts)) {
            let answer = self.witness.answer(asked).map(drop);
            // A rank may have done its part and left meanwhile.
            if self.told.is_some_and(|told| told.missing == stall().missing) {
                return Some(answer);
            }
            self.next = if answer.is_err() { waited } else { self.next };
        }
        if self.asked.is_none() && waited >= self.next {
            self.asked =
                self.witness.send(Verb::Stalled, self.told.insert(stall()), Duration::ZERO).ok();
            self.next = waited + waited.clamp(FIRST_PAUSE, LONGEST_PAUSE);
        }
        None
    }

    /// Tells the agent that the wait has ended well, so that it can say who was late.
    pub fn end(&self, waited: Duration) {
        let stall = self.told.map(|told| Stall { waited, ..told });
        if let Some(Ok(asked)) =
            stall.map(|stall| self.witness.send(Verb::Resumed, &stall, Duration::ZERO))
        {
            self.witness.abandon(asked);
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(asked) = self.asked.take()
            && self.witness.queue.connection.owner.is_this_process()
        {
            self.witness.abandon(asked);
        }
    }
}
