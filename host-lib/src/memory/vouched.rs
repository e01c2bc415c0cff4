//! The promise that a caller's memory may be used, made once where an operation is posted and carried by these types.
#![allow(unsafe_code)]

use crate::posting::operation::{Operation, Slice};
use dpucoll_common::{Result, error};

/// An operation whose buffers and words may be used.
#[derive(Clone, Copy)]
pub struct Vouched<'a>(&'a Operation);

/// Bytes of a caller's that may be used.
#[derive(Clone, Copy, Default)]
pub struct Lent {
    address: usize,
    bytes: usize,
}

impl Operation {
    /// # Safety
    /// Its buffers and words must stay valid, and nothing else may write them or read its output, until every request
    /// that is made of it has been collected. For a request that is dropped, that is until the agent has finished.
    pub(crate) unsafe fn vouch(&self) -> Vouched<'_> {
        Vouched(self)
    }
}

impl std::ops::Deref for Vouched<'_> {
    type Target = Operation;

    fn deref(&self) -> &Operation {
        self.0
    }
}

impl Vouched<'_> {
    /// The start of one of its buffers, or one of its words.
    pub fn lend(self, address: usize, bytes: u64) -> Result<Lent> {
        let Operation { input, output, dtype, trigger, signal, .. } = self.0;
        let holds = |slice: &Slice| {
            slice.address == address && bytes <= slice.len.saturating_mul(dtype.size() as u64)
        };
        let is_word = bytes == 8 && trigger.iter().chain(signal).any(|(word, _)| *word == address);
        match bytes == 0 || holds(input) || holds(output) || is_word {
            true => Ok(Lent { address, bytes: bytes as usize }),
            false => Err(error!(InvalidArgument, "the call reaches beyond its buffer")),
        }
    }
}

impl Lent {
    /// # Safety
    /// The bytes must stay valid for as long as this, or anything that is made with it, lives.
    pub unsafe fn new(address: usize, bytes: usize) -> Self {
        Self { address, bytes }
    }

    pub fn address(self) -> usize {
        self.address
    }

    pub fn bytes(self) -> usize {
        self.bytes
    }
}
