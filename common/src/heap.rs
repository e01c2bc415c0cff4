//! What the preloaded heap layer offers the host libraries in its process. The two may be of different
//! releases, so a change to these layouts needs a new symbol.
#![allow(unsafe_code)]

use crate::launcher::variable;
use crate::{Result, error};
use std::sync::OnceLock;

/// Smaller allocations are not watched.
pub const SMALLEST_BLOCK_BYTES: usize = 64 << 10;

/// How a session's agent reaches a block.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Reach {
    /// Through its file. The operation starts now and owns every byte of the buffer, so pages may move.
    File = 0,
    /// Through its file, if all the buffer's pages are there already.
    FileAsItIs = 1,
    /// By RDMA, through a registration that the session keeps.
    Registration = 2,
}

#[repr(C)]
pub struct Use {
    pub address: usize,
    pub len: usize,
    pub reach: u32,
    /// False if another loan follows for the same operation. Then nothing moves, and no use is counted.
    pub counts: bool,
    /// False if the borrower maps the file, and copies the edges there itself.
    pub stores_edges: bool,
}

/// A buffer's place in its block, which holds until the loan is ended.
#[derive(Default)]
#[repr(C)]
pub struct Loan {
    /// The same for as long as the block's file or registration can be used.
    pub id: u64,
    pub block: usize,
    pub block_len: usize,
    /// Where the buffer starts in the file.
    pub offset: usize,
    /// Bytes at the buffer's start and at its end of which the file holds only a copy.
    pub edges: [u32; 2],
    pub file: i32,
}

#[repr(C)]
pub struct Heap {
    pub is_movable: extern "C" fn(address: usize, len: usize) -> bool,
    pub lend: extern "C" fn(&Use, &mut Loan) -> bool,
    pub end_loan: extern "C" fn(block: usize, id: u64),
    pub is_current: extern "C" fn(block: usize, id: u64) -> bool,
    /// Changes whenever an id stops being current.
    pub retired: extern "C" fn() -> u64,
    /// Says that something else, such as a network card, relies on this range's pages.
    pub fix: extern "C" fn(address: usize, len: usize),
}

/// `None` if the layer is not loaded, is turned off, or stands beside another allocator.
pub fn find() -> Option<&'static Heap> {
    type Entry = Option<extern "C" fn() -> Option<&'static Heap>>;
    static HEAP: OnceLock<Option<&'static Heap>> = OnceLock::new();
    // SAFETY: the layer defines the symbol as such a function.
    *HEAP.get_or_init(|| unsafe {
        let entry = libc::dlsym(libc::RTLD_DEFAULT, c"dpucoll_heap_1".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Entry>(entry)?()
    })
}

pub fn is_wanted() -> Result<bool> {
    let text = variable("DPUCOLL_HEAP").unwrap_or("on".into());
    match text.to_ascii_lowercase().as_str() {
        "on" | "1" | "true" | "yes" => Ok(true),
        "off" | "0" | "false" | "no" => Ok(false),
        _ => Err(error!(InvalidArgument, "DPUCOLL_HEAP must be on or off, not {text:?}")),
    }
}
