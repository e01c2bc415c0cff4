//! The C allocator's functions. A small allocation costs two comparisons more than it did.
#![allow(unsafe_code)]

use crate::blocks::{self, with_blocks};
use crate::next::Word;
use crate::start::is_on;
use dpucoll_common::heap::SMALLEST_BLOCK_BYTES;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

const MALLOC_ALIGNMENT: usize = 16;
/// In the word before each of glibc's allocations, beside its size.
const HAS_OWN_MAPPING: usize = 2;

/// The word that glibc keeps before an allocation: its size, and three flags.
fn header(start: Word) -> usize {
    // SAFETY: the allocator is glibc, and `start` is an allocation of its own.
    unsafe { with_exposed_provenance::<usize>(start).sub(1).read() }
}

#[inline(always)]
fn may_be_block(start: Word) -> bool {
    is_on() && start != 0 && header(start) >= SMALLEST_BLOCK_BYTES
}

/// Returns the memory, and whether it is a kept block rather than one that `fresh` made.
#[inline(always)]
fn allocate(bytes: usize, alignment: usize, fresh: impl FnOnce() -> Word) -> (Word, bool) {
    if !is_on() {
        return (fresh(), false);
    } else if bytes < SMALLEST_BLOCK_BYTES {
        blocks::note_growth(bytes);
        return (fresh(), false);
    }
    match with_blocks(|blocks| blocks.reuse(bytes, alignment)).flatten() {
        Some(start) => (start, true),
        None => (track(fresh(), bytes), false),
    }
}

fn track(start: Word, bytes: usize) -> Word {
    if start != 0 && bytes >= SMALLEST_BLOCK_BYTES {
        with_blocks(|blocks| blocks.insert(start, bytes, header(start) & HAS_OWN_MAPPING != 0));
    }
    start
}

#[unsafe(no_mangle)]
extern "C" fn malloc(bytes: usize) -> Word {
    allocate(bytes, MALLOC_ALIGNMENT, || next!(c"malloc", bytes)).0
}

#[unsafe(no_mangle)]
extern "C" fn calloc(count: usize, each: usize) -> Word {
    let bytes = count.saturating_mul(each);
    let (start, is_reused) = allocate(bytes, MALLOC_ALIGNMENT, || next!(c"calloc", count, each));
    if is_reused {
        with_blocks(|blocks| blocks.clear(start));
    }
    start
}

#[unsafe(no_mangle)]
extern "C" fn memalign(alignment: usize, bytes: usize) -> Word {
    allocate(bytes, alignment, || next!(c"memalign", alignment, bytes)).0
}

#[unsafe(no_mangle)]
extern "C" fn aligned_alloc(alignment: usize, bytes: usize) -> Word {
    allocate(bytes, alignment, || next!(c"aligned_alloc", alignment, bytes)).0
}

#[unsafe(no_mangle)]
extern "C" fn posix_memalign(place: *mut Word, alignment: usize, bytes: usize) -> i32 {
    if alignment < size_of::<Word>() {
        return libc::EINVAL;
    }
    let mut error = 0;
    let (start, _) = allocate(bytes, alignment, || {
        let mut start: Word = 0;
        let found = (&raw mut start).expose_provenance();
        error = next!(c"posix_memalign", found, alignment, bytes) as i32;
        start
    });
    if error == 0 {
        // SAFETY: the caller passed the place for its result.
        unsafe { place.write(start) };
    }
    error
}

#[unsafe(no_mangle)]
extern "C" fn free(start: Word) {
    if !may_be_block(start) || with_blocks(|blocks| blocks.free(start)) != Some(true) {
        next!(c"free", start);
    }
}

#[unsafe(no_mangle)]
extern "C" fn realloc(old: Word, bytes: usize) -> Word {
    if !is_on() {
        return next!(c"realloc", old, bytes);
    } else if old == 0 {
        return malloc(bytes);
    }
    let is_moved =
        may_be_block(old) && with_blocks(|blocks| blocks.forget_unless_moved(old)) == Some(true);
    if !is_moved {
        blocks::note_growth(bytes);
        return track(next!(c"realloc", old, bytes), bytes);
    }
    // glibc would stretch or split the file's mapping as if it were ordinary memory.
    let new = if bytes == 0 { 0 } else { malloc(bytes) };
    if new != 0 {
        let kept = bytes.min(next!(c"malloc_usable_size", old));
        // SAFETY: both allocations are live, and hold this much.
        unsafe {
            with_exposed_provenance_mut::<u8>(new).copy_from(with_exposed_provenance(old), kept)
        };
    }
    if new != 0 || bytes == 0 {
        free(old);
    }
    new
}
