//! Tells a forked child from the process that opened a session, without a system call.

#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which it was made.
#[derive(Clone, Copy)]
pub struct Owner(u32);

impl Owner {
    pub fn this_process() -> Self {
        extern "C" fn count() {
            FORKS.fetch_add(1, Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only touches an atomic, which is allowed in a forked child.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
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
