//! News about a team, which travels as JSON. Fields that an agent does not know are ignored.

use super::names::{NodeId, Peer};
use dpucoll_common::Error;
use dpucoll_common::auth::Key;
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::types::{Kind, Rank};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    Enrol(Enrolment),
    /// To the meeting agent: the team cannot form.
    Abandon(Error),
    Formed(Roster),
    /// From the meeting agent: the team will not form.
    Refused(Error),
    /// The sender now counts on the receiver, which answers only if the team has failed.
    Greet,
    /// The team has failed. The receiver tells its own contacts.
    Failed(Error),
    /// A rank has died, having finished the ordinary operations before `sequence`.
    Died {
        sequence: u64,
        cause: Error,
    },
    /// The sender will say nothing more about the team.
    Retired(Error),
    /// Asks which of the receiver's ranks have not posted an operation.
    RollCall(OperationId),
    Absent(OperationId, Vec<Rank>),
    /// From the meeting agent to an aggregator, and its answer: whether it serves the team.
    Reserve(Roster),
    Reserved(bool),
    Shrink(Shrink),
}

impl Notice {
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// `None` for one that only a later version knows.
    pub fn decode(body: &[u8]) -> Option<Self> {
        serde_json::from_slice(body).ok()
    }
}

/// Algorithms that a user has forced, by collective.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overrides(pub BTreeMap<Kind, String>);

/// What a team's agents agree on as it forms.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tuning {
    pub chunk_bytes: usize,
    pub overrides: Overrides,
    pub aggregator: Option<Peer>,
}

/// One rank's arrival at the agent where its team meets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Enrolment {
    pub rank: Rank,
    pub size: u32,
    pub tuning: Tuning,
    /// Why the rank cannot join after all, so that the others stop waiting for it.
    pub refusal: Option<Error>,
    /// The team has no time by which it must form.
    pub is_lazy: bool,
    /// The newest version that the rank's agent speaks.
    pub version: u32,
}

/// Who is where in a team that has formed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roster {
    pub agents: Vec<Peer>,
    /// For each rank, its index in `agents`.
    pub agent_of: Vec<u32>,
    pub tuning: Tuning,
    /// Tells this team from any other that had the same id.
    pub serial: u64,
    /// The newest version that all its agents speak.
    pub version: u32,
}

/// Some of a team's ranks, in order, and how many ordinary operations all of them completed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Survivors {
    pub ranks: Vec<Rank>,
    pub completed: u64,
}

impl Survivors {
    pub fn digest(&self) -> Key {
        let ranks = Key::default().derive("ranks", bytemuck::cast_slice(&self.ranks));
        ranks.derive("completed", &self.completed.to_le_bytes())
    }
}

/// Where one node stands as its team shrinks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub own: Survivors,
    pub unreachable: Vec<NodeId>,
    /// The digest of the last proposal that it accepted.
    pub accepted: Option<Key>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Shrink {
    /// From a leader, which waits to hear the receiver's standing or its decision.
    Call,
    /// To the leader, and again whenever it changes.
    Standing(Standing),
    Propose(Survivors),
    Decide(Survivors),
}
