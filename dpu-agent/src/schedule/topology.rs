//! Which ranks sit behind which agent.

pub use crate::wire::NodeId;
use dpucoll_common::types::Rank;

#[derive(Debug)]
pub struct Topology {
    node_of: Vec<NodeId>,
    /// Node by node, and where each node's begin and end in that.
    ranks: Vec<Rank>,
    bounds: Vec<u32>,
    widest: usize,
}

impl Topology {
    /// Groups ranks by a label for their node. Also returns each node's label.
    pub fn group<L: Clone + Eq + std::hash::Hash>(
        labels: impl IntoIterator<Item = L>,
    ) -> (Self, Vec<L>) {
        let labels = labels.into_iter();
        let mut numbers = foldhash::HashMap::default();
        numbers.reserve(labels.size_hint().0);
        let (mut node_of, mut node_labels, mut bounds) = (Vec::new(), Vec::new(), vec![0]);
        for label in labels {
            let node = *numbers.entry(label).or_insert_with_key(|label| {
                node_labels.push(label.clone());
                bounds.push(0);
                NodeId(node_labels.len() as u32 - 1)
            });
            bounds[node.index() + 1] += 1;
            node_of.push(node);
        }
        let widest = bounds.iter().copied().max().unwrap_or(0) as usize;
        (1..bounds.len()).for_each(|node| bounds[node] += bounds[node - 1]);
        let mut ranks: Vec<_> = (0..node_of.len() as u32).map(Rank).collect();
        ranks.sort_by_key(|rank| node_of[rank.index()]);
        (Self { node_of, ranks, bounds, widest }, node_labels)
    }

    /// `ranks` in blocks over `nodes`, the first nodes taking one more where they do not divide.
    pub fn blocks(ranks: u32, nodes: u32) -> Self {
        let on = |node| (ranks / nodes + u32::from(node < ranks % nodes)) as usize;
        Self::group((0..nodes).flat_map(|node| std::iter::repeat_n(node, on(node)))).0
    }

    pub fn size(&self) -> u32 {
        self.node_of.len() as u32
    }

    pub fn node_count(&self) -> u32 {
        self.bounds.len() as u32 - 1
    }

    /// The number of a team's aggregator, if it has one. It is not among [`Self::nodes`], and has no ranks.
    pub fn aggregator(&self) -> NodeId {
        NodeId(self.node_count())
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.size()).map(Rank)
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> + Clone + use<> {
        (0..self.node_count()).map(NodeId)
    }

    pub fn node_of(&self, rank: Rank) -> NodeId {
        self.node_of[rank.index()]
    }

    /// In ascending order.
    pub fn ranks_on(&self, node: NodeId) -> &[Rank] {
        match self.bounds.get(node.index()..) {
            Some([start, end, ..]) => &self.ranks[*start as usize..*end as usize],
            _ => &[],
        }
    }

    /// A rank's position among those on its node.
    pub fn local_index(&self, rank: Rank) -> usize {
        self.ranks_on(self.node_of(rank)).partition_point(|other| *other < rank)
    }

    /// Whether each node's ranks are consecutive.
    pub fn is_in_blocks(&self) -> bool {
        self.node_of.is_sorted()
    }

    /// The most ranks on any node.
    pub fn widest(&self) -> usize {
        self.widest
    }

    /// The node `distance` places after `node`, round the ring.
    pub fn after(&self, node: NodeId, distance: u32) -> NodeId {
        NodeId((node.0 + distance) % self.node_count())
    }

    /// The node `distance` places before `node`, for a distance of at most one turn.
    pub fn before(&self, node: NodeId, distance: u32) -> NodeId {
        self.after(node, self.node_count() - distance)
    }

    pub fn distance(&self, from: NodeId, to: NodeId) -> u32 {
        self.before(to, from.0).0
    }

    /// 1, 2, 4 and so on, below the number of nodes.
    pub fn doublings(&self) -> impl Iterator<Item = u32> + use<> {
        (0..self.node_count().next_power_of_two().ilog2()).map(|round| 1 << round)
    }
}
