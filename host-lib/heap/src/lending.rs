//! The functions that host libraries in this process find by name.
#![allow(unsafe_code)]

use crate::block::{Block, RETIRED};
use crate::blocks::with_blocks;
use crate::start::is_on;
use dpucoll_common::heap::{Heap, Loan, Use};
use std::sync::atomic::Ordering::Relaxed;

static HEAP: Heap = Heap { is_movable, lend, end_loan, is_current, retired, fix };

#[unsafe(no_mangle)]
extern "C" fn dpucoll_heap_1() -> Option<&'static Heap> {
    is_on().then_some(&HEAP)
}

fn with_block<T>(address: usize, action: impl FnOnce(&mut Block) -> T) -> Option<T> {
    with_blocks(|blocks| blocks.overlapping(address..address.saturating_add(1)).next().map(action))?
}

extern "C" fn is_movable(address: usize, len: usize) -> bool {
    with_block(address, |block| block.is_movable(&(address..address.saturating_add(len))))
        == Some(true)
}

extern "C" fn lend(wanted: &Use, loan: &mut Loan) -> bool {
    with_block(wanted.address, |block| block.lend(wanted).map(|made| *loan = made))
        .flatten()
        .is_some()
}

extern "C" fn end_loan(block: usize, id: u64) {
    with_blocks(|blocks| blocks.end_loan(block, id));
}

extern "C" fn is_current(block: usize, id: u64) -> bool {
    with_blocks(|blocks| blocks.is_current(block, id)).unwrap_or(true)
}

extern "C" fn retired() -> u64 {
    RETIRED.load(Relaxed)
}

extern "C" fn fix(address: usize, len: usize) {
    with_blocks(|blocks| {
        blocks.overlapping(address..address.saturating_add(len)).for_each(Block::fix)
    });
}
