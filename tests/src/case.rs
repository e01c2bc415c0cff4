//! One seeded operation on a whole team: each rank's buffers, and what MPI's definition of the
//! collective says that they hold afterwards.
#![allow(unsafe_code)]

use crate::cluster::Rank;
use crate::reference;
use dpucoll::raw::Operation;
use dpucoll::{Block, Collective, DataType, Op, Request, Session};
pub use dpucoll_common::types::Kind;
use fastrand::Rng;
use std::ops::DerefMut;
use strum::VariantArray;

/// Lies round every buffer, and in the output wherever nothing may be written.
const UNTOUCHED: u8 = 0xa5;
const MARGIN: usize = 64;

pub fn collectives() -> impl Iterator<Item = Kind> {
    Kind::VARIANTS.iter().copied().filter(|kind| !kind.is_point_to_point())
}

pub fn reductions() -> impl Iterator<Item = (DataType, Op)> {
    let ops = |dtype| Op::VARIANTS.iter().map(move |op| (dtype, *op));
    DataType::documented().flat_map(ops).filter(|(dtype, op)| dtype.supports(*op))
}

#[derive(Clone, Copy, Debug)]
pub enum Memory {
    Library,
    Heap,
    /// Each buffer is of either kind, and starts at any byte.
    Mixed,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    pub dtype: DataType,
    pub op: Op,
    pub ranks: usize,
    pub root: usize,
    /// Elements in a block. In the v forms, the most that one has.
    pub count: usize,
    pub in_place: bool,
    pub memory: Memory,
    pub seed: u64,
}

/// A block of an output, the rank that it comes from (`None`: all, reduced), and where in its input.
type Source = (Block, Option<usize>, u64);

struct Placed {
    memory: Box<dyn DerefMut<Target = [u8]> + Send>,
    start: usize,
    len: usize,
}

/// One rank's part, ready to post.
pub struct Part {
    pub operation: Operation,
    /// What the rank brought.
    original: Vec<u8>,
    input: Option<Placed>,
    output: Placed,
}

fn end(blocks: &[Block]) -> usize {
    blocks
        .iter()
        .filter(|block| block.count > 0)
        .map(|block| (block.offset + block.count) as usize)
        .max()
        .unwrap_or(0)
}

impl Case {
    pub fn new(kind: Kind, ranks: usize, count: usize) -> Self {
        Self {
            kind,
            dtype: DataType::F32,
            op: Op::Sum,
            ranks,
            root: ranks - 1,
            count,
            in_place: false,
            memory: Memory::Mixed,
            seed: 1,
        }
    }

    pub fn random(kind: Kind, ranks: usize, count: usize, rng: &mut Rng) -> Self {
        let (dtype, op) = rng
            .choice(
                reductions()
                    .filter(|(_, op)| !kind.scans() || *op != Op::Average)
                    .collect::<Vec<_>>(),
            )
            .unwrap();
        Self {
            dtype,
            op,
            root: rng.usize(..ranks),
            in_place: rng.bool(),
            seed: rng.u64(..),
            ..Self::new(kind, ranks, count)
        }
    }

    fn rng(&self, purpose: u64, [a, b]: [usize; 2]) -> Rng {
        Rng::with_seed(self.seed ^ (purpose << 48 | (a as u64) << 24 | b as u64)).fork()
    }

    fn is_listed(&self) -> bool {
        self.kind.to_string().ends_with('v')
    }

    fn count_between(&self, from: usize, to: usize) -> u64 {
        let mut rng = match self.kind {
            _ if !self.is_listed() => return self.count as u64,
            Kind::Alltoallv if self.in_place => self.rng(1, [from.min(to), from.max(to)]),
            Kind::Alltoallv => self.rng(1, [from, to]),
            Kind::Allgatherv | Kind::Gatherv => self.rng(1, [from, 0]),
            _ => self.rng(1, [0, to]),
        };
        if rng.u8(..4) == 0 { 0 } else { rng.u64(..=self.count as u64) }
    }

    /// In the v forms they lie out of order, with gaps.
    fn blocks(&self, rank: usize, is_input: bool) -> Vec<Block> {
        let count = |peer| {
            if is_input { self.count_between(rank, peer) } else { self.count_between(peer, rank) }
        };
        let mut blocks = Block::packed((0..self.ranks).map(count));
        if self.is_listed() && self.kind != Kind::ReduceScatterv {
            let mut rng = self.rng(2, [rank, (is_input && !self.in_place).into()]);
            let (mut order, mut next): (Vec<_>, _) = ((0..self.ranks).collect(), 0);
            rng.shuffle(&mut order);
            for peer in order {
                blocks[peer].offset = next + rng.u64(..5);
                next = blocks[peer].offset + blocks[peer].count;
            }
        }
        blocks
    }

    fn input_len(&self, rank: usize) -> usize {
        use Kind::*;
        match self.kind {
            Barrier => 0,
            Broadcast | Scatter | Scatterv if rank != self.root => 0,
            Allreduce | Reduce | Broadcast | Scan | Exscan => self.count,
            Allgather | Allgatherv | Gather | Gatherv => {
                self.count_between(rank, self.root) as usize
            }
            _ => end(&self.blocks(rank, true)),
        }
    }

    fn input(&self, rank: usize) -> Vec<u8> {
        reference::random(self.dtype, self.input_len(rank), &mut self.rng(3, [rank, 0]))
    }

    /// `None` for a rank that has no output.
    fn sources(&self, rank: usize) -> Option<Vec<Source>> {
        use Kind::*;
        let whole = Block { offset: 0, count: self.count as u64 };
        let from_each = |start: &dyn Fn(usize) -> u64| {
            self.blocks(rank, false)
                .into_iter()
                .zip(0..)
                .map(|(block, peer)| (block, Some(peer), start(peer)))
                .collect()
        };
        let own = self.blocks(self.root, true)[rank];
        Some(match self.kind {
            Barrier => return None,
            Reduce | Gather | Gatherv if rank != self.root => return None,
            Exscan if rank == 0 => return None,
            Allreduce | Reduce | Scan | Exscan => vec![(whole, None, 0)],
            Broadcast => vec![(whole, Some(self.root), 0)],
            Allgather | Allgatherv | Gather | Gatherv => from_each(&|_| 0),
            Alltoall | Alltoallv => from_each(&|peer| self.blocks(peer, true)[rank].offset),
            Scatter | Scatterv if self.in_place && rank == self.root => Vec::new(),
            Scatter | Scatterv => vec![(Block { offset: 0, ..own }, Some(self.root), own.offset)],
            _ => vec![(Block { offset: 0, ..own }, None, own.offset)],
        })
    }

    pub fn collective(&self, rank: usize) -> Collective {
        let (op, root, input, output) =
            (self.op, self.root as u32, self.blocks(rank, true), self.blocks(rank, false));
        match self.kind {
            Kind::Allreduce => Collective::allreduce(op),
            Kind::Allgather => Collective::allgather(),
            Kind::Allgatherv => Collective::allgatherv(&output),
            Kind::Alltoall => Collective::alltoall(),
            Kind::Alltoallv => Collective::alltoallv(&input, &output),
            Kind::Broadcast => Collective::broadcast(root),
            Kind::Gather => Collective::gather(root),
            Kind::Gatherv => Collective::gatherv(root, &output),
            Kind::Reduce => Collective::reduce(op, root),
            Kind::ReduceScatter => Collective::reduce_scatter(op),
            Kind::ReduceScatterv => Collective::reduce_scatterv(
                op,
                &input.iter().map(|block| block.count).collect::<Vec<_>>(),
            ),
            Kind::Scan => Collective::scan(op),
            Kind::Exscan => Collective::exscan(op),
            Kind::Scatter => Collective::scatter(root),
            Kind::Scatterv => Collective::scatterv(root, &input),
            _ => Collective::barrier(),
        }
    }

    pub fn is_in_place(&self, rank: usize) -> bool {
        self.in_place && self.sources(rank).is_some()
    }

    /// The output before the operation.
    pub fn initial_output(&self, rank: usize, input: &[u8]) -> Vec<u8> {
        let (blocks, width): (Vec<_>, _) = (
            self.sources(rank).iter().flatten().map(|source| source.0).collect(),
            self.dtype.size(),
        );
        let mut output = vec![UNTOUCHED; end(&blocks) * width];
        if self.is_in_place(rank) && !input.is_empty() {
            let gathers = matches!(
                self.kind,
                Kind::Allgather | Kind::Allgatherv | Kind::Gather | Kind::Gatherv
            );
            let start = if gathers { blocks[rank].offset as usize * width } else { 0 };
            output.resize(output.len().max(input.len()), UNTOUCHED);
            output[start..][..input.len()].copy_from_slice(input);
        }
        output
    }

    fn place(&self, session: &Session, bytes: &[u8], rng: &mut Rng) -> Placed {
        let (is_heap, start) = match self.memory {
            Memory::Library => (false, MARGIN),
            Memory::Heap => (true, MARGIN),
            Memory::Mixed => {
                (rng.bool(), MARGIN + [0, self.dtype.size(), rng.usize(..64)][rng.usize(..3)])
            }
        };
        let total = start + bytes.len() + MARGIN;
        let memory: Box<dyn DerefMut<Target = [u8]> + Send> = if is_heap {
            Box::new(vec![0; total])
        } else {
            Box::new(session.alloc::<u8>(total).unwrap())
        };
        let mut placed = Placed { memory, start, len: bytes.len() };
        placed.memory.fill(UNTOUCHED);
        placed.memory[start..][..bytes.len()].copy_from_slice(bytes);
        placed
    }

    pub fn prepare(&self, session: &Session, rank: usize) -> Part {
        let (bytes, width, rng) =
            (self.input(rank), self.dtype.size(), &mut self.rng(4, [rank, 0]));
        let mut output = self.place(session, &self.initial_output(rank, &bytes), rng);
        let input = (!self.is_in_place(rank)).then(|| self.place(session, &bytes, rng));
        let (operation, start) = (
            Operation::new(self.collective(rank), self.dtype),
            output.memory[output.start..].as_mut_ptr(),
        );
        let operation = match &input {
            Some(input) => operation
                .input(input.bytes().as_ptr(), input.len / width)
                .output(start, output.len / width),
            None => operation.in_place(start, output.len / width),
        };
        Part { operation, original: bytes, input, output }
    }

    pub fn inputs(&self) -> Vec<Vec<u8>> {
        (0..self.ranks).map(|rank| self.input(rank)).collect()
    }

    /// How many ranks, from the first, a rank's result combines.
    fn operands(&self, rank: usize) -> usize {
        match self.kind {
            Kind::Scan => rank + 1,
            Kind::Exscan => rank,
            _ => self.ranks,
        }
    }

    /// What is wrong with a rank's output, if anything.
    pub fn fault(&self, inputs: &[Vec<u8>], rank: usize, output: &[u8]) -> Option<String> {
        let (mut rest, width) = (output.to_vec(), self.dtype.size());
        let mut initial = self.initial_output(rank, &inputs[rank]);
        for (block, source, start) in
            self.sources(rank).into_iter().flatten().filter(|(block, ..)| block.count > 0)
        {
            let range =
                block.offset as usize * width..(block.offset + block.count) as usize * width;
            let mut operands = Vec::new();
            for (got, index) in output[range.clone()].chunks(width).zip(start as usize..) {
                operands.clear();
                let senders = source.map_or(0..self.operands(rank), |rank| rank..rank + 1);
                operands
                    .extend(inputs[senders].iter().map(|input| &input[index * width..][..width]));
                let is_first = self.kind.scans() && operands.len() == 1;
                let is_logical = matches!(self.op, Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor);
                let is_reduction = || reference::is_reduction(self.dtype, self.op, &operands, got);
                // A scan's first NaN may keep its payload or lose it.
                if !match source.is_some() || (is_first && is_logical) {
                    true => got == operands[0],
                    false => (is_first && got == operands[0]) || is_reduction(),
                } {
                    return Some(format!(
                        "rank {rank} got {got:02x?} from {operands:02x?} at {index} in {self:?}"
                    ));
                }
            }
            rest[range.clone()].fill(0);
            initial[range].fill(0);
        }
        (rest != initial)
            .then(|| format!("rank {rank}'s output changed outside its blocks in {self:?}"))
    }

    /// Posts on every rank, waits, checks everything, and returns the outputs.
    pub fn run(&self, ranks: &[Rank]) -> Vec<Vec<u8>> {
        let parts: Vec<_> =
            ranks.iter().zip(0..).map(|(rank, index)| self.prepare(&rank.session, index)).collect();
        let requests: Vec<_> =
            parts.iter().zip(ranks).map(|(part, rank)| part.post(rank)).collect();
        requests.into_iter().for_each(|request| {
            request.wait().unwrap_or_else(|error| panic!("{error} in {self:?}"))
        });
        self.check(&parts)
    }

    pub fn check(&self, parts: &[Part]) -> Vec<Vec<u8>> {
        let inputs: Vec<_> = parts.iter().map(|part| part.original.clone()).collect();
        for (rank, part) in parts.iter().enumerate() {
            assert!(
                part.input.as_ref().is_none_or(|input| input.bytes() == inputs[rank]),
                "an input changed in {self:?}"
            );
            if self.kind == Kind::Allreduce && rank > 0 {
                assert!(part.output() == parts[0].output(), "ranks got different bits in {self:?}");
            } else if let Some(fault) = self.fault(&inputs, rank, part.output()) {
                panic!("{fault}");
            }
        }
        parts.iter().map(|part| part.output().to_vec()).collect()
    }
}

impl Placed {
    fn bytes(&self) -> &[u8] {
        let (before, after) = (&self.memory[..self.start], &self.memory[self.start + self.len..]);
        assert!(
            before.iter().chain(after).all(|byte| *byte == UNTOUCHED),
            "bytes beside a buffer were written"
        );
        &self.memory[self.start..][..self.len]
    }
}

impl Part {
    /// The caller keeps the part until it has waited for the request.
    pub fn post(&self, rank: &Rank) -> Request<()> {
        // SAFETY: the buffers are the part's own, and every caller keeps it until the end.
        unsafe { self.operation.post(&rank.team) }.unwrap()
    }

    pub fn output(&self) -> &[u8] {
        self.output.bytes()
    }
}

/// The operations that frozen ranks post: every collective, or one large allreduce.
pub fn frozen_cases(what: &str, ranks: usize, memory: Memory) -> Vec<Case> {
    let case = |kind, count| Case { memory, ..Case::new(kind, ranks, count) };
    match what.parse::<usize>() {
        Ok(bytes) => vec![case(Kind::Allreduce, bytes / 4)],
        Err(_) => collectives().flat_map(|kind| [case(kind, 101), case(kind, 40_009)]).collect(),
    }
}
