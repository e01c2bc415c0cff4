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
//!
//! Each round also carries one bit, which ends up set everywhere if any node set it: the operation needs credit.

use super::group::Group;
use super::interface::Body;
use crate::wire::{FrameKind, NodeId, Signature};
use dpucoll_common::call::Call;
use dpucoll_common::types::{Kind, Rank};
use dpucoll_common::{Result, ensure, error};
use smallvec::SmallVec;
use std::collections::BTreeSet;

/// Frames for the group's nodes.
pub type Outgoing = SmallVec<[(NodeId, FrameKind, Body); 2]>;

pub struct Agreement {
    own: Signature,
    needs_credit: bool,
    rounds: u32,
    sent: u32,
    /// A bit for each round.
    heard: u32,
    /// Nodes that must be heard before this one speaks: for their counts or, at an aggregator, at all.
    due: BTreeSet<NodeId>,
}

impl Agreement {
    /// `calls` are the local ranks', which agree with each other in their signature `own`.
    pub fn new(
        own: Signature,
        group: &Group,
        calls: &[Call],
        outgoing: &mut Outgoing,
    ) -> Result<Self> {
        let (topology, node) = (&group.topology, group.node);
        let rounds =
            if group.tuning.aggregator.is_some() { 1 } else { topology.doublings().count() as u32 };
        let mut agreement =
            Self { own, needs_credit: false, rounds, sent: 0, heard: 0, due: BTreeSet::new() };
        if group.is_aggregator() {
            (agreement.due, agreement.heard) = (topology.nodes().collect(), 1);
        } else if calls[0].kind.has_private_counts() {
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

    pub fn begin(&mut self, needs_credit: bool, group: &Group, outgoing: &mut Outgoing) {
        self.needs_credit = needs_credit;
        self.send_rounds(group, outgoing);
    }

    pub fn hear_round(
        &mut self,
        group: &Group,
        (from, body): (NodeId, &[u8]),
        outgoing: &mut Outgoing,
    ) -> Result<()> {
        let (theirs, flags) = Signature::parse(body)?;
        self.own.compare(&theirs)?;
        let distance = match group.tuning.aggregator {
            None => group.topology.distance(from, group.node),
            Some(_) => (Some(from) == group.aggregator()
                || (group.is_aggregator() && self.due.remove(&from)))
            .into(),
        };
        let peer = group.peer(from);
        ensure!(distance.is_power_of_two(), Protocol, "the agent at {peer} spoke out of turn");
        self.heard |= distance;
        self.needs_credit |= flags.first().is_some_and(|flags| flags & 1 != 0);
        self.send_rounds(group, outgoing);
        Ok(())
    }

    pub fn hear_counts(
        &mut self,
        group: &Group,
        calls: &[Call],
        (from, body): (NodeId, &[u8]),
        outgoing: &mut Outgoing,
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
        self.send_rounds(group, outgoing);
        Ok(())
    }

    fn send_rounds(&mut self, group: &Group, outgoing: &mut Outgoing) {
        while self.due.is_empty()
            && self.sent < self.rounds
            && self.heard.trailing_ones() >= self.sent
        {
            let mut body = Body::from_slice(bytemuck::bytes_of(&self.own));
            body.push(self.needs_credit.into());
            let mut tell = |node| outgoing.push((node, FrameKind::Signature, body.clone()));
            match group.aggregator() {
                None if group.is_aggregator() => group.topology.nodes().for_each(tell),
                hub => tell(hub.unwrap_or(group.topology.after(group.node, 1 << self.sent))),
            }
            self.sent += 1;
        }
    }

    pub fn needs_credit(&self) -> bool {
        self.needs_credit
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
