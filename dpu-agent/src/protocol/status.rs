//! What the protocol shows of itself: its present state, for `/v1/status` and `dpucoll status`, and a record of
//! each operation. Neither holds a token or a key.

use super::session_id::SessionId;
use crate::wire::TeamKey;
use dpucoll_common::Error;
use dpucoll_common::descriptor::{Lane, OperationId};
use dpucoll_common::types::{Kind, Rank};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use std::sync::Arc;
use std::time::Instant;

#[derive(Clone)]
pub struct Record {
    pub team: Arc<str>,
    pub team_key: TeamKey,
    pub id: OperationId,
    pub collective: Kind,
    pub algorithm: &'static str,
    pub bytes: u64,
    pub arrivals: SmallVec<[Arrival; 4]>,
    /// When every rank was known to have posted.
    pub matched: Option<Instant>,
    /// The job's rank that the others waited for in the end.
    pub culprit: Option<Rank>,
    pub finished: Instant,
    pub error: Option<Error>,
}

/// A local rank's post.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub rank: Rank,
    pub job_rank: Rank,
    pub session: SessionId,
    pub at: Instant,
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
    pub user: u32,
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
    /// The job's rank that this agent's ranks have waited for the longest, and for how long. A rank that was late
    /// only because it had waited itself passes the blame on.
    pub slowest_rank: Option<(Rank, f64)>,
    /// One of its ranks here that others are waiting for now, and that waits for none; and for how long.
    pub holding_up: Option<(Rank, f64)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TeamStatus {
    /// The same on all its agents.
    pub id: String,
    /// The id of its job on this agent.
    pub job: Option<String>,
    pub name: String,
    pub size: u32,
    pub nodes: Option<u32>,
    /// `forming`, `ready` or `failed`.
    pub state: String,
    pub error: Option<String>,
    /// The ranks behind this agent.
    pub members: Vec<MemberStatus>,
    /// The oldest that are in flight.
    pub operations: Vec<OperationStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberStatus {
    pub rank: Rank,
    /// As its user knows it.
    pub job_rank: Rank,
    /// `None` once it has left.
    pub host: Option<String>,
    #[serde(skip)]
    pub session: Option<SessionId>,
    pub in_flight: usize,
    /// How many ordinary operations it is known to have posted.
    pub posted: u64,
    /// The last collective that its process finished, in any team, and how many seconds ago.
    pub last_finished: Option<(Kind, f64)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct OperationStatus {
    pub sequence: u64,
    /// `None` for one that the ranks do themselves, in the node engine.
    pub lane: Option<Lane>,
    /// For such a one of MPI's, its communicator's name.
    pub communicator: Option<String>,
    /// These three are `None` while only other nodes have posted it.
    pub collective: Option<Kind>,
    pub bytes: Option<u64>,
    pub seconds: Option<f64>,
    /// Since this agent first heard of it.
    pub known_for_seconds: f64,
    /// Ranks here are the team's.
    pub posted_by: Vec<Rank>,
    pub waiting_for_ranks: Vec<Rank>,
    /// The next agent to ask.
    pub waiting_for_agent: Option<String>,
}
