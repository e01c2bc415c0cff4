//! A large team's nodes, arranged in levels so that each deals with few others.
//!
//! At the lowest level, neighbours form *circles* of about 8. One member *holds* a flow for its circle, and the
//! holders form the circles of the next level. Flows take *turns* at who holds them, which spreads the load, while a
//! node's circles stay the same: about 7 log₈ n peers. Where nodes have racks, the levels within a rack come first.

use crate::wire::NodeId;
use smallvec::SmallVec;
use std::ops::Range;

pub const CIRCLE: u32 = 8;
/// Up to this many form one circle, in which each deals with every other.
pub const FEW_NODES: u32 = 16;

pub struct Circle<T = NodeId> {
    /// In the order in which their operands combine.
    pub members: SmallVec<[T; CIRCLE as usize]>,
    pub holder: T,
    /// Its holder holds the flow for the whole team.
    pub is_top: bool,
}

/// Some nodes or racks in a row, divided evenly into the lowest circles.
#[derive(Debug)]
struct Row {
    count: u32,
    circles: u32,
    /// The size of the circles at each higher level.
    sizes: SmallVec<[u32; 6]>,
}

impl Row {
    fn new(count: u32) -> Self {
        let (mut sizes, mut left) = (SmallVec::new(), count.div_ceil(CIRCLE));
        while left > 1 && count > FEW_NODES {
            let levels = (left - 1).ilog(CIRCLE) + 1;
            let size = (2..CIRCLE).find(|size| size.pow(levels) >= left).unwrap_or(CIRCLE);
            sizes.push(size);
            left = left.div_ceil(size);
        }
        Self { count, circles: sizes.iter().product(), sizes }
    }

    /// The members of a lowest circle that take turns. Some circles have one more, which holds nothing.
    fn holders(&self) -> u32 {
        (self.count / self.circles).max(1)
    }

    fn members(&self, circle: u32) -> Range<u32> {
        let start = |circle| u64::from(circle) * u64::from(self.count) / u64::from(self.circles);
        start(circle) as u32..start(circle + 1) as u32
    }

    fn holder_in(&self, circle: u32, turn: u32) -> u32 {
        self.members(circle).start + turn % self.holders()
    }

    fn top_holder(&self, turn: u32) -> u32 {
        self.holder_in(turn / self.holders() % self.circles, turn)
    }

    /// A member's circles, up to the first in which it does not hold the flow.
    fn climb(&self, member: u32, turn: u32) -> Vec<Circle<u32>> {
        let scaled = (u64::from(member) + 1) * u64::from(self.circles) - 1;
        let own = (scaled / u64::from(self.count)) as u32;
        let (members, holder) = (self.members(own).collect(), self.holder_in(own, turn));
        let mut circles = vec![Circle { members, holder, is_top: self.circles == 1 }];
        let mut stride = 1;
        for size in &self.sizes {
            if circles.last().is_some_and(|below| below.holder != member) {
                break;
            }
            let first = own - own / stride % size * stride;
            let members: SmallVec<_> =
                (0..*size).map(|place| self.holder_in(first + place * stride, turn)).collect();
            let holder = members[(turn / self.holders() / stride % size) as usize];
            stride *= size;
            circles.push(Circle { members, holder, is_top: stride == self.circles });
        }
        circles
    }
}

impl Circle<u32> {
    fn map(self, node: impl Fn(u32) -> NodeId, has_more_above: bool) -> Circle {
        Circle {
            members: self.members.into_iter().map(&node).collect(),
            holder: node(self.holder),
            is_top: self.is_top && !has_more_above,
        }
    }
}

#[derive(Debug)]
pub struct Levels {
    /// Each with its nodes, which a team of one rack does not list.
    racks: Vec<(Row, Vec<NodeId>)>,
    across: Row,
    /// By node, and empty for a team of one rack.
    rack_of: Vec<u32>,
    largest: usize,
}

impl Levels {
    pub fn flat(nodes: u32) -> Self {
        let racks = vec![(Row::new(nodes), Vec::new())];
        Self { racks, across: Row::new(1), rack_of: Vec::new(), largest: 0 }
    }

    /// From each node's rack. Racks are numbered from 0, with no gap.
    pub fn in_racks(rack_of: Vec<u32>) -> Self {
        let mut nodes = vec![Vec::new(); rack_of.iter().max().map_or(0, |last| *last as usize + 1)];
        rack_of.iter().zip(0..).for_each(|(rack, node)| nodes[*rack as usize].push(NodeId(node)));
        if nodes.len() < 2 || nodes.len() == rack_of.len() {
            return Self::flat(rack_of.len() as u32);
        }
        let largest = (0..nodes.len()).max_by_key(|rack| nodes[*rack].len()).unwrap_or(0);
        let across = Row::new(nodes.len() as u32);
        let racks = nodes.into_iter().map(|nodes| (Row::new(nodes.len() as u32), nodes)).collect();
        Self { racks, across, rack_of, largest }
    }

    pub fn count(&self) -> usize {
        let across = if self.has_racks() { 1 + self.across.sizes.len() } else { 0 };
        1 + self.racks[self.largest].0.sizes.len() + across
    }

    pub fn has_racks(&self) -> bool {
        self.racks.len() > 1
    }

    pub fn rack_of(&self, node: NodeId) -> u32 {
        self.rack_of.get(node.index()).copied().unwrap_or(0)
    }

    /// A multiple of this many flows loads the lowest level evenly.
    pub fn round_of_turns(&self) -> u32 {
        self.racks[self.largest].0.holders()
    }

    fn node(&self, rack: u32, place: u32) -> NodeId {
        self.racks[rack as usize].1.get(place as usize).copied().unwrap_or(NodeId(place))
    }

    fn holder_in(&self, rack: u32, turn: u32) -> NodeId {
        self.node(rack, self.racks[rack as usize].0.top_holder(turn))
    }

    /// Racks take turns from the first flow on, and not once every node of a rack has had one.
    fn turn_across(&self, turn: u32) -> u32 {
        let row = &self.racks[self.largest].0;
        let period = row.holders() * row.circles;
        turn % period + turn / period
    }

    pub fn top_holder(&self, turn: u32) -> NodeId {
        self.holder_in(self.across.top_holder(self.turn_across(turn)), turn)
    }

    /// A node's circles, from the lowest up to the first in which it does not hold the flow.
    pub fn climb(&self, node: NodeId, turn: u32) -> Vec<Circle> {
        let rack = self.rack_of(node);
        let (row, nodes) = &self.racks[rack as usize];
        let place = nodes.binary_search(&node).map_or(node.0, |place| place as u32);
        let within = |circle: Circle<u32>| circle.map(|at| self.node(rack, at), self.has_racks());
        let mut circles: Vec<_> = row.climb(place, turn).into_iter().map(within).collect();
        if self.has_racks() && self.holder_in(rack, turn) == node {
            let across = self.across.climb(rack, self.turn_across(turn)).into_iter();
            circles.extend(across.map(|own| own.map(|rack| self.holder_in(rack, turn), false)));
        }
        circles
    }
}
