//! Memory that another process, or a device, may touch at any time.
//!
//! Its bytes move by raw copies, atomics and system calls. Whoever makes a Rust reference to them, as a host's buffer
//! does, must promise that no window writes them meanwhile.
//! A [`Window`] keeps its mapping alive, so a late access can be wrong but never wild.

#![allow(unsafe_code)]

mod mapping;
mod transfer;

pub use mapping::{HUGE_PAGE_BYTES, Mapping, Words, sealed_file};
pub use transfer::{Part, ProcessMemory, gather, send_parts, set_low_water};

use rustix::thread::futex;
use std::sync::Arc;

/// A range of a [`Mapping`].
#[derive(Clone, Debug)]
pub struct Window {
    mapping: Arc<Mapping>,
    offset: usize,
    len: usize,
}

impl From<Mapping> for Window {
    fn from(mapping: Mapping) -> Self {
        Self::whole(Arc::new(mapping))
    }
}

impl Window {
    pub fn whole(mapping: Arc<Mapping>) -> Self {
        Self { offset: 0, len: mapping.len(), mapping }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn mapping(&self) -> &Arc<Mapping> {
        &self.mapping
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr().wrapping_add(self.offset)
    }

    /// The part at `offset`, or `None` if it does not lie wholly inside.
    pub fn get(&self, offset: usize, len: usize) -> Option<Window> {
        let inside = offset.checked_add(len)? <= self.len;
        inside.then(|| Self { mapping: self.mapping.clone(), offset: self.offset + offset, len })
    }

    /// The part at `offset`, cut to fit.
    pub fn part(&self, offset: usize, len: usize) -> Window {
        let offset = offset.min(self.len);
        Self {
            mapping: self.mapping.clone(),
            offset: self.offset + offset,
            len: len.min(self.len - offset),
        }
    }

    /// Copies in as much of `bytes` as fits.
    pub fn write(&self, bytes: &[u8]) {
        // SAFETY: both ranges are valid for this length, and they may overlap.
        unsafe { self.as_ptr().copy_from(bytes.as_ptr(), bytes.len().min(self.len)) }
    }

    /// Copies out as much as fits in `bytes`.
    pub fn read(&self, bytes: &mut [u8]) {
        // SAFETY: as in `write`; any value is a valid byte.
        unsafe { self.as_ptr().copy_to(bytes.as_mut_ptr(), bytes.len().min(self.len)) }
    }

    /// Copies as much as both hold.
    pub fn copy_from(&self, source: &Window) {
        // SAFETY: both ranges are valid for this length, and they may overlap.
        unsafe { self.as_ptr().copy_from(source.as_ptr(), self.len.min(source.len)) }
    }

    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.resize(start + self.len, 0);
        self.read(&mut bytes[start..]);
    }

    /// Maps its pages in one go, where writing would fault on each. Refusal only costs speed.
    pub fn populate(&self) {
        const MADV_POPULATE_READ: libc::c_int = 22;
        let skipped = self.as_ptr().addr() % rustix::param::page_size();
        let start = self.as_ptr().wrapping_sub(skipped).cast();
        // SAFETY: the pages are inside the mapping, and the advice does not change their contents.
        unsafe { libc::madvise(start, skipped + self.len, MADV_POPULATE_READ) };
    }

    /// Sets the word at the start, and wakes whoever sleeps on it in any process.
    pub fn signal(&self, value: u64) {
        if let Some(word) = self.word() {
            word.store(value, std::sync::atomic::Ordering::Release);
            let _ = futex::wake(low_half(word), futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// The word at the start, or `None` if there is no aligned one.
    pub fn word(&self) -> Option<&std::sync::atomic::AtomicU64> {
        let word = self.as_ptr().cast::<std::sync::atomic::AtomicU64>();
        // SAFETY: the word is aligned and inside the mapping, which `self` keeps alive.
        (self.len >= 8 && word.is_aligned()).then(|| unsafe { &*word })
    }
}

/// The half of a word that a futex watches.
pub fn low_half(word: &std::sync::atomic::AtomicU64) -> &std::sync::atomic::AtomicU32 {
    const _: () = assert!(cfg!(target_endian = "little"));
    // SAFETY: it is aligned, and lives as long as the word. No word is written with both widths.
    unsafe { std::sync::atomic::AtomicU32::from_ptr(word.as_ptr().cast()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_never_reaches_outside_its_range() {
        let whole = Window::from(Mapping::anonymous(64).unwrap());
        let part = whole.part(8, 8);
        part.write(&[1; 100]);
        part.part(usize::MAX, usize::MAX).write(&[2; 100]);
        whole.part(12, 8).copy_from(&part);
        let mut bytes = [9; 70];
        whole.read(&mut bytes);
        assert_eq!(bytes[..], [&[0; 8][..], &[1; 12], &[0; 44], &[9; 6]].concat());
        assert!(part.get(1, 8).is_none() && part.get(usize::MAX, 2).is_none());
        assert!(
            part.word().is_some()
                && whole.part(4, 8).word().is_none()
                && whole.part(60, 8).word().is_none()
        );
    }
}
