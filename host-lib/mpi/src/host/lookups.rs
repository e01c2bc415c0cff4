//! Stands in front of `dlsym`. A program that opens its MPI and asks that for each function, as Julia and
//! ctypes do, gets ours; and so does a profiler behind this layer that asks for the next `PMPI_` one.

use super::Word;
use super::library::{self, Lookup};
use libc::{c_char, c_void};
use std::ffi::CStr;

#[repr(C)]
struct Answer {
    /// Zero if the C library must answer.
    ours: Word,
    real: Option<Lookup>,
}

extern "C" fn answer(scope: *mut c_void, name: *const c_char) -> Answer {
    // SAFETY: the caller passed a string. Most are told from MPI's by one byte, with no call that a
    // sanitizer could intercept before it is ready.
    let name =
        unsafe { matches!(name.cast::<u8>().read(), b'M' | b'P').then(|| CStr::from_ptr(name)) };
    let ours = name.and_then(|name| substitute(scope, name.to_str().ok()?));
    Answer { ours: ours.unwrap_or(0), real: library::real_dlsym() }
}

fn substitute(scope: *mut c_void, name: &str) -> Option<Word> {
    let plain = name.strip_prefix('P').unwrap_or(name);
    let bypasses_us = scope != libc::RTLD_DEFAULT && (scope != libc::RTLD_NEXT || plain != name);
    if !(plain.starts_with("MPI") && bypasses_us) {
        return None;
    }
    if library::holding(library::symbol(scope, name)?)? != library::host()? {
        return None;
    }
    library::own_function(&format!("P{plain}"))
}

/// It jumps to the real one, which needs its caller's address to know what `RTLD_NEXT` means.
#[unsafe(naked)]
#[cfg_attr(not(miri), unsafe(no_mangle))]
#[cfg_attr(miri, allow(dead_code))]
extern "C" fn dlsym(scope: *mut c_void, name: *const c_char) -> Word {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        "push rdi", "push rsi", "push rax",
        "call {answer}",
        "pop rsi", "pop rsi", "pop rdi",
        "test rax, rax", "jz 2f", "ret",
        "2:", "jmp rdx",
        answer = sym answer,
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "stp x0, x1, [sp, -32]!", "str x30, [sp, 16]",
        "bl {answer}",
        "mov x17, x0", "mov x16, x1",
        "ldr x30, [sp, 16]", "ldp x0, x1, [sp], 32",
        "cbz x17, 2f", "mov x0, x17", "ret",
        "2:", "br x16",
        answer = sym answer,
    );
}
