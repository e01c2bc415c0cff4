//! A rank's place in a team that it joins.

use dpucoll_common::launcher::variable;
use dpucoll_common::team::{JoinRequest, Origin};
use dpucoll_common::types::Rank;

/// How one rank joins a team.
#[derive(Clone, Debug)]
pub struct JoinOptions {
    pub(crate) rank: u32,
    pub(crate) size: u32,
    pub(crate) name: String,
    pub(crate) algorithms: String,
    pub(crate) keeps_to_agent: bool,
    is_lazy: bool,
}

impl JoinOptions {
    /// Joins as `rank` of `size`, which is at most 131,072.
    pub fn new(rank: u32, size: u32) -> Self {
        Self {
            rank,
            size,
            name: "team".into(),
            algorithms: variable("DPUCOLL_ALGORITHM").unwrap_or_default(),
            keeps_to_agent: false,
            is_lazy: false,
        }
    }

    /// Names the team in errors and in `dpucoll status`, with at most 128 bytes.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Forces algorithms, as in `"allreduce=recursive-doubling,broadcast=ring"`. All ranks must say
    /// the same. The default is the variable `DPUCOLL_ALGORITHM`.
    pub fn algorithms(self, algorithms: impl Into<String>) -> Self {
        Self { algorithms: algorithms.into(), ..self }
    }

    /// The team waits for its ranks however late they join, whatever the agent's `limits.join_timeout`. An
    /// operation's own timeout still runs.
    pub fn however_late(self) -> Self {
        Self { is_lazy: true, ..self }
    }

    /// For the MPI layer, which uses the node engine by itself: the agent does all of the team's work, and its
    /// children's.
    #[doc(hidden)]
    pub fn keep_to_agent(self) -> Self {
        Self { keeps_to_agent: true, ..self }
    }

    pub(crate) fn request(self, origin: Origin, job_rank: u32) -> JoinRequest {
        JoinRequest {
            origin,
            rank: Rank(self.rank),
            size: self.size,
            name: self.name,
            algorithms: self.algorithms,
            is_lazy: self.is_lazy,
            job_rank: Rank(job_rank),
        }
    }
}
