//! The ranks and agents that take part in an operation: a whole team, or the ends of a send.

use crate::schedule::Topology;
use crate::wire::{FrameKind, Header, NodeId, Peer, Roster, TeamKey, Tuning};
use dpucoll_common::descriptor::{Lane, OperationId};
use dpucoll_common::team::check_address;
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
    pub version: u32,
    peers: Vec<Peer>,
    /// By the hash of each one's peer.
    nodes: (HashTable<NodeId>, RandomState),
    /// For a send, the team's ranks and nodes behind this group's two ranks.
    ends: Option<[(Rank, NodeId); 2]>,
}

impl Group {
    /// An aggregator passes no address of its own.
    pub fn of_team(team: TeamKey, roster: Roster, own: Option<&Peer>) -> Result<Self> {
        let Roster { agents, agent_of, tuning, serial, version } = roster;
        let is_sound = agent_of.iter().all(|index| (*index as usize) < agents.len());
        ensure!(is_sound, Protocol, "the team's roster is damaged");
        agents.iter().try_for_each(|agent| check_address(agent))?;
        let bytes = tuning.chunk_bytes;
        let is_usable = Tuning::CHUNK_BYTES.contains(&bytes);
        ensure!(is_usable, Protocol, "an agent asks for chunks of {bytes} bytes");
        let (topology, used) = Topology::group(agent_of);
        let peers = used.into_iter().map(|index| agents[index as usize].clone()).collect();
        Self::new((team, serial, version), tuning, (topology, peers), own)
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
        let peers = nodes.into_iter().map(|node| self.peer(node).clone()).collect();
        let tuning = Tuning { aggregator: None, ..self.tuning.clone() };
        let own = Some(self.peer(self.node));
        Self::new((team, self.serial, self.version), tuning, (topology, peers), own)
    }

    fn new(
        (team, serial, version): (TeamKey, u64, u32),
        tuning: Tuning,
        (topology, mut peers): (Topology, Vec<Peer>),
        own: Option<&Peer>,
    ) -> Result<Self> {
        peers.extend(tuning.aggregator.clone());
        let (mut table, hasher) = (HashTable::with_capacity(peers.len()), RandomState::default());
        let own = own.or(tuning.aggregator.as_ref());
        let node = peers.iter().position(|peer| Some(peer) == own).filter(|_| topology.size() > 0);
        let node =
            node.ok_or_else(|| error!(Protocol, "an agent was given work that it has no part in"))?;
        for (peer, node) in peers.iter().zip((0..).map(NodeId)) {
            let hash = hasher.hash_one(peer);
            let twin = table.find(hash, |other: &NodeId| peers[other.index()] == *peer);
            ensure!(twin.is_none(), Protocol, "the team's roster names {peer} twice");
            table.insert_unique(hash, node, |node| hasher.hash_one(&peers[node.index()]));
        }
        let (node, nodes) = (NodeId(node as u32), (table, hasher));
        Ok(Self { team, topology, node, tuning, serial, version, peers, nodes, ends: None })
    }

    pub fn peer(&self, node: NodeId) -> &Peer {
        &self.peers[node.index()]
    }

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

    pub fn other_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.topology.nodes().filter(|node| *node != self.node)
    }

    /// The nodes that this one sends signatures to, or hears them from.
    pub fn neighbours(&self) -> impl Iterator<Item = NodeId> {
        let Self { topology, node, .. } = self;
        let doublings = topology.doublings().filter(|_| !self.is_aggregator());
        doublings
            .flat_map(|distance| {
                [topology.after(*node, distance), topology.before(*node, distance)]
            })
            .chain(self.aggregator())
            .chain(topology.nodes().take_while(|_| self.is_aggregator()))
    }

    /// The team's aggregator, unless it has none or this agent is it.
    pub fn aggregator(&self) -> Option<NodeId> {
        Some(self.topology.aggregator())
            .filter(|hub| self.tuning.aggregator.is_some() && *hub != self.node)
    }

    pub fn is_aggregator(&self) -> bool {
        self.node == self.topology.aggregator()
    }

    pub fn header(&self, kind: FrameKind, operation: OperationId) -> Header {
        let mut header = Header::new(kind, self.team);
        header.operation = operation;
        header
    }
}
