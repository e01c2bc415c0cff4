//! The ranks and agents that take part in an operation: a whole team, or the ends of a send.

use crate::schedule::{Helpers, Topology, Tree};
use crate::wire::{FrameKind, Header, NodeId, Peer, Roster, ShardId, TeamKey, Tuning};
use dpucoll_common::descriptor::{Lane, OperationId};
use dpucoll_common::rounds::Rounds;
use dpucoll_common::types::Rank;
use dpucoll_common::{Result, ensure, error};
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use std::hash::BuildHasher;

pub struct Group {
    pub team: TeamKey,
    pub topology: Topology,
    /// This agent's node.
    pub node: NodeId,
    pub tuning: Tuning,
    pub serial: u64,
    /// Those of the agreement.
    pub rounds: Rounds,
    peers: Vec<Peer>,
    /// By the hash of each one's peer.
    nodes: (HashTable<NodeId>, RandomState),
    /// For a send, the team's ranks and nodes behind this group's two ranks.
    ends: Option<[(Rank, NodeId); 2]>,
}

impl Group {
    /// Checks a roster, which has come from another agent. `own` is this agent's name in it.
    pub fn of_team(team: TeamKey, roster: Roster, own: &Peer) -> Result<Self> {
        let Roster { mut agents, agent_of, racks, helpers, parents, tuning, serial } = roster;
        let damaged = || error!(Protocol, "the team's roster is damaged");
        let (topology, used) = Topology::group(agent_of);
        let kind = match (&helpers[..], &parents[..]) {
            ([], _) => Helpers::None,
            (_, []) => Helpers::Cards,
            _ => {
                Helpers::Aggregators(Tree::new(topology.node_count(), parents).ok_or_else(damaged)?)
            }
        };
        let is_sound = used.into_iter().eq(0..agents.len() as u32) && racks.len() == agents.len();
        let topology = topology.with_helpers(kind);
        if !is_sound || topology.helper_count() as usize != helpers.len() {
            return Err(damaged());
        }
        let bytes = tuning.chunk_bytes;
        let is_usable = Tuning::CHUNK_BYTES.contains(&bytes);
        ensure!(is_usable, Protocol, "an agent asks for chunks of {bytes} bytes");
        ensure!(
            tuning.shards <= ShardId::MOST,
            Protocol,
            "an agent asks for {} shards",
            tuning.shards
        );
        agents.extend(helpers);
        Self::new(team, serial, tuning, topology.in_racks(racks), agents, own)
    }

    /// The group for operations on a send's lane.
    pub fn of_pair(&self, lane: Lane) -> Result<Self> {
        let ranks = [lane.sender, lane.receiver];
        let are_members = ranks.iter().all(|end| end.0 < self.topology.size());
        ensure!(are_members, Protocol, "a send names a rank outside its team");
        let ends = ranks.map(|rank| (rank, self.topology.node_of(rank)));
        let pair = self.part(self.team, ends.map(|end| end.1))?;
        Ok(Self { ends: Some(ends), ..pair })
    }

    /// The group of another team, of some of this one's ranks.
    pub fn of_survivors(&self, team: TeamKey, ranks: &[Rank]) -> Result<Self> {
        let are_members = ranks.iter().all(|rank| rank.0 < self.topology.size());
        ensure!(are_members, Protocol, "a survivor is outside its team");
        self.part(team, ranks.iter().map(|rank| self.topology.node_of(*rank)))
    }

    fn part(&self, team: TeamKey, nodes: impl IntoIterator<Item = NodeId>) -> Result<Self> {
        let (topology, nodes) = Topology::group(nodes);
        let topology =
            topology.in_racks(nodes.iter().map(|node| self.topology.levels().rack_of(*node)));
        let peers = nodes.into_iter().map(|node| self.peer(node).clone()).collect();
        Self::new(team, self.serial, self.tuning.clone(), topology, peers, self.peer(self.node))
    }

    fn new(
        team: TeamKey,
        serial: u64,
        tuning: Tuning,
        topology: Topology,
        peers: Vec<Peer>,
        own: &Peer,
    ) -> Result<Self> {
        let (mut table, hasher) = (HashTable::with_capacity(peers.len()), RandomState::default());
        let node = peers.iter().position(|peer| peer == own).filter(|_| topology.size() > 0);
        let node =
            node.ok_or_else(|| error!(Protocol, "an agent was given work that it has no part in"))?;
        for (peer, node) in peers.iter().zip((0..).map(NodeId)) {
            let hash = hasher.hash_one(peer);
            let twin = table.find(hash, |other: &NodeId| peers[other.index()] == *peer);
            ensure!(twin.is_none(), Protocol, "the team's roster names {peer} twice");
            table.insert_unique(hash, node, |node| hasher.hash_one(&peers[node.index()]));
        }
        let (node, nodes) = (NodeId(node as u32), (table, hasher));
        let rounds = tuning.rounds(&topology);
        Ok(Self { team, topology, node, tuning, serial, rounds, peers, nodes, ends: None })
    }

    /// The agent of a node or a helper.
    pub fn peer(&self, node: NodeId) -> &Peer {
        &self.peers[node.index()]
    }

    /// The other way round.
    pub fn node_at(&self, peer: &Peer) -> Option<NodeId> {
        let (table, hasher) = &self.nodes;
        table.find(hasher.hash_one(peer), |node| self.peer(*node) == peer).copied()
    }

    /// The team's number for one of this group's nodes.
    pub fn team_node(&self, node: NodeId) -> NodeId {
        self.ends.map_or(node, |ends| ends[node.index()].1)
    }

    /// The team's ranks on a node, in this group's order.
    pub fn ranks_on(&self, node: NodeId) -> impl ExactSizeIterator<Item = Rank> {
        let in_team = |rank: &Rank| self.ends.map_or(*rank, |ends| ends[rank.index()].0);
        self.topology.ranks_on(node).iter().map(in_team)
    }

    /// Those with ranks, but for this one.
    pub fn other_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.topology.nodes().filter(|node| *node != self.node)
    }

    /// The nodes that this one sends signatures to, or hears them from.
    pub fn neighbours(&self) -> impl Iterator<Item = NodeId> {
        let Self { topology, node, rounds, .. } = self;
        let of_round =
            |round| rounds.sources(node.0, round).into_iter().chain(rounds.targets(node.0, round));
        rounds
            .all()
            .filter(|_| !self.is_helper())
            .flat_map(of_round)
            .map(NodeId)
            .filter(move |other| other != node)
            .chain(topology.parent(*node))
            .chain(topology.children(*node))
    }

    /// Those that a helper works for: an aggregator's children, or a card's node.
    pub fn served(&self) -> impl Iterator<Item = NodeId> {
        let is_card = matches!(self.topology.helpers(), Helpers::Cards);
        self.topology.children(self.node).chain(self.topology.parent(self.node).filter(|_| is_card))
    }

    /// Whether this agent works for the group without having a rank in it.
    pub fn is_helper(&self) -> bool {
        self.topology.is_helper(self.node)
    }

    /// For a frame of one of its operations.
    pub fn header(&self, kind: FrameKind, operation: OperationId) -> Header {
        let mut header = Header::new(kind, self.team);
        header.operation = operation;
        header
    }
}
