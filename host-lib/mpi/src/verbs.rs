//! Loads libibverbs at its first use. A preloaded library that was linked to it would load the system's
//! before the program starts, and break an MPI that brings its own.
#![allow(unsafe_code)]

use crate::host::library::symbol;
use crate::host::{Word, call};
use std::sync::LazyLock;

fn find(name: &str) -> Option<Word> {
    // SAFETY: this is the library that the bindings describe.
    let library = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW) };
    symbol(library, name).filter(|_| !library.is_null())
}

// Without the library, the first calls return null, which means that there is no device.
macro_rules! functions {
    ($($name:ident)*) => {$(
        #[unsafe(export_name = concat!("__wrap_", stringify!($name)))]
        extern "C" fn $name(a: Word, b: Word, c: Word, d: Word, e: Word) -> Word {
            static FUNCTION: LazyLock<Option<Word>> = LazyLock::new(|| find(stringify!($name)));
// SAFETY: it is the function that the caller meant, and none takes more arguments.
FUNCTION.map_or(0, |function| unsafe { call(function, [a, b, c, d, e]) })
        }
    )*};
}
include!("verbs_functions.rs");
