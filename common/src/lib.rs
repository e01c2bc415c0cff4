//! What the host library and the agent share. Internal to dpucoll: nothing here is stable.

#![deny(clippy::unwrap_used, clippy::expect_used)]

#[cfg(not(all(target_os = "linux", target_endian = "little", target_pointer_width = "64")))]
compile_error!("dpucoll's shared layouts are for 64-bit little-endian Linux");

pub mod auth;
pub mod board;
pub mod call;
pub mod control;
pub mod descriptor;
pub mod error;
pub mod launcher;
pub mod limits;
pub mod line;
mod meaning;
pub mod memory;
pub mod processor;
pub mod rdma;
pub mod rounds;
pub mod signature;
pub mod slots;
pub mod team;
pub mod tls;
pub mod types;
pub mod values;
pub mod variables;

pub use error::{Error, ErrorKind, Result};

// `tests/loom.rs` builds the board on loom's instead.
use std::sync::atomic;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose data is whole between statements, so that poisoning means nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
