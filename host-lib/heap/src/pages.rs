//! What is done to a block's pages. Mappings change through the C library, so that an MPI's registration
//! cache, which hooks that, hears of it.
#![allow(unsafe_code)]

use crate::next::Word;
use dpucoll_common::memory::{HUGE_PAGE_BYTES, collapse, sealed_file};
use rustix::fs::FallocateFlags;
use rustix::process::{Resource, getrlimit};
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::ptr::with_exposed_provenance_mut;

pub type Pages = Range<usize>;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
/// In `/proc/self/pagemap`: the page is swapped out, or mapped here alone.
const COSTS_MEMORY: u64 = 1 << 62 | 1 << 56;

pub fn page() -> usize {
    rustix::param::page_size()
}

pub fn round_down(address: usize, unit: usize) -> usize {
    address - address % unit
}

/// The pages that lie wholly in a range.
pub fn within(bytes: &Range<usize>) -> Pages {
    let start = bytes.start.next_multiple_of(page());
    start..round_down(bytes.end, page()).max(start)
}

/// The pages that hold any of a range.
pub fn around(bytes: &Range<usize>) -> Pages {
    round_down(bytes.start, page())
        ..bytes.end.checked_next_multiple_of(page()).unwrap_or(usize::MAX)
}

pub fn common(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// `range` lies in a live block, whose owner has lent it or is in a call of ours.
fn bytes<'a>(range: &Range<usize>) -> &'a mut [u8] {
    // SAFETY: the callers keep to the line above, and drop the slice before they return.
    unsafe { std::slice::from_raw_parts_mut(with_exposed_provenance_mut(range.start), range.len()) }
}

fn map(start: Word, len: usize, flags: i32, (file, offset): (RawFd, usize)) -> Option<Word> {
    Some(next!(c"mmap", start, len, READ_WRITE, flags, file, offset)).filter(|at| *at != Word::MAX)
}

/// Puts zeroed private memory in place of whatever was mapped.
pub fn renew(pages: &Pages) -> bool {
    pages.is_empty() || map(pages.start, pages.len(), PRIVATE | libc::MAP_FIXED, (-1, 0)).is_some()
}

pub fn zero(range: &Range<usize>) {
    bytes(range).fill(0);
}

/// Whether a sixteenth of these pages or more are zeros that take no memory, as moved ones would.
pub fn are_sparse(pages: &Pages) -> bool {
    let mut entries = vec![0; 8 * pages.len() / page()];
    let place = (8 * (pages.start / page())) as u64;
    let _ = File::open("/proc/self/pagemap").and_then(|map| map.read_exact_at(&mut entries, place));
    let is_free = |(entry, start): &(&[u8; 8], usize)| {
        u64::from_ne_bytes(**entry) & COSTS_MEMORY == 0
            && bytes(&(*start..start + page())).iter().fold(0, |all, byte| all | byte) == 0
    };
    let mut free = entries.as_chunks().0.iter().zip(pages.clone().step_by(page())).filter(is_free);
    free.nth(pages.len() / page() / 16).is_some()
}

/// A block's sealed memory file, which has a place for each of its bytes.
pub struct Backing {
    file: File,
    /// The address that the file's first byte stands for.
    pub base: usize,
}

impl Backing {
    pub fn new(block: &Range<usize>) -> Option<Self> {
        // Huge pages need an address and its offset to be aligned alike.
        let unit = if block.len() >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { page() };
        let base = round_down(block.start, unit);
        let len = around(block).end - base;
        // Past this limit, sizing the file would end the process.
        getrlimit(Resource::Fsize).current.is_none_or(|most| len as u64 <= most).then_some(())?;
        Some(Self { file: sealed_file("dpucoll-heap", len).ok()?.into(), base })
    }

    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    fn place(&self, address: usize) -> (RawFd, usize) {
        (self.descriptor(), address - self.base)
    }

    /// Copies bytes of the process to their place in the file.
    pub fn store(&self, range: &Range<usize>) -> bool {
        self.file.write_all_at(bytes(range), (range.start - self.base) as u64).is_ok()
    }

    /// Moves at most a huge page's worth of pages, which nothing is writing, onto the file.
    pub fn take(&self, pages: &Pages) -> bool {
        if pages.len() == HUGE_PAGE_BYTES {
            self.make_huge(pages.start);
        }
        let flags = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE;
        self.store(pages) && map(pages.start, pages.len(), flags, self.place(pages.start)).is_some()
    }

    /// Only a mapped range that holds a page can be made huge. Refusal only costs speed.
    fn make_huge(&self, address: usize) {
        let Some(room) = map(0, 2 * HUGE_PAGE_BYTES, PRIVATE, (-1, 0)) else { return };
        let start = room.next_multiple_of(HUGE_PAGE_BYTES);
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        if self.store(&(address..address + 1))
            && map(start, HUGE_PAGE_BYTES, flags, self.place(address)).is_some()
        {
            collapse(start..start + HUGE_PAGE_BYTES);
        }
        next!(c"munmap", room, 2 * HUGE_PAGE_BYTES);
    }

    /// Makes moved pages private again in one step, which loses no other thread's write. They go on
    /// showing the file until they are written, so it must never change after this.
    pub fn detach(&self, pages: &Pages) -> bool {
        let flags = libc::MAP_PRIVATE | libc::MAP_FIXED;
        map(pages.start, pages.len(), flags, self.place(pages.start)).is_some()
    }

    /// Frees the pages now, though an agent may still have the file mapped.
    pub fn discard(&self, pages: &Pages) {
        let how = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(
            &self.file,
            how,
            (pages.start - self.base) as u64,
            pages.len() as u64,
        );
    }

    pub fn snapshot(&self, pages: &Pages) -> Option<Snapshot> {
        let copy = Snapshot { start: map(0, pages.len(), PRIVATE, (-1, 0))?, of: pages.clone() };
        let into = bytes(&(copy.start..copy.start + pages.len()));
        self.file.read_exact_at(into, (pages.start - self.base) as u64).ok().map(|()| copy)
    }
}

/// A private copy of moved pages.
pub struct Snapshot {
    start: Word,
    of: Pages,
}

impl Snapshot {
    /// Puts the copy where the pages were.
    pub fn install(self) {
        let (len, flags) = (self.of.len(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        next!(c"mremap", self.start, len, len, flags, self.of.start);
        std::mem::forget(self);
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        next!(c"munmap", self.start, self.of.len());
    }
}
