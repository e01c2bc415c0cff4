//! A peer that is being dialled: who wants it, and what waits to be sent there.

use super::link::Link;
use crate::protocol::Expectation;
use crate::transfer::WorkId;
use crate::wire::{Credential, Header, Peer, ShardId, TeamKey};
use dpucoll_common::lock;
use dpucoll_common::memory::Window;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

pub type Wish = (Credential, Expectation);

/// Asks the control plane for a connection, for as long as any wish is left. Where there is no cluster secret,
/// any one credential that the peer knows will do, so a team that it has forgotten holds up no other.
#[derive(Clone)]
pub struct Dial {
    pub peer: Peer,
    pub shard: ShardId,
    pub wishes: Arc<Mutex<BTreeMap<TeamKey, Wish>>>,
}

pub enum Queued {
    Message(Header, Vec<u8>),
    Bulk(Header, Window, WorkId),
}

pub struct Dialling {
    pub dial: Dial,
    queues: BTreeMap<TeamKey, Vec<Queued>>,
}

impl Dialling {
    pub fn new(peer: Peer, shard: ShardId) -> Self {
        Self { dial: Dial { peer, shard, wishes: Arc::default() }, queues: BTreeMap::new() }
    }

    pub fn add(&mut self, team: TeamKey, wish: Wish) {
        lock(&self.dial.wishes).insert(team, wish);
        self.queues.entry(team).or_default();
    }

    /// `None` for a team that has not asked for the connection.
    pub fn queue(&mut self, team: TeamKey) -> Option<&mut Vec<Queued>> {
        self.queues.get_mut(&team)
    }

    /// Returns the team's work that will never be sent.
    pub fn remove(&mut self, team: TeamKey) -> impl Iterator<Item = WorkId> + use<> {
        lock(&self.dial.wishes).remove(&team);
        self.queues.remove(&team).into_iter().flatten().filter_map(|queued| match queued {
            Queued::Bulk(.., work) => Some(work),
            Queued::Message(..) => None,
        })
    }

    pub fn teams(&self) -> Vec<TeamKey> {
        self.queues.keys().copied().collect()
    }

    pub fn is_unwanted(&self) -> bool {
        self.queues.is_empty()
    }

    pub fn send_all(self, link: &mut dyn Link) {
        lock(&self.dial.wishes).clear();
        for queued in self.queues.into_values().flatten() {
            match queued {
                Queued::Message(header, body) => link.send(&header, &body),
                Queued::Bulk(header, window, work) => link.send_bulk(&header, window, work),
            }
        }
    }
}
