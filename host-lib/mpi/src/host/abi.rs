//! The host MPI's binary interface: Open MPI's, whose handles are addresses; MPICH's, whose handles are
//! `int`s; or MPI 5's standard one, whose predefined handles are small numbers.

use super::library::{self, symbol};
use super::{Code, SUCCESS, Word, call, out};
use std::sync::LazyLock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    OpenMpi,
    Mpich,
    Standard,
    Unknown,
}

/// A predefined handle: Open MPI's name for it, MPICH's number and the standard's.
pub type Predefined = (&'static str, u32, u32);

/// How a datatype was made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Combiner {
    Named,
    Dup,
    Contiguous,
    Vector,
    Hvector,
    Indexed,
    Hindexed,
    IndexedBlock,
    HindexedBlock,
    Struct,
    Subarray,
    Darray,
    F90Real,
    F90Complex,
    F90Integer,
    Resized,
    ValueIndex,
}

/// In the standard's order, from 101, with MPICH's numbers. Open MPI's are one less.
const COMBINERS: [(Combiner, i32); 17] = {
    use Combiner::*;
    [
        (Named, 1),
        (Dup, 2),
        (Contiguous, 3),
        (Vector, 4),
        (Hvector, 6),
        (Indexed, 7),
        (Hindexed, 9),
        (IndexedBlock, 10),
        (HindexedBlock, 19),
        (Struct, 12),
        (Subarray, 13),
        (Darray, 14),
        (F90Real, 15),
        (F90Complex, 16),
        (F90Integer, 17),
        (Resized, 18),
        (ValueIndex, 20),
    ]
};

pub struct Abi {
    pub family: Family,
    pub world: Word,
    pub own: Word,
    pub no_communicator: Word,
    pub no_datatype: Word,
    pub no_info: Word,
    pub no_op: Word,
    /// The ops that only one-sided calls may use.
    pub one_sided_ops: [Word; 2],
    pub byte: Word,
    pub int64: Word,
    pub bit_or: Word,
    pub max: Word,
    pub errors_return: Word,
    pub in_place: Word,
    pub no_status: Word,
    /// A status's length and the place of its error, in `int`s.
    pub status_layout: (usize, usize),
    /// `MPI_ROOT`
    pub root: i32,
    /// `MPI_CART`, `MPI_GRAPH` and `MPI_DIST_GRAPH`.
    pub topologies: [i32; 3],
    pub other_error: Code,
    pub error_in_status: Code,
}

pub static ABI: LazyLock<Abi> = LazyLock::new(|| {
    let family = Family::of_host();
    let (in_place, no_status, status_layout, root, topologies, other_error, error_in_status) =
        match family {
            Family::OpenMpi => (1, 0, (6, 2), -4, [1, 2, 3], 16, 18),
            Family::Standard => (1, 0, (8, 2), -4, [211, 212, 213], 16, 19),
            Family::Mpich | Family::Unknown => (Word::MAX, 1, (5, 4), -3, [2, 1, 3], 15, 17),
        };
    Abi {
        family,
        world: family.predefined(("comm_world", 0x4400_0000, 0x101)),
        own: family.predefined(("comm_self", 0x4400_0001, 0x102)),
        no_communicator: family.predefined(("comm_null", 0x0400_0000, 0x100)),
        no_datatype: family.predefined(("datatype_null", 0x0c00_0000, 0x200)),
        no_info: family.predefined(("info_null", 0x1c00_0000, 0x130)),
        no_op: family.predefined(("op_null", 0x1800_0000, 0x20)),
        one_sided_ops: [("op_replace", 0x5800_000d, 0x3c), ("op_no_op", 0x5800_000e, 0x3d)]
            .map(|op| family.predefined(op)),
        byte: family.predefined(("byte", 0x4c00_010d, 0x247)),
        int64: family.predefined(("int64_t", 0x4c00_083a, 0x258)),
        bit_or: family.predefined(("op_bor", 0x5800_0008, 0x29)),
        max: family.predefined(("op_max", 0x5800_0001, 0x23)),
        errors_return: family.predefined(("errors_return", 0x5400_0001, 0x143)),
        in_place,
        no_status,
        status_layout,
        root,
        topologies,
        other_error,
        error_in_status,
    }
});

impl Family {
    fn of_host() -> Self {
        let has = |mark| library::host().and_then(|library| symbol(library, mark)).is_some();
        let (mut major, mut minor) = (-1i32, -1i32);
        let asked = library::function("Abi_get_version")
            // SAFETY: it fills in two `int`s.
            .map(|function| unsafe {
                call::<Code, 2>(function, [out(&mut major), out(&mut minor)])
            });
        match () {
            () if asked == Some(SUCCESS) && major == 1 => Self::Standard,
            () if has("ompi_mpi_comm_world") => Self::OpenMpi,
            () if has("MPIR_Dup_fn") => Self::Mpich,
            () => Self::Unknown,
        }
    }

    /// Zero if this MPI lacks it. A program may hold its own copy of Open MPI's object, which is then the
    /// one that counts.
    pub fn predefined(self, (name, mpich, standard): Predefined) -> Word {
        match self {
            Self::OpenMpi => {
                let name = format!("ompi_mpi_{name}");
                symbol(libc::RTLD_DEFAULT, &name)
                    .or_else(|| symbol(library::host()?, &name))
                    .unwrap_or(0)
            }
            Self::Standard => standard as Word,
            Self::Mpich | Self::Unknown => mpich as Word,
        }
    }
}

impl Abi {
    #[inline(always)]
    pub(super) fn has_wide_handles(&self) -> bool {
        matches!(self.family, Family::OpenMpi | Family::Standard)
    }

    /// A handle that can be compared.
    pub fn handle(&self, argument: Word) -> Word {
        if self.has_wide_handles() { argument } else { argument as u32 as Word }
    }

    /// An array of handles, as MPI takes it.
    pub fn handles(&self, handles: &[Word]) -> Vec<u8> {
        let width = if self.has_wide_handles() { 8 } else { 4 };
        handles.iter().flat_map(|handle| handle.to_le_bytes().into_iter().take(width)).collect()
    }

    pub fn combiner(&self, number: i32) -> Option<Combiner> {
        let own = |(index, mpich): (i32, i32)| match self.family {
            Family::Standard => 101 + index,
            Family::OpenMpi => mpich - 1,
            Family::Mpich | Family::Unknown => mpich,
        };
        COMBINERS
            .into_iter()
            .zip(0..)
            .find(|((_, mpich), index)| own((*index, *mpich)) == number)
            .map(|found| found.0.0)
    }
}
