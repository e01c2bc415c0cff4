//! The exchange through the launcher's PMIx library, which counts its users, so an MPI may use it too.
#![allow(unsafe_code)]

use super::KEY;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;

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

pub fn exchange(rank: u32, own: &str) -> Option<(String, u32)> {
    type Function = unsafe extern "C" fn(
        *const c_void,
        *const c_void,
        *const c_void,
        usize,
        *mut *mut Value,
    ) -> i32;
    let (own, none) = (CString::new(own).ok()?, std::ptr::null());
    let mut process = Process { job: [0; 256], rank: 0 };
    let mut value = Value { kind: STRING, text: own.as_ptr(), rest_of_union: [0; 2] };
    // SAFETY: each call has the arguments that pmix.h gives it, and C ignores those beyond them.
    unsafe {
        let library =
            Some(libc::dlopen(c"libpmix.so.2".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL))
                .filter(|library| !library.is_null())?;
        let call = |name: &CStr, [a, b, c]: [*const c_void; 3]| {
            let mut found = null_mut();
            let function = std::mem::transmute::<*mut c_void, Option<Function>>(libc::dlsym(
                library,
                name.as_ptr(),
            ))?;
            (function(a, b, c, 0, &raw mut found) == 0).then_some(found)
        };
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
        call(c"PMIx_Fence", [none; 3]).and_then(|_| call(c"PMIx_Finalize", [none; 3]))?;
        Some((CStr::from_ptr(text).to_string_lossy().into(), size))
    }
}
