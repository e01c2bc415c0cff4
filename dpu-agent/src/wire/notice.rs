//! News about a team, which travels as JSON. Fields that an agent does not know are ignored.

use super::names::{NodeId, Peer};
use super::runs;
use dpucoll_common::Error;
use dpucoll_common::auth::Key;
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::rounds::Latency;
use dpucoll_common::types::{Kind, Rank};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    Enrol(Enrolment),
    /// To the meeting agent: the team cannot form.
    Abandon(Error),
    Formed(Box<Roster>),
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
    /// More have, none of them before an operation that could still finish.
    AlsoDied(#[serde(with = "runs::numbers")] Vec<Rank>),
    /// The sender will say nothing more about the team.
    Retired(Error),
    /// Asks which of the receiver's ranks have not posted an operation.
    RollCall(OperationId),
    Absent(OperationId, Vec<Rank>),
    /// From the meeting agent to an aggregator, and its answer: the aggregator above it.
    AskParent,
    Parent(Option<Peer>),
    /// From the meeting agent to a helper, and its answer: whether it serves the team.
    Reserve(Box<Roster>),
    Reserved(bool),
    /// From a helper to those that it works for. One that has formed without it, or has gone, answers `Retired`.
    Serving,
    Shrink(Shrink),
    /// Asks about the job that has this team's ranks, for a user who is in it. The answer has the same number.
    Inquiry(u64, Subject),
    Answer(u64, serde_json::Value),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Subject {
    Status,
    /// The time by which its trace goes.
    Clock,
    /// With the most slices that it may have.
    Trace(usize),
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
    /// The threads over which each agent divides large operations.
    pub shards: u8,
    /// As the meeting agent has measured it. It decides routes, and never the order of combining.
    pub latency: Latency,
}

/// A helper that a node is connected to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Offer {
    Aggregator(Peer),
    Card(Peer),
}

impl Offer {
    pub fn peer(&self) -> &Peer {
        let (Self::Aggregator(peer) | Self::Card(peer)) = self;
        peer
    }

    pub fn into_aggregator(self) -> Option<Peer> {
        if let Self::Aggregator(peer) = self { Some(peer) } else { None }
    }

    pub fn into_card(self) -> Option<Peer> {
        if let Self::Card(peer) = self { Some(peer) } else { None }
    }
}

/// One rank's arrival at the agent where its team meets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Enrolment {
    pub rank: Rank,
    pub size: u32,
    pub tuning: Tuning,
    pub offer: Option<Offer>,
    pub rack: Option<String>,
    /// Why the rank cannot join after all, so that the others stop waiting for it.
    pub refusal: Option<Error>,
    /// The team has no time by which it must form.
    pub is_lazy: bool,
}

/// Who is where in a team that has formed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roster {
    /// In the order of their lowest ranks.
    #[serde(with = "runs::addresses")]
    pub agents: Vec<Peer>,
    /// For each rank, its index in `agents`.
    #[serde(with = "runs::numbers")]
    pub agent_of: Vec<u32>,
    /// For each agent, a number for its rack.
    #[serde(with = "runs::numbers")]
    pub racks: Vec<u32>,
    /// Aggregators, each after those below it; or with no `parents`, each agent's card.
    #[serde(with = "runs::addresses")]
    pub helpers: Vec<Peer>,
    /// For each agent, and each aggregator but the last: its aggregator, numbered after the agents.
    #[serde(with = "runs::numbers")]
    pub parents: Vec<u32>,
    pub tuning: Tuning,
    /// Tells this team from any other that had the same id.
    pub serial: u64,
}

/// Some of a team's ranks, in order, and how many ordinary operations all of them completed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Survivors {
    #[serde(with = "runs::numbers")]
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
