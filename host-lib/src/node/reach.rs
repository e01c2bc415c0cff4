//! Whether the processor can touch an address, or it is a GPU's. Nothing is dereferenced.

#![allow(unsafe_code)]

use crate::memory::valgrind;
use std::cell::{Cell, OnceCell};
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// From this size, the time that the stricter question takes does not show.
const STRICT_FROM_BYTES: usize = 256 << 10;
const KEPT: usize = 256;

/// A buffer's first byte stands for all of it.
#[inline]
pub fn is_host_memory(address: usize, bytes: usize) -> bool {
    unsafe extern "C" {
        /// What glibc's `sbrk` returns. UCX replaces that function with one that makes system calls.
        safe static __curbrk: AtomicUsize;
    }
    let heap_end = __curbrk.load(Relaxed);
    (*HEAP_START..heap_end).contains(&address) || is_elsewhere_on_host(address, bytes)
}

fn is_elsewhere_on_host(address: usize, bytes: usize) -> bool {
    thread_local!(static READABLE: [Cell<usize>; KEPT] = const { [const { Cell::new(usize::MAX) }; KEPT] });
    // An address that is unmapped may become a GPU's. Where there is none, asking again would only catch a wild pointer.
    let (page, may_keep) = (address / 4096, bytes < STRICT_FROM_BYTES && !*HAS_GPU_DRIVER);
    READABLE.with(|readable| {
        let kept =
            &readable[page.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - KEPT.ilog2())];
        let is_host =
            (may_keep && kept.get() == page) || is_on_stack(address) || ask_kernel(address, bytes);
        if is_host && may_keep {
            kept.set(page);
        }
        is_host
    })
}

static HAS_GPU_DRIVER: LazyLock<bool> = LazyLock::new(|| {
    let devices = ["/dev/nvidiactl", "/dev/kfd", "/dev/dri/renderD128", "/dev/accel", "/dev/dxg"];
    devices.iter().any(|device| std::path::Path::new(device).exists())
});

/// The 47th field of the process's status. Above every address if it cannot be read.
static HEAP_START: LazyLock<usize> = LazyLock::new(|| {
    let status = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let start =
        status.rsplit(')').next().and_then(|fields| fields.split(' ').nth(45)?.parse().ok());
    start.filter(|start| *start > 0 && !valgrind::is_running()).unwrap_or(usize::MAX)
});

/// Only the part that is in use, above this frame, is surely mapped.
fn is_on_stack(address: usize) -> bool {
    thread_local!(static STACK: OnceCell<Range<usize>> = const { OnceCell::new() });
    let (here, stack) =
        ((&raw const address).addr(), STACK.with(|own| own.get_or_init(stack).clone()));
    stack.contains(&here) && (here..stack.end).contains(&address)
}

fn stack() -> Range<usize> {
    let (mut attributes, mut start, mut bytes) =
        (std::mem::MaybeUninit::uninit(), std::ptr::null_mut(), 0);
    // SAFETY: the attributes are used only once they have been filled in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut bytes);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    start.addr()..start.addr() + bytes
}

fn ask_kernel(address: usize, bytes: usize) -> bool {
    let is_refused = |result: i64| {
        result < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
    };
    if bytes >= STRICT_FROM_BYTES {
        // It refuses what it would refuse the agent: also a device's pages that the processor can read, slowly.
        let mut byte = 0u8;
        let [local, remote] = [(&raw mut byte).cast(), std::ptr::without_provenance_mut(address)]
            .map(|iov_base| libc::iovec { iov_base, iov_len: 1 });
        // SAFETY: it writes one byte of ours, and the kernel checks the other.
        let result = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
        if result > 0 || is_refused(result as i64) {
            return result > 0;
        }
    }
    // The cheapest call that reads a word: it compares it, and then wakes and moves no waiter. Valgrind would
    // complain of an output's word, and runs no GPU.
    let (word, compare) = (address & !3, libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG);
    // SAFETY: the kernel checks the address, and writes nothing.
    valgrind::is_running()
        || !is_refused(unsafe { libc::syscall(libc::SYS_futex, word, compare, 0, 0, word, 0) })
}
