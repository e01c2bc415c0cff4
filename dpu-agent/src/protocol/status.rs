//! What the protocol shows of itself: its present state, for `/v1/status` and `dpucoll status`, and a record of
//! each operation. Neither holds a token or a key.

use super::session_id::SessionId;
use dpucoll_common::Error;
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::types::{Kind, Rank};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use std::sync::Arc;
use std::time::Instant;

#[derive(Clone)]
pub struct Record {
    pub team: Arc<str>,
    pub id: OperationId,
    pub collective: Kind,
    pub algorithm: &'static str,
    pub bytes: u64,
    pub arrivals: SmallVec<[(Rank, Instant); 4]>,
    /// In the same order.
    pub sessions: SmallVec<[SessionId; 4]>,
    /// When every rank was known to have posted.
    pub matched: Option<Instant>,
    /// The rank whose post was heard of last.
    pub latest: Option<Rank>,
    pub finished: Instant,
    pub error: Option<Error>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub address: String,
    pub release: String,
    /// Processor time that all the agent's threads have used.
    pub cpu_seconds: f64,
    pub sessions: usize,
    pub teams: Vec<TeamStatus>,
    /// Each connected agent, with the version of the protocol that the two speak.
    pub peers: std::collections::BTreeMap<String, u32>,
    /// The busiest first.
    pub jobs: Vec<JobStatus>,
}

/// A job's totals on this agent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobStatus {
    pub id: String,
    /// `None` for a host that is too old to say.
    pub user: Option<u32>,
    pub name: String,
    pub processes: usize,
    pub seconds: f64,
    pub operations: u64,
    pub failed: u64,
    pub bytes: u64,
    /// The agent's, shared out among jobs by their work.
    pub cpu_seconds: f64,
    /// Time with an operation in flight, in which a process was not waiting, and in which it was. Each is a mean.
    pub hidden_seconds: f64,
    pub exposed_seconds: f64,
    /// The rank, in its own team, that this agent's ranks have waited for the longest, and for how long.
    pub slowest_rank: Option<(Rank, f64)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TeamStatus {
    pub name: String,
    pub size: u32,
    pub nodes: Option<u32>,
    /// `forming`, `ready` or `failed`.
    pub state: String,
    pub error: Option<String>,
    /// The ranks behind this agent.
    pub members: Vec<MemberStatus>,
    /// That of one of them.
    #[serde(skip)]
    pub session: Option<SessionId>,
    /// The oldest that are in flight.
    pub operations: Vec<OperationStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberStatus {
    pub rank: Rank,
    /// `None` once it has left.
    pub host: Option<String>,
    pub in_flight: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct OperationStatus {
    pub sequence: u64,
    /// `None` while only other nodes have posted it.
    pub collective: Option<Kind>,
    pub bytes: u64,
    pub seconds: f64,
    pub waiting_for_ranks: Vec<Rank>,
    /// The next agent to ask.
    pub waiting_for_agent: Option<String>,
}
