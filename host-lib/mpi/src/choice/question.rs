//! Before a blocking call, the ranks ask each other what only some of them know: the size of an alltoallv,
//! and whether their buffers can be mapped. After a no they ask less and less often.

use super::table::Sizes;
use crate::call::{Name, Reason};
use crate::host::{ABI, Word, array, out};
use crate::job::communicators::{Communicator, Refusal};
use crate::run::direct::{self, AGENT_FROM_BYTES, FEW_RANKS, Meeting, Offer, Worst};
use crate::run::valid_call::Call;
use crate::run::{transfer, waiting};
use dpucoll_common::lock;

/// Within a node, an agent that must copy the buffers gains only in reductions of this size.
const SMALLEST_COPIED: u64 = 16 << 20;
/// Where the table's gain is that of ranks which do the work, the agent in their place needs this much.
const SMALLEST_FOR_AGENT: u64 = 2 << 20;
const LONGEST_REFUSAL: u32 = 64;

const MAPPED: i64 = 0;
const COPIED: i64 = 1;
const DEVICE: i64 = 2;

/// Who does a call that the host MPI does not.
pub enum Runner {
    Agent,
    /// The agent, unless every rank is waiting for it before that has started.
    AgentOrRanks,
    /// They have done it.
    Ranks(dpucoll::Result<()>),
}

pub struct Question<'a> {
    pub call: &'a Call<'a>,
    pub sizes: Sizes,
    /// As far as this rank knows.
    pub bytes: u64,
    /// Calls of one sort share their refusals.
    pub sort: (Name, u32),
    pub is_racing: bool,
}

pub fn gains_if_copied(name: Name, communicator: &Communicator, bytes: u64) -> bool {
    communicator.layout().nodes > 1 || (name == Name::Allreduce && bytes >= SMALLEST_COPIED)
}

impl Question<'_> {
    pub fn ask(self) -> Result<Runner, Reason> {
        let outcome = self.answer();
        let mut refusals = lock(&self.call.communicator.refusals);
        let refusal = refusals.entry(self.sort).or_default();
        let reason = outcome.as_ref().err().copied();
        let length = reason.map_or(0, |_| (2 * refusal.length).clamp(1, LONGEST_REFUSAL));
        *refusal = Refusal { left: length / 2, length, reason };
        outcome
    }

    fn answer(&self) -> Result<Runner, Reason> {
        let (communicator, name) = (&self.call.communicator, self.call.arguments.name);
        let own = Worst { bytes: self.bytes.min(i64::MAX as u64) as i64, memory: self.memory() };
        let is_for_ranks = |bytes| bytes < AGENT_FROM_BYTES || communicator.size() > FEW_RANKS;
        let worst = match &communicator.meetings {
            None => self.through_host(own),
            Some(meetings) => {
                let is_offered = own.memory != DEVICE && is_for_ranks(self.bytes);
                let offer = is_offered.then(|| Offer::new(self.call, true));
                let meeting = Meeting::new(meetings, communicator.rank, own, offer.flatten());
                let worst = meeting.worst();
                self.sizes.check(worst.bytes as u64)?;
                if let Some(outcome) = meeting.run() {
                    return Ok(Runner::Ranks(outcome));
                }
                worst
            }
        };
        let bytes = worst.bytes as u64;
        self.sizes.check(bytes)?;
        let was_for_ranks = communicator.layout().nodes == 1 && direct::is_shareable(name);
        match worst.memory {
            MAPPED if self.is_racing || !was_for_ranks || bytes >= SMALLEST_FOR_AGENT => {
                Ok(Runner::Agent)
            }
            MAPPED => Err(Reason::Unshared),
            COPIED if gains_if_copied(name, communicator, bytes) => Ok(Runner::Agent),
            _ => Err(Reason::Memory),
        }
    }

    fn memory(&self) -> i64 {
        // Each block of a halo exchange is an operation of its own.
        let is_halo = self.call.arguments.name.kind().is_none();
        let of = |pieces: &[_]| match () {
            () if !transfer::are_host_memory(pieces) => DEVICE,
            () if is_halo && pieces.chunks(1).all(transfer::are_direct) => MAPPED,
            () if transfer::are_direct(pieces) => MAPPED,
            () => COPIED,
        };
        self.call.pieces.iter().map(|pieces| of(pieces)).max().unwrap_or(MAPPED)
    }

    fn through_host(&self, own: Worst) -> Worst {
        let (mut most, mut request): (_, Word) = ([own.bytes, own.memory], 0);
        let handle = self.call.communicator.handle;
        host!(
            "Iallreduce",
            ABI.in_place,
            array(&mut most),
            2,
            ABI.int64,
            ABI.max,
            handle,
            out(&mut request)
        );
        waiting::for_host(&mut request);
        Worst { bytes: most[0], memory: most[1] }
    }
}
