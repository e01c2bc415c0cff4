//! Gives a forked child its own copy of every block, as of the fork.
#![allow(unsafe_code)]

use crate::block::Block;
use crate::blocks::{Held, hold};
use crate::pages::Snapshot;
use std::cell::Cell;
use std::mem::ManuallyDrop;

/// The lock is held across the fork, so that the child's table is whole.
type Forking = Option<(Held, Vec<Snapshot>)>;

thread_local!(static FORKING: ManuallyDrop<Cell<Forking>> = const { ManuallyDrop::new(Cell::new(None)) });

pub fn watch() {
    // SAFETY: the handlers take only the table's lock, and the child inherits that held.
    unsafe { libc::pthread_atfork(Some(prepare), Some(resume_parent), Some(enter_child)) };
}

extern "C" fn prepare() {
    let forking = hold().map(|mut held| {
        held.0.keep_at_most(0);
        let snapshots = held.0.overlapping(0..usize::MAX).flat_map(Block::snapshots).collect();
        (held, snapshots)
    });
    FORKING.with(|place| place.set(forking));
}

extern "C" fn resume_parent() {
    FORKING.with(|place| place.take());
}

extern "C" fn enter_child() {
    if let Some((mut held, snapshots)) = FORKING.with(|place| place.take()) {
        snapshots.into_iter().for_each(Snapshot::install);
        held.0.overlapping(0..usize::MAX).for_each(Block::disown);
    }
}
