//! Decides, as the program loads, whether to watch its allocations.
#![allow(unsafe_code)]

use crate::next::{Word, call, symbol};
use std::ffi::CStr;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

const OFF: u8 = 0;
const PROBING: u8 = 1;
const REACHED: u8 = 2;
const ON: u8 = 3;

static STATE: AtomicU8 = AtomicU8::new(OFF);

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

/// Whether glibc is the allocator, and every call of it comes through this layer.
#[inline(always)]
pub fn is_on() -> bool {
    match STATE.load(Relaxed) {
        ON => true,
        PROBING => {
            STATE.store(REACHED, Relaxed);
            false
        }
        _ => false,
    }
}

extern "C" fn start() {
    if dpucoll_common::heap::is_wanted().unwrap_or(false) && precedes_glibc() && sees_every_free() {
        crate::fork::watch();
        STATE.store(ON, Relaxed);
    } else {
        STATE.store(OFF, Relaxed);
    }
}

fn precedes_glibc() -> bool {
    let file = |name: &CStr| {
        // SAFETY: the record is plain data, which `dladdr` fills in.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(symbol(libc::RTLD_NEXT, name) as *const _, &mut found);
            found.dli_fbase
        }
    };
    [c"malloc", c"realloc", c"free"].iter().all(|name| file(name) == file(c"gnu_get_libc_version"))
}

/// Comparing addresses would not do: a program that is not position-independent has its own for each.
fn sees_every_free() -> bool {
    let mut memory: Word = 0;
    [c"malloc", c"realloc", c"free"].into_iter().all(|name| {
        let function = symbol(libc::RTLD_DEFAULT, name);
        STATE.store(PROBING, Relaxed);
        memory = call(function, [memory.max(1), 1]);
        STATE.load(Relaxed) == REACHED
    })
}
