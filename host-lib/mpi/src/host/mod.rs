//! The host MPI: finding it, calling it, and standing in front of it.
//!
//! Every argument of the functions that we wrap is an integer or a pointer, and takes one register or
//! stack word. So one signature of [`Word`]s serves every MPI, and only a value's meaning differs.
#![allow(unsafe_code)]

/// Calls the host MPI, with arguments as its standard asks: integers, or `out(..)` for what it fills in.
macro_rules! host {
    ($name:expr $(, $argument:expr)* $(,)?) => {{
        static FUNCTION: std::sync::OnceLock<Option<$crate::host::Word>> = std::sync::OnceLock::new();
        let function = *FUNCTION.get_or_init(|| $crate::host::library::function($name));
        let arguments = [$($argument as $crate::host::Word),*];
        #[allow(unsafe_code, unused_unsafe)]
        // SAFETY: it is MPI's function of that name, and the arguments are the program's own or as the standard asks.
        let code = unsafe { $crate::host::invoke(function, arguments) };
        code
    }};
}

/// Defines an MPI function. `$host` names a closure that passes the call on.
///
/// After it, `name = Type[argument; length]` takes an array that the program has passed. This is where the promise that
/// it is valid is made, so the length must be the one that MPI's standard gives.
///
/// The work is done under the `PMPI_` name, which profilers and Fortran's bindings call. The `MPI_` name
/// first goes to a profiler that is linked behind this layer, if there is one.
///
/// Where the condition after `if` is false, the call is a jump to the host MPI. Programs poll some functions
/// millions of times.
macro_rules! wrap {
    ($name:expr, ($($argument:ident),*) $(if $is_ours:expr)?, |$host:ident $(, $lent:ident = $type:ident[$start:expr; $len:expr])*| $body:expr) => {
        wrap!("MPI_", $name, ($($argument),*) $(if $is_ours)?, |$host $(, $lent = $type[$start; $len])*| $body);
    };
    ($prefix:literal, $name:expr, ($($argument:ident),*) $(if $is_ours:expr)?, |$host:ident $(, $lent:ident = $type:ident[$start:expr; $len:expr])*| $body:expr) => {
        #[allow(unsafe_code, clippy::too_many_arguments)]
        const _: () = {
            use $crate::host::{Code, Word};

            // Not exported, or a profiler's function of the same name would replace it.
            #[inline(never)]
            fn work($($argument: Word),*) -> Code {
                let $host = || host!($name $(, $argument)*);
                $(
                    let (start, len) = ($start, ($len as i32).max(0) as usize);
                    // SAFETY: the program has passed it to MPI, for this many elements.
                    let $lent = unsafe { $crate::host::$type::new(start, len) };
                )*
                $crate::host::errors::contain(|| $body)
            }

            #[inline(always)]
            fn work_or_pass($($argument: Word),*) -> Code {
                if true $(&& $is_ours)? { work($($argument),*) } else { host!($name $(, $argument)*) }
            }

            #[unsafe(export_name = concat!("P", $prefix, $name))]
            extern "C" fn beneath_profilers($($argument: Word),*) -> Code {
                work_or_pass($($argument),*)
            }

            #[unsafe(export_name = concat!($prefix, $name))]
            extern "C" fn above_profilers($($argument: Word),*) -> Code {
                static PROFILER: std::sync::OnceLock<Option<Word>> = std::sync::OnceLock::new();
                match *PROFILER.get_or_init(|| $crate::host::library::profiler(concat!($prefix, $name))) {
                    None => work_or_pass($($argument),*),
                    // SAFETY: it has the same name, and so takes the same arguments.
                    profiler => unsafe { $crate::host::invoke(profiler, [$($argument),*]) },
                }
            }
        };
    };
}

pub mod abi;
pub mod errors;
pub mod held;
mod lent;
pub mod library;
mod lookups;

pub use abi::ABI;
pub use lent::{Array, Handles, Ints, Words};

use std::mem::transmute;
use std::ptr::with_exposed_provenance;

/// An argument. Where it is a C `int`, its upper half is junk.
pub type Word = usize;
pub type Code = i32;
pub const SUCCESS: Code = 0;

/// # Safety
/// As for [`call`].
#[inline(always)]
pub unsafe fn invoke<const N: usize>(function: Option<Word>, arguments: [Word; N]) -> Code {
    // SAFETY: by this function's contract.
    function.map_or_else(|| ABI.other_error, |function| unsafe { call(function, arguments) })
}

/// # Safety
/// It must be the address of a C function that returns an `R`, and the arguments must be as that asks.
#[inline(always)]
pub unsafe fn call<R, const N: usize>(function: Word, arguments: [Word; N]) -> R {
    /// Its arguments fit in registers, so that a last call can be a jump.
    type Narrow<R> = extern "C" fn(Word, Word, Word, Word, Word, Word) -> R;
    type Widest<R> =
        extern "C" fn(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) -> R;

    let mut all = [0; 12];
    all[..N].copy_from_slice(&arguments);
    let [a, b, c, d, e, f, g, h, i, j, k, l] = all;
    let function: *const () = with_exposed_provenance(function);
    // SAFETY: in C's convention the caller clears the stack, so arguments beyond a function's own are ignored.
    unsafe {
        match N {
            ..=6 => transmute::<*const (), Narrow<R>>(function)(a, b, c, d, e, f),
            _ => transmute::<*const (), Widest<R>>(function)(a, b, c, d, e, f, g, h, i, j, k, l),
        }
    }
}

pub fn out<T>(value: &mut T) -> Word {
    std::ptr::from_mut(value).expose_provenance()
}

/// An array of ours, for MPI to read or fill.
pub fn array<T>(values: &mut [T]) -> Word {
    values.as_mut_ptr().expose_provenance()
}

/// This rank, and the size.
pub fn place(communicator: Word) -> (u32, u32) {
    let (mut rank, mut size) = (0, 0);
    host!("Comm_rank", communicator, out(&mut rank));
    host!("Comm_size", communicator, out(&mut size));
    (rank, size)
}

pub fn is_intercommunicator(communicator: Word) -> bool {
    let mut is_inter = 0i32;
    host!("Comm_test_inter", communicator, out(&mut is_inter));
    is_inter != 0
}

/// Gives every rank the bitwise or of all ranks' bytes.
pub fn join_bits(communicator: Word, bytes: &mut [u8]) {
    host!("Allreduce", ABI.in_place, array(bytes), bytes.len(), ABI.byte, ABI.bit_or, communicator);
}
