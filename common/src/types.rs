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
    /// torch's `float8_e4m3fn`. It has no infinity, so a result beyond ±448 is ±448.
    E4m3 = 16,
    /// torch's `float8_e5m2`.
    E5m2 = 17,
    // The rest are for the MPI layer.
    #[doc(hidden)]
    I128 = 128,
    /// x87's `long double`, in 16 bytes.
    #[doc(hidden)]
    F80 = 129,
    #[doc(hidden)]
    F128 = 130,
    /// With a 128-bit index.
    #[doc(hidden)]
    F80Loc = 131,
    #[doc(hidden)]
    F128Loc = 132,
    /// Only for products. A sum is that of the parts.
    #[doc(hidden)]
    F16Complex = 133,
    #[doc(hidden)]
    F32Complex = 134,
    #[doc(hidden)]
    F64Complex = 135,
    #[doc(hidden)]
    F80Complex = 136,
    #[doc(hidden)]
    F128Complex = 137,
}

impl DataType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::E4m3 | Self::E5m2 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 | Self::F16Complex => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::F32Loc | Self::I32Loc | Self::F32Complex => 8,
            Self::F64Loc
            | Self::I64Loc
            | Self::F64Complex
            | Self::I128
            | Self::F80
            | Self::F128 => 16,
            Self::F80Loc | Self::F128Loc | Self::F80Complex | Self::F128Complex => 32,
        }
    }

    /// Whether `op` is defined on this type.
    pub fn supports(self, op: Op) -> bool {
        use DataType::*;
        let is_arithmetic = matches!(op, Op::Sum | Op::Product | Op::Min | Op::Max);
        let locates = matches!(op, Op::MinLoc | Op::MaxLoc);
        match self {
            F32Loc | I32Loc | F64Loc | I64Loc | F80Loc | F128Loc => locates,
            F16Complex | F32Complex | F64Complex | F80Complex | F128Complex => op == Op::Product,
            E4m3 | E5m2 | F16 | Bf16 | F32 | F64 => is_arithmetic || op == Op::Average,
            I128 | F80 | F128 => is_arithmetic,
            U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64 => !locates,
        }
    }

    /// The types that the APIs and `dpucoll perf` offer.
    #[doc(hidden)]
    pub fn documented() -> impl Iterator<Item = Self> + Clone {
        Self::VARIANTS.iter().copied().filter(|dtype| (*dtype as u8) < Self::I128 as u8)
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

/// How a sum or an average of `f32` travels between nodes. It is still added up in `f32`, and every rank still
/// gets the same bits. `docs/api.md` has the error bounds.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Display, EnumString, FromRepr, VariantArray,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[repr(u8)]
#[non_exhaustive]
pub enum Wire {
    /// As it is.
    #[default]
    Exact = 0,
    /// In half the bytes.
    Bf16 = 1,
    /// In 8-bit floats, with a scale for every 32.
    Fp8 = 2,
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
    Scan = 16,
    Exscan = 17,
}

#[doc(hidden)]
impl Kind {
    pub fn reduces(self) -> bool {
        use Kind::*;
        matches!(self, Allreduce | Reduce | ReduceScatter | ReduceScatterv) || self.scans()
    }

    pub fn scans(self) -> bool {
        matches!(self, Self::Scan | Self::Exscan)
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

/// "rank 3", "ranks 3, 5", or the first few and how many more.
pub fn name_ranks(ranks: impl IntoIterator<Item = Rank>) -> String {
    const SHOWN: usize = 16;
    let ranks: Vec<_> = ranks.into_iter().collect();
    let shown: Vec<_> = ranks.iter().take(SHOWN).map(|rank| rank.0.to_string()).collect();
    match ranks.len() {
        1 => format!("rank {}", shown[0]),
        ..=SHOWN => format!("ranks {}", shown.join(", ")),
        all => format!("ranks {} and {} more", shown.join(", "), all - SHOWN),
    }
}
