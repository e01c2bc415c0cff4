//! Finds out that every rank has posted an operation, with arguments that agree.
//!
//! In each of the team's `Rounds` a node sends its signature to that round's targets, once it has heard and
//! accepted all earlier rounds. A node that has heard every round has, through others, heard from every node. The
//! pattern depends only on the team, so it works whatever the ranks disagree about. A small operation's data takes
//! the same rounds, so a link writes it and the signature as one message.
//!
//! A team with aggregators goes up their tree and down again instead: each member sends its signature to its
//! parent once it has heard all its children, and passes the answer on. A card that an operation uses is its node's
//! child in the same way, once the node has opened the operation there.
//!
//! Counts that only two ranks know are first compared between those two ranks' nodes. The next node
//! always gets that frame too, so that two ranks that both think they are the root are found out.
//!
//! Each round also carries one bit, which ends up set everywhere if any node set it: the operation needs credit.
//! And it names the job's rank behind the post that the sender heard of last, which is the one that all have waited for.

use crate::protocol::group::Group;
use crate::protocol::interface::Body;
use crate::wire::{FrameKind, NodeId, Signature};
use dpucoll_common::call::Call;
use dpucoll_common::types::{Kind, Rank};
use dpucoll_common::{Result, ensure, error};
use smallvec::{SmallVec, smallvec};
use std::collections::BTreeSet;

/// Frames for the group's nodes.
pub type Outgoing = SmallVec<[(NodeId, FrameKind, Body); 2]>;

const NEEDS_CREDIT: u8 = 1;
/// It only tells a card of the operation.
const OPENS: u8 = 2;

pub struct Agreement {
    own: Signature,
    needs_credit: bool,
    pub latest: Rank,
    /// The frames that came before its own ranks' posts have been heard.
    pub is_waiting: bool,
    /// How many rounds it has spoken in.
    sent: usize,
    /// By round, the nodes that it has yet to hear.
    unheard: SmallVec<[SmallVec<[NodeId; 4]>; 3]>,
    /// Nodes that must be heard before this one speaks: its children, or those that owe it counts.
    due: BTreeSet<NodeId>,
    /// They wait to hear that it has passed.
    children: Vec<NodeId>,
}

impl Agreement {
    /// `calls` are the local ranks', which agree with each other in their signature `own`.
    pub fn new(
        own: Signature,
        latest: Rank,
        group: &Group,
        calls: &[Call],
        outgoing: &mut Outgoing,
    ) -> Result<Self> {
        let (topology, node) = (&group.topology, group.node);
        let sources = |round| {
            let all = group.rounds.sources(node.0, round).into_iter().map(NodeId);
            all.filter(|other| *other != node).collect()
        };
        let unheard = match topology.parent(node) {
            Some(parent) => smallvec![smallvec![parent]],
            None if group.is_helper() => SmallVec::new(),
            None => group.rounds.all().map(sources).collect(),
        };
        let (needs_credit, is_waiting, sent, due, children) = Default::default();
        let mut agreement =
            Self { own, needs_credit, latest, is_waiting, sent, unheard, due, children };
        if calls[0].kind.has_private_counts() {
            check_counts(group, calls, node, &sent_counts(group, calls, node))?;
            for other in group.other_nodes() {
                let counts = sent_counts(group, calls, other);
                if !counts.is_empty() || other == topology.after(node, 1) {
                    let body = [bytemuck::bytes_of(&own), bytemuck::cast_slice(&counts)].concat();
                    outgoing.push((other, FrameKind::Counts, body.into()));
                }
                if pairs(group, &calls[0], [other, node]).next().is_some()
                    || other == topology.before(node, 1)
                {
                    agreement.due.insert(other);
                }
            }
        }
        Ok(agreement)
    }

    /// Speaks in every round that needs nothing heard first.
    pub fn begin(
        &mut self,
        needs_credit: bool,
        uses_helpers: bool,
        group: &Group,
        outgoing: &mut Outgoing,
    ) {
        self.needs_credit = needs_credit;
        if uses_helpers || group.is_helper() {
            self.children = group.topology.children(group.node).collect();
            self.due.extend(&self.children);
        }
        for card in self.children.iter().filter(|_| !group.is_helper()) {
            outgoing.push((*card, FrameKind::Signature, self.body(OPENS)));
        }
        self.send_rounds(group, outgoing);
    }

    /// Takes another node's signature. It fails if the calls disagree.
    pub fn hear_round(
        &mut self,
        group: &Group,
        from: NodeId,
        body: &[u8],
        outgoing: &mut Outgoing,
    ) -> Result<()> {
        let (theirs, flags) = Signature::parse(body)?;
        self.own.compare(&theirs)?;
        if let Some(latest) = flags.get(1..5).filter(|_| self.is_waiting) {
            self.latest = bytemuck::pod_read_unaligned(latest);
        }
        let (topology, flags) = (&group.topology, flags.first().copied().unwrap_or(0));
        self.needs_credit |= flags & NEEDS_CREDIT != 0;
        if flags & OPENS != 0
            || (topology.parent(from) == Some(group.node) && self.due.remove(&from))
        {
            self.send_rounds(group, outgoing);
            return Ok(());
        }
        let round = self.unheard.iter_mut().find(|unheard| unheard.contains(&from));
        let out_of_turn =
            || error!(Protocol, "the agent at {} spoke out of turn", group.peer(from));
        round.ok_or_else(out_of_turn)?.retain(|node| *node != from);
        self.send_rounds(group, outgoing);
        Ok(())
    }

    /// Takes the counts of what another node's ranks send to this one's. It fails if they are not what these expect.
    pub fn hear_counts(
        &mut self,
        group: &Group,
        calls: &[Call],
        from: NodeId,
        body: &[u8],
        outgoing: &mut Outgoing,
    ) -> Result<()> {
        let (theirs, counts) = Signature::parse(body)?;
        self.own.compare(&theirs)?;
        ensure!(
            calls[0].kind.has_private_counts() && !group.topology.is_helper(from),
            Protocol,
            "the agent at {} sent counts out of turn",
            group.peer(from)
        );
        check_counts(group, calls, from, &bytemuck::pod_collect_to_vec(counts))?;
        self.due.remove(&from);
        self.send_rounds(group, outgoing);
        Ok(())
    }

    fn body(&self, flags: u8) -> Body {
        let mut body = Body::from_slice(bytemuck::bytes_of(&self.own));
        body.push(flags | if self.needs_credit { NEEDS_CREDIT } else { 0 });
        body.extend_from_slice(bytemuck::bytes_of(&self.latest));
        body
    }

    fn send_rounds(&mut self, group: &Group, outgoing: &mut Outgoing) {
        let Group { topology, node, rounds, .. } = group;
        while self.due.is_empty()
            && self.sent < self.unheard.len()
            && self.unheard[..self.sent].iter().all(SmallVec::is_empty)
        {
            let frame = |to| (to, FrameKind::Signature, self.body(0));
            match topology.parent(*node) {
                Some(parent) => outgoing.push(frame(parent)),
                None => {
                    outgoing.extend(rounds.targets(node.0, self.sent as u32).map(NodeId).map(frame))
                }
            }
            self.sent += 1;
        }
        if self.has_passed() {
            let children = std::mem::take(&mut self.children).into_iter();
            outgoing.extend(children.map(|child| (child, FrameKind::Signature, self.body(0))));
        }
    }

    /// Whether any node that it has heard of cannot send early. It is final once the agreement has passed.
    pub fn needs_credit(&self) -> bool {
        self.needs_credit
    }

    /// Whether every rank is known to have posted, with arguments that agree.
    pub fn has_passed(&self) -> bool {
        self.due.is_empty() && self.unheard.iter().all(SmallVec::is_empty)
    }

    /// The nodes that have yet to be heard, the one that holds this node up first.
    pub fn awaited(&self) -> impl Iterator<Item = NodeId> {
        self.due.iter().chain(self.unheard.iter().flatten()).copied()
    }
}

/// The senders on one node and the receivers on another between which a block moves.
fn pairs<'a>(
    group: &'a Group,
    call: &'a Call,
    [from, to]: [NodeId; 2],
) -> impl Iterator<Item = (Rank, Rank)> + 'a {
    let ranks = move |node, only_root: bool| {
        group
            .topology
            .ranks_on(node)
            .iter()
            .copied()
            .filter(move |rank| !only_root || *rank == call.root)
    };
    let receivers =
        move |sender| ranks(to, call.kind == Kind::Gatherv).map(move |receiver| (sender, receiver));
    ranks(from, call.kind == Kind::Scatterv).flat_map(receivers)
}

fn sent_counts(group: &Group, calls: &[Call], to: NodeId) -> Vec<u64> {
    let count =
        |(sender, receiver)| calls[group.topology.local_index(sender)].input_block(receiver).count;
    pairs(group, &calls[0], [group.node, to]).map(count).collect()
}

fn check_counts(group: &Group, calls: &[Call], from: NodeId, sent: &[u64]) -> Result<()> {
    let mut sent = sent.iter();
    for (sender, receiver) in pairs(group, &calls[0], [from, group.node]) {
        let call = &calls[group.topology.local_index(receiver)];
        let (expected, dtype) = (call.output_block(sender).count, call.dtype);
        let sent = *sent.next().ok_or_else(|| {
            error!(Protocol, "the agent at {} sent too few counts", group.peer(from))
        })?;
        if sent != expected {
            let error = error!(
                Mismatch,
                "{sender} sends {sent} {dtype} to {receiver}, which expects {expected}"
            );
            return Err(error.blaming(sender.0));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::protocol::examples::Cluster;

    #[test]
    fn no_rank_gets_a_result_until_every_rank_has_posted() {
        let mut cluster = Cluster::with_team(&[0, 1, 2, 3, 4]);
        let early = [0, 1, 2, 3].map(|rank| cluster.allreduce(rank, 0, 8));
        cluster.finish_transfers();
        assert!(early.iter().all(|request| cluster.outcome(*request) == "waiting"));
        cluster.allreduce(4, 0, 8);
        cluster.finish_transfers();
        assert!(early.iter().all(|request| cluster.outcome(*request) == "done"));
    }

    #[test]
    fn one_call_that_disagrees_fails_every_node() {
        let mut cluster = Cluster::with_team(&[0, 1, 2]);
        let all = [(0, 8), (1, 8), (2, 9)].map(|(rank, bytes)| cluster.allreduce(rank, 0, bytes));
        cluster.finish_transfers();
        assert!(all.iter().all(|request| cluster.outcome(*request).contains("rank 2 ")));
    }
}
