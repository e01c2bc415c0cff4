//! What agents call each other and their teams.

use bytemuck::{Pod, Zeroable};
use dpucoll_common::auth::Key;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// Another agent, named by the address that it advertises.
pub type Peer = Arc<str>;

/// The token of a team's eldest ancestor. Without a cluster secret, it admits the team's agents to each
/// other for as long as it is kept.
pub type Credential = Arc<Key>;

/// A node's position in its team. Nodes are numbered in the order of their lowest ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u32);

impl NodeId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Which of an agent's threads a connection belongs to. The main thread is 0.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct ShardId(pub u8);

impl ShardId {
    pub const MAIN: Self = Self(0);
    pub const MOST: u8 = 32;

    /// Among those beside the main thread.
    pub fn index(self) -> usize {
        usize::from(self.0).wrapping_sub(1)
    }
}

/// Names a team between agents. Its token, which is never sent, cannot be recovered from this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct TeamKey([u8; 16]);

impl TeamKey {
    pub fn of(token: &Key) -> Self {
        Self(token.derive("name", &[]).0)
    }

    /// Tells teams of one name apart where anybody may look.
    pub fn public_id(self) -> String {
        format!("{:012x}", u128::from_le_bytes(Key(self.0).derive("shown", &[]).0) >> 80)
    }
}
