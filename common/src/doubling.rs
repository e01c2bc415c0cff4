//! The order in which a small allreduce combines its nodes' sums, which is the same by any route.
//!
//! It is a binary tree over a power of two of *players*. Where there are more nodes, the first ones pair up, so that
//! each player stands for neighbours and the nodes' order is kept.

#[derive(Clone, Copy, Debug)]
pub struct Doubling {
    pub rounds: u32,
    pairs: u32,
}

impl Doubling {
    pub fn new(nodes: u32) -> Self {
        let rounds = nodes.max(1).ilog2();
        Self { rounds, pairs: nodes.max(1) - (1 << rounds) }
    }

    /// The other node of its player. The lower of the two plays.
    pub fn twin(self, node: u32) -> Option<u32> {
        (node < 2 * self.pairs).then_some(node ^ 1)
    }

    pub fn player(self, node: u32) -> u32 {
        node - node.div_ceil(2).min(self.pairs)
    }

    /// The first of a player's nodes. One past the last player gives the number of nodes.
    pub fn node(self, player: u32) -> u32 {
        player + player.min(self.pairs)
    }

    /// The node with which one that plays swaps its sum in a round.
    pub fn partner(self, node: u32, round: u32) -> u32 {
        self.node(self.player(node) ^ (1 << round))
    }
}
