//! Which ranks sit behind which agent.

use super::helpers::Helpers;
use super::levels::Levels;
pub use crate::wire::NodeId;
use dpucoll_common::types::Rank;

#[derive(Debug)]
pub struct Topology {
    node_of: Vec<NodeId>,
    /// Node by node, and where each node's begin and end in that.
    ranks: Vec<Rank>,
    bounds: Vec<u32>,
    widest: usize,
    levels: Levels,
    helpers: Helpers,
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
        let levels = Levels::flat(node_labels.len() as u32);
        (Self { node_of, ranks, bounds, widest, levels, helpers: Helpers::None }, node_labels)
    }

    /// With a label for each node's rack.
    pub fn in_racks(self, labels: impl IntoIterator<Item = u32>) -> Self {
        let labels: Vec<_> = labels.into_iter().collect();
        if labels.iter().all(|label| *label == labels[0]) {
            return self;
        }
        let racks = Self::group(labels).0.node_of.into_iter().map(|rack| rack.0);
        Self { levels: Levels::in_racks(racks.collect()), ..self }
    }

    /// The same nodes and helpers.
    pub fn with_one_rank_on_each(&self) -> Self {
        let racks = self.nodes().map(|node| self.levels.rack_of(node));
        Self::group(self.nodes()).0.in_racks(racks).with_helpers(self.helpers.clone())
    }

    pub fn levels(&self) -> &Levels {
        &self.levels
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

    pub fn with_helpers(self, helpers: Helpers) -> Self {
        Self { helpers, ..self }
    }

    pub fn helpers(&self) -> &Helpers {
        &self.helpers
    }

    /// A helper is not among [`Self::nodes`], and has no ranks.
    pub fn is_helper(&self, member: NodeId) -> bool {
        member.0 >= self.node_count()
    }

    pub fn helper_count(&self) -> u32 {
        match &self.helpers {
            Helpers::None => 0,
            Helpers::Cards => self.node_count(),
            Helpers::Aggregators(tree) => tree.count(),
        }
    }

    /// Its number, if the team has cards.
    pub fn card_of(&self, node: NodeId) -> NodeId {
        NodeId(node.0 + self.node_count())
    }

    /// A card's node, or a member's aggregator.
    pub fn parent(&self, member: NodeId) -> Option<NodeId> {
        match &self.helpers {
            Helpers::None => None,
            Helpers::Cards => member.0.checked_sub(self.node_count()).map(NodeId),
            Helpers::Aggregators(tree) => tree.parent(member),
        }
    }

    /// Those that it is the parent of.
    pub fn children(&self, member: NodeId) -> impl Iterator<Item = NodeId> {
        let (card, below) = match &self.helpers {
            Helpers::Cards if !self.is_helper(member) => (Some(self.card_of(member)), &[][..]),
            Helpers::Aggregators(tree) => (None, tree.children(member)),
            _ => (None, &[][..]),
        };
        card.into_iter().chain(below.iter().copied())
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
