//! Random collectives of `u32`, and what MPI says that they give. It shares nothing with the engine.

use dpucoll_common::call::{Block, Call};
use dpucoll_common::types::{DataType, Kind, Rank};
use fastrand::Rng;

const UNTOUCHED: u32 = 0xdead_beef;

/// Neither commutative nor associative, so that any other order shows.
pub fn combine(total: u32, next: u32) -> u32 {
    total.wrapping_mul(31).wrapping_add(next)
}

/// One rank's call. In place, `output` is its one buffer.
#[derive(Clone)]
pub struct Part {
    pub call: Call,
    pub input: Vec<u32>,
    pub output: Vec<u32>,
    /// What the output starts with afterwards.
    pub expected: Vec<u32>,
}

/// Blocks of these counts, in any order and with gaps, and the room that they take.
fn scattered(rng: &mut Rng, counts: &[usize]) -> (Vec<Block>, usize) {
    let (mut order, mut blocks, mut end): (Vec<_>, _, _) =
        ((0..counts.len()).collect(), vec![Block::default(); counts.len()], 0);
    rng.shuffle(&mut order);
    for rank in order {
        end += rng.usize(..3);
        blocks[rank] = Block { offset: end as u64, count: counts[rank] as u64 };
        end += counts[rank];
    }
    (blocks, end)
}

fn lay_out(blocks: &[Block], room: usize, parts: &[Vec<u32>]) -> Vec<u32> {
    let mut buffer = vec![UNTOUCHED; room];
    for (block, part) in blocks.iter().zip(parts) {
        buffer[block.offset as usize..][..part.len()].copy_from_slice(part);
    }
    buffer
}

fn sum(operands: &[Vec<u32>]) -> Vec<u32> {
    let add = |total: Vec<u32>, next: Vec<u32>| {
        total.iter().zip(next).map(|(a, b)| combine(*a, b)).collect()
    };
    operands.iter().cloned().reduce(add).unwrap_or_default()
}

/// Blocks have `count` elements or, where they may differ, up to that many.
pub fn collective(
    rng: &mut Rng,
    kind: Kind,
    size: usize,
    count: usize,
    in_place: bool,
) -> Vec<Part> {
    use Kind::*;
    let root = rng.usize(..size);
    let varies = matches!(kind, Allgatherv | Alltoallv | Gatherv | ReduceScatterv | Scatterv);
    let mut pick = || if varies { [0, count, rng.usize(..=count)][rng.usize(..3)] } else { count };
    let (each, table): (Vec<_>, Vec<Vec<_>>) =
        (0..size).map(|_| (pick(), (0..size).map(|_| pick()).collect())).unzip();
    let length = |from: usize, to: usize| match kind {
        Alltoallv if in_place => table[from.min(to)][from.max(to)],
        Alltoallv => table[from][to],
        ReduceScatterv | Scatterv => each[to],
        _ => each[from],
    };
    let is_divided =
        matches!(kind, Alltoall | Alltoallv | ReduceScatter | ReduceScatterv | Scatter | Scatterv);
    let salt = rng.u32(..);
    let sent = |from: usize, to: usize| -> Vec<u32> {
        let name = (from * 1000 + if is_divided { to } else { 0 }) as u32;
        (0..length(from, to) as u32)
            .map(|index| (name * 65_599 + index).wrapping_mul(0x9e37_79b1) ^ salt)
            .collect()
    };
    let part = |rank: usize| {
        let (outgoing, incoming): (Vec<_>, Vec<_>) =
            (0..size).map(|peer| (sent(rank, peer), sent(peer, rank))).unzip();
        let mut blocks = |parts: &[Vec<u32>], is_free: bool| {
            let counts: Vec<_> = parts.iter().map(Vec::len).collect();
            let packed =
                (Block::packed(counts.iter().map(|count| *count as u64)), counts.iter().sum());
            if is_free { scattered(rng, &counts) } else { packed }
        };
        let (from, from_room) = blocks(&outgoing, matches!(kind, Alltoallv | Scatterv));
        let (to, to_room) = match kind {
            Alltoallv if in_place => (from.clone(), from_room),
            _ => blocks(&incoming, matches!(kind, Allgatherv | Alltoallv | Gatherv)),
        };
        let (is_root, own) = (rank == root, outgoing[rank].clone());
        let input = match kind {
            Barrier => vec![],
            Broadcast | Scatter | Scatterv if !is_root => vec![],
            _ if is_divided => lay_out(&from, from_room, &outgoing),
            _ => own.clone(),
        };
        let mut expected = match kind {
            Gather | Gatherv | Reduce if !is_root => vec![],
            Allreduce | Reduce | ReduceScatter | ReduceScatterv => sum(&incoming),
            Scan => sum(&incoming[..=rank]),
            Exscan => sum(&incoming[..rank]),
            Broadcast | Scatter | Scatterv => incoming[root].clone(),
            Barrier => vec![],
            _ => lay_out(&to, to_room, &incoming),
        };
        let count = if matches!(kind, Barrier | Alltoallv) { 0 } else { own.len() as u64 };
        let mut call = Call { root: Rank(root as u32), ..Call::new(kind, DataType::U32, count) };
        let (lists_input, lists_output) = call.lists(Rank(rank as u32));
        (call.input_blocks, call.output_blocks) =
            (lists_input.then(|| from.into()), lists_output.then(|| to[..].into()));
        call.in_place = in_place && call.uses(Rank(rank as u32)) == (true, true);
        call.check(Rank(rank as u32), size as u32).unwrap();
        let output = match kind {
            _ if !call.in_place => vec![UNTOUCHED; expected.len()],
            Allgather | Allgatherv | Gather | Gatherv => lay_out(&to[rank..], to_room, &[own]),
            _ => input.clone(),
        };
        if call.in_place && matches!(kind, Scatter | Scatterv) {
            expected = input.clone();
        }
        Part { call, input, output, expected }
    };
    (0..size).map(part).collect()
}
