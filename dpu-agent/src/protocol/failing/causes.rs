//! Why teams failed: the wording that several parts share, and a memory of the latest causes.

use crate::protocol::group::Group;
use crate::schedule::Helpers;
use crate::wire::{NodeId, Peer, TeamKey};
use dpucoll_common::types::{Rank, name_ranks};
use dpucoll_common::{Error, error};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::hash::Hash;
use std::time::{Duration, Instant};

const REMEMBERED: usize = 4096;

/// An agent has gone, with these ranks behind it.
pub fn node_lost(peer: &Peer, ranks: Vec<Rank>, cause: &Error) -> Error {
    let first = ranks.first().map_or(0, |rank| rank.0);
    error!(NodeLost, "lost the agent of {} at {peer}: {cause}", name_ranks(ranks)).blaming(first)
}

/// The same for a member of a group, which may be a helper.
pub fn agent_lost(group: &Group, member: NodeId, cause: &Error) -> Error {
    let peer = group.peer(member);
    match (group.topology.is_helper(member), group.topology.helpers()) {
        (false, _) => node_lost(peer, group.ranks_on(member).collect(), cause),
        (true, Helpers::Cards) => error!(NodeLost, "lost the card at {peer}: {cause}"),
        (true, _) => error!(NodeLost, "lost the aggregator at {peer}: {cause}"),
    }
}

/// A rank has freed a team that still needs it.
pub fn rank_left(rank: Rank) -> Error {
    error!(RankLost, "{rank} has left the team").blaming(rank.0)
}

/// For those who ask after a team has been forgotten. Losing one only makes an error later or vaguer.
pub struct RecentFailures<K = TeamKey> {
    order: VecDeque<(Instant, K)>,
    causes: HashMap<K, Error>,
}

impl<K> Default for RecentFailures<K> {
    fn default() -> Self {
        Self { order: VecDeque::new(), causes: HashMap::default() }
    }
}

impl<K: Clone + Eq + Hash> RecentFailures<K> {
    /// The oldest is forgotten once there are too many.
    pub fn insert(&mut self, now: Instant, team: K, cause: Error) {
        if self.causes.insert(team.clone(), cause).is_none() {
            self.order.push_back((now, team));
        }
        if self.order.len() > REMEMBERED
            && let Some((_, oldest)) = self.order.pop_front()
        {
            self.causes.remove(&oldest);
        }
    }

    /// Why a team failed, if that is still remembered.
    pub fn get(&self, team: K) -> Option<&Error> {
        self.causes.get(&team)
    }

    /// Forgets those that are older than `age`.
    pub fn expire(&mut self, now: Instant, age: Duration) {
        while let Some((_, team)) = self.order.pop_front_if(|(at, _)| now - *at > age) {
            self.causes.remove(&team);
        }
    }
}
