//! How a failed team's nodes agree on its survivors, though more of them may die meanwhile.
//!
//! The leader is the first node that has not been given up. Each other node tells it where it stands, and
//! again whenever that changes. The leader proposes the sum of what it has heard, and decides once every
//! node has accepted that. A new leader that finds one proposal accepted by all decides on it too, since its
//! predecessor may have. If any node has not accepted it, nobody has decided, so it may propose afresh.
//!
//! It takes about 5 n messages, and as many again for each leader that dies. Nodes that cannot reach each
//! other may decide differently, but then neither team can finish an operation with the other's ranks.
//!
//! A node is `Unready` until its own ranks have all asked to shrink or gone. It is then a `Follower` or, if it leads, a
//! `Caller` and later a `Proposer`. A follower becomes a caller when every node before it has been given up. `Decided`
//! is final.

use crate::protocol::context::Context;
use crate::protocol::membership::members::{Members, Presence};
use crate::protocol::membership::peers::Peers;
use crate::wire::{NodeId, Notice, Shrink, Standing, Survivors};
use dpucoll_common::auth::Key;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
enum Role {
    #[default]
    Unready,
    /// With what it last told its leader.
    Follower(NodeId, Standing),
    /// It has called the others, and has made no proposal of its own.
    Caller,
    Proposer,
    Decided,
}

#[derive(Default)]
pub struct Election {
    role: Role,
    /// With its digest.
    accepted: Option<(Survivors, Key)>,
    standings: BTreeMap<NodeId, Standing>,
    /// Leaders that wait for this node, though it follows another.
    callers: BTreeSet<NodeId>,
    /// How many nodes had been given up when the standings were last sifted.
    silent_count: usize,
    /// The sum of the standings may have changed since the last proposal.
    is_stale: bool,
}

impl Election {
    /// The last proposal that this node has accepted, with its digest.
    pub fn accepted(&self) -> Option<&(Survivors, Key)> {
        self.accepted.as_ref()
    }

    /// Whether that proposal is final.
    pub fn is_decided(&self) -> bool {
        matches!(self.role, Role::Decided)
    }

    fn digest(&self) -> Option<Key> {
        self.accepted.as_ref().map(|accepted| accepted.1)
    }

    fn accept(&mut self, survivors: Survivors) {
        let digest = survivors.digest();
        self.accepted = Some((survivors, digest));
    }

    /// Takes another node's message. `advance` must follow.
    pub fn hear(
        &mut self,
        from: NodeId,
        message: Shrink,
        members: &Members,
        peers: &mut Peers,
        cx: &mut Context,
    ) {
        match (message, &self.role) {
            (Shrink::Call | Shrink::Standing(_), Role::Decided) => self.announce([from], peers, cx),
            (_, Role::Decided) => {}
            (Shrink::Call, _) => _ = self.callers.insert(from),
            (Shrink::Standing(standing), _) => self.note(from, standing),
            (Shrink::Propose(survivors), Role::Follower(leader, _)) if *leader == from => {
                // A rank may have stopped waiting, and left. The leader will hear of that.
                let has_left = |rank| {
                    members.presence(rank) != Some(&Presence::Shrinking)
                        && survivors.ranks.binary_search(&rank).is_ok()
                };
                if !members.ranks().any(has_left) {
                    self.accept(survivors);
                }
            }
            (Shrink::Propose(_), _) => {}
            (Shrink::Decide(survivors), _) => {
                self.accept(survivors);
                self.decide(peers, cx);
            }
        }
    }

    fn note(&mut self, node: NodeId, new: Standing) {
        let is_same = |old: &Standing| (&old.own, &old.unreachable) == (&new.own, &new.unreachable);
        self.is_stale |= !self.standings.get(&node).is_some_and(is_same);
        self.standings.insert(node, new);
    }

    /// Does whatever is due.
    pub fn advance(&mut self, members: &Members, peers: &mut Peers, cx: &mut Context) {
        let Some(own) = members.survivors().filter(|_| !self.is_decided()) else { return };
        let standing =
            Standing { own, unreachable: peers.unreachable().into(), accepted: self.digest() };
        let (group, node) = (peers.group.clone(), peers.group.node);
        let leader = group.topology.nodes().find(|node| !peers.is_silent(*node)).unwrap_or(node);
        if leader == node {
            self.note(node, standing);
            self.lead(peers, cx);
        } else if !matches!(&self.role, Role::Follower(last, told) if (*last, told) == (leader, &standing))
        {
            peers.notify([leader], &Notice::Shrink(Shrink::Standing(standing.clone())), cx);
            self.role = Role::Follower(leader, standing);
        }
    }

    fn lead(&mut self, peers: &mut Peers, cx: &mut Context) {
        let group = peers.group.clone();
        if let Role::Unready | Role::Follower(..) = self.role {
            let unheard = group.other_nodes().filter(|node| !self.standings.contains_key(node));
            peers.notify(unheard, &Notice::Shrink(Shrink::Call), cx);
            self.role = Role::Caller;
        }
        if self.silent_count != peers.silent_count() {
            self.standings.retain(|node, _| !peers.is_silent(*node));
            (self.silent_count, self.is_stale) = (peers.silent_count(), true);
        }
        if self.standings.len() + self.silent_count < group.topology.node_count() as usize {
            return;
        }
        let is_inherited = matches!(self.role, Role::Caller)
            && self.is_unanimous(group.node)
            && self.has_room_for_all();
        if !is_inherited && std::mem::take(&mut self.is_stale) {
            let (wanted, is_first) = (self.tally(), matches!(self.role, Role::Caller));
            if is_first || Some(wanted.digest()) != self.digest() {
                let notice = Notice::Shrink(Shrink::Propose(wanted.clone()));
                peers.notify(self.standings.keys().copied(), &notice, cx);
                self.accept(wanted);
                self.role = Role::Proposer;
            }
        }
        if self.is_unanimous(group.node) {
            self.decide(peers, cx);
        }
    }

    fn is_unanimous(&self, own: NodeId) -> bool {
        let agrees = |(node, standing): (&NodeId, &Standing)| {
            *node == own || standing.accepted == self.digest()
        };
        self.accepted.is_some() && self.standings.iter().all(agrees)
    }

    /// A proposal can leave a node out for the sake of a dead one, and then nobody has decided on it.
    fn has_room_for_all(&self) -> bool {
        let Some((accepted, _)) = &self.accepted else { return false };
        self.tally().ranks.iter().all(|rank| accepted.ranks.binary_search(rank).is_ok())
    }

    /// Of two nodes that cannot reach each other, the later is left out.
    fn tally(&self) -> Survivors {
        let (mut kept, mut shunned) = (BTreeSet::new(), BTreeSet::new());
        let mut all = Survivors { ranks: Vec::new(), completed: u64::MAX };
        for (node, Standing { own, unreachable, .. }) in &self.standings {
            if !shunned.contains(node) && !unreachable.iter().any(|other| kept.contains(other)) {
                kept.insert(*node);
                shunned.extend(unreachable.iter().copied());
                all.ranks.extend(&own.ranks);
                all.completed = all.completed.min(own.completed);
            }
        }
        all.ranks.sort_unstable();
        all
    }

    fn decide(&mut self, peers: &mut Peers, cx: &mut Context) {
        self.role = Role::Decided;
        let mut waiting = std::mem::take(&mut self.callers);
        waiting.extend(std::mem::take(&mut self.standings).into_keys());
        self.announce(waiting, peers, cx);
    }

    fn announce(&self, to: impl IntoIterator<Item = NodeId>, peers: &mut Peers, cx: &mut Context) {
        if let Some((survivors, _)) = &self.accepted {
            peers.notify(to, &Notice::Shrink(Shrink::Decide(survivors.clone())), cx);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::protocol::examples::Cluster;

    #[test]
    fn nothing_is_decided_until_every_rank_that_lives_has_asked() {
        let mut cluster = Cluster::with_team(&[0, 1, 2, 2]);
        cluster.kill_rank(3);
        let early = [0, 1].map(|rank| cluster.shrink(rank));
        assert_eq!(early.map(|request| cluster.outcome(request)), ["waiting"; 2]);
        cluster.shrink(2);
        assert_eq!(early.map(|request| cluster.survivors(request)), [[0, 1, 2]; 2]);
    }

    #[test]
    fn the_next_node_leads_when_the_leader_dies() {
        let mut cluster = Cluster::with_team(&[0, 1, 2]);
        let asked = [1, 2].map(|rank| cluster.shrink(rank));
        cluster.kill_agent(0);
        assert_eq!(asked.map(|request| cluster.survivors(request)), [[1, 2]; 2]);
    }
}
