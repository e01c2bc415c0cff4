//! The ranks and agents that take part in an operation: a whole team, or the ends of a send.

use crate::fabric::{Expectation, Fabric, FrameKind, Header, Notice, Peer, Roster};
use crate::schedule::{NodeId, Topology, Tuning};
use dpucoll_common::auth::Key;
use dpucoll_common::descriptor::{Lane, OperationId};
use dpucoll_common::types::Rank;
use dpucoll_common::{Result, ensure, error};
use foldhash::HashMap;
use std::sync::Arc;

pub struct Group {
    pub topology: Topology,
    /// This agent's node.
    pub node: NodeId,
    pub tuning: Tuning,
    team: Key,
    credential: Arc<Key>,
    peers: Vec<Peer>,
    nodes: HashMap<Peer, NodeId>,
    /// For a send, the team's ranks behind this group's two.
    ends: Option<[Rank; 2]>,
}

impl Group {
    /// An aggregator passes no address of its own.
    pub fn of_team(
        team: Key,
        credential: Arc<Key>,
        roster: Roster,
        own_address: Option<&Peer>,
    ) -> Result<Self> {
        let agents: Option<Vec<_>> = roster
            .agent_of
            .iter()
            .map(|index| roster.agents.get(*index as usize).cloned())
            .collect();
        let agents = agents.ok_or_else(|| error!(Protocol, "the team's roster is damaged"))?;
        roster.agents.iter().try_for_each(|agent| dpucoll_common::team::check_address(agent))?;
        let chunk_bytes = roster.tuning.chunk_bytes;
        ensure!(
            Tuning::CHUNK_BYTES.contains(&chunk_bytes),
            Protocol,
            "an agent asks for chunks of {chunk_bytes} bytes"
        );
        Self::new((team, credential), roster.tuning, agents, own_address, None)
    }

    /// The group for operations on a send's lane.
    pub fn of_pair(&self, lane: Lane) -> Result<Self> {
        let ends = [lane.sender, lane.receiver];
        ensure!(
            ends.iter().all(|end| end.0 < self.topology.size()),
            Protocol,
            "a send names a rank outside its team"
        );
        let agents = ends.map(|rank| self.peer(self.topology.node_of(rank)).clone());
        Self::new(
            (self.team, self.credential.clone()),
            Tuning { aggregator: None, ..self.tuning.clone() },
            agents.into(),
            Some(self.peer(self.node)),
            Some(ends),
        )
    }

    fn new(
        (team, credential): (Key, Arc<Key>),
        tuning: Tuning,
        agents: Vec<Peer>,
        own: Option<&Peer>,
        ends: Option<[Rank; 2]>,
    ) -> Result<Self> {
        let (topology, mut peers) = Topology::group(agents);
        peers.extend(tuning.aggregator.clone());
        let nodes: HashMap<_, _> = peers.iter().cloned().zip((0..).map(NodeId)).collect();
        let node = own.or(tuning.aggregator.as_ref()).and_then(|own| nodes.get(own).copied());
        let node = node.filter(|_| nodes.len() == peers.len() && topology.size() > 0);
        let node =
            node.ok_or_else(|| error!(Protocol, "an agent was given work that it has no part in"))?;
        Ok(Self { topology, node, tuning, team, credential, peers, nodes, ends })
    }

    pub fn peer(&self, node: NodeId) -> &Peer {
        &self.peers[node.index()]
    }

    pub fn node_at(&self, peer: &Peer) -> Option<NodeId> {
        self.nodes.get(peer).copied()
    }

    /// The team's number for one of this group's ranks.
    pub fn team_rank(&self, rank: Rank) -> Rank {
        self.ends.map_or(rank, |ends| ends[rank.index()])
    }

    /// The team's ranks on a node, by seat.
    pub fn ranks_on(&self, node: NodeId) -> impl ExactSizeIterator<Item = Rank> {
        self.topology.ranks_on(node).iter().map(|rank| self.team_rank(*rank))
    }

    pub fn other_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.topology.nodes().filter(|node| *node != self.node)
    }

    /// The nodes that this one sends verdicts to. They also pass on each other's failures.
    pub fn neighbours(&self) -> impl Iterator<Item = NodeId> {
        let doublings = self
            .topology
            .doublings()
            .filter(|_| !self.is_aggregator())
            .map(|distance| self.topology.after(self.node, distance));
        doublings
            .chain(self.aggregator())
            .chain(self.topology.nodes().take_while(|_| self.is_aggregator()))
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

    /// A node's agent, which is dialled if need be.
    pub fn reach(&self, fabric: &mut Fabric, node: NodeId) -> &Peer {
        fabric.connect(self.peer(node), &self.credential, Expectation::Member);
        self.peer(node)
    }

    pub fn notify(
        &self,
        fabric: &mut Fabric,
        nodes: impl Iterator<Item = NodeId>,
        notice: &Notice,
    ) {
        for node in nodes {
            let peer = self.reach(fabric, node);
            fabric.notify(peer, self.team, notice);
        }
    }
}

/// "rank 3", "ranks 3, 5", or the first few and how many more.
pub fn name_ranks(ranks: impl IntoIterator<Item = Rank>) -> String {
    const SHOWN: usize = 16;
    let ranks: Vec<_> = ranks.into_iter().collect();
    let shown: Vec<_> = ranks.iter().take(SHOWN).map(|rank| rank.0.to_string()).collect();
    match ranks.len() {
        1 => format!("rank {}", shown[0]),
        ..=SHOWN => format!("ranks {}", shown.join(", ")),
        all => format!("ranks {} and {} more", shown.join(", "), all - SHOWN),
    }
}
