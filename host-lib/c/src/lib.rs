//! The C API. `include/dpucoll.h` documents each function, and what its caller must uphold.
//!
//! A handle is a `Box`, and a pointer that may be null is an `Option`, so most need no `unsafe`.
#![allow(unsafe_code, clippy::missing_safety_doc)]
#![deny(clippy::unwrap_used, clippy::expect_used)]

mod args;
mod operations;
mod sessions;
mod status;
mod streams;
mod teams;

use dpucoll::Result;
use dpucoll_common::error::Context;
use dpucoll_common::{ErrorKind, error};
use std::ffi::{CStr, c_char};

fn given<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| error!(InvalidArgument, "{name} is a null pointer"))
}

/// `pointer` must be null or a string.
unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: by this function's contract.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    text.map(CStr::to_str)
        .transpose()
        .or_fail(ErrorKind::InvalidArgument, format_args!("{name} is not UTF-8"))
}

/// `pointer` must be null or point at `len` values.
unsafe fn list<'a, T>(pointer: *const T, len: usize) -> Option<&'a [T]> {
    // SAFETY: by this function's contract.
    (!pointer.is_null()).then(|| unsafe { std::slice::from_raw_parts(pointer, len) })
}
