//! From Rust's errors and panics to status codes.

use dpucoll::{ErrorKind, Result};
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub type Status = i32;
/// Where a call puts the handle that it makes.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<Option<Box<T>>>>;

thread_local!(static LAST_ERROR: RefCell<(CString, Option<u32>)> = RefCell::default());

pub fn status(call: impl FnOnce() -> Result<()>) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err(ErrorKind::System.because("dpucoll has a bug")));
    let Err(error) = outcome else { return 0 };
    let text = CString::new(error.to_string().replace('\0', "")).unwrap_or_default();
    let _ = LAST_ERROR.try_with(|last| last.replace((text, error.rank())));
    error.kind() as Status
}

/// Stores the new handle, or null.
pub fn maybe_make<T>(out: Out<'_, T>, call: impl FnOnce() -> Result<Option<T>>) -> Status {
    status(|| {
        let out = crate::given(out, "the place for the result")?.write(None);
        *out = call()?.map(Box::new);
        Ok(())
    })
}

pub fn make<T>(out: Out<'_, T>, call: impl FnOnce() -> Result<T>) -> Status {
    maybe_make(out, || call().map(Some))
}

pub fn free<T>(handle: Option<Box<T>>) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(handle)));
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_status_string(status: Status) -> *const c_char {
    let text = match status.try_into().ok().and_then(ErrorKind::from_repr) {
        None if status == 0 => c"success",
        Some(ErrorKind::InvalidArgument) => c"an argument or setting is wrong",
        Some(ErrorKind::AgentUnavailable) => c"this rank's agent cannot be reached",
        Some(ErrorKind::Mismatch) => c"two ranks made calls that disagree",
        Some(ErrorKind::RankLost) => c"a member of the team died or left",
        Some(ErrorKind::NodeLost) => c"another node's agent or the link to it failed",
        Some(ErrorKind::TimedOut) => c"the operation's time ran out",
        Some(ErrorKind::Aborted) => c"a member aborted the team",
        Some(ErrorKind::LimitReached) => c"a limit or quota was reached",
        Some(ErrorKind::MemoryAccess) => c"the agent could not read or write a buffer",
        Some(ErrorKind::Denied) => c"a secret, token or permission was refused",
        Some(ErrorKind::Protocol) => c"the other side broke the protocol",
        Some(ErrorKind::System) => c"the system or the RDMA device refused a request",
        _ => c"unknown status",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_last_error_rank() -> i64 {
    LAST_ERROR.try_with(|last| last.borrow().1).ok().flatten().map_or(-1, i64::from)
}
