//! Proving a secret without sending it: each side signs both sides' nonces and its own role.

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

/// One connection's challenge.
pub struct Challenge<'a> {
    pub secret: &'a [u8],
    /// The connecting side's nonce, then the listening side's.
    pub nonces: [Key; 2],
}

impl Challenge<'_> {
    fn key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, digest::digest(&digest::SHA256, self.secret).as_ref())
    }

    fn message(&self, role: Role) -> Vec<u8> {
        [&[role as u8], bytemuck::bytes_of(&self.nonces)].concat()
    }

    pub fn prove(&self, role: Role) -> Proof {
        Proof(hmac::sign(&self.key(), &self.message(role)).as_ref().to_vec())
    }

    pub fn accepts(&self, role: Role, proof: &Proof) -> bool {
        hmac::verify(&self.key(), &self.message(role), &proof.0).is_ok()
    }
}
