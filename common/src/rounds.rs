//! The rounds in which every node hears from every other, and the order in which small sums combine on the way.
//!
//! The order is a binary tree over a power of two of *players*. Where there are more nodes, the first ones pair up as
//! *twins*, and the first of each pair plays for both. A round covers up to four levels of the tree: the players that
//! differ only in those bits send to each other, and each adds up that part of the tree. So a slow network gets fewer,
//! wider rounds and the same bits. A second twin speaks in the first round, and listens in the last.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use std::ops::Range;
use std::time::Duration;

/// The most nodes that one hears from in a round, itself included.
pub const WIDEST: usize = 16;

/// A network's time one way, counted in the messages that a node could send meanwhile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Latency(pub u8);

impl Latency {
    /// More would change no choice.
    const MOST: u8 = 64;
    /// Each this many bytes take a link about as long as sending a message takes a node.
    pub const BYTES_OF_A_MESSAGE: u64 = 1 << 10;

    pub fn new(one_way: Duration, message: Duration) -> Self {
        Self(one_way.div_duration_f64(message).round().min(Self::MOST.into()) as u8)
    }

    /// Counted in messages of this size.
    pub fn for_bytes(self, bytes: u64) -> Self {
        Self((u64::from(self.0) / bytes.div_ceil(Self::BYTES_OF_A_MESSAGE).max(1)) as u8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rounds {
    count: u32,
    levels: u32,
    pairs: u32,
}

pub type Nodes = SmallVec<[u32; WIDEST]>;

impl Rounds {
    /// The quickest for that latency.
    pub fn new(nodes: u32, latency: Latency) -> Self {
        let binary = Self::binary(nodes);
        let fits = |rounds: &Self| {
            rounds.node(1 << rounds.bits(0).end) as usize <= WIDEST
                && rounds.all().all(|round| 1 << rounds.bits(round).len() <= WIDEST)
        };
        let time = |rounds: &Self| rounds.time(latency.0.into(), 1.0) as u32;
        let choices = (1..=binary.count).rev().map(|count| Self { count, ..binary });
        choices.filter(fits).min_by_key(time).unwrap_or(binary)
    }

    /// One for each level of the tree.
    pub fn binary(nodes: u32) -> Self {
        let levels = nodes.max(1).ilog2();
        Self { count: levels, levels, pairs: nodes.max(1) - (1 << levels) }
    }

    /// The whole tree in one, however wide, for adding up what has been gathered.
    pub fn whole(nodes: u32) -> Self {
        Self { count: (nodes > 1).into(), ..Self::binary(nodes) }
    }

    pub fn all(self) -> Range<u32> {
        0..self.count
    }

    /// A node sends its messages one after another, and takes each as it comes.
    pub fn time(self, one_way: f64, message: f64) -> f64 {
        let of_round = |round| {
            let players = 1 << self.bits(round).len();
            let others = f64::from(if round == 0 { self.node(players) } else { players } - 1);
            (one_way + (others + 1.0) * message).max(2.0 * others * message)
        };
        self.all().map(of_round).sum()
    }

    /// Of players' numbers. The first round has the fewest, since twins widen it.
    fn bits(self, round: u32) -> Range<u32> {
        round * self.levels / self.count..(round + 1) * self.levels / self.count
    }

    fn player(self, node: u32) -> u32 {
        node - node.div_ceil(2).min(self.pairs)
    }

    /// The first of a player's nodes. One past the last player gives the number of nodes.
    fn node(self, player: u32) -> u32 {
        player + player.min(self.pairs)
    }

    fn plays(self, node: u32) -> bool {
        self.node(self.player(node)) == node
    }

    /// Those that meet the node's player in a round, itself included.
    fn players(self, node: u32, round: u32) -> impl Iterator<Item = u32> {
        let bits = self.bits(round);
        let first = self.player(node) & !((1 << bits.end) - (1 << bits.start));
        (0..1 << bits.len()).map(move |digit| first | digit << bits.start)
    }

    fn nodes(self, node: u32, round: u32) -> impl Iterator<Item = u32> {
        self.players(node, round).flat_map(move |player| self.node(player)..self.node(player + 1))
    }

    fn speaks(self, node: u32, round: u32) -> bool {
        round == 0 || self.plays(node)
    }

    fn listens(self, node: u32, round: u32) -> bool {
        round + 1 == self.count || self.plays(node)
    }

    /// Whose sums a node adds up in a round, in order. Its own is among them, if that counts.
    pub fn sources(self, node: u32, round: u32) -> Nodes {
        let counts = |other: &u32| self.listens(node, round) && self.speaks(*other, round);
        self.nodes(node, round).filter(counts).collect()
    }

    /// The others that have this node among their sources.
    pub fn targets(self, node: u32, round: u32) -> impl Iterator<Item = u32> {
        self.nodes(node, round).filter(move |other| {
            *other != node && self.speaks(node, round) && self.listens(*other, round)
        })
    }

    /// Adds up a round's sums, each with its node, along the tree. `combine` is told when it makes the last of all.
    pub fn fold<T>(
        self,
        round: u32,
        sums: impl IntoIterator<Item = (u32, T)>,
        mut combine: impl FnMut(T, T, bool) -> T,
    ) -> Option<T> {
        let (bits, mut sums) = (self.bits(round), sums.into_iter().peekable());
        // Each with the level that it has reached. Two of one level make one of the next.
        let mut stack = SmallVec::<[(u32, T); 5]>::new();
        while let Some((node, mut sum)) = sums.next() {
            if let Some((_, twin)) =
                sums.next_if(|(next, _)| self.player(*next) == self.player(node))
            {
                sum = combine(sum, twin, false);
            }
            let mut level = bits.start;
            while stack.last().is_some_and(|(reached, _)| *reached == level) {
                level += 1;
                sum = combine(stack.pop()?.1, sum, level == self.levels);
            }
            stack.push((level, sum));
        }
        stack.pop().map(|(_, sum)| sum)
    }

    /// In a tree with this root: the node that stands for a player.
    fn holder(self, player: u32, root: u32) -> u32 {
        if player == self.player(root) { root } else { self.node(player) }
    }

    /// The node of a round's group that is on the way to the root, or from it.
    pub fn towards(self, root: u32, node: u32, round: u32) -> u32 {
        let bits = self.bits(round);
        let digit = (1 << bits.end) - (1 << bits.start);
        self.holder(self.player(node) & !digit | self.player(root) & digit, root)
    }

    /// Whose sums the node that is [`Self::towards`] the root adds up, its own included.
    pub fn collected(self, root: u32, node: u32, round: u32) -> Nodes {
        match round {
            0 => self.nodes(node, round).collect(),
            _ => self.players(node, round).map(|player| self.holder(player, root)).collect(),
        }
    }

    /// The round in which what spreads from the root reaches another node.
    pub fn reached(self, root: u32, node: u32) -> u32 {
        let differences = self.player(root) ^ self.player(node);
        self.all().find(|round| differences >> self.bits(*round).end == 0).unwrap_or(0)
    }

    /// Those to which a node passes on what spreads from the root.
    pub fn children(self, root: u32, node: u32) -> impl Iterator<Item = u32> {
        self.all().flat_map(move |round| {
            self.nodes(node, round).filter(move |other| {
                *other != root
                    && self.reached(root, *other) == round
                    && self.towards(root, *other, round) == node
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bracketed(
        rounds: Rounds,
        round: u32,
        sums: impl Iterator<Item = (u32, String)>,
    ) -> Option<String> {
        rounds.fold(round, sums, |a, b, is_last| {
            format!("({a} {b}){}", if is_last { "." } else { "" })
        })
    }

    /// What each node ends with.
    fn allreduce(rounds: Rounds, nodes: u32) -> Vec<String> {
        rounds.all().fold(
            (0..nodes).map(|node| node.to_string()).collect(),
            |sums: Vec<_>, round| {
                let after = |node: u32| {
                    let sources = rounds.sources(node, round);
                    assert!(sources.len() <= WIDEST);
                    for other in (0..nodes).filter(|other| *other != node) {
                        let is_target = rounds.targets(other, round).any(|target| target == node);
                        assert_eq!(sources.contains(&other), is_target);
                    }
                    let heard =
                        sources.into_iter().map(|other| (other, sums[other as usize].clone()));
                    bracketed(rounds, round, heard).unwrap_or_default()
                };
                (0..nodes).map(after).collect()
            },
        )
    }

    #[test]
    fn twins_combine_first_and_then_the_tree() {
        assert_eq!(allreduce(Rounds::binary(6), 6)[3], "(((0 1) (2 3)) (4 5)).");
    }

    #[test]
    fn every_latency_and_every_node_has_one_order_of_combining() {
        for nodes in (2..70).chain([129, 200]) {
            let gathered = (0..nodes).map(|node| (node, node.to_string()));
            let expected = bracketed(Rounds::whole(nodes), 0, gathered).unwrap();
            for latency in [0, 3, 6, 64].map(Latency) {
                let sums = allreduce(Rounds::new(nodes, latency), nodes);
                assert!(sums.iter().all(|sum| *sum == expected), "{nodes} nodes, {latency:?}");
            }
        }
    }

    #[test]
    fn a_slow_network_has_one_round_for_16_nodes_and_two_for_256() {
        let count = |nodes, latency| Rounds::new(nodes, Latency(latency)).all().len();
        assert_eq!(
            [1, 2, 16, 17, 255, 256, 4096].map(|nodes| count(nodes, 64)),
            [0, 1, 1, 2, 2, 2, 3]
        );
        assert_eq!([2, 16, 4096].map(|nodes| count(nodes, 0)), [1, 4, 12]);
    }
}
