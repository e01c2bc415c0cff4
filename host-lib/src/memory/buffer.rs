//! A typed slice of registered memory.

#![allow(unsafe_code)]

use crate::Element;
use crate::memory::allocator::Allocation;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

/// Memory that the agent reaches with no copy or registration. Make one with
/// [`Session::alloc`](crate::Session::alloc), and use it as a slice.
///
/// A forked child shares it with its parent instead of getting a copy.
pub struct Buffer<T> {
    allocation: Arc<Allocation>,
    /// Elements of the allocation that no other `Buffer` covers.
    range: Range<usize>,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    pub(crate) fn new(allocation: Allocation) -> Self {
        Self {
            range: 0..allocation.window.len() / size_of::<T>(),
            allocation: Arc::new(allocation),
            element: PhantomData,
        }
    }

    /// Takes the elements from `at` on, or none if there are fewer, as a buffer of their own. The
    /// two can then be in different operations at once.
    pub fn split_off(&mut self, at: usize) -> Self {
        let middle = self.range.start + at.min(self.range.len());
        let end = std::mem::replace(&mut self.range.end, middle);
        Self { allocation: self.allocation.clone(), range: middle..end, element: PhantomData }
    }

    /// Undoes [`split_off`](Self::split_off). Returns `next` if it does not start where this ends.
    pub fn unsplit(&mut self, next: Self) -> Result<(), Self> {
        if !Arc::ptr_eq(&self.allocation, &next.allocation) || self.range.end != next.range.start {
            return Err(next);
        }
        self.range.end = next.range.end;
        Ok(())
    }

    fn start(&self) -> *mut T {
        self.allocation.window.as_ptr().cast::<T>().wrapping_add(self.range.start)
    }
}

impl<T: Element> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the range is aligned, zeroed at first and ours alone. The agent writes it only for
        // an operation, which owns or mutably borrows the buffer meanwhile.
        unsafe { std::slice::from_raw_parts(self.start(), self.range.len()) }
    }
}

impl<T: Element> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.range.len()) }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
