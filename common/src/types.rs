//! Element types, reduction operators and the kinds of collective.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use std::fmt;
use strum::{Display, EnumString, FromRepr, IntoStaticStr, VariantArray};

/// A member's position in its team.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Pod,
    Zeroable,
    Serialize,
    Deserialize,
)]
#[repr(transparent)]
pub struct Rank(pub u32);

impl Rank {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.0)
    }
}

/// The type of a buffer's elements. The numbers are the C API's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr, VariantArray)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum DataType {
    U8 = 0,
    I8 = 1,
    U16 = 2,
    I16 = 3,
    U32 = 4,
    I32 = 5,
    U64 = 6,
    I64 = 7,
    F16 = 8,
    Bf16 = 9,
    F32 = 10,
    F64 = 11,
    /// An `f32` value and an `i32` index, for minloc and maxloc.
    F32Loc = 12,
    /// An `i32` value and an `i32` index.
    I32Loc = 13,
    /// An `f64` value and an `i64` index.
    F64Loc = 14,
    /// An `i64` value and an `i64` index.
    I64Loc = 15,
}

impl DataType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::F32Loc | Self::I32Loc => 8,
            Self::F64Loc | Self::I64Loc => 16,
        }
    }

    /// Whether `op` is defined on this type.
    pub fn supports(self, op: Op) -> bool {
        let located = matches!(self, Self::F32Loc | Self::I32Loc | Self::F64Loc | Self::I64Loc);
        let float = matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64);
        match op {
            Op::MinLoc | Op::MaxLoc => located,
            Op::Sum | Op::Product | Op::Min | Op::Max | Op::Average => !located,
            _ => !located && !float,
        }
    }
}

/// How a reduction combines elements. The numbers are the C API's.
///
/// Every rank gets the same bits, and so does every rerun on the same layout. A NaN result is
/// always the positive quiet NaN with no payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr, VariantArray)]
#[repr(u8)]
#[non_exhaustive]
pub enum Op {
    /// Integers wrap around.
    #[strum(to_string = "sum")]
    Sum = 0,
    /// Integers wrap around.
    #[strum(to_string = "prod", serialize = "product")]
    Product = 1,
    /// NaN if any operand is NaN; −0 is less than +0.
    #[strum(to_string = "min")]
    Min = 2,
    /// NaN if any operand is NaN; +0 is greater than −0.
    #[strum(to_string = "max")]
    Max = 3,
    /// Floats are divided by the team's size first. Integers give the exact mean, rounded towards
    /// zero. Neither overflows.
    #[strum(to_string = "avg", serialize = "average")]
    Average = 4,
    /// 1 if no operand is zero, else 0.
    #[strum(to_string = "land")]
    LogicalAnd = 5,
    /// 1 if any operand is not zero, else 0.
    #[strum(to_string = "lor")]
    LogicalOr = 6,
    /// 1 if an odd number of operands are not zero, else 0.
    #[strum(to_string = "lxor")]
    LogicalXor = 7,
    #[strum(to_string = "band")]
    BitAnd = 8,
    #[strum(to_string = "bor")]
    BitOr = 9,
    #[strum(to_string = "bxor")]
    BitXor = 10,
    /// The least value, as `Min` finds it, with the lowest index that it came with.
    #[strum(to_string = "minloc")]
    MinLoc = 11,
    /// The greatest value, as `Max` finds it, with the lowest index that it came with.
    #[strum(to_string = "maxloc")]
    MaxLoc = 12,
}

/// Which collective a call is. The numbers are the C API's.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    FromRepr,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[repr(u8)]
#[non_exhaustive]
pub enum Kind {
    Allreduce = 0,
    Allgather = 1,
    Allgatherv = 2,
    Alltoall = 3,
    Alltoallv = 4,
    Barrier = 5,
    Broadcast = 6,
    Gather = 7,
    Gatherv = 8,
    Reduce = 9,
    ReduceScatter = 10,
    ReduceScatterv = 11,
    Scatter = 12,
    Scatterv = 13,
    Send = 14,
    Receive = 15,
}

#[doc(hidden)]
impl Kind {
    pub fn reduces(self) -> bool {
        matches!(self, Self::Allreduce | Self::Reduce | Self::ReduceScatter | Self::ReduceScatterv)
    }

    pub fn has_root(self) -> bool {
        use Kind::*;
        matches!(self, Broadcast | Gather | Gatherv | Reduce | Scatter | Scatterv)
    }

    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }

    /// Whether only a block's sender and receiver know its count, so that no choice may use it.
    pub fn has_private_counts(self) -> bool {
        matches!(self, Self::Gatherv | Self::Scatterv | Self::Alltoallv)
    }
}
