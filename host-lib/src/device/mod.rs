//! Collectives on a GPU's memory, in the order of its stream.
//!
//! [`Stream::enqueue`] returns at once. The collective starts when the stream's earlier work has finished, and
//! its later work sees the result. In between, the device's copy engines and the agent pass pieces of the buffer
//! to each other through registered memory, and no kernel runs.
//!
//! If the team fails or the agent dies, the stream goes on, the output is undefined, and the request has the error.

#![allow(unsafe_code)]

mod backend;
mod cuda;
mod graph;
mod opencl;
mod pieces;
mod stream;

#[doc(hidden)]
pub use cuda::{check as check_cuda, copy as copy_with_cuda, stream_beside as cuda_stream_beside};
pub use pieces::Memory;
pub use stream::Stream;
