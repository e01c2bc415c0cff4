//! What `auto` offloads where no table says otherwise, and who does a call that is offloaded. This only decides.
//!
//! `docs/mpi-and-pytorch.md` gives the rule in words, and `docs/performance.md` the figures behind its sizes.

use crate::call::{Name, Reason, Runner};
use crate::job::Facts;
use crate::job::communicators::Layout;
use crate::job::network::Network;
use crate::job::tiers::FEW_RANKS;
use crate::run::exchange::SMALL_BYTES;
use dpucoll::node::Pool;
use dpucoll_common::types::Kind;
use serde::{Deserialize, Serialize};
use std::time::Duration;

const MIB: u64 = 1 << 20;
/// More ranks, each on a core, move their own data faster than a few threads can move it for them.
const RANKS_FOR_A_SMALL_AGENT: u32 = 8;

/// Every rank's data in a posted call passes through a card's memory, and with more that takes four times the host's time.
const RANKS_FOR_A_CARD: u32 = 3;

/// With fewer, combining a node's ranks first saves less than the way through the agents costs.
const RANKS_WORTH_COMBINING: u32 = 4;

/// Up to this size a posted call across nodes is bound by latency, so fewer rounds win.
const TINY_BYTES: u64 = Pool::MOST_BYTES as u64;

/// A small call's root waits for every rank's word that the calls agree, where the host MPI would let it go on.
const WAIT_AT_ROOT: Duration = Duration::from_micros(1);

/// What offloading a call is expected to save.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Saving {
    /// Of its transfer.
    pub percent: u8,
    /// Of its trips between nodes. Those also make ranks late, so they can be more than its transfer.
    pub trips: Duration,
    /// What it adds instead.
    pub delay: Duration,
    /// The rest of its transfer can go on while the program computes.
    pub overlaps: bool,
}

/// What every rank knows of a call.
#[derive(Clone, Copy)]
pub struct Situation {
    pub name: Name,
    pub is_blocking: bool,
    /// In the larger buffer. `None` if only some ranks know.
    pub bytes: Option<u64>,
    /// It is not persistent, and what each rank sends fits in a slot of the node engine.
    pub fits_in_slot: bool,
    /// A node's sum has the type of its operands, so that it can be combined again.
    pub can_be_tiered: bool,
    pub has_user_op: bool,
    pub ranks: u32,
    pub layout: Layout,
    /// The communicator's ranks share a segment on each node.
    pub has_engine: bool,
    pub facts: Facts,
    /// It is measured, so it must not decide between two ways that could give different bits.
    pub network: Network,
}

impl Situation {
    /// Who does it, if it is offloaded.
    pub fn runner(&self) -> Runner {
        let Some(kind) = self.name.kind().filter(|_| self.has_engine) else { return Runner::Agent };
        let is_small = self.bytes.is_some_and(|bytes| bytes <= SMALL_BYTES);
        match kind {
            Kind::Allreduce if self.gathers_over_host() => Runner::GatherOverHost,
            _ if self.has_user_op => Runner::Agent,
            _ if self.layout.nodes == 1 && (self.is_blocking || self.fits_in_slot) => Runner::Ranks,
            Kind::Allreduce if self.can_be_pooled() => Runner::Pooled,
            _ if self.layout.nodes == 1 || !self.is_blocking || !self.can_be_tiered => {
                Runner::Agent
            }
            Kind::Allreduce | Kind::Barrier if is_small => Runner::LeadersOverHost,
            Kind::Allreduce | Kind::Broadcast if self.layout.ranks_per_node > 1 => {
                Runner::LeadersOverAgent
            }
            _ => Runner::Agent,
        }
    }

    fn can_be_pooled(&self) -> bool {
        let is_shared = self.layout.ranks_per_node > 1 && self.is_tiny_across_nodes();
        is_shared && self.fits_in_slot && self.can_be_tiered
    }

    fn is_tiny_across_nodes(&self) -> bool {
        self.layout.nodes > 1 && self.bytes.is_some_and(|bytes| bytes <= TINY_BYTES)
    }

    /// An agent on the ranks' own cores adds two switches of process to each trip, so a few ranks do without it.
    fn gathers_over_host(&self) -> bool {
        let suits = match self.is_blocking {
            true => self.has_user_op && !self.network.is_slow(),
            false => self.has_few_ranks() && self.can_be_tiered && !self.facts.has_dpu,
        };
        suits && self.has_engine && self.is_tiny_across_nodes()
    }

    fn has_few_ranks(&self) -> bool {
        self.ranks as usize <= FEW_RANKS
    }

    /// Whether that gains over the host MPI.
    pub fn gains(&self) -> Result<(), Reason> {
        let kind = self.name.kind().ok_or(Reason::NoGain)?;
        let from = match self.runner() {
            _ if self.has_user_op && !self.is_tiny_across_nodes() => return Err(Reason::UserOp),
            Runner::Ranks | Runner::LeadersOverHost => return Ok(()),
            _ if self.layout.nodes > 1 && self.facts.has_faster_network => None,
            Runner::LeadersOverAgent => {
                let is_full = self.layout.ranks_per_node >= RANKS_WORTH_COMBINING;
                (kind == Kind::Allreduce && is_full).then_some(0)
            }
            // Which of the two it is may be measured, so they gain alike.
            Runner::Agent | Runner::Pooled | Runner::GatherOverHost => self.least_for_agent(kind),
        };
        match (from, self.bytes) {
            (None, _) => Err(Reason::NoGain),
            (_, None) => Err(Reason::UnknownSize),
            (Some(from), Some(bytes)) if bytes < from => Err(Reason::Small),
            _ => Ok(()),
        }
    }

    /// For a call that gains. The shares are those that `docs/performance.md` gives for single calls.
    pub fn saving(&self) -> Saving {
        let (nodes, is_small) =
            (self.layout.nodes, self.bytes.is_some_and(|bytes| bytes <= SMALL_BYTES));
        let is_rooted =
            matches!(self.name, Name::Broadcast | Name::Reduce | Name::Gather | Name::Scatter);
        let reduces = self.name.kind().is_some_and(Kind::reduces);
        let percent = match (nodes, is_small) {
            (2.., _) => 0,
            (_, true) if is_rooted => 0,
            _ if reduces && self.bytes.is_some_and(|bytes| bytes >= MIB) => 50,
            _ => 25,
        };
        let is_slow = is_small && self.network.is_slow();
        Saving {
            percent,
            trips: if is_slow { self.network.time_saved(nodes) } else { Duration::ZERO },
            delay: WAIT_AT_ROOT * u32::from(nodes == 1 && is_small && is_rooted),
            overlaps: !self.is_blocking && !is_small && (nodes > 1 || self.facts.has_dpu),
        }
    }

    fn suits_few_rounds(&self, kind: Kind) -> bool {
        match kind {
            // Between two nodes there is no round to save, so the hop through an agent would be a loss.
            Kind::Allreduce => {
                self.has_engine
                    && self.can_be_tiered
                    && (self.layout.nodes > 2 || self.has_few_ranks() || self.facts.has_dpu)
            }
            // These have no bits to keep, so the host MPI can have them on a quick network.
            Kind::Barrier | Kind::Broadcast | Kind::Allgather => {
                self.network.is_slow() && self.layout.nodes > 2
            }
            _ => false,
        }
    }

    /// An agent copies ordinary memory in and out, which only reducing, or hiding the network's time, makes up for.
    fn least_for_agent(&self, kind: Kind) -> Option<u64> {
        let is_sum_for_all =
            matches!(kind, Kind::Allreduce | Kind::ReduceScatter | Kind::ReduceScatterv);
        match (self.layout.nodes, self.is_blocking) {
            _ if self.facts.has_small_agent
                && self.layout.ranks_per_node > RANKS_FOR_A_SMALL_AGENT =>
            {
                None
            }
            _ if self.facts.has_dpu
                && self.layout.ranks_per_node > RANKS_FOR_A_CARD
                && !self.is_tiny_across_nodes() =>
            {
                None
            }
            _ if self.has_user_op => Some(0),
            (2.., false) if self.is_tiny_across_nodes() && self.suits_few_rounds(kind) => Some(0),
            (1, false) if kind.reduces() && !self.facts.has_dpu => Some(16 * MIB),
            (1, _) | (_, true) => None,
            (_, false) if is_sum_for_all => Some(2 * MIB),
            (_, false) => Some(if kind.reduces() { 4 * MIB } else { 16 * MIB }),
        }
    }
}
