//! How a connection between two agents opens.

use super::names::{Peer, ShardId};
use dpucoll_common::Error;
use dpucoll_common::auth::{Handshake, Key, Proof};
use dpucoll_common::control::Versions;
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub const VERSIONS: Versions = Versions { oldest: 4, newest: 4 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    Verbs,
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub versions: Versions,
    pub nonce: Key,
    pub from: Peer,
    pub to: Peer,
    /// `to` is the caller's `fabric.aggregator`, which need not be what that agent advertises.
    pub is_to_aggregator: bool,
    pub shard: ShardId,
    pub transport: Transport,
    /// If so, the handshake follows the challenge.
    pub tls: bool,
    /// The caller's `fabric.timeout`.
    pub timeout: Duration,
    /// Which team's token the caller will prove. `None` for the cluster's secret.
    pub fingerprint: Option<Key>,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// With the version that both will speak.
    Challenge {
        nonce: Key,
        version: u32,
    },
    /// With the callee's `fabric.timeout`.
    Accepted(Proof, Duration),
    /// No rank has brought that token here yet.
    NotYet,
    /// There is a connection between the two already, or one is being made.
    Crossed,
    Refused(Error),
}

impl Hello {
    /// With the callee's answer. A proof is good for no other greeting, and no other TLS session.
    pub fn handshake(&self, nonce: Key, version: u32, session: &[u8], secret: &[u8]) -> Handshake {
        Handshake::new(&(self, nonce, version), session, secret)
    }
}
