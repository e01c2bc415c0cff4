//! The ranks that a team knows to have died, so that no child waits for them.
//!
//! Each death is news for every node. When a job ends, all its ranks may die without freeing the team, and relaying
//! each would take n² log n notices. So beyond the first few, those that fail no more operations are relayed in lists.

use super::interface::Reply;
use crate::wire::Notice;
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, error};
use std::collections::BTreeMap;

const RELAYED_AT_ONCE: usize = 4;

#[derive(Default)]
pub struct Deaths {
    causes: BTreeMap<Rank, Error>,
    unsent: Vec<Rank>,
}

impl Deaths {
    pub fn count(&self) -> usize {
        self.causes.len()
    }

    pub fn has(&self, rank: Rank) -> bool {
        self.causes.contains_key(&rank)
    }

    /// Why one of these ranks, or with none listed any rank, has died.
    pub fn among(&self, ranks: &[Rank]) -> Option<&Error> {
        let is_listed = |(rank, _): &(&Rank, _)| ranks.is_empty() || ranks.contains(rank);
        self.causes.iter().find(is_listed).map(|(_, cause)| cause)
    }

    /// Four bytes for each.
    pub fn list(&self) -> Reply {
        Reply::Bytes(self.causes.keys().flat_map(|rank| rank.0.to_le_bytes()).collect())
    }

    /// Returns whether it is to be relayed at once.
    pub fn add(&mut self, rank: Rank, cause: &Error, is_urgent: bool) -> bool {
        if self.has(rank) {
            return is_urgent;
        }
        self.causes.insert(rank, cause.clone());
        let is_relayed = is_urgent || self.count() <= RELAYED_AT_ONCE;
        self.unsent.extend((!is_relayed).then_some(rank));
        is_relayed
    }

    pub fn add_list(&mut self, ranks: impl Iterator<Item = Rank>) {
        for rank in ranks {
            self.causes.entry(rank).or_insert_with(|| {
                self.unsent.push(rank);
                error!(RankLost, "{rank} has ended").blaming(rank.0)
            });
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn take_unsent(&mut self) -> Option<Notice> {
        self.unsent.sort_unstable();
        self.has_unsent().then(|| Notice::AlsoDied(std::mem::take(&mut self.unsent)))
    }
}
