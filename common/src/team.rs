//! How ranks name a team and ask to join it.

use crate::auth::Key;
use crate::limits::{MAX_ADDRESS_BYTES, MAX_NAME_BYTES, MAX_RANKS};
use crate::types::Rank;
use crate::{Error, Result, ensure, error};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// Names a team that is about to form: one rank makes it, and any channel shares its text.
///
/// Whoever holds it can join, so treat it as a password. It serves one team.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TeamId {
    #[doc(hidden)]
    pub token: Key,
    /// The fabric address of the agent where the members meet.
    #[doc(hidden)]
    pub agent: String,
}

impl fmt::Display for TeamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", hex::encode(self.token.0), self.agent)
    }
}

impl fmt::Debug for TeamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TeamId(at {})", self.agent)
    }
}

impl FromStr for TeamId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed =
            || error!(InvalidArgument, "a team id is 32 hex digits, \"@\" and host:port");
        let (digits, agent) = text.trim().split_once('@').ok_or_else(malformed)?;
        let mut token = Key::default();
        hex::decode_to_slice(digits, &mut token.0).map_err(|_| malformed())?;
        check_address(agent)?;
        Ok(Self { token, agent: agent.into() })
    }
}

/// Checks that `address` looks like `host:port`, so that it is also safe to print.
pub fn check_address(address: &str) -> Result<()> {
    let plain = |host: &str| {
        !host.is_empty()
            && host.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_:[]%".contains(&b))
    };
    let valid = address.len() <= MAX_ADDRESS_BYTES
        && address
            .rsplit_once(':')
            .is_some_and(|(host, port)| plain(host) && port.parse::<u16>().is_ok());
    ensure!(
        valid,
        InvalidArgument,
        "expected host:port, found {:?}",
        &address[..address.floor_char_boundary(80)]
    );
    Ok(())
}

/// Where a team comes from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Origin {
    Id(TeamId),
    /// An id from a launcher's environment, whose agent may not have started yet.
    Launcher(TeamId),
    /// A part of the team with handle `parent`. Members meet at the agent of its rank `leader`,
    /// and `salt` tells this part from the parent's others.
    Child {
        parent: u32,
        leader: Rank,
        salt: Key,
        /// The parent's ranks that will join, or none for all.
        members: Vec<Rank>,
    },
    /// The survivors of the team with handle `parent`, who have agreed on it already.
    Survivors {
        parent: u32,
    },
}

/// The side area of a join.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinRequest {
    pub origin: Origin,
    pub rank: Rank,
    pub size: u32,
    pub name: String,
    /// The user's choice of algorithms, as `collective=algorithm,...`.
    pub algorithms: String,
    /// Its ranks may join however late, so `limits.join_timeout` does not apply.
    pub is_lazy: bool,
    /// The process's rank in its whole job, as its user knows it.
    pub job_rank: Rank,
}

impl JoinRequest {
    pub fn check(&self) -> Result<()> {
        let Self { rank, size, .. } = *self;
        ensure!(
            size <= MAX_RANKS,
            LimitReached,
            "a team has at most {MAX_RANKS} ranks, not {size}"
        );
        ensure!(rank.0 < size, InvalidArgument, "there is no {rank} in a team of {size}");
        ensure!(
            self.name.len() <= MAX_NAME_BYTES,
            LimitReached,
            "a team's name has at most {MAX_NAME_BYTES} bytes"
        );
        match &self.origin {
            Origin::Id(id) | Origin::Launcher(id) => check_address(&id.agent),
            Origin::Child { .. } | Origin::Survivors { .. } => Ok(()),
        }
    }
}

/// What the agent tells a rank of a team that has formed.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Formation {
    /// It differs between two teams that had the same id.
    pub serial: u64,
    pub nodes: u32,
    /// The rank's own, and its place among the ranks there.
    pub node: u32,
    pub local_rank: u32,
    pub local_size: u32,
}

impl Formation {
    /// From the agent's answer, whose rest is the name of its last algorithm.
    pub fn parse(answer: &[u8]) -> Option<(Self, &[u8])> {
        let (own, algorithm) = answer.split_at_checked(size_of::<Self>())?;
        Some((bytemuck::pod_read_unaligned(own), algorithm))
    }
}
