//! A collective and the memory that it works on.

use crate::{Collective, DataType};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slice {
    pub address: usize,
    /// In elements.
    pub len: u64,
}

/// A collective and the addresses of its buffers. Lengths count elements, and give the
/// operation's counts as they do for [`Data`](crate::Data).
#[derive(Clone, Debug)]
pub struct Operation {
    pub(crate) collective: Collective,
    pub(crate) dtype: DataType,
    pub(crate) input: Slice,
    pub(crate) output: Slice,
    pub(crate) in_place: bool,
    pub(crate) trigger: Option<(usize, u64)>,
    /// Set if it stands for all the team's ranks on this node: the word in which the agent tells them, and its value.
    pub(crate) signal: Option<(usize, u64)>,
    /// Another rank of the node posts this one's part, so the agent is not given its buffers.
    pub(crate) is_bystander: bool,
    pub(crate) is_awaited: bool,
}

impl Operation {
    /// An operation with no buffers yet.
    pub fn new(collective: Collective, dtype: DataType) -> Self {
        Self {
            collective,
            dtype,
            input: Slice::default(),
            output: Slice::default(),
            in_place: false,
            trigger: None,
            signal: None,
            is_bystander: false,
            is_awaited: false,
        }
    }

    /// Sets the input.
    pub fn input(self, start: *const u8, len: usize) -> Self {
        Self {
            input: Slice { address: start.expose_provenance(), len: len as u64 },
            in_place: false,
            ..self
        }
    }

    /// Sets the output. It may overlap the input only as NCCL's in-place calls do: the two are the
    /// same, or one is this rank's own block of the other.
    pub fn output(self, start: *mut u8, len: usize) -> Self {
        Self {
            output: Slice { address: start.expose_provenance(), len: len as u64 },
            in_place: false,
            ..self
        }
    }

    /// Sets one buffer for both.
    pub fn in_place(self, start: *mut u8, len: usize) -> Self {
        Self { in_place: true, ..self.output(start, len) }
    }

    /// Holds the operation back until `word` is at least `value`. Whoever fills the input then
    /// starts it with one release store. A word in a [`Buffer`](crate::Buffer) is seen soonest.
    pub fn trigger(self, word: *const u64, value: u64) -> Self {
        Self { trigger: Some((word.expose_provenance(), value)), ..self }
    }

    /// For dpucoll's bindings: the caller does nothing but wait, so it may do the work, or copy the result.
    #[doc(hidden)]
    pub fn awaited(self, is_awaited: bool) -> Self {
        Self { is_awaited, ..self }
    }
}
