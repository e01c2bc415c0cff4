//! The host MPI's binary interface: Open MPI's, whose handles are pointers, or MPICH's, whose handles
//! are integers.
//!
//! Every argument of the functions that we wrap is an integer or a pointer, and takes one register or
//! stack word. So one signature of [`Word`]s serves both, and only a value's meaning differs.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::{LazyLock, OnceLock};

/// An argument. Where it is a C `int`, its upper half is junk.
pub type Word = usize;
pub type Code = i32;
pub const SUCCESS: Code = 0;

const LIBRARIES: [&CStr; 4] =
    [c"libmpi.so.40", c"libmpich.so.12", c"libmpi.so.12", c"libmpi_cray.so.12"];

/// Python loads its MPI late and privately, where only its name finds it.
fn library() -> *mut libc::c_void {
    static FOUND: OnceLock<usize> = OnceLock::new();
    // SAFETY: this loads nothing.
    let loaded =
        |name: &&CStr| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    let find = || {
        LIBRARIES.iter().map(loaded).find(|library| !library.is_null()).unwrap_or(libc::RTLD_NEXT)
    };
    with_exposed_provenance_mut(*FOUND.get_or_init(|| find().expose_provenance()))
}

pub fn symbol(scope: *mut libc::c_void, name: &str) -> Option<Word> {
    let name = CString::new(name).ok()?;
    // SAFETY: the scope is a loaded library or one of the linker's own.
    Some(unsafe { libc::dlsym(scope, name.as_ptr()) }.expose_provenance())
        .filter(|address| *address != 0)
}

/// The host MPI's own function. Open MPI 4 has persistent collectives only as an extension.
pub fn function(name: &str) -> Option<Word> {
    ["PMPI_", "PMPIX_"].iter().find_map(|prefix| symbol(library(), &format!("{prefix}{name}")))
}

/// Calls the host MPI. Arguments are integers, or `out(..)` for what it fills in.
macro_rules! host {
    ($name:expr $(, $argument:expr)* $(,)?) => {{
        static FUNCTION: std::sync::OnceLock<Option<$crate::abi::Word>> = std::sync::OnceLock::new();
        $crate::abi::invoke(*FUNCTION.get_or_init(|| $crate::abi::function($name)), [$($argument as $crate::abi::Word),*])
    }};
}

#[inline(always)]
pub fn invoke<const N: usize>(function: Option<Word>, arguments: [Word; N]) -> Code {
    function.map_or_else(|| ABI.other_error, |function| call(function, arguments) as Code)
}

#[inline(always)]
pub fn call<const N: usize>(function: Word, arguments: [Word; N]) -> Word {
    type Widest =
        extern "C" fn(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) -> Word;

    let mut all = [0; 11];
    all[..N].copy_from_slice(&arguments);
    let [a, b, c, d, e, f, g, h, i, j, k] = all;
    // SAFETY: in C's convention the caller clears the stack, so arguments beyond a function's own are ignored.
    let function =
        unsafe { std::mem::transmute::<*const (), Widest>(with_exposed_provenance(function)) };
    function(a, b, c, d, e, f, g, h, i, j, k)
}

/// Defines an MPI function, under its `PMPI_` name too because Fortran's bindings call that.
/// `$host` names a closure that passes the call on.
macro_rules! wrap {
    ($name:expr, ($($argument:ident),*), |$host:ident| $body:expr) => {
        wrap!(["MPI_", "PMPI_"], $name, ($($argument),*), |$host| $body);
    };
    ([$first:literal, $second:literal], $name:expr, ($($argument:ident),*), |$host:ident| $body:expr) => {
        #[allow(unsafe_code, clippy::too_many_arguments)]
        const _: () = {
            #[unsafe(export_name = concat!($first, $name))]
            extern "C" fn wrapper($($argument: $crate::abi::Word),*) -> $crate::abi::Code {
                let $host = || host!($name $(, $argument)*);
                $crate::errors::contain(|| $body)
            }

            #[unsafe(export_name = concat!($second, $name))]
            extern "C" fn alias($($argument: $crate::abi::Word),*) -> $crate::abi::Code {
                wrapper($($argument),*)
            }
        };
    };
}

pub fn out<T>(value: &mut T) -> Word {
    std::ptr::from_mut(value).expose_provenance()
}

/// Element `index` of an array of the program's.
pub fn load<T: Copy>(array: Word, index: usize) -> T {
    // SAFETY: the program passed the array to MPI, for at least this many elements.
    unsafe { with_exposed_provenance::<T>(array).add(index).read_unaligned() }
}

pub fn store<T: Copy>(array: Word, index: usize, value: T) {
    // SAFETY: as in `load`, for an array that MPI may write.
    unsafe { with_exposed_provenance_mut::<T>(array).add(index).write_unaligned(value) }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    OpenMpi,
    Mpich,
    Unknown,
}

pub struct Abi {
    pub family: Family,
    pub world: Word,
    pub own: Word,
    pub no_communicator: Word,
    pub no_datatype: Word,
    pub no_info: Word,
    pub byte: Word,
    pub in_place: Word,
    pub no_status: Word,
    /// A status's length and the place of its error, in `int`s.
    pub status_layout: (usize, usize),
    /// The combiner of a named type. Those of a duplicate and a contiguous one come next.
    pub named: i32,
    pub other_error: Code,
    pub error_in_status: Code,
}

pub static ABI: LazyLock<Abi> = LazyLock::new(|| {
    let families = [("ompi_mpi_comm_world", Family::OpenMpi), ("MPIR_Dup_fn", Family::Mpich)];
    let family = families
        .iter()
        .find(|(mark, _)| symbol(library(), mark).is_some())
        .map_or(Family::Unknown, |found| found.1);
    let (in_place, no_status, status_layout, named, other_error) = match family {
        Family::OpenMpi => (1, 0, (6, 2), 0, 16),
        _ => (Word::MAX, 1, (5, 4), 1, 15),
    };
    Abi {
        family,
        world: family.predefined("comm_world", 0x4400_0000),
        own: family.predefined("comm_self", 0x4400_0001),
        no_communicator: family.predefined("comm_null", 0x0400_0000),
        no_datatype: family.predefined("datatype_null", 0x0c00_0000),
        no_info: family.predefined("info_null", 0x1c00_0000),
        byte: family.predefined("byte", 0x4c00_010d),
        in_place,
        no_status,
        status_layout,
        named,
        other_error,
        error_in_status: other_error + 2,
    }
});

impl Family {
    /// A predefined handle, from Open MPI's name for it and MPICH's number. A program may hold its own
    /// copy of Open MPI's object, which is then the one that counts.
    pub fn predefined(self, name: &str, number: u32) -> Word {
        let name = format!("ompi_mpi_{name}");
        match self {
            Self::OpenMpi => {
                symbol(libc::RTLD_DEFAULT, &name).or_else(|| symbol(library(), &name)).unwrap_or(0)
            }
            _ => number as Word,
        }
    }
}

impl Abi {
    /// A handle that can be compared.
    pub fn handle(&self, argument: Word) -> Word {
        if self.family == Family::OpenMpi { argument } else { argument as u32 as Word }
    }

    pub fn handle_at(&self, array: Word, index: usize) -> Word {
        if self.family == Family::OpenMpi {
            load(array, index)
        } else {
            load::<u32>(array, index) as Word
        }
    }
}
