//! Passes rank 0's text to every rank through the launcher: by PMIx, which Open MPI's `mpirun` and Slurm
//! speak, or by PMI-1, which MPICH's does.
#![allow(unsafe_code)]

use dpucoll_common::launcher::variable;
use std::ffi::{CStr, CString, c_char, c_void};
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

const KEY: &CStr = c"dpucoll.world";

/// Every rank must call it, once. `None` if the launcher offers no way.
pub fn from_first_rank(rank: u32, own: &str) -> Option<String> {
    match variable("PMI_FD") {
        Some(socket) => by_pmi(socket.parse().ok()?, rank, own),
        None => variable("PMIX_RANK").and_then(|_| by_pmix(rank, own)),
    }
}

fn by_pmi(socket: u16, rank: u32, own: &str) -> Option<String> {
    // There is one conversation for each process, and if there is an MPI, it is that one's.
    // SAFETY: this only looks a name up.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"PMPI_Initialized".as_ptr()) }
        .is_null()
        .then_some(())?;
    // SAFETY: the launcher left this descriptor open; if it has been closed, copying it fails.
    let mut socket = BufReader::new(File::from(
        unsafe { BorrowedFd::borrow_raw(socket.into()) }.try_clone_to_owned().ok()?,
    ));
    let mut ask = |command: &str, field: &str| {
        let mut answer = String::new();
        socket
            .get_mut()
            .write_all(format!("cmd={command}\n").as_bytes())
            .and_then(|()| socket.read_line(&mut answer))
            .ok()?;
        answer.split_whitespace().find_map(|word| word.strip_prefix(field)).map(String::from)
    };
    ask("init pmi_version=1 pmi_subversion=1", "rc=0")?;
    let place =
        format!("kvsname={} key={}", ask("get_my_kvsname", "kvsname=")?, KEY.to_str().ok()?);
    if rank == 0 {
        ask(&format!("put {place} value={own}"), "rc=0")?;
    }
    ask("barrier_in", "cmd=barrier_out")?;
    let text = ask(&format!("get {place}"), "value=");
    ask("finalize", "cmd=").and(text)
}

/// `pmix_proc_t`
#[repr(C)]
struct Process {
    job: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`, holding a string.
#[repr(C)]
struct Value {
    kind: u16,
    text: *const c_char,
    rest_of_union: [usize; 2],
}

const STRING: u16 = 3;
const GLOBAL: usize = 3;

fn by_pmix(rank: u32, own: &str) -> Option<String> {
    type Function = unsafe extern "C" fn(
        *const c_void,
        *const c_void,
        *const c_void,
        usize,
        *mut *mut Value,
    ) -> i32;
    let (own, none) = (CString::new(own).ok()?, std::ptr::null());
    let (mut process, mut found) = (Process { job: [0; 256], rank: 0 }, null_mut());
    let mut value = Value { kind: STRING, text: own.as_ptr(), rest_of_union: [0; 2] };
    // SAFETY: each call has the arguments that pmix.h gives it, and C ignores those beyond them.
    unsafe {
        let library =
            Some(libc::dlopen(c"libpmix.so.2".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL))
                .filter(|library| !library.is_null())?;
        let mut call = |name: &CStr, [a, b, c]: [*const c_void; 3]| {
            let function = std::mem::transmute::<*mut c_void, Option<Function>>(libc::dlsym(
                library,
                name.as_ptr(),
            ))?;
            (function(a, b, c, 0, &raw mut found) == 0).then_some(())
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
        (&raw mut process.rank).write(0);
        call(c"PMIx_Commit", [none; 3]).and_then(|()| call(c"PMIx_Fence", [none; 3]))?;
        call(c"PMIx_Get", [(&raw const process).cast(), KEY.as_ptr().cast(), none])?;
        // Rank 0 stays until the others have fetched its value.
        call(c"PMIx_Fence", [none; 3]).and_then(|()| call(c"PMIx_Finalize", [none; 3]))?;
        found
            .as_ref()
            .filter(|value| value.kind == STRING)
            .map(|value| CStr::from_ptr(value.text).to_string_lossy().into())
    }
}
