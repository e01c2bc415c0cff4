//! Proving a secret without sending it: each side signs both sides' nonces and its own role.

use crate::error::Context;
use crate::{ErrorKind, Result};
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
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
        let digest = Sha256::new()
            .chain_update(self.0)
            .chain_update(purpose)
            .chain_update([0])
            .chain_update(detail);
        Self(bytemuck::pod_read_unaligned(&digest.finalize()[..16]))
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
    fn mac(&self, role: Role) -> Hmac<Sha256> {
        let mut key = hmac::digest::Key::<Hmac<Sha256>>::default();
        key[..32].copy_from_slice(&Sha256::digest(self.secret));
        Hmac::new(&key).chain_update([role as u8]).chain_update(bytemuck::bytes_of(&self.nonces))
    }

    pub fn prove(&self, role: Role) -> Proof {
        Proof(self.mac(role).finalize().into_bytes().to_vec())
    }

    pub fn accepts(&self, role: Role, proof: &Proof) -> bool {
        self.mac(role).verify_slice(&proof.0).is_ok()
    }
}
