//! MPI's named types and ops, and which of the agent's reductions each pair of them is.

use super::Reason;
use crate::host::abi::Predefined;
use crate::host::{ABI, Word};
use dpucoll::DataType::{self, *};
use dpucoll::Op;
use foldhash::HashMap;
use std::sync::{LazyLock, OnceLock};

const IS_X86: bool = cfg!(target_arch = "x86_64");
pub const LONG_DOUBLE: DataType = if IS_X86 { F80 } else { F128 };

/// What a named type holds. Its size says how wide, since Fortran's kinds depend on how the MPI was built.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Signed,
    Unsigned,
    /// Fortran's, whose true may be any pattern of bits.
    Logical,
    /// With the format of one that is 16 bytes long.
    Real(DataType),
    Complex(DataType),
    /// A value and an index, for minloc and maxloc.
    Pair(Pair),
}

/// A pair as MPI packs it, and the agent's type for it, which has two halves of one width.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Pair {
    dtype: DataType,
    value_bytes: usize,
    index_bytes: usize,
    has_float_index: bool,
}

const fn pair(dtype: DataType, value_bytes: usize) -> Class {
    Class::Pair(Pair { dtype, value_bytes, index_bytes: 4, has_float_index: false })
}

const fn two_floats(dtype: DataType, bytes: usize) -> Class {
    Class::Pair(Pair { dtype, value_bytes: bytes, index_bytes: bytes, has_float_index: true })
}

#[rustfmt::skip]
const NAMED: [(Class, &[Predefined]); 16] = [
    (Class::Unsigned, &[
        ("unsigned_char", 0x4c00_0102, 0x245), ("byte", 0x4c00_010d, 0x247), ("c_bool", 0x4c00_013f, 0x238),
        ("cxx_bool", 0x4c00_0133, 0x239), ("unsigned_short", 0x4c00_0204, 0x20c), ("unsigned", 0x4c00_0406, 0x20d),
        ("unsigned_long", 0x4c00_0808, 0x20e), ("unsigned_long_long", 0x4c00_0819, 0x20f), ("uint8_t", 0x4c00_013b, 0x241),
        ("uint16_t", 0x4c00_023c, 0x249), ("uint32_t", 0x4c00_043d, 0x251), ("uint64_t", 0x4c00_083e, 0x259)]),
    (Class::Signed, &[
        ("signed_char", 0x4c00_0118, 0x244), ("short", 0x4c00_0203, 0x208), ("int", 0x4c00_0405, 0x209),
        ("long", 0x4c00_0807, 0x20a), ("long_long_int", 0x4c00_0809, 0x20b), ("int8_t", 0x4c00_0137, 0x240),
        ("int16_t", 0x4c00_0238, 0x248), ("int32_t", 0x4c00_0439, 0x250), ("int64_t", 0x4c00_083a, 0x258),
        ("aint", 0x4c00_0843, 0x201), ("offset", 0x4c00_0844, 0x203), ("count", 0x4c00_0845, 0x202),
        ("integer", 0x4c00_041b, 0x219), ("integer1", 0x4c00_012d, 0x2c1), ("integer2", 0x4c00_022f, 0x2c9),
        ("integer4", 0x4c00_0430, 0x2d1), ("integer8", 0x4c00_0831, 0x2d9), ("integer16", 0x4c00_1032, 0x2e1)]),
    // The standard gives it no op, but MPIs do.
    (if IS_X86 { Class::Signed } else { Class::Unsigned }, &[("char", 0x4c00_0101, 0x243)]),
    (Class::Logical, &[
        ("logical", 0x4c00_041d, 0x218), ("logical1", 0x4c00_0147, 0x2c0), ("logical2", 0x4c00_0248, 0x2c8),
        ("logical4", 0x4c00_0449, 0x2d0), ("logical8", 0x4c00_084a, 0x2d8), ("logical16", 0x4c00_104b, 0x2e0)]),
    (Class::Real(F128), &[
        ("float", 0x4c00_040a, 0x210), ("double", 0x4c00_080b, 0x214), ("real", 0x4c00_041c, 0x21a),
        ("dblprec", 0x4c00_081f, 0x21c), ("real2", 0x4c00_0226, 0x2ca), ("real4", 0x4c00_0427, 0x2d2),
        ("real8", 0x4c00_0829, 0x2da), ("real16", 0x4c00_102b, 0x2e2)]),
    (Class::Real(LONG_DOUBLE), &[("long_double", 0x4c00_100c, 0x220)]),
    (Class::Complex(F128), &[
        ("c_float_complex", 0x4c00_0840, 0x212), ("c_complex", 0x4c00_0840, 0x212), ("c_double_complex", 0x4c00_1041, 0x216),
        ("cxx_cplex", 0x4c00_0834, 0x213), ("cxx_dblcplex", 0x4c00_1035, 0x217), ("cplex", 0x4c00_081e, 0x21b),
        ("dblcplex", 0x4c00_1022, 0x21d), ("complex4", 0x4c00_042e, 0x2d3), ("complex8", 0x4c00_0828, 0x2db),
        ("complex16", 0x4c00_102a, 0x2e3), ("complex32", 0x4c00_202c, 0x2eb)]),
    (Class::Complex(LONG_DOUBLE), &[("c_long_double_complex", 0x4c00_2042, 0x224), ("cxx_ldblcplex", 0x4c00_2036, 0x225)]),
    (pair(I32Loc, 2), &[("short_int", 0x8c00_0003, 0x22c)]),
    (pair(I32Loc, 4), &[("2int", 0x4c00_0816, 0x22b), ("2integer", 0x4c00_0820, 0x232)]),
    (pair(I64Loc, 8), &[("long_int", 0x8c00_0002, 0x22a)]),
    (pair(F32Loc, 4), &[("float_int", 0x8c00_0000, 0x228)]),
    (pair(F64Loc, 8), &[("double_int", 0x8c00_0001, 0x229)]),
    (pair(if IS_X86 { F80Loc } else { F128Loc }, 16), &[("longdbl_int", 0x8c00_0004, 0x22d)]),
    (two_floats(F32Loc, 4), &[("2real", 0x4c00_0821, 0x230)]),
    (two_floats(F64Loc, 8), &[("2dblprec", 0x4c00_1023, 0x231)]),
];

/// In the order of MPICH's numbers, with the standard's.
#[rustfmt::skip]
const OPS: [(&str, u32, Op); 12] = [
    ("op_max", 0x23, Op::Max), ("op_min", 0x22, Op::Min), ("op_sum", 0x21, Op::Sum), ("op_prod", 0x24, Op::Product),
    ("op_land", 0x30, Op::LogicalAnd), ("op_band", 0x28, Op::BitAnd), ("op_lor", 0x31, Op::LogicalOr),
    ("op_bor", 0x29, Op::BitOr), ("op_lxor", 0x32, Op::LogicalXor), ("op_bxor", 0x2a, Op::BitXor),
    ("op_minloc", 0x38, Op::MinLoc), ("op_maxloc", 0x39, Op::MaxLoc),
];

/// A predefined type.
pub struct Named {
    class: Class,
    /// MPI is asked at its first use, since it may refuse a type that it was built without.
    pub plain_size: OnceLock<Option<u64>>,
}

#[inline]
pub fn named(datatype: Word) -> Option<&'static Named> {
    static ALL: LazyLock<HashMap<Word, Named>> = LazyLock::new(|| {
        let handles = |(class, names): (Class, &'static [Predefined])| {
            let named = move || Named { class, plain_size: OnceLock::new() };
            names.iter().map(move |name| (ABI.family.predefined(*name), named()))
        };
        NAMED.into_iter().flat_map(handles).collect()
    });
    ALL.get(&ABI.handle(datatype))
}

pub fn class_of(datatype: Word) -> Option<Class> {
    named(datatype).map(|named| named.class)
}

pub fn operator(op: Word) -> Result<Op, Reason> {
    static OPERATORS: LazyLock<HashMap<Word, Op>> = LazyLock::new(|| {
        let handle =
            |((name, standard, op), mpich)| (ABI.family.predefined((name, mpich, standard)), op);
        OPS.into_iter().zip(0x5800_0001..).map(handle).collect()
    });
    OPERATORS.get(&ABI.handle(op)).copied().ok_or(Reason::UserOp)
}

/// What the agent is asked to do.
#[derive(Clone, Copy)]
pub struct Reduction {
    pub dtype: DataType,
    pub op: Op,
    /// Set if each element must be converted for the agent.
    pub pair: Option<Pair>,
}

impl Reduction {
    /// For a collective that only moves data.
    pub const NONE: Self = Self { dtype: U8, op: Op::Sum, pair: None };

    /// `None` where `op` is not defined on a type of this class and size.
    pub fn new(class: Class, bytes: u64, op: Op) -> Option<Self> {
        let of_size = |bytes, all: &[DataType]| {
            all.iter().copied().find(|dtype| dtype.size() as u64 == bytes)
        };
        let (dtype, op) = match (class, op) {
            (Class::Pair(pair), _) => {
                (Some(pair.dtype).filter(|_| pair.packed_bytes() as u64 == bytes)?, op)
            }
            (Class::Logical, Op::LogicalAnd) => (U8, Op::BitAnd),
            (Class::Logical, Op::LogicalOr) => (U8, Op::BitOr),
            (Class::Logical, Op::LogicalXor) => (U8, Op::BitXor),
            (Class::Logical, _) => return None,
            (Class::Signed, Op::BitAnd | Op::BitOr | Op::BitXor) => (U8, op),
            (Class::Signed, _) => (of_size(bytes, &[I8, I16, I32, I64, I128])?, op),
            (Class::Unsigned, _) => (of_size(bytes, &[U8, U16, U32, U64])?, op),
            (Class::Real(widest), _) => (of_size(bytes, &[F16, F32, F64, widest])?, op),
            (Class::Complex(widest), Op::Sum) => {
                (of_size(bytes / 2, &[F16, F32, F64, widest])?, op)
            }
            (Class::Complex(widest), _) => {
                let widest = if widest == F80 { F80Complex } else { F128Complex };
                (of_size(bytes, &[F16Complex, F32Complex, F64Complex, widest])?, op)
            }
        };
        let pair = match class {
            Class::Pair(pair) if pair.has_float_index || pair.packed_bytes() != dtype.size() => {
                Some(pair)
            }
            _ => None,
        };
        dtype.supports(op).then_some(Self { dtype, op, pair })
    }

    /// Whether it has only scalar code, or its elements must be converted, so that the host MPI is faster.
    pub fn is_slow(&self) -> bool {
        self.dtype as u8 >= I128 as u8 || self.pair.is_some()
    }

    /// How many of the agent's elements this much of MPI's data makes.
    pub fn elements(&self, bytes: u64) -> u64 {
        bytes / self.pair.map_or(self.dtype.size(), |pair| pair.packed_bytes()) as u64
    }
}

impl Pair {
    fn packed_bytes(&self) -> usize {
        self.value_bytes + self.index_bytes
    }

    /// Makes a float's bits compare, as an integer, in the float's order. Doing it again undoes it.
    fn reorder(&self, index: &mut [u8]) {
        if let [rest @ .., top @ 0x80..=0xff] = index
            && self.has_float_index
        {
            *top ^= 0x7f;
            rest.iter_mut().for_each(|byte| *byte = !*byte);
        }
    }

    /// Turns packed pairs at the start of `memory` into the agent's, which fill it.
    pub fn widen(&self, memory: &mut [u8]) {
        let (packed, wide) = (self.packed_bytes(), self.dtype.size());
        for place in (0..memory.len() / wide).rev() {
            let mut own = [0; 32];
            own[..packed].copy_from_slice(&memory[place * packed..][..packed]);
            let (value, index) = own[..packed].split_at_mut(self.value_bytes);
            self.reorder(index);
            for (part, half) in
                [value, index].into_iter().zip(memory[place * wide..].chunks_mut(wide / 2))
            {
                half.fill(if part[part.len() - 1] >= 0x80 { 0xff } else { 0 });
                half[..part.len()].copy_from_slice(part);
            }
        }
    }

    pub fn narrow(&self, memory: &mut [u8]) {
        let (packed, wide) = (self.packed_bytes(), self.dtype.size());
        for place in 0..memory.len() / wide {
            let (value, index) = (place * wide, place * wide + wide / 2);
            self.reorder(&mut memory[index..][..self.index_bytes]);
            memory.copy_within(value..value + self.value_bytes, place * packed);
            memory.copy_within(index..index + self.index_bytes, place * packed + self.value_bytes);
        }
    }
}
