//! Arrays that the program has passed to MPI. The promise that one is valid is made when it is made, with its length,
//! and no access goes beyond that. A null pointer is an empty array.

use super::{ABI, Word};
use std::ptr::with_exposed_provenance_mut;

#[derive(Clone, Copy, PartialEq)]
pub struct Array<T> {
    start: *mut T,
    len: usize,
}

pub type Ints = Array<i32>;
pub type Words = Array<Word>;

impl<T: Copy> Array<T> {
    /// # Safety
    /// `start` must be null or have `len` elements, which may be written if `set` is called, whenever this is used.
    #[inline(always)]
    pub unsafe fn new(start: Word, len: usize) -> Self {
        Self { start: with_exposed_provenance_mut(start), len: if start == 0 { 0 } else { len } }
    }

    #[inline(always)]
    pub fn address(self) -> Word {
        self.start.expose_provenance()
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> Option<T> {
        // SAFETY: it is one of the elements that were promised.
        (index < self.len).then(|| unsafe { self.start.add(index).read_unaligned() })
    }

    pub fn set(self, index: usize, value: T) {
        if index < self.len {
            // SAFETY: as in `get`.
            unsafe { self.start.add(index).write_unaligned(value) }
        }
    }
}

/// They are words or `int`s, as the host MPI has them.
#[derive(Clone, Copy, PartialEq)]
pub struct Handles(Array<u32>);

impl Handles {
    /// # Safety
    /// As for [`Array::new`].
    #[inline(always)]
    pub unsafe fn new(start: Word, len: usize) -> Self {
        // SAFETY: by this function's contract.
        Self(unsafe { Array::new(start, len) })
    }

    #[inline(always)]
    pub fn address(self) -> Word {
        self.0.address()
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    #[inline(always)]
    fn as_words(self) -> Option<Words> {
        ABI.has_wide_handles().then_some(Array { start: self.0.start.cast(), len: self.0.len })
    }

    /// Zero beyond its end, which is no handle.
    #[inline(always)]
    pub fn at(self, index: usize) -> Word {
        self.as_words()
            .map_or_else(
                || self.0.get(index).map(|handle| handle as Word),
                |words| words.get(index),
            )
            .unwrap_or(0)
    }

    pub fn set_first(self, handle: Word) {
        self.as_words().map_or_else(|| self.0.set(0, handle as u32), |words| words.set(0, handle));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_access_goes_beyond_the_length_or_through_a_null_pointer() {
        let mut values = [1, 2, 3];
        // SAFETY: the array has more than two elements.
        let (two, null) =
            unsafe { (Ints::new(crate::host::array(&mut values), 2), Ints::new(0, 5)) };
        (0..4).for_each(|index| [two, null].iter().for_each(|array| array.set(index, 7)));
        assert_eq!([two.get(1), two.get(2), null.get(0)], [Some(7), None, None]);
        assert_eq!(values, [7, 7, 3]);
    }
}
