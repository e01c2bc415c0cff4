//! The definitions that ours stand in front of: glibc's, or another allocator's or tool's.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::CStr;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// An integer or a pointer. Every argument and result here is one.
pub type Word = usize;

/// Calls the next definition of a function. The arguments must suit it.
macro_rules! next {
    ($name:literal $(, $argument:expr)*) => {{
        static FUNCTION: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        $crate::next::call($crate::next::find(&FUNCTION, $name), [$($argument as $crate::next::Word),*])
    }};
}

#[inline(always)]
pub fn find(known: &AtomicUsize, name: &CStr) -> Word {
    match known.load(Relaxed) {
        0 => look_up(known, name),
        function => function,
    }
}

#[cold]
fn look_up(known: &AtomicUsize, name: &CStr) -> Word {
    // No thread-local, since a sanitizer allocates before it lets one be read.
    static LOOKING_THREAD: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: it only names the calling thread.
    let thread = unsafe { libc::pthread_self() } as usize;
    // Before glibc 2.34 `dlsym` itself allocates, and copes with a refusal.
    if LOOKING_THREAD.swap(thread, Relaxed) == thread {
        return 0;
    }
    let function = symbol(libc::RTLD_NEXT, name);
    LOOKING_THREAD.store(0, Relaxed);
    known.store(function, Relaxed);
    function
}

pub fn symbol(scope: *mut libc::c_void, name: &CStr) -> Word {
    // SAFETY: the scope is one of the linker's own.
    unsafe { libc::dlsym(scope, name.as_ptr()) }.expose_provenance()
}

#[inline(always)]
pub fn call<const N: usize>(function: Word, arguments: [Word; N]) -> Word {
    type Widest = Option<extern "C" fn(Word, Word, Word, Word, Word, Word) -> Word>;

    let at = |index| if index < N { arguments[index] } else { 0 };
    // SAFETY: in C's convention, arguments beyond a function's own are ignored.
    let function =
        unsafe { std::mem::transmute::<*const (), Widest>(with_exposed_provenance(function)) };
    function.map_or(0, |function| function(at(0), at(1), at(2), at(3), at(4), at(5)))
}

/// Our own tables must not come through our own `malloc`, which takes their lock.
struct Unwatched;

#[global_allocator]
static ALLOCATOR: Unwatched = Unwatched;

// SAFETY: these are the C allocator's own functions, which meet the trait's contract.
unsafe impl GlobalAlloc for Unwatched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        with_exposed_provenance_mut(next!(c"memalign", layout.align(), layout.size()))
    }

    unsafe fn dealloc(&self, start: *mut u8, _: Layout) {
        next!(c"free", start.expose_provenance());
    }
}
