//! Lets tokio watch a descriptor that it has no type for.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub fn watch<F: AsFd + AsRawFd + 'static>(file: F, interest: Interest) -> io::Result<AsyncFd<F>> {
    // SAFETY: the files that are passed own their descriptors, so each stays open, with one number, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(file, interest) }?)
}
