//! The exchange through the launcher's PMIx library, which counts its users, so an MPI may use it too.
#![allow(unsafe_code)]

use super::KEY;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// `pmix_proc_t`
#[repr(C)]
struct Process {
    job: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`, holding a string or, in the same place, a 32-bit number.
#[repr(C)]
struct Value {
    kind: u16,
    text: *const c_char,
    rest_of_union: [usize; 2],
}

const STRING: u16 = 3;
const GLOBAL: usize = 3;
/// The rank that stands for the whole job.
const WILDCARD: u32 = u32::MAX - 1;

/// The process that has yet to end its conversation, or zero.
static UNFINISHED: AtomicU32 = AtomicU32::new(0);

/// Returns the status, and what the function found.
///
/// # Safety
/// The arguments are those that pmix.h gives the function. C ignores those beyond them.
unsafe fn invoke(name: &CStr, [a, b, c]: [*const c_void; 3]) -> Option<(i32, *mut Value)> {
    type Function = unsafe extern "C" fn(
        *const c_void,
        *const c_void,
        *const c_void,
        usize,
        *mut *mut Value,
    ) -> i32;
    let mut found = null_mut();
    // SAFETY: this is the library that pmix.h describes, and the caller vouches for the rest.
    unsafe {
        let library = libc::dlopen(c"libpmix.so.2".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
        let function = (!library.is_null()).then(|| libc::dlsym(library, name.as_ptr()))?;
        let function = std::mem::transmute::<*mut c_void, Option<Function>>(function)?;
        Some((function(a, b, c, 0, &raw mut found), found))
    }
}

/// Open MPI 4's server forgets a job whose ranks have all finalized, and an MPI that starts later would fail.
extern "C" fn finish() {
    if UNFINISHED.swap(0, Relaxed) == std::process::id() {
        // SAFETY: it takes an empty list of options.
        unsafe { invoke(c"PMIx_Finalize", [std::ptr::null(); 3]) };
    }
}

pub fn exchange(rank: u32, own: &str) -> Option<(String, u32)> {
    let (own, none) = (CString::new(own).ok()?, std::ptr::null());
    let mut process = Process { job: [0; 256], rank: 0 };
    let mut value = Value { kind: STRING, text: own.as_ptr(), rest_of_union: [0; 2] };
    // SAFETY: each call has the arguments that pmix.h gives it.
    unsafe {
        let call = |name, arguments| Some(invoke(name, arguments).filter(|done| done.0 == 0)?.1);
        let has_other_user = invoke(c"PMIx_Initialized", [none; 3])?.0 != 0;
        call(c"PMIx_Init", [(&raw mut process).cast(), none, none])?;
        if rank == 0 {
            call(
                c"PMIx_Put",
                [
                    std::ptr::without_provenance(GLOBAL),
                    KEY.as_ptr().cast(),
                    (&raw mut value).cast(),
                ],
            )?;
        }
        call(c"PMIx_Commit", [none; 3]).and_then(|_| call(c"PMIx_Fence", [none; 3]))?;
        let mut get = |rank, key: &CStr| {
            (&raw mut process.rank).write(rank);
            call(c"PMIx_Get", [(&raw const process).cast(), key.as_ptr().cast(), none])?.as_ref()
        };
        let size = get(WILDCARD, c"pmix.job.size")?.text.addr() as u32;
        let text = get(0, KEY).filter(|value| value.kind == STRING)?.text;
        // Rank 0 stays until the others have fetched its value.
        call(c"PMIx_Fence", [none; 3])?;
        UNFINISHED.store(std::process::id(), Relaxed);
        if has_other_user {
            finish();
        } else {
            libc::atexit(finish);
        }
        Some((CStr::from_ptr(text).to_string_lossy().into(), size))
    }
}
