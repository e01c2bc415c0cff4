//! What a call of a collective means: its arguments, datatypes and neighbours.

pub mod arguments;
pub mod datatypes;
pub mod elements;
pub mod narrowing;
pub mod neighbours;

use crate::host::Handles;
use dpucoll_common::types::Kind;
use serde::{Deserialize, Serialize};

/// MPI's collectives, by the names that tables and reports use.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Name {
    Allgather,
    Allgatherv,
    Allreduce,
    Alltoall,
    Alltoallv,
    Alltoallw,
    Barrier,
    Broadcast,
    Exscan,
    Gather,
    Gatherv,
    Reduce,
    ReduceScatter,
    ReduceScatterv,
    Scan,
    Scatter,
    Scatterv,
    NeighborAllgather,
    NeighborAllgatherv,
    NeighborAlltoall,
    NeighborAlltoallv,
    NeighborAlltoallw,
}

impl Name {
    /// The agent's collective. `None` for one among neighbours, which is a send and a receive for each.
    #[inline(always)]
    pub fn kind(self) -> Option<Kind> {
        Some(match self {
            Self::Allgather => Kind::Allgather,
            Self::Allgatherv => Kind::Allgatherv,
            Self::Allreduce => Kind::Allreduce,
            Self::Alltoall => Kind::Alltoall,
            Self::Alltoallv | Self::Alltoallw => Kind::Alltoallv,
            Self::Barrier => Kind::Barrier,
            Self::Broadcast => Kind::Broadcast,
            Self::Exscan => Kind::Exscan,
            Self::Gather => Kind::Gather,
            Self::Gatherv => Kind::Gatherv,
            Self::Reduce => Kind::Reduce,
            Self::ReduceScatter => Kind::ReduceScatter,
            Self::ReduceScatterv => Kind::ReduceScatterv,
            Self::Scan => Kind::Scan,
            Self::Scatter => Kind::Scatter,
            Self::Scatterv => Kind::Scatterv,
            _ => return None,
        })
    }

    /// Whether every rank can tell the size of the message from its own arguments.
    #[inline(always)]
    pub fn has_common_size(self) -> bool {
        self.kind().is_some_and(|kind| !kind.has_private_counts())
    }
}

/// With the place for the request.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Blocking,
    Immediate(Handles),
    Persistent(Handles),
}

impl Form {
    pub fn request(self) -> Option<Handles> {
        match self {
            Self::Blocking => None,
            Self::Immediate(place) | Self::Persistent(place) => Some(place),
        }
    }
}

/// Why a call stays with the host MPI.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
pub enum Reason {
    #[strum(to_string = "offload is off")]
    Off,
    #[strum(to_string = "a rank cannot reach its agent")]
    NoAgent,
    #[strum(to_string = "an intercommunicator, or processes of another job")]
    Communicator,
    #[strum(to_string = "a rank has too many communicators")]
    Limit,
    #[strum(to_string = "a user op")]
    UserOp,
    #[strum(to_string = "the agent has no such op on this datatype")]
    Datatype,
    #[strum(to_string = "dpucoll has no vector code for this op and datatype")]
    SlowDatatype,
    #[strum(to_string = "an invalid argument")]
    Invalid,
    #[strum(to_string = "a communicator of one")]
    Alone,
    #[strum(to_string = "too small to gain")]
    Small,
    #[strum(to_string = "no gain at this size and layout")]
    NoGain,
    #[strum(to_string = "only some ranks know its size")]
    UnknownSize,
    #[strum(
        to_string = "a rank's buffer is a device's, overlaps another, or is large and has gaps"
    )]
    Memory,
}

/// Who does a call that the host MPI does not.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
pub enum Runner {
    #[strum(to_string = "on the agent")]
    Agent,
    #[strum(to_string = "by the waiting ranks")]
    Ranks,
    /// Each node's ranks combine first, and its first rank carries the result to the others over the host MPI.
    #[strum(to_string = "by the ranks, and between nodes over MPI")]
    LeadersOverHost,
    #[strum(to_string = "by the ranks, and between nodes on the agent")]
    LeadersOverAgent,
    /// A posted allreduce, which the last of a node's ranks to arrive adds up and posts.
    #[strum(to_string = "on the agent, one post for each node")]
    Pooled,
    /// An allreduce whose inputs the host MPI gathers, and each rank adds up.
    #[strum(to_string = "by the ranks, gathered over MPI")]
    GatherOverHost,
}
