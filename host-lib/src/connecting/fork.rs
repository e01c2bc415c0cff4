//! Keeps a forked child out of its parent's sessions.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};

static FORKS: AtomicU32 = AtomicU32::new(0);
static WITHHELD: AtomicU32 = AtomicU32::new(0);
static SOCKETS: [AtomicI32; 256] = [const { AtomicI32::new(-1) }; 256];

/// The process in which it was made.
#[derive(Clone, Copy)]
pub struct Owner(u32);

impl Owner {
    pub fn this_process() -> Self {
        static WATCH: Once = Once::new();
        // SAFETY: the handler does only what is allowed in a forked child.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(enter_child)) });
        Self(FORKS.load(Relaxed))
    }

    pub fn is_this_process(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    pub fn check(self) -> crate::Result<()> {
        dpucoll_common::ensure!(
            self.is_this_process(),
            InvalidArgument,
            "this session belongs to the parent process; connect again after fork"
        );
        Ok(())
    }
}

/// Keeps a socket from forked children, so that the other end sees it close when this process dies.
pub struct Uninherited(Option<&'static AtomicI32>);

impl Uninherited {
    /// It must be dropped before the socket is closed.
    pub fn new(socket: BorrowedFd<'_>) -> Self {
        Self(
            SOCKETS.iter().find(|slot| {
                slot.compare_exchange(-1, socket.as_raw_fd(), Relaxed, Relaxed).is_ok()
            }),
        )
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        self.0.inspect(|slot| slot.store(-1, Relaxed));
    }
}

/// Stands for some of the program's own memory that a forked child would lack.
#[cfg(feature = "verbs")]
pub struct Withheld(Owner);

#[cfg(feature = "verbs")]
impl Withheld {
    pub fn new() -> Self {
        WITHHELD.fetch_add(1, Relaxed);
        Self(Owner::this_process())
    }
}

#[cfg(feature = "verbs")]
impl Drop for Withheld {
    fn drop(&mut self) {
        WITHHELD.fetch_sub(self.0.is_this_process().into(), Relaxed);
    }
}

extern "C" fn enter_child() {
    FORKS.fetch_add(1, Relaxed);
    if WITHHELD.swap(0, Relaxed) > 0 {
        let warning = b"dpucoll: this process was forked while buffers were registered for RDMA, and on this kernel \
            it lacks their pages; fork between operations, or use Linux 5.13 or later\n";
        // SAFETY: writing is allowed after a fork.
        unsafe { libc::write(libc::STDERR_FILENO, warning.as_ptr().cast(), warning.len()) };
    }
    for socket in SOCKETS.iter().map(|slot| slot.load(Relaxed)).filter(|socket| *socket >= 0) {
        // SAFETY: these calls are allowed after a fork. The number stays open for its owner to close.
        unsafe {
            let nothing = libc::eventfd(0, 0);
            libc::dup3(nothing, socket, libc::O_CLOEXEC);
            libc::close(nothing);
        }
    }
}
