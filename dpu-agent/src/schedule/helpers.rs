//! The agents that work for a team and have none of its ranks. They are numbered after its nodes.

use crate::wire::NodeId;

#[derive(Clone, Debug, Default)]
pub enum Helpers {
    #[default]
    None,
    /// One for each node, in the same order.
    Cards,
    Aggregators(Tree),
}

/// Every aggregator comes after those below it.
#[derive(Clone, Debug)]
pub struct Tree {
    /// For each node, and each aggregator but the last.
    parents: Vec<NodeId>,
    /// For each aggregator, in ascending order.
    children: Vec<Vec<NodeId>>,
}

impl Tree {
    /// `None` unless the parents join all the nodes and aggregators into one tree.
    pub fn new(nodes: u32, parents: Vec<u32>) -> Option<Self> {
        let mut children = vec![Vec::new(); (parents.len() + 1).checked_sub(nodes as usize)?];
        for (parent, child) in parents.iter().zip(0..) {
            let own = children.get_mut(parent.checked_sub(nodes)? as usize);
            own.filter(|_| *parent > child)?.push(NodeId(child));
        }
        let is_whole = !children.is_empty() && children.iter().all(|own| !own.is_empty());
        is_whole.then(|| Self { parents: parents.into_iter().map(NodeId).collect(), children })
    }

    /// One aggregator for all the nodes.
    pub fn single(nodes: u32) -> Self {
        let children = vec![(0..nodes).map(NodeId).collect()];
        Self { parents: vec![NodeId(nodes); nodes as usize], children }
    }

    pub fn count(&self) -> u32 {
        self.children.len() as u32
    }

    pub fn parent(&self, member: NodeId) -> Option<NodeId> {
        self.parents.get(member.index()).copied()
    }

    pub fn children(&self, member: NodeId) -> &[NodeId] {
        let aggregator = (member.index() + self.children.len()).checked_sub(self.parents.len() + 1);
        aggregator.and_then(|index| self.children.get(index)).map_or(&[], |own| own)
    }

    pub fn most_children(&self) -> usize {
        self.children.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// From a member up to the top.
    pub fn path(&self, from: NodeId) -> Vec<NodeId> {
        std::iter::successors(Some(from), |member| self.parent(*member)).collect()
    }
}
