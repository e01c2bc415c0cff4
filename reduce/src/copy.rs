//! Copying between cores' caches.

#![allow(unsafe_code)]

/// Below this, the C library's copy is the fastest everywhere.
const OWN_LOOP_FROM_BYTES: usize = 1 << 10;

/// With `streams`, the copy is written past the cache.
///
/// # Safety
/// Both ranges must be valid, and be the same or not overlap.
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize, streams: bool) {
    // SAFETY: the caller's guarantee is each copy's.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if bytes >= OWN_LOOP_FROM_BYTES && x86::is_better(streams) {
            return if streams {
                x86::copy::<true>(from, to, bytes)
            } else {
                x86::copy::<false>(from, to, bytes)
            };
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = (streams, OWN_LOOP_FROM_BYTES);
        to.copy_from(from, bytes)
    }
}

/// A hint that these bytes will be read. Any address will do.
#[inline(always)]
pub fn prefetch(start: *const u8, bytes: usize) {
    for line in (0..bytes).step_by(64).map(|at| start.wrapping_add(at)) {
        // SAFETY: a prefetch never faults, and changes nothing.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use crate::Instructions;
    use std::arch::x86_64::*;

    const LINE: usize = 64;
    /// Lines that another core has written come one at a time, unless they are asked for ahead.
    const AHEAD: usize = 1 << 10;

    /// The C library uses `rep movsb`, which on AMD's processors is several times slower for some addresses.
    #[inline]
    pub fn is_better(streams: bool) -> bool {
        Instructions::best() >= Instructions::Avx2
            && (streams || dpucoll_common::processor::is_amd())
    }

    /// For two lines or more.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy<const STREAMS: bool>(from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: every line lies within the first `bytes` of both, and those that are streamed are aligned.
        unsafe {
            let load = |at: usize| from.add(at).cast::<[__m256i; 2]>().read_unaligned();
            let store = |at: usize| to.add(at).cast::<[__m256i; 2]>().write_unaligned(load(at));
            super::prefetch(from, AHEAD.min(bytes));
            let mut at = to.align_offset(LINE);
            if at > 0 {
                store(0);
            }
            while at + LINE <= bytes {
                // Not beyond the end, which its owner may be writing.
                _mm_prefetch::<_MM_HINT_T0>(from.add((at + AHEAD).min(bytes - 1)).cast());
                if STREAMS {
                    let [low, high] = load(at);
                    _mm256_stream_si256(to.add(at).cast(), low);
                    _mm256_stream_si256(to.add(at + LINE / 2).cast(), high);
                } else {
                    store(at);
                }
                at += LINE;
            }
            if at < bytes {
                to.add(at).copy_from(from.add(at), bytes - at);
            }
            if STREAMS {
                // Streaming stores are weakly ordered; without this a flag could overtake them.
                _mm_sfence();
            }
        }
    }
}
