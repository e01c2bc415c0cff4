//! How a failed team's nodes agree on its survivors, though more of them may die meanwhile. No I/O.
//!
//! Each node votes: it tells all others its own survivors. Then the nodes propose in turn. A node's
//! proposal is the last that it heard or, if it heard none, the sum of the votes; and it decides on the
//! last proposal of all. Every node after the first that stays alive repeats that node's, so all decide
//! alike. Last, each says that it is ready, so that nothing reaches a node before it knows the new team.
//!
//! A node is waited for until it speaks or is known to be gone. It takes n rounds and 3 n² messages.

use crate::fabric::{Ballot, Survivors};
use crate::schedule::{NodeId, Topology};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Election {
    votes: BTreeMap<NodeId, (Survivors, Vec<NodeId>)>,
    proposals: BTreeMap<NodeId, Survivors>,
    ready: BTreeSet<NodeId>,
}

/// What a node does next. It also hears each ballot that it casts.
pub enum Turn {
    Wait,
    Vote,
    Propose(Survivors),
    Decide(Survivors),
    Finish,
}

impl Election {
    pub fn hear(&mut self, from: NodeId, ballot: Ballot) {
        match ballot {
            Ballot::Vote(survivors, unreachable) => {
                drop(self.votes.insert(from, (survivors, unreachable)))
            }
            Ballot::Proposal(survivors) => drop(self.proposals.insert(from, survivors)),
            Ballot::Ready => drop(self.ready.insert(from)),
        }
    }

    pub fn is_ready(&self, node: NodeId) -> bool {
        self.ready.contains(&node)
    }

    pub fn turn(&self, topology: &Topology, own: NodeId, is_gone: impl Fn(NodeId) -> bool) -> Turn {
        let all = |has_spoken: &dyn Fn(NodeId) -> bool| {
            topology.nodes().all(|node| has_spoken(node) || is_gone(node))
        };
        let has_proposed = |node| self.proposals.contains_key(&node);
        if !self.votes.contains_key(&own) {
            Turn::Vote
        } else if !has_proposed(own)
            && all(&|node| self.votes.contains_key(&node) && (node >= own || has_proposed(node)))
        {
            Turn::Propose(
                self.proposals
                    .range(..own)
                    .next_back()
                    .map_or_else(|| self.tally(&is_gone), |last| last.1.clone()),
            )
        } else if !self.is_ready(own) && all(&has_proposed) {
            self.proposals.values().next_back().cloned().map_or(Turn::Wait, Turn::Decide)
        } else if all(&|node| self.is_ready(node)) {
            Turn::Finish
        } else {
            Turn::Wait
        }
    }

    /// Of two nodes that cannot reach each other, the later is left out.
    fn tally(&self, is_gone: impl Fn(NodeId) -> bool) -> Survivors {
        let mut kept: BTreeMap<NodeId, &(Survivors, Vec<NodeId>)> = BTreeMap::new();
        for (node, vote) in self.votes.iter().filter(|(node, _)| !is_gone(**node)) {
            if kept
                .iter()
                .all(|(other, theirs)| !theirs.1.contains(node) && !vote.1.contains(other))
            {
                kept.insert(*node, vote);
            }
        }
        let ranks: BTreeSet<_> =
            kept.values().flat_map(|vote| vote.0.ranks.iter().copied()).collect();
        Survivors {
            ranks: ranks.into_iter().collect(),
            completed: kept.values().map(|vote| vote.0.completed).min().unwrap_or(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use dpucoll_common::types::Rank;
    use std::collections::VecDeque;

    /// Nodes crash at any point, and lose any tail of what they had sent. `None` on a link is its end.
    #[test]
    fn every_node_that_decides_decides_alike_whoever_crashes_and_when() {
        for seed in 0..3000 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let n = rng.usize(1..6);
            let topology = Topology::blocks(n as u32, n as u32);
            let mut elections: Vec<_> = (0..n).map(|_| Election::default()).collect();
            let mut links = vec![vec![VecDeque::new(); n]; n];
            let (mut gone, mut crashed, mut finished) =
                (vec![vec![false; n]; n], vec![false; n], vec![false; n]);
            let mut decisions = Vec::new();
            for step in 0.. {
                assert!(step < 100_000, "seed {seed} hangs");
                let (own, from) = (rng.usize(..n), rng.usize(..n));
                let node = NodeId(own as u32);
                if (0..n).all(|node| crashed[node] || finished[node]) {
                    break;
                } else if crashed[own] {
                    continue;
                } else if rng.usize(..20 * n) == 0 {
                    crashed[own] = true;
                    for link in &mut links[own] {
                        link.truncate(rng.usize(..=link.len()));
                        link.push_back(None);
                    }
                    continue;
                }
                match links[from][own].pop_front() {
                    Some(Some(ballot)) => elections[own].hear(NodeId(from as u32), ballot),
                    Some(None) => gone[own][from] = true,
                    None => {}
                }
                let ballot =
                    match elections[own].turn(&topology, node, |node| gone[own][node.index()]) {
                        Turn::Vote => Ballot::Vote(
                            Survivors { ranks: vec![Rank(node.0)], completed: 10 + own as u64 },
                            vec![],
                        ),
                        Turn::Propose(survivors) => Ballot::Proposal(survivors),
                        Turn::Decide(survivors) => {
                            decisions.push((survivors.ranks, survivors.completed));
                            Ballot::Ready
                        }
                        turn => {
                            finished[own] = matches!(turn, Turn::Finish);
                            continue;
                        }
                    };
                (0..n)
                    .filter(|to| *to != own)
                    .for_each(|to| links[own][to].push_back(Some(ballot.clone())));
                elections[own].hear(node, ballot);
            }
            for decision @ (ranks, completed) in &decisions {
                assert_eq!(
                    (decision, *completed),
                    (&decisions[0], 10 + u64::from(ranks[0].0)),
                    "seed {seed}"
                );
                assert!(
                    (0..n).all(|node| crashed[node] || ranks.contains(&Rank(node as u32))),
                    "seed {seed}"
                );
            }
        }
    }
}
