//! When an operation's time runs out, finds out who has not posted it.
//!
//! It asks the other nodes, and waits for their answers for half a second. In a large team it first asks only those that
//! it waits for, and all if that finds nobody. It always ends by failing the team, unless the operation finishes first.

use crate::protocol::context::Context;
use crate::protocol::group::Group;
use crate::protocol::interface::Post;
use crate::protocol::membership::peers::Peers;
use crate::wire::{NodeId, Notice};
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::types::Rank;
use dpucoll_common::types::name_ranks;
use dpucoll_common::{Error, Result, error};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

const ANSWER_WITHIN: Duration = Duration::from_millis(500);
/// In a larger team every node would ask every other, so each first asks only those that it waits for.
const FEW_NODES: u32 = 64;

/// Who ran out of time, and after how long.
#[derive(Clone, Copy)]
pub struct Overdue(pub Rank, pub Duration);

impl Overdue {
    /// `progress` is when the team was last known to be moving.
    pub fn of(rank: Rank, post: &Post, progress: Option<Instant>, now: Instant) -> Option<Self> {
        let since = progress.filter(|_| post.is_patient).unwrap_or(post.arrived).max(post.arrived);
        let timeout = post.timeout?;
        (now.saturating_duration_since(since) >= timeout).then_some(Self(rank, timeout))
    }

    /// Its error.
    pub fn because(self, why: &str) -> Error {
        error!(TimedOut, "{} timed out after {}: {why}", self.0, humantime::format_duration(self.1))
    }
}

pub struct RollCall {
    overdue: Overdue,
    id: OperationId,
    asked: Instant,
    /// It has asked only some nodes, and will ask all if that finds nobody.
    is_partial: bool,
    unanswered: BTreeSet<NodeId>,
    absent: BTreeSet<Rank>,
}

impl RollCall {
    /// Nodes are the team's. `awaited` are those whose signatures have not come.
    pub fn start(
        overdue: Overdue,
        id: OperationId,
        group: &Group,
        awaited: Vec<NodeId>,
        absent: BTreeSet<Rank>,
        peers: &mut Peers,
        cx: &mut Context,
    ) -> Self {
        let is_large = group.topology.node_count() > FEW_NODES;
        let (is_partial, unanswered) = (is_large && !awaited.is_empty(), BTreeSet::new());
        let mut call = Self { overdue, id, asked: cx.now, is_partial, unanswered, absent };
        let everyone = || group.other_nodes().map(|node| group.team_node(node)).collect();
        call.ask(if is_large { awaited } else { everyone() }, peers, cx);
        call
    }

    fn ask(&mut self, nodes: Vec<NodeId>, peers: &mut Peers, cx: &mut Context) {
        let has_ranks = |node: &NodeId| !peers.group.topology.is_helper(*node);
        self.unanswered = nodes.into_iter().filter(has_ranks).collect();
        peers.notify(self.unanswered.iter().copied(), &Notice::RollCall(self.id), cx);
        self.asked = cx.now;
    }

    /// A node names its ranks that have not posted the operation.
    pub fn hear(&mut self, from: NodeId, absent: Vec<Rank>) {
        self.unanswered.remove(&from);
        self.absent.extend(absent);
    }

    /// Fails once it knows as much as it will.
    pub fn check(&mut self, peers: &mut Peers, cx: &mut Context) -> Result<()> {
        self.unanswered.retain(|node| !peers.is_silent(*node));
        let has_found_nobody =
            self.is_partial && self.unanswered.is_empty() && self.absent.is_empty();
        if (has_found_nobody || !self.unanswered.is_empty()) && cx.now - self.asked <= ANSWER_WITHIN
        {
            return Ok(());
        } else if has_found_nobody {
            self.is_partial = false;
            self.ask(peers.group.other_nodes().collect(), peers, cx);
            return Ok(());
        }
        let unheard = self.unanswered.iter().flat_map(|node| peers.group.ranks_on(*node));
        Err(self.conclude(&unheard.collect::<Vec<_>>()))
    }

    fn conclude(&self, unheard: &[Rank]) -> Error {
        let absent = (!self.absent.is_empty())
            .then(|| format!("{} did not arrive", name_ranks(self.absent.iter().copied())));
        let silent = (!unheard.is_empty()).then(|| {
            format!("the agent of {} does not answer", name_ranks(unheard.iter().copied()))
        });
        let reasons: Vec<_> = absent.into_iter().chain(silent).collect();
        match self.absent.first().or(unheard.first()) {
            Some(rank) => self.overdue.because(&reasons.join(", and ")).blaming(rank.0),
            None => self.overdue.because("every rank has arrived, and the data is still moving"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::examples::Cluster;

    #[test]
    fn a_timeout_names_the_ranks_that_have_not_posted_on_any_node() {
        let mut cluster = Cluster::with_team(&[0, 1, 1, 2]);
        cluster.timeout = Some(Duration::from_secs(5));
        let [first, _] = [0, 1].map(|rank| cluster.allreduce(rank, 0, 8));
        cluster.wait(Duration::from_secs(4));
        assert_eq!(cluster.outcome(first), "waiting");
        (0..2).for_each(|_| cluster.wait(Duration::from_secs(1)));
        let absent = name_ranks([2, 3].map(Rank));
        assert_eq!(
            cluster.outcome(first),
            format!("rank 0 timed out after 5s: {absent} did not arrive")
        );
    }
}
