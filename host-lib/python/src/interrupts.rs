//! Answering Ctrl-C while a call blocks.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::Duration;

/// A blocked call lets Python run its signal handlers this often.
pub const SLICE: Duration = Duration::from_millis(100);

/// Runs a call that waits for other ranks in a thread, which is left behind on Ctrl-C.
pub fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> dpucoll::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    let receiver = Mutex::new(receiver);
    std::thread::Builder::new().spawn(move || sender.send(call()))?;
    loop {
        match py.detach(|| dpucoll_common::lock(&receiver).recv_timeout(SLICE)) {
            Ok(outcome) => return outcome.map_err(crate::errors::raise),
            Err(mpsc::RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(_) => {
                return Err(crate::errors::raise(dpucoll_common::error!(
                    System,
                    "dpucoll has a bug"
                )));
            }
        }
    }
}

static INTERRUPTS: AtomicU64 = AtomicU64::new(0);
static PYTHONS_HANDLER: OnceLock<Option<extern "C" fn(i32)>> = OnceLock::new();

extern "C" fn on_interrupt(signal: i32) {
    INTERRUPTS.fetch_add(1, Relaxed);
    PYTHONS_HANDLER.get().copied().flatten().inspect(|handler| handler(signal));
}

/// How many times SIGINT has come since the first call. Python tells only its main thread, and only
/// once that runs Python again.
#[pyfunction]
pub fn count_interrupts() -> u64 {
    // SAFETY: a plain handler is replaced by one that calls it, with the same flags and mask.
    PYTHONS_HANDLER.get_or_init(|| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGINT, std::ptr::null(), &mut action);
        let is_plain = action.sa_flags & libc::SA_SIGINFO == 0
            && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction);
        is_plain.then(|| {
            let previous =
                std::mem::replace(&mut action.sa_sigaction, on_interrupt as *const () as usize);
            libc::sigaction(libc::SIGINT, &action, std::ptr::null_mut());
            std::mem::transmute::<usize, extern "C" fn(i32)>(previous)
        })
    });
    INTERRUPTS.load(Relaxed)
}

/// A timeout from Python. One too long to count is none.
pub fn duration(seconds: Option<f64>) -> Option<Duration> {
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok())
}
