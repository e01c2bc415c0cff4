//! A formed team's other nodes: which this one deals with, and which will say nothing more.
//!
//! A *contact* is a neighbour, or a node that an operation or a frame has linked to this one. Only contacts
//! are connected, told of a failure and missed when they go, so news spreads without n² messages.

use crate::protocol::context::Context;
use crate::protocol::failing::causes::agent_lost;
use crate::protocol::group::Group;
use crate::protocol::interface::{Body, Effect, Expectation};
use crate::wire::{Credential, Header, NodeId, Notice, Peer};
use dpucoll_common::Error;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub struct Peers {
    pub group: Arc<Group>,
    pub credential: Credential,
    contacts: BTreeSet<NodeId>,
    silent: BTreeMap<NodeId, Error>,
    /// The silent ones that did not say goodbye.
    unreachable: Vec<NodeId>,
}

impl Peers {
    /// Connects to the neighbours at once, so that the team notices any agent's death.
    pub fn new(group: Group, credential: Credential, cx: &mut Context) -> Self {
        let (group, (contacts, silent, unreachable)) = (Arc::new(group), Default::default());
        let mut peers = Self { group: group.clone(), credential, contacts, silent, unreachable };
        group.neighbours().for_each(|node| peers.contact(node, cx));
        if group.is_helper() {
            peers.notify(group.served(), &Notice::Serving, cx);
        }
        peers
    }

    /// Makes a node a contact, and connects to it the first time.
    pub fn contact(&mut self, node: NodeId, cx: &mut Context) {
        if node != self.group.node && self.contacts.insert(node) && !self.is_silent(node) {
            cx.connect(
                self.group.peer(node),
                self.group.team,
                &self.credential,
                Expectation::Member,
            );
            // It may have lost frames for this node already, with an earlier link or a dial that failed.
            cx.notify(self.group.peer(node), self.group.team, &Notice::Greet);
        }
    }

    /// Sends a frame, which makes the node a contact.
    pub fn send(&mut self, node: NodeId, header: Header, body: Body, cx: &mut Context) {
        self.contact(node, cx);
        cx.emit(Effect::Send(self.group.peer(node).clone(), header, body));
    }

    /// Leaves out this node, and the silent ones.
    pub fn notify(
        &mut self,
        nodes: impl IntoIterator<Item = NodeId>,
        notice: &Notice,
        cx: &mut Context,
    ) {
        let listens = |node: &NodeId| *node != self.group.node && !self.is_silent(*node);
        let nodes: Vec<_> = nodes.into_iter().filter(listens).collect();
        nodes.iter().for_each(|node| self.contact(*node, cx));
        cx.notify_all(nodes.iter().map(|node| self.group.peer(*node)), self.group.team, notice);
    }

    /// Each passes it on to its own, so it reaches the whole team.
    pub fn notify_contacts(&mut self, notice: &Notice, cx: &mut Context) {
        self.notify(self.contacts.clone(), notice, cx);
    }

    /// The node has said that it takes no more part.
    pub fn retire(&mut self, node: NodeId, cause: Error) {
        self.silent.entry(node).or_insert(cause);
    }

    /// The team's fault, if it needed this peer. A node that is given up stays so, whatever it says later.
    pub fn lose(&mut self, peer: &Peer, cause: &Error) -> Option<Error> {
        let is_missed = |node: &NodeId| self.contacts.contains(node) && !self.is_silent(*node);
        let node = self.group.node_at(peer).filter(is_missed)?;
        let fault = agent_lost(&self.group, node, cause);
        self.silent.insert(node, fault.clone());
        self.unreachable.push(node);
        Some(fault)
    }

    /// Whether the node has retired or been lost.
    pub fn is_silent(&self, node: NodeId) -> bool {
        self.silent.contains_key(&node)
    }

    /// Why it has.
    pub fn silence(&self, node: NodeId) -> Option<&Error> {
        self.silent.get(&node)
    }

    /// Of the nodes that have ranks.
    pub fn silent_count(&self) -> usize {
        self.silent.len() - self.silent.range(NodeId(self.group.topology.node_count())..).count()
    }

    /// At a helper: why the last of those that it works for has gone, once they all have.
    pub fn dismissal(&self) -> Option<&Error> {
        self.group.served().try_fold(None, |_, member| self.silence(member).map(Some))?
    }

    /// Whether any node has.
    pub fn has_silent(&self) -> bool {
        !self.silent.is_empty()
    }

    /// The silent nodes that were lost.
    pub fn unreachable(&self) -> &[NodeId] {
        &self.unreachable
    }
}

#[cfg(test)]
mod tests {
    use crate::protocol::examples::Cluster;

    #[test]
    fn every_node_hears_of_a_lost_agent_with_no_operation_in_flight() {
        let mut cluster = Cluster::with_team(&Vec::from_iter(0..40));
        cluster.kill_agent(39);
        for node in 0..39 {
            assert!(
                cluster.agent(node).status()[0]
                    .error
                    .as_ref()
                    .unwrap()
                    .starts_with("lost the agent of rank 39")
            );
        }
    }
}
