//! One rank's arguments to one operation, and the part of its buffers that they cover.

use crate::limits::MAX_BUFFER_BYTES;
use crate::types::{DataType, Kind, Op, Rank, Wire};
use crate::{Result, ensure, error};
use bytemuck::{Pod, Zeroable};
use std::sync::Arc;

/// The part of a buffer that goes to, or comes from, one rank. Both fields count elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub offset: u64,
    pub count: u64,
}

impl Block {
    /// Blocks of the given counts, one straight after another.
    pub fn packed(counts: impl IntoIterator<Item = u64>) -> Vec<Block> {
        let mut end = 0u64;
        let next = |count| {
            let offset = end;
            end = end.saturating_add(count);
            Block { offset, count }
        };
        counts.into_iter().map(next).collect()
    }

    /// Whether the blocks leave none of the first `elements` out.
    #[doc(hidden)]
    pub fn cover(blocks: &[Block], elements: u64) -> bool {
        let mut used: Vec<_> = blocks.iter().filter(|block| block.count > 0).collect();
        used.sort_unstable_by_key(|block| block.offset);
        let extend = |end: u64, block: &&Block| (block.offset <= end).then(|| end.max(block.end()));
        used.iter().try_fold(0, extend).is_some_and(|end| end >= elements)
    }

    fn end(&self) -> u64 {
        if self.count == 0 { 0 } else { self.offset.saturating_add(self.count) }
    }
}

/// How one side of a call is divided among the ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Division {
    Unused,
    /// A single block: this rank's own.
    Whole,
    Even,
    Listed,
}

/// One rank's arguments, without its addresses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub kind: Kind,
    pub dtype: DataType,
    pub op: Op,
    /// The root, or the other end of a send or receive.
    pub root: Rank,
    /// Elements in one block; with listed blocks, in this rank's own.
    pub count: u64,
    /// There is one buffer, passed as the output.
    pub in_place: bool,
    pub wire: Wire,
    pub input_blocks: Option<Arc<[Block]>>,
    pub output_blocks: Option<Arc<[Block]>>,
}

/// Bytes that a call may touch, from the start of each buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub input: u64,
    pub output: u64,
}

impl Call {
    pub fn new(kind: Kind, dtype: DataType, count: u64) -> Self {
        let (op, root) = (Op::Sum, Rank(0));
        Self {
            kind,
            dtype,
            op,
            root,
            count,
            in_place: false,
            wire: Wire::Exact,
            input_blocks: None,
            output_blocks: None,
        }
    }

    pub fn is_compressible(&self) -> bool {
        self.kind.reduces()
            && !self.kind.scans()
            && self.dtype == DataType::F32
            && matches!(self.op, Op::Sum | Op::Average)
    }

    fn divisions(&self, rank: Rank) -> (Division, Division) {
        use Division::*;
        let at_root = |division| if rank == self.root { division } else { Unused };
        match self.kind {
            Kind::Barrier => (Unused, Unused),
            Kind::Exscan if rank == Rank(0) => (Whole, Unused),
            Kind::Allreduce | Kind::Scan | Kind::Exscan => (Whole, Whole),
            Kind::Allgather => (Whole, Even),
            Kind::Allgatherv => (Whole, Listed),
            Kind::Alltoall => (Even, Even),
            Kind::Alltoallv => (Listed, Listed),
            Kind::Broadcast => (at_root(Whole), Whole),
            Kind::Gather => (Whole, at_root(Even)),
            Kind::Gatherv => (Whole, at_root(Listed)),
            Kind::Reduce => (Whole, at_root(Whole)),
            Kind::ReduceScatter => (Even, Whole),
            Kind::ReduceScatterv => (Listed, Whole),
            Kind::Scatter => (at_root(Even), Whole),
            Kind::Scatterv => (at_root(Listed), Whole),
            Kind::Send => (Whole, Unused),
            Kind::Receive => (Unused, Whole),
        }
    }

    /// Whether `rank` must list the blocks of its input, and of its output.
    pub fn lists(&self, rank: Rank) -> (bool, bool) {
        let (input, output) = self.divisions(rank);
        (input == Division::Listed, output == Division::Listed)
    }

    /// Whether `rank` has an input, and an output.
    pub fn uses(&self, rank: Rank) -> (bool, bool) {
        let (input, output) = self.divisions(rank);
        (input != Division::Unused, output != Division::Unused)
    }

    /// Sets `count` from the lengths of `rank`'s buffers, in elements, and checks that they fit the
    /// call. In place, both lengths are the one buffer's.
    pub fn fit(
        &mut self,
        rank: Rank,
        size: u32,
        [input_len, output_len]: [u64; 2],
    ) -> Result<Extent> {
        use Division::*;
        let (input, output) = self.divisions(rank);
        self.count = match (input, output) {
            (Whole, Listed) => self.output_block(rank).count,
            (Listed, Whole) => self.input_block(rank).count,
            (Even, _) => input_len / u64::from(size),
            (_, Even) => output_len / u64::from(size),
            (Whole, _) => input_len,
            (_, Whole) => output_len,
            _ => 0,
        };
        let extent = self.check(rank, size)?;
        let sides = match self.in_place {
            true => [
                ("buffer", if input == Listed { input } else { output }, output_len, extent.output),
                ("", Unused, 0, 0),
            ],
            false => [
                ("input", input, input_len, extent.input),
                ("output", output, output_len, extent.output),
            ],
        };
        for (side, division, len, bytes) in sides {
            let needed = bytes / self.dtype.size() as u64;
            let fits = len == needed || division == Unused || (division == Listed && len > needed);
            let divides =
                input != Even && output != Even || len >= needed + u64::from(size) || len <= needed;
            ensure!(
                fits || divides,
                InvalidArgument,
                "the {side}'s {len} elements do not fit a team of {size}; {needed} would"
            );
            ensure!(
                fits,
                InvalidArgument,
                "the {side} has {len} elements, and the call needs {needed}"
            );
        }
        Ok(extent)
    }

    /// The part of a divided input that is meant for `peer`.
    pub fn input_block(&self, peer: Rank) -> Block {
        self.block(&self.input_blocks, peer)
    }

    /// The part of a divided output that `peer` fills.
    pub fn output_block(&self, peer: Rank) -> Block {
        self.block(&self.output_blocks, peer)
    }

    fn block(&self, list: &Option<Arc<[Block]>>, peer: Rank) -> Block {
        match list {
            Some(list) => list.get(peer.index()).copied().unwrap_or_default(),
            None => Block { offset: self.count.saturating_mul(peer.0.into()), count: self.count },
        }
    }

    /// Checks what one rank can check alone, and returns how much of each buffer the call covers.
    pub fn check(&self, rank: Rank, size: u32) -> Result<Extent> {
        let Self { kind, dtype, op, root, .. } = *self;
        ensure!(
            !kind.reduces() || dtype.supports(op),
            InvalidArgument,
            "{op} is not defined on {dtype}"
        );
        ensure!(!(kind.scans() && op == Op::Average), InvalidArgument, "{kind} has no {op}");
        ensure!(
            self.wire == Wire::Exact || self.is_compressible(),
            InvalidArgument,
            "only a sum or an average of f32, in an allreduce, a reduce or a reduce-scatter, can travel as {}",
            self.wire
        );
        ensure!(root.0 < size, InvalidArgument, "there is no {root} in a team of {size}");
        let (input, output) = self.divisions(rank);
        let input_bytes = self.side_bytes("input", input, &self.input_blocks, size)?;
        let output_bytes = self.side_bytes("output", output, &self.output_blocks, size)?;
        self.check_lists(rank, input, output)?;
        Ok(match self.in_place {
            true => Extent { input: 0, output: input_bytes.max(output_bytes) },
            false => Extent { input: input_bytes, output: output_bytes },
        })
    }

    fn side_bytes(
        &self,
        side: &str,
        division: Division,
        list: &Option<Arc<[Block]>>,
        size: u32,
    ) -> Result<u64> {
        let list = list.as_deref();
        let listed = list.map_or(0, <[Block]>::len);
        let wanted = if division == Division::Listed { size as usize } else { 0 };
        ensure!(
            listed == wanted && list.is_some() == (wanted > 0),
            InvalidArgument,
            "the {side} needs {wanted} counts, not {listed}"
        );
        let elements = match division {
            Division::Unused => 0,
            Division::Whole => self.count,
            Division::Even => self.count.saturating_mul(size.into()),
            Division::Listed => list.into_iter().flatten().map(Block::end).max().unwrap_or(0),
        };
        let bytes = elements.saturating_mul(self.dtype.size() as u64);
        ensure!(bytes <= MAX_BUFFER_BYTES, LimitReached, "the {side} is larger than 256 TiB");
        Ok(bytes)
    }

    fn check_lists(&self, rank: Rank, input: Division, output: Division) -> Result<()> {
        let own = match (input, output) {
            (Division::Whole, Division::Listed) => self.output_block(rank).count,
            (Division::Listed, Division::Whole) => self.input_block(rank).count,
            _ => self.count,
        };
        let count = self.count;
        ensure!(
            own == count,
            InvalidArgument,
            "{rank} passed {count} elements, but its own count is {own}"
        );
        if let (Kind::ReduceScatterv, Some(list)) = (self.kind, &self.input_blocks) {
            let packed = Block::packed(list.iter().map(|block| block.count));
            ensure!(**list == *packed, InvalidArgument, "reduce-scatterv takes no displacements");
        }
        if self.kind == Kind::Alltoallv && self.in_place {
            let same = self.input_blocks == self.output_blocks;
            ensure!(same, InvalidArgument, "in place, both sides need the same blocks");
        }
        self.output_blocks.as_deref().map_or(Ok(()), check_disjoint)
    }
}

fn check_disjoint(blocks: &[Block]) -> Result<()> {
    let mut used: Vec<_> = blocks.iter().zip(0u32..).filter(|(block, _)| block.count > 0).collect();
    used.sort_unstable_by_key(|(block, _)| block.offset);
    match used.windows(2).find(|pair| pair[0].0.end() > pair[1].0.offset) {
        Some([(_, a), (_, b)]) => {
            Err(error!(InvalidArgument, "the output blocks of ranks {a} and {b} overlap"))
        }
        _ => Ok(()),
    }
}
