//! One collective's arguments on each rank, and what it must give, worked out with none of the agent's code.

use dpucoll_common::call::{Block, Call};
use dpucoll_common::types::{DataType, Kind, Op, Rank, Wire};
use fastrand::Rng;
use std::ops::Range;
use strum::VariantArray;

/// An operation's seed picks one. Floats are so small that a few dozen ranks' sum is exact in any order.
const FLAVOURS: [(DataType, Op, Wire); 8] = [
    (DataType::U32, Op::Sum, Wire::Exact),
    (DataType::U32, Op::BitXor, Wire::Exact),
    (DataType::U8, Op::Sum, Wire::Exact),
    (DataType::I64, Op::Max, Wire::Exact),
    (DataType::F64, Op::Sum, Wire::Exact),
    (DataType::Bf16, Op::Sum, Wire::Exact),
    (DataType::F32, Op::Sum, Wire::Bf16),
    (DataType::F32, Op::Sum, Wire::Fp8),
];
const SMALL_VALUES: u32 = 8;

#[derive(Clone, Copy)]
pub struct Operation {
    pub kind: Kind,
    /// Or the other end of a send.
    pub root: usize,
    /// Of elements, in a block.
    pub count: usize,
    pub in_place: bool,
    pub seed: u32,
}

impl Operation {
    pub fn new(kind: Kind, count: usize, seed: u32) -> Self {
        Self { kind, root: 0, count, in_place: false, seed }
    }

    /// With a flavour from the first half of the list, whose sums are exact on any number of ranks.
    pub fn in_integers(self) -> Self {
        Self { seed: self.seed & !(4 * FLAVOURS.len() as u32 / 2), ..self }
    }

    pub fn random(size: usize, rng: &mut Rng) -> Self {
        let kind = match Kind::VARIANTS[rng.usize(..Kind::VARIANTS.len())] {
            Kind::Send | Kind::Receive => Kind::Allreduce,
            kind => kind,
        };
        let is_whole = matches!(
            kind,
            Kind::Allreduce | Kind::Reduce | Kind::Broadcast | Kind::Scan | Kind::Exscan
        );
        let count = match rng.u8(..24) {
            _ if kind == Kind::Barrier => 0,
            // Too large to be eager.
            0 => rng.usize(16_500..18_000) / if is_whole { 1 } else { size },
            1..4 => rng.usize(..1200) / size,
            _ => rng.usize(..20),
        };
        let in_place = matches!(kind, Kind::Allreduce | Kind::Alltoall) && rng.bool();
        let root = if kind.has_root() { rng.usize(..size) } else { 0 };
        Self { kind, root, count, in_place, seed: rng.u32(..) }
    }

    /// What passes from one rank to another.
    fn block(&self, from: usize, to: usize) -> usize {
        let uneven = |salt: usize| self.count * ((salt + self.seed as usize) % 4) / 2;
        match self.kind {
            Kind::Allgatherv | Kind::Gatherv => uneven(from),
            Kind::Scatterv | Kind::ReduceScatterv => uneven(to),
            Kind::Alltoallv => uneven(from + 3 * to + from * to),
            _ => self.count,
        }
    }

    fn has_divided_input(&self) -> bool {
        use Kind::*;
        matches!(
            self.kind,
            Alltoall | Alltoallv | Scatter | Scatterv | ReduceScatter | ReduceScatterv
        )
    }

    /// The part of one rank's input that goes to another.
    fn part(&self, from: usize, to: usize) -> Range<usize> {
        let before = if self.has_divided_input() { 0..to } else { 0..0 };
        let start = before.map(|earlier| self.block(from, earlier)).sum();
        start..start + self.block(from, to)
    }

    fn values(&self, owner: u32, places: Range<usize>) -> impl Iterator<Item = u32> + use<> {
        let first = (self.seed ^ owner).wrapping_mul(0x9e37_79b9).rotate_left(13);
        let is_small = self.flavour().0 != DataType::U32;
        places.map(move |place| {
            let value = first.wrapping_add(place as u32 * (2 * owner + 1));
            if is_small { (value.wrapping_mul(0x9e37_79b9) >> 16) % SMALL_VALUES } else { value }
        })
    }

    fn flavour(&self) -> (DataType, Op, Wire) {
        FLAVOURS[self.seed as usize / 4 % FLAVOURS.len()]
    }

    fn encode(&self, values: impl IntoIterator<Item = u32>) -> Vec<u8> {
        let dtype = self.flavour().0;
        let bits = |value: u32| match dtype {
            DataType::F64 => f64::from(value).to_bits(),
            DataType::F32 => (value as f32).to_bits().into(),
            DataType::Bf16 => u64::from((value as f32).to_bits() >> 16),
            _ => value.into(),
        };
        let mut bytes = Vec::new();
        values
            .into_iter()
            .for_each(|value| bytes.extend(&bits(value).to_le_bytes()[..dtype.size()]));
        bytes
    }

    /// `got` is the whole output buffer, which in place may be longer than the result.
    pub fn is_right(&self, rank: usize, members: &[u32], got: &[u8]) -> bool {
        let wanted = self.encode(self.output(rank, members));
        let Some(got) = got.get(..if self.in_place { wanted.len() } else { got.len() }) else {
            return false;
        };
        if self.call(rank, members.len()).wire != Wire::Fp8 {
            return got == wanted;
        }
        // Each rank's part may be rounded once on its way, to four bits.
        let most = members.len().pow(2) as f32 * SMALL_VALUES as f32 / 16.0;
        let [got, wanted] = [got, &wanted].map(bytemuck::pod_collect_to_vec::<u8, f32>);
        got.len() == wanted.len()
            && got.iter().zip(wanted).all(|(got, wanted)| (got - wanted).abs() <= most)
    }

    pub fn call(&self, rank: usize, size: usize) -> Call {
        let own = if self.kind == Kind::Alltoallv { 0 } else { self.block(rank, rank) };
        let (dtype, op, wire) = self.flavour();
        let mut call = Call::new(self.kind, dtype, own as u64);
        call.op = if self.kind.reduces() { op } else { call.op };
        call.wire = if call.is_compressible() { wire } else { Wire::Exact };
        (call.root, call.in_place) = (Rank(self.root as u32), self.in_place);
        let list = |count: &dyn Fn(usize) -> usize| {
            Block::packed((0..size).map(|peer| count(peer) as u64)).into()
        };
        let (input, output) = call.lists(Rank(rank as u32));
        call.input_blocks = input.then(|| list(&|to| self.block(rank, to)));
        call.output_blocks = output.then(|| list(&|from| self.block(from, rank)));
        call
    }

    /// `members` are the team's ranks in the first team, on which their data depends.
    pub fn input(&self, rank: usize, members: &[u32]) -> Vec<u8> {
        self.encode(self.values(
            members[rank],
            0..self.part(rank, members.len() - 1).end.max(self.block(rank, rank)),
        ))
    }

    fn output(&self, rank: usize, members: &[u32]) -> Vec<u32> {
        let combine = match self.flavour().1 {
            Op::Max => u32::max,
            Op::BitXor => std::ops::BitXor::bitxor,
            _ => u32::wrapping_add,
        };
        let sources = match self.kind {
            Kind::Send => 0..0,
            Kind::Reduce | Kind::Gather | Kind::Gatherv if rank != self.root => 0..0,
            Kind::Broadcast | Kind::Scatter | Kind::Scatterv | Kind::Receive => {
                self.root..self.root + 1
            }
            Kind::Scan => 0..rank + 1,
            Kind::Exscan => 0..rank,
            _ => 0..members.len(),
        };
        let mut output = Vec::new();
        for from in sources {
            let values = self.values(members[from], self.part(from, rank));
            match self.kind.reduces() && !output.is_empty() {
                true => output
                    .iter_mut()
                    .zip(values)
                    .for_each(|(sum, value): (&mut u32, _)| *sum = combine(*sum, value)),
                false => output.extend(values),
            }
        }
        output
    }
}
