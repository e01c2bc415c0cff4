//! Finds out that every rank has posted an operation, with arguments that agree.
//!
//! In round k each node sends its signature 2^k nodes on, once it has heard and accepted all earlier
//! rounds. A node that has heard every round has, through others, heard from every node. The pattern
//! depends only on the team, so it works whatever the ranks disagree about. It takes half the rounds
//! of going up and down a tree.
//!
//! A team with an aggregator has one round instead: each node sends its signature there, and the
//! aggregator answers once it has heard and accepted all of them.
//!
//! Counts that only two ranks know are first compared between those two ranks' nodes. The next node
//! always gets that frame too, so that two ranks that both think they are the root are found out.

use super::group::Group;
use super::signature::Signature;
use crate::fabric::{Fabric, FrameKind};
use crate::schedule::NodeId;
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::types::{Kind, Rank};
use dpucoll_common::{Result, ensure, error};
use std::collections::BTreeSet;

pub struct Verdict {
    id: OperationId,
    own: Signature,
    rounds: u32,
    sent: u32,
    /// A bit for each round.
    heard: u32,
    /// Nodes that must be heard before this one speaks: for their counts or, at an aggregator, at all.
    due: BTreeSet<NodeId>,
}

impl Verdict {
    /// `calls` are the local ranks', which agree with each other in their signature `own`.
    pub fn start(
        id: OperationId,
        own: Signature,
        group: &Group,
        calls: &[Call],
        fabric: &mut Fabric,
    ) -> Result<Self> {
        let (topology, node) = (&group.topology, group.node);
        let rounds =
            if group.tuning.aggregator.is_some() { 1 } else { topology.doublings().count() as u32 };
        let mut verdict = Self { id, own, rounds, sent: 0, heard: 0, due: BTreeSet::new() };
        if group.is_aggregator() {
            (verdict.due, verdict.heard) = (topology.nodes().collect(), 1);
        } else if calls[0].kind.has_private_counts() {
            check_counts(group, calls, node, &sent_counts(group, calls, node))?;
            for other in group.other_nodes() {
                let counts = sent_counts(group, calls, other);
                if !counts.is_empty() || other == topology.after(node, 1) {
                    let body = [bytemuck::bytes_of(&own), bytemuck::cast_slice(&counts)].concat();
                    let peer = group.reach(fabric, other);
                    fabric.send(peer, group.header(FrameKind::Counts, id), &body);
                }
                if pairs(group, &calls[0], [other, node]).next().is_some()
                    || other == topology.before(node, 1)
                {
                    verdict.due.insert(other);
                }
            }
        }
        verdict.send_rounds(group, fabric);
        Ok(verdict)
    }

    pub fn hear_round(
        &mut self,
        group: &Group,
        from: NodeId,
        body: &[u8],
        fabric: &mut Fabric,
    ) -> Result<()> {
        self.own.compare(&Signature::parse(body)?.0)?;
        let distance = match group.tuning.aggregator {
            None => group.topology.distance(from, group.node),
            Some(_) => (Some(from) == group.aggregator()
                || (group.is_aggregator() && self.due.remove(&from)))
            .into(),
        };
        ensure!(
            distance.is_power_of_two(),
            Protocol,
            "the agent at {} spoke out of turn",
            group.peer(from)
        );
        self.heard |= distance;
        self.send_rounds(group, fabric);
        Ok(())
    }

    pub fn hear_counts(
        &mut self,
        group: &Group,
        calls: &[Call],
        (from, body): (NodeId, &[u8]),
        fabric: &mut Fabric,
    ) -> Result<()> {
        let (theirs, counts) = Signature::parse(body)?;
        self.own.compare(&theirs)?;
        ensure!(
            calls[0].kind.has_private_counts() && from != group.topology.aggregator(),
            Protocol,
            "the agent at {} sent counts out of turn",
            group.peer(from)
        );
        check_counts(group, calls, from, &bytemuck::pod_collect_to_vec(counts))?;
        self.due.remove(&from);
        self.send_rounds(group, fabric);
        Ok(())
    }

    fn send_rounds(&mut self, group: &Group, fabric: &mut Fabric) {
        while self.due.is_empty()
            && self.sent < self.rounds
            && self.heard.trailing_ones() >= self.sent
        {
            let mut tell = |node| {
                let peer = group.reach(fabric, node);
                fabric.send(
                    peer,
                    group.header(FrameKind::Signature, self.id),
                    bytemuck::bytes_of(&self.own),
                );
            };
            match group.aggregator() {
                None if group.is_aggregator() => group.topology.nodes().for_each(tell),
                hub => tell(hub.unwrap_or(group.topology.after(group.node, 1 << self.sent))),
            }
            self.sent += 1;
        }
    }

    pub fn has_passed(&self) -> bool {
        self.due.is_empty() && self.heard.trailing_ones() == self.rounds
    }

    /// The nodes that have yet to be heard, the one that holds this node up first.
    pub fn awaited<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = NodeId> + 'a {
        let unheard =
            (0..self.rounds).map(|round| 1 << round).filter(|distance| self.heard & distance == 0);
        self.due.iter().copied().chain(unheard.map(|distance| {
            group.aggregator().unwrap_or_else(|| group.topology.before(group.node, distance))
        }))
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
    let count = |(sender, receiver)| calls[group.topology.seat(sender)].input_block(receiver).count;
    pairs(group, &calls[0], [group.node, to]).map(count).collect()
}

fn check_counts(group: &Group, calls: &[Call], from: NodeId, sent: &[u64]) -> Result<()> {
    let mut sent = sent.iter();
    for (sender, receiver) in pairs(group, &calls[0], [from, group.node]) {
        let call = &calls[group.topology.seat(receiver)];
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
