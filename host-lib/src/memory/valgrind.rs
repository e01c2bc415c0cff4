//! What Valgrind must be told: it cannot see another process write this one's memory.

#![allow(unsafe_code)]

const RUNNING_ON_VALGRIND: usize = 0x1001;
const MAKE_MEM_DEFINED: usize = 0x4d43_0002;

/// Valgrind knows these rotations, which add up to nothing, as a request. A processor answers 0.
#[inline]
fn request(code: usize, address: usize, bytes: usize) -> usize {
    let (words, mut answer) = ([code, address, bytes, 0, 0, 0], 0);
    // SAFETY: the instructions leave every register but the answer's as it was, and Valgrind only reads `words`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") words.as_ptr(), inout("rdx") answer, out("rdi") _, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "ror x12, x12, 3", "ror x12, x12, 13", "ror x12, x12, 51", "ror x12, x12, 61", "orr x10, x10, x10",
            in("x4") words.as_ptr(), inout("x3") answer, options(nostack),
        );
    }
    answer
}

#[inline]
pub fn is_running() -> bool {
    request(RUNNING_ON_VALGRIND, 0, 0) != 0
}

#[inline]
pub fn mark_defined(address: usize, bytes: usize) {
    request(MAKE_MEM_DEFINED, address, bytes);
}
