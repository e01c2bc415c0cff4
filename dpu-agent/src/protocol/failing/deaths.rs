//! The ranks that a team knows to have died, so that no child waits for them.
//!
//! Each death is news for every node. When a job ends, all its ranks may die without freeing the team, and relaying
//! each would take n² log n notices. So beyond the first few, those that fail no more operations are relayed in lists.

use crate::protocol::interface::Reply;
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
    /// How many ranks are known to have died.
    pub fn count(&self) -> usize {
        self.causes.len()
    }

    /// Whether this one is.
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
        if !is_relayed {
            self.unsent.push(rank);
        }
        is_relayed
    }

    /// Takes another node's list. Those that are news here are passed on at the next tick.
    pub fn add_list(&mut self, ranks: impl Iterator<Item = Rank>) {
        for rank in ranks {
            self.causes.entry(rank).or_insert_with(|| {
                self.unsent.push(rank);
                error!(RankLost, "{rank} has ended").blaming(rank.0)
            });
        }
    }

    /// Whether the next tick has a list to pass on.
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// That list.
    pub fn take_unsent(&mut self) -> Option<Notice> {
        self.unsent.sort_unstable();
        self.has_unsent().then(|| Notice::AlsoDied(std::mem::take(&mut self.unsent)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_deaths_are_relayed_at_once_and_the_rest_in_one_list() {
        let (mut deaths, cause) = (Deaths::default(), error!(RankLost, "it has ended"));
        let at_once: Vec<_> =
            (0..6).filter(|rank| deaths.add(Rank(*rank), &cause, false)).collect();
        assert_eq!(at_once, [0, 1, 2, 3]);
        deaths.add_list([5, 9].map(Rank).into_iter());
        assert!(
            matches!(deaths.take_unsent(), Some(Notice::AlsoDied(ranks)) if ranks == [4, 5, 9].map(Rank))
        );
        assert!(deaths.take_unsent().is_none() && deaths.among(&[Rank(7)]).is_none());
    }
}
