//! Library buffers, and the callers' own memory.

pub mod allocator;
pub mod buffer;
pub mod copies;
pub mod data;
pub mod valgrind;
pub mod vouched;
