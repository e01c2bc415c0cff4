//! What an MPI datatype is made of, and which of the agent's reductions an op on it is.

use crate::abi::{ABI, SUCCESS, Word, out};
use crate::policy::Reason;
use dpucoll::DataType::{self, *};
use dpucoll::Op;
use foldhash::HashMap;
use std::sync::LazyLock;

/// A named type, in the agent's terms.
#[derive(Clone, Copy)]
pub enum Element {
    Plain(DataType),
    /// A pair of these. Only its sum is the agent's.
    Complex(DataType),
    /// A 64-bit value and a 32-bit index, which the agent needs as 64 bits.
    ShortIndex(DataType),
}

/// Open MPI's name and MPICH's number for each.
#[rustfmt::skip]
const NAMED: [(Element, &[(&str, u32)]); 16] = [
    (Element::Plain(U8), &[("unsigned_char", 0x4c00_0102), ("byte", 0x4c00_010d), ("uint8_t", 0x4c00_013b), ("c_bool", 0x4c00_013f), ("cxx_bool", 0x4c00_0133)]),
    (Element::Plain(I8), &[("signed_char", 0x4c00_0118), ("int8_t", 0x4c00_0137), ("integer1", 0x4c00_012d)]),
    (Element::Plain(U16), &[("unsigned_short", 0x4c00_0204), ("uint16_t", 0x4c00_023c)]),
    (Element::Plain(I16), &[("short", 0x4c00_0203), ("int16_t", 0x4c00_0238), ("integer2", 0x4c00_022f)]),
    (Element::Plain(U32), &[("unsigned", 0x4c00_0406), ("uint32_t", 0x4c00_043d)]),
    (Element::Plain(I32), &[("int", 0x4c00_0405), ("int32_t", 0x4c00_0439), ("integer", 0x4c00_041b), ("integer4", 0x4c00_0430)]),
    (Element::Plain(U64), &[("unsigned_long", 0x4c00_0808), ("unsigned_long_long", 0x4c00_0819), ("uint64_t", 0x4c00_083e)]),
    (Element::Plain(I64), &[("long", 0x4c00_0807), ("long_long_int", 0x4c00_0809), ("int64_t", 0x4c00_083a), ("integer8", 0x4c00_0831),
                            ("aint", 0x4c00_0843), ("offset", 0x4c00_0844), ("count", 0x4c00_0845)]),
    (Element::Plain(F32), &[("float", 0x4c00_040a), ("real", 0x4c00_041c), ("real4", 0x4c00_0427)]),
    (Element::Plain(F64), &[("double", 0x4c00_080b), ("dblprec", 0x4c00_081f), ("real8", 0x4c00_0829)]),
    (Element::Plain(F32Loc), &[("float_int", 0x8c00_0000)]),
    (Element::Plain(I32Loc), &[("2int", 0x4c00_0816), ("2integer", 0x4c00_0820)]),
    (Element::ShortIndex(F64Loc), &[("double_int", 0x8c00_0001)]),
    (Element::ShortIndex(I64Loc), &[("long_int", 0x8c00_0002)]),
    (Element::Complex(F32), &[("c_float_complex", 0x4c00_0840), ("c_complex", 0x4c00_0840), ("cxx_cplex", 0x4c00_0834),
                              ("cplex", 0x4c00_081e), ("complex8", 0x4c00_0828)]),
    (Element::Complex(F64), &[("c_double_complex", 0x4c00_1041), ("cxx_dblcplex", 0x4c00_1035), ("dblcplex", 0x4c00_1022), ("complex16", 0x4c00_102a)]),
];

/// In the order of MPICH's numbers.
#[rustfmt::skip]
const OPS: [(&str, Op); 12] = [
    ("max", Op::Max), ("min", Op::Min), ("sum", Op::Sum), ("prod", Op::Product),
    ("land", Op::LogicalAnd), ("band", Op::BitAnd), ("lor", Op::LogicalOr), ("bor", Op::BitOr),
    ("lxor", Op::LogicalXor), ("bxor", Op::BitXor), ("minloc", Op::MinLoc), ("maxloc", Op::MaxLoc),
];

impl Element {
    /// Bytes in the agent's element and in MPI's.
    fn sizes(self) -> (DataType, u64) {
        match self {
            Self::Plain(dtype) => (dtype, dtype.size() as u64),
            Self::Complex(dtype) => (dtype, 2 * dtype.size() as u64),
            Self::ShortIndex(dtype) => (dtype, 12),
        }
    }

    pub fn dtype(self) -> DataType {
        self.sizes().0
    }
}

static ELEMENTS: LazyLock<HashMap<Word, Element>> = LazyLock::new(|| {
    let handles = |(element, names): (Element, &'static [(&str, u32)])| {
        names.iter().map(move |(name, number)| (ABI.family.predefined(name, *number), element))
    };
    NAMED.into_iter().flat_map(handles).collect()
});

static OPERATORS: LazyLock<HashMap<Word, Op>> = LazyLock::new(|| {
    OPS.into_iter()
        .zip(0x5800_0001..)
        .map(|((name, op), number)| (ABI.family.predefined(&format!("op_{name}"), number), op))
        .collect()
});

/// Bytes of data in one.
pub fn size(datatype: Word) -> Result<u64, Reason> {
    let mut size = -1i64;
    if ![0, ABI.no_datatype].contains(&ABI.handle(datatype)) {
        host!("Type_size_x", datatype, out(&mut size));
    }
    size.try_into().map_err(|_| Reason::Invalid)
}

/// Bytes from one to the next.
pub fn extent(datatype: Word) -> i64 {
    let (mut start, mut extent) = (0i64, 0i64);
    host!("Type_get_extent_x", datatype, out(&mut start), out(&mut extent));
    extent
}

pub struct Anatomy {
    /// Any number of them is one run of bytes, in order.
    pub is_dense: bool,
    /// The one named type that it is made of.
    leaf: Option<Word>,
}

/// The combiner, and the types that it was applied to. The caller frees those that are not named.
fn contents(datatype: Word, wants_parts: bool) -> (i32, Vec<Word>) {
    let (mut counts, mut combiner) = ([0usize; 4], ABI.named);
    let [ints, addresses, large, types] = counts.each_mut().map(out);
    // Where there are large counts, only the calls for them accept every type.
    let has_large_counts =
        host!("Type_get_envelope_c", datatype, ints, addresses, large, types, out(&mut combiner))
            == SUCCESS;
    if !has_large_counts {
        host!("Type_get_envelope", datatype, ints, addresses, types, out(&mut combiner));
    }
    if combiner == ABI.named || !wants_parts {
        return (combiner, Vec::new());
    }
    let mut arrays = counts.map(|count| vec![0usize; count + 1]);
    let [ints, addresses, large, types] =
        arrays.each_mut().map(|array| array.as_mut_ptr().expose_provenance());
    match has_large_counts {
        true => host!(
            "Type_get_contents_c",
            datatype,
            counts[0],
            counts[1],
            counts[2],
            counts[3],
            ints,
            addresses,
            large,
            types
        ),
        false => host!(
            "Type_get_contents",
            datatype,
            counts[0],
            counts[1],
            counts[3],
            ints,
            addresses,
            types
        ),
    };
    (combiner, (0..counts[3]).map(|index| ABI.handle_at(types, index)).collect())
}

pub fn dissect(datatype: Word) -> Anatomy {
    let datatype = ABI.handle(datatype);
    if let Some(element) = ELEMENTS.get(&datatype) {
        return Anatomy {
            is_dense: !matches!(element, Element::ShortIndex(_)),
            leaf: Some(datatype),
        };
    }
    let (combiner, parts) = contents(datatype, true);
    let dissect_and_free = |mut part: Word| {
        let anatomy = dissect(part);
        if contents(part, false).0 != ABI.named {
            host!("Type_free", out(&mut part));
        }
        anatomy
    };
    let parts: Vec<_> = parts.into_iter().map(dissect_and_free).collect();
    Anatomy {
        is_dense: combiner <= ABI.named + 2
            && parts.iter().all(|part| part.is_dense)
            && size(datatype) == Ok(extent(datatype) as u64),
        leaf: parts.iter().map(|part| part.leaf).reduce(|a, b| a.filter(|_| a == b)).flatten(),
    }
}

pub fn reduction(datatype: Word, op: Word) -> Result<(Element, Op), Reason> {
    let op = *OPERATORS.get(&ABI.handle(op)).ok_or(Reason::UserOp)?;
    let leaf = dissect(datatype).leaf.ok_or(Reason::Datatype)?;
    // Fortran's default kinds depend on how the MPI was built.
    let element = ELEMENTS.get(&leaf).filter(|element| size(leaf) == Ok(element.sizes().1));
    let is_defined = |element: &&Element| {
        element.dtype().supports(op) && (op == Op::Sum || !matches!(element, Element::Complex(_)))
    };
    Ok((*element.filter(is_defined).ok_or(Reason::Datatype)?, op))
}
