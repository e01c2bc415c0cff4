//! The arguments on which all ranks must agree, in a form that can be sent and compared.

use crate::auth::Key;
use crate::call::{Block, Call};
use crate::types::{DataType, Kind, Op, Rank, Wire};
use crate::{Result, error};
use bytemuck::{Pod, Zeroable};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    count: u64,
    /// A digest of the list of counts, where every rank has it.
    counts: Key,
    root: Rank,
    kind: u8,
    dtype: u8,
    op: u8,
    /// The `Wire`, above a bit for an alltoall in place.
    modes: u8,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Signature {
    arguments: Arguments,
    /// Whose call this is.
    rank: u64,
}

impl Signature {
    pub fn new(rank: Rank, call: &Call) -> Self {
        Self::with_digest(rank, call, |blocks| {
            let counts: Vec<u64> = blocks.iter().map(|block| block.count).collect();
            Key::default().derive("counts", bytemuck::cast_slice(&counts))
        })
    }

    /// For ranks that trust each other, and so need no strong `digest` of a list's counts.
    #[inline]
    pub fn with_digest(rank: Rank, call: &Call, digest: impl FnOnce(&[Block]) -> Key) -> Self {
        let kind = if call.kind == Kind::Receive { Kind::Send } else { call.kind };
        let mut arguments =
            Arguments { kind: kind as u8, dtype: call.dtype as u8, ..Arguments::zeroed() };
        match call.input_blocks.as_ref().or(call.output_blocks.as_ref()) {
            _ if kind.has_private_counts() => {}
            Some(blocks) => {
                arguments.count =
                    blocks.iter().fold(0, |total, block| block.count.saturating_add(total));
                arguments.counts = digest(blocks);
            }
            None => arguments.count = call.count,
        }
        arguments.root = if kind.has_root() { call.root } else { Rank(0) };
        arguments.op = if kind.reduces() { call.op as u8 } else { 0 };
        let swaps = matches!(kind, Kind::Alltoall | Kind::Alltoallv) && call.in_place;
        arguments.modes = (call.wire as u8) << 1 | u8::from(swaps);
        Self { arguments, rank: rank.0.into() }
    }

    /// The words that are the same in calls that agree.
    #[inline]
    pub fn common_words(&self) -> [u64; 4] {
        bytemuck::cast(self.arguments)
    }

    /// Splits a signature off the front of a frame's body.
    pub fn parse(body: &[u8]) -> Result<(Self, &[u8])> {
        let (head, rest) = body
            .split_at_checked(size_of::<Self>())
            .ok_or_else(|| error!(Protocol, "a signature is cut short"))?;
        Ok((bytemuck::pod_read_unaligned(head), rest))
    }

    /// The call as a helper takes part in it: a barrier, unless the data passes through it.
    pub fn call_at_helper(&self, size: u32) -> Result<Call> {
        let Arguments { count, root, kind, dtype, op, modes, .. } = self.arguments;
        let wire = Wire::from_repr(modes >> 1).unwrap_or_default();
        let call = match (Kind::from_repr(kind), DataType::from_repr(dtype), Op::from_repr(op)) {
            (
                Some(kind @ (Kind::Allreduce | Kind::Reduce | Kind::Broadcast)),
                Some(dtype),
                Some(op),
            ) => Call { op, root, wire, ..Call::new(kind, dtype, count) },
            (Some(_), Some(_), Some(_)) => Call::new(Kind::Barrier, DataType::U8, 0),
            _ => {
                return Err(error!(
                    Protocol,
                    "the aggregator does not know this operation; upgrade it"
                ));
            }
        };
        call.check(Rank(0), size).map(|_| call)
    }

    pub fn compare(&self, other: &Self) -> Result<()> {
        if self.arguments == other.arguments {
            return Ok(());
        }
        let [first, second] = if self.rank < other.rank { [self, other] } else { [other, self] };
        let only_lists_differ =
            Arguments { counts: other.arguments.counts, ..self.arguments } == other.arguments;
        let detail = if only_lists_differ { ", divided differently among the ranks" } else { "" };
        Err(error!(Mismatch, "{second}, {first}{detail}").blaming(second.rank as u32))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Arguments { count, root, kind, dtype, op, modes, .. } = self.arguments;
        write!(f, "rank {} passed ", self.rank)?;
        let (Some(kind), Some(dtype), Some(op)) =
            (Kind::from_repr(kind), DataType::from_repr(dtype), Op::from_repr(op))
        else {
            return f.write_str("arguments that this agent does not know");
        };
        match kind {
            Kind::Barrier => f.write_str("barrier")?,
            Kind::Send => write!(f, "{count} {dtype}")?,
            _ if kind.has_private_counts() => write!(f, "{kind} of {dtype}")?,
            _ => write!(f, "{kind} of {count} {dtype}")?,
        }
        if kind.reduces() {
            write!(f, " with {op}")?;
        }
        if kind.has_root() {
            write!(f, " rooted at {root}")?;
        }
        if let Some(wire) = Wire::from_repr(modes >> 1).filter(|wire| *wire != Wire::Exact) {
            write!(f, " as {wire}")?;
        }
        f.write_str(if modes & 1 == 0 { "" } else { " in place" })
    }
}
