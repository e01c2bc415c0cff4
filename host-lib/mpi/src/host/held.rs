//! Keeps a program's op or datatype for a call that will use it later. MPI lets the program free it meanwhile.

use super::{ABI, Code, Handles, SUCCESS, Word, out};
use dpucoll_common::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Handle {
    Op(Word),
    Datatype(Word),
}

#[derive(Default)]
struct Holders {
    count: usize,
    is_freed: bool,
}

static HELD: Mutex<BTreeMap<Handle, Holders>> = Mutex::new(BTreeMap::new());

pub struct Held(Handle);

impl Held {
    pub fn new(handle: Handle) -> Self {
        lock(&HELD).entry(handle).or_default().count += 1;
        Self(handle)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut held = lock(&HELD);
        let Some(holders) = held.get_mut(&self.0) else { return };
        holders.count -= 1;
        if holders.count == 0 && held.remove(&self.0).is_some_and(|holders| holders.is_freed) {
            // Freeing runs the program's callbacks, which may free others.
            drop(held);
            match self.0 {
                Handle::Op(mut op) => host!("Op_free", out(&mut op)),
                Handle::Datatype(mut datatype) => host!("Type_free", out(&mut datatype)),
            };
        }
    }
}

/// `None` if the handle at `place` is not held, and so is the host MPI's to free now.
fn free_later(
    place: Handles,
    sort: fn(Word) -> Handle,
    null: impl FnOnce() -> Word,
) -> Option<Code> {
    let mut held = lock(&HELD);
    if place.len() == 0 || held.is_empty() {
        return None;
    }
    held.get_mut(&sort(place.at(0)))?.is_freed = true;
    place.set_first(null());
    Some(SUCCESS)
}

wrap!("Op_free", (address), |host, place = Handles[address; 1]| free_later(place, Handle::Op, || ABI.no_op).unwrap_or_else(host));
wrap!("Type_free", (address), |host, place = Handles[address; 1]| {
    free_later(place, Handle::Datatype, || ABI.no_datatype).unwrap_or_else(host)
});
