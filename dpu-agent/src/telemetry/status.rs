//! The agent's present state, as `/v1/status` and `dpucoll status` show it. It holds no id or key.

use dpucoll_common::types::{Kind, Rank};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub address: String,
    pub release: String,
    /// Processor time that all the agent's threads have used.
    pub cpu_seconds: f64,
    pub sessions: usize,
    pub teams: Vec<TeamStatus>,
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
