//! Finding the host MPI's library and its functions, under any name and however it was loaded.

use super::Word;
use libc::{c_char, c_void};
use std::ffi::{CStr, CString};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// One that every MPI has, and that this layer does not define.
const MARK: &str = "PMPI_Comm_rank";

pub type Lookup = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The C library's `dlsym`, which `lookups` stands in front of. A sanitizer calls that before anything is
/// ready, so this takes no lock and no memory.
pub fn real_dlsym() -> Option<Lookup> {
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    let mut found = FOUND.load(Relaxed);
    for version in [c"GLIBC_2.34", c"GLIBC_2.17", c"GLIBC_2.2.5"] {
        if found.is_null() {
            // SAFETY: this only looks a name up.
            found = unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), version.as_ptr()) };
            FOUND.store(found, Relaxed);
        }
    }
    // SAFETY: that is its type.
    unsafe { std::mem::transmute::<*mut c_void, Option<Lookup>>(found) }
}

pub fn symbol(scope: *mut c_void, name: &str) -> Option<Word> {
    let name = CString::new(name).ok()?;
    // SAFETY: the scope is a loaded library or one of the linker's own.
    Some(unsafe { real_dlsym()?(scope, name.as_ptr()) }.expose_provenance())
        .filter(|address| *address != 0)
}

fn already_loaded(file: &CStr) -> Option<*mut c_void> {
    // SAFETY: this loads nothing.
    Some(unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) })
        .filter(|library| !library.is_null())
}

/// The library that an address lies in.
pub fn holding(address: Word) -> Option<*mut c_void> {
    // SAFETY: the record is plain data, and its name lives as long as the library.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(with_exposed_provenance_mut(address), &mut found) == 0 {
            return None;
        }
        already_loaded(CStr::from_ptr(found.dli_fname))
    }
}

fn loaded_files() -> Vec<CString> {
    unsafe extern "C" fn note(file: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> i32 {
        // SAFETY: the linker passes a record with a name, and the vector from below.
        unsafe { (*all.cast::<Vec<CString>>()).push(CStr::from_ptr((*file).dlpi_name).into()) };
        0
    }
    let mut all = Vec::new();
    // SAFETY: the callback gets the vector that it expects.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut all).cast()) };
    all
}

/// `None` until the program has loaded an MPI, which Python does late and privately.
pub fn host() -> Option<*mut c_void> {
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    if FOUND.load(Relaxed).is_null() {
        let privately =
            || loaded_files().iter().find_map(|file| symbol(already_loaded(file)?, MARK));
        FOUND.store(holding(symbol(libc::RTLD_NEXT, MARK).or_else(privately)?)?, Relaxed);
    }
    Some(FOUND.load(Relaxed))
}

/// The host MPI's own function. Open MPI 4 has persistent collectives only as an extension.
pub fn function(name: &str) -> Option<Word> {
    ["PMPI_", "PMPIX_"].iter().find_map(|prefix| symbol(host()?, &format!("{prefix}{name}")))
}

/// This layer's own.
pub fn own_function(name: &str) -> Option<Word> {
    symbol(holding((own_function as *const ()).expose_provenance())?, name)
}

/// The function that the program would have called without this layer, unless that is the host MPI's: a profiler's
/// or, in a process that has no MPI, a serial library's own stand-in.
pub fn profiler(name: &str) -> Option<Word> {
    let stand_in = || {
        let (files, own) = (host().is_none().then(loaded_files)?, own_function(name));
        files
            .iter()
            .filter_map(|file| symbol(already_loaded(file)?, name))
            .find(|found| Some(*found) != own)
    };
    symbol(libc::RTLD_NEXT, name).filter(|function| holding(*function) != host()).or_else(stand_in)
}
