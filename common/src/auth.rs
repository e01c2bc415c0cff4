//! Proving a secret without sending it: each side signs its own role and all that both have said.

use crate::error::Context;
use crate::{ErrorKind, Result};
use ring::{digest, hmac};
use serde::{Deserialize, Serialize};
use std::fmt;

/// 128 bits that are random, or derived from something that was.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    bytemuck::Pod,
    bytemuck::Zeroable,
)]
#[repr(transparent)]
pub struct Key(#[serde(with = "hex")] pub [u8; 16]);

impl Key {
    pub fn random() -> Result<Self> {
        let mut key = Self::default();
        rustix::rand::getrandom(&mut key.0[..], rustix::rand::GetRandomFlags::empty())
            .or_fail(ErrorKind::System, "cannot get random bytes")?;
        Ok(key)
    }

    /// A key from which this one cannot be recovered.
    pub fn derive(&self, purpose: &str, detail: &[u8]) -> Self {
        let digest =
            digest::digest(&digest::SHA256, &[&self.0, purpose.as_bytes(), &[0], detail].concat());
        Self(bytemuck::pod_read_unaligned(&digest.as_ref()[..16]))
    }
}

/// A shared secret from the settings. It never prints.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

#[derive(Clone, Copy)]
pub enum Role {
    Host = 1,
    HostsAgent = 2,
    Caller = 3,
    Callee = 4,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proof(#[serde(with = "hex")] Vec<u8>);

/// One connection's handshake, between a host and its agent or between two agents.
pub struct Handshake {
    key: hmac::Key,
    transcript: Vec<u8>,
}

impl Handshake {
    /// `terms` is all that the two sides have said, with a nonce of each. `session` is TLS's exported key, if any.
    pub fn new(terms: &impl Serialize, session: &[u8], secret: &[u8]) -> Self {
        let key =
            hmac::Key::new(hmac::HMAC_SHA256, digest::digest(&digest::SHA256, secret).as_ref());
        Self { key, transcript: [&serde_json::to_vec(terms).unwrap_or_default(), session].concat() }
    }

    fn message(&self, role: Role) -> Vec<u8> {
        [&[role as u8], &self.transcript[..]].concat()
    }

    pub fn prove(&self, role: Role) -> Proof {
        Proof(hmac::sign(&self.key, &self.message(role)).as_ref().to_vec())
    }

    pub fn accepts(&self, role: Role, proof: &Proof) -> bool {
        hmac::verify(&self.key, &self.message(role), &proof.0).is_ok()
    }
}
