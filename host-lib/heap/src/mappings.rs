//! Calls that change mappings. On a block they must mean what they mean on private memory.
#![allow(unsafe_code)]

use crate::block::Block;
use crate::blocks::{self, with_blocks};
use crate::next::Word;
use crate::pages::{self, Pages};
use crate::start::is_on;

/// Advice that changes neither what pages hold nor what a fork does with them. From 20 on: cold,
/// page out, populate for reading and for writing, and collapse.
const HARMLESS_ADVICE: [i32; 13] = [
    libc::MADV_NORMAL,
    libc::MADV_RANDOM,
    libc::MADV_SEQUENTIAL,
    libc::MADV_WILLNEED,
    libc::MADV_HUGEPAGE,
    libc::MADV_NOHUGEPAGE,
    libc::MADV_DODUMP,
    libc::MADV_DOFORK,
    20,
    21,
    22,
    23,
    25,
];
const MADV_DONTNEED_LOCKED: i32 = 24;

fn each_block(start: Word, len: usize, action: impl Fn(&mut Block, &Pages)) {
    let pages = pages::around(&(start..start.saturating_add(len)));
    if is_on() && len > 0 {
        with_blocks(|blocks| {
            blocks.overlapping(pages.clone()).for_each(|block| action(block, &pages))
        });
    }
}

/// The program gives these pages a property that moving them would lose.
fn take_over(start: Word, len: usize) {
    each_block(start, len, |block, _| block.fix());
}

/// The kernel refuses a start that is not a page's, and then nothing may be lost.
fn discard(start: Word, len: usize) {
    if is_on() && start.is_multiple_of(pages::page()) {
        each_block(start, len, Block::drop_pages);
    }
}

#[unsafe(no_mangle)]
extern "C" fn madvise(start: Word, len: usize, advice: i32) -> Word {
    match advice {
        libc::MADV_DONTNEED | libc::MADV_FREE | MADV_DONTNEED_LOCKED => discard(start, len),
        _ if HARMLESS_ADVICE.contains(&advice) => {}
        _ => take_over(start, len),
    }
    next!(c"madvise", start, len, advice)
}

#[unsafe(no_mangle)]
extern "C" fn mprotect(start: Word, len: usize, protection: i32) -> Word {
    take_over(start, len);
    next!(c"mprotect", start, len, protection)
}

#[unsafe(no_mangle)]
extern "C" fn mlock(start: Word, len: usize) -> Word {
    take_over(start, len);
    next!(c"mlock", start, len)
}

#[unsafe(no_mangle)]
extern "C" fn munmap(start: Word, len: usize) -> Word {
    discard(start, len);
    take_over(start, len);
    next!(c"munmap", start, len)
}

/// The last argument is optional in C, where it travels in the same register.
#[unsafe(no_mangle)]
extern "C" fn mremap(start: Word, len: usize, new_len: usize, flags: i32, to: Word) -> Word {
    take_over(start, len);
    if flags & libc::MREMAP_FIXED != 0 {
        take_over(to, new_len);
    }
    next!(c"mremap", start, len, new_len, flags, to)
}

fn before_mapping(start: Word, len: usize, flags: i32) {
    if flags & libc::MAP_FIXED != 0 {
        take_over(start, len);
    }
    blocks::note_growth(len);
}

#[unsafe(no_mangle)]
extern "C" fn mmap(at: Word, len: usize, access: i32, flags: i32, file: i32, offset: Word) -> Word {
    before_mapping(at, len, flags);
    next!(c"mmap", at, len, access, flags, file, offset)
}

#[unsafe(no_mangle)]
extern "C" fn mmap64(
    at: Word,
    len: usize,
    access: i32,
    flags: i32,
    file: i32,
    offset: Word,
) -> Word {
    before_mapping(at, len, flags);
    next!(c"mmap64", at, len, access, flags, file, offset)
}
