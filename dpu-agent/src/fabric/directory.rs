//! What the driver and the control plane both know about peers: who is being connected, so that two
//! agents that dial each other end up with one connection, and which teams' tokens admit a caller.

use crate::wire::{Credential, Peer, ShardId};
use dpucoll_common::auth::Key;
use dpucoll_common::lock;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Calling,
    Answering,
    Established,
}

/// The far end of a connection.
pub type End = (Peer, ShardId);

/// Each entry belongs to the claim with that serial number.
type Claims = HashMap<End, (Status, u64)>;

#[derive(Default)]
pub struct Directory {
    /// With the last serial number.
    peers: Mutex<(Claims, u64)>,
    credentials: Mutex<HashMap<Key, Weak<Key>>>,
}

/// The right to be the one connection to a peer, until it is dropped.
pub struct Claim {
    directory: Arc<Directory>,
    end: End,
    serial: u64,
}

impl Directory {
    /// The public name of a credential.
    pub fn fingerprint(credential: &Key) -> Key {
        credential.derive("fingerprint", &[])
    }

    /// Admits callers that prove `token`, for as long as the result is kept.
    pub fn admit(&self, token: Key) -> Credential {
        let mut credentials = lock(&self.credentials);
        if credentials.len() == credentials.capacity() {
            credentials.retain(|_, credential| credential.strong_count() > 0);
        }
        let entry = credentials.entry(Self::fingerprint(&token)).or_default();
        let credential = entry.upgrade().unwrap_or_else(|| Arc::new(token));
        *entry = Arc::downgrade(&credential);
        credential
    }

    pub fn credential(&self, fingerprint: &Key) -> Option<Credential> {
        lock(&self.credentials).get(fingerprint)?.upgrade()
    }

    pub fn is_established(&self, end: &End) -> bool {
        matches!(lock(&self.peers).0.get(end), Some((Status::Established, _)))
    }

    pub fn claim_to_call(self: &Arc<Self>, end: &End) -> Option<Claim> {
        self.claim(end, Status::Calling, |_| false)
    }

    /// When calls cross, the one from the lower address wins.
    pub fn claim_to_answer(self: &Arc<Self>, end: &End, own_address: &Peer) -> Option<Claim> {
        self.claim(end, Status::Answering, |status| {
            status == Status::Calling && end.0 < *own_address
        })
    }

    fn claim(
        self: &Arc<Self>,
        end: &End,
        status: Status,
        displaces: impl Fn(Status) -> bool,
    ) -> Option<Claim> {
        let (peers, serial) = &mut *lock(&self.peers);
        if peers.get(end).is_some_and(|(held, _)| !displaces(*held)) {
            return None;
        }
        *serial += 1;
        peers.insert(end.clone(), (status, *serial));
        Some(Claim { directory: self.clone(), end: end.clone(), serial: *serial })
    }
}

impl Claim {
    pub fn end(&self) -> &End {
        &self.end
    }

    /// Returns false if the claim has been displaced.
    pub fn establish(&self) -> bool {
        let peers = &mut lock(&self.directory.peers).0;
        let own = peers.get_mut(&self.end).filter(|(_, serial)| *serial == self.serial);
        own.map(|(status, _)| *status = Status::Established).is_some()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let peers = &mut lock(&self.directory.peers).0;
        if peers.get(&self.end).is_some_and(|(_, serial)| *serial == self.serial) {
            peers.remove(&self.end);
        }
    }
}
