//! CUDA, through the driver API. A stream writes the trigger and watches the agent's completion itself.
//!
//! Commands are enqueued in an order in which they could run one by one, and the order between a trigger and its
//! completion is an event too, as the documentation of stream memory operations asks.

use super::backend::{Backend, SLOTS, Trigger};
use super::pieces::Memory;
use crate::Result;
use crate::link::Guard;
use crate::queue::Queue;
use cudarc::driver::sys::{self, CUcontext, CUdeviceptr, CUevent, CUresult, CUstream};
use dpucoll_common::descriptor::Receipt;
use dpucoll_common::launcher::variable;
use dpucoll_common::memory::Window;
use dpucoll_common::{ensure, error, lock};
use std::ptr::null_mut;
use std::sync::LazyLock;

/// Before it, stream memory operations needed a parameter of the kernel module.
const OLDEST_DRIVER: i32 = 12000;

/// Calls the driver. The caller vouches for the arguments.
macro_rules! driver {
    ($function:ident($($argument:expr),*)) => {
        match sys::$function($($argument),*) {
            CUresult::CUDA_SUCCESS => Ok(()),
            code => Err(error!(System, "{} failed with {code:?}", stringify!($function))),
        }
    };
}

/// The crate panics where a library or a function is missing, so that is ruled out first.
static DRIVER: LazyLock<Result<()>> = LazyLock::new(|| {
    ensure!(
        variable("DPUCOLL_CUDA").is_some_and(|value| value == "1"),
        InvalidArgument,
        "dpucoll's CUDA support has not run on a GPU yet; set DPUCOLL_CUDA=1 to try it"
    );
    let mut version = 0;
    // SAFETY: loading the driver runs nothing but its own set-up.
    unsafe {
        ensure!(sys::is_culib_present(), System, "there is no CUDA driver (libcuda.so.1)");
        driver!(cuDriverGetVersion(&mut version))?;
        ensure!(
            version >= OLDEST_DRIVER,
            System,
            "the CUDA driver is {version}, and 12000 is needed"
        );
        driver!(cuInit(0))
    }
});

/// For `dpucoll perf`: whether CUDA is turned on, and its driver fit.
pub fn check() -> Result<()> {
    DRIVER.clone()
}

#[derive(Clone, Copy)]
struct Context(CUcontext);

// SAFETY: the driver allows a context, and what is made in it, to be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}
// SAFETY: as above.
unsafe impl Send for Streams {}

impl Context {
    fn run<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the caller's stream or memory keeps the context alive, and the push is undone.
        unsafe {
            driver!(cuCtxPushCurrent_v2(self.0))?;
            let outcome = work();
            driver!(cuCtxPopCurrent_v2(&mut null_mut())).and(outcome)
        }
    }
}

/// Host memory that every context can reach.
struct Pinned(Window, Context);

impl Pinned {
    fn guard(window: Window, context: Context) -> Result<Guard> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the window has pages of its own, and is kept until they are unregistered.
        context.run(|| unsafe {
            driver!(cuMemHostRegister_v2(window.as_ptr().cast(), window.len(), flags))
        })?;
        Ok(Box::new(Self(window, context)))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it was registered at this address.
        let _ = self.1.run(|| unsafe { driver!(cuMemHostUnregister(self.0.as_ptr().cast())) });
    }
}

/// `pinned` must be in a `Pinned`, and a context current.
unsafe fn seen_by_device(pinned: *mut u8) -> Result<CUdeviceptr> {
    let mut address = 0;
    // SAFETY: by this function's contract.
    unsafe { driver!(cuMemHostGetDevicePointer_v2(&mut address, pinned.cast(), 0)) }
        .map(|()| address)
}

fn address_of(memory: &Memory) -> CUdeviceptr {
    (memory.handle as u64).saturating_add(memory.offset)
}

pub struct Streams {
    callers: CUstream,
    returning: CUstream,
    context: Context,
    /// A wait takes an event as it is then, so each can be recorded again at once.
    fired: CUevent,
    freed: [CUevent; SLOTS],
}

impl Streams {
    /// `callers` must be a stream, or null.
    pub unsafe fn new(callers: CUstream) -> Result<Self> {
        check()?;
        let (mut context, none) = (null_mut(), [null_mut(); SLOTS]);
        // SAFETY: by this function's contract.
        unsafe { driver!(cuStreamGetCtx(callers, &mut context)) }?;
        let context = Context(context);
        let mut own =
            Self { callers, returning: null_mut(), context, fired: null_mut(), freed: none };
        // SAFETY: each call fills in one handle.
        context.run(|| unsafe {
            let apart = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            let untimed = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            driver!(cuStreamCreate(&mut own.returning, apart))?;
            own.freed
                .iter_mut()
                .chain([&mut own.fired])
                .try_for_each(|event| driver!(cuEventCreate(event, untimed)))
        })?;
        Ok(own)
    }
}

impl Backend for Streams {
    fn check(&self, memory: &Memory, bytes: u64) -> Result<()> {
        let mut capture = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the caller's stream is live.
        self.context.run(|| unsafe { driver!(cuStreamIsCapturing(self.callers, &mut capture)) })?;
        // A replay would find the agent's answer to the first run, and leave its data unreduced.
        ensure!(
            capture == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
            InvalidArgument,
            "a collective cannot be captured into a CUDA graph; make it outside the capture"
        );
        let is_known = |address| owner_of(address).is_some();
        let (first, last) = (address_of(memory), address_of(memory).saturating_add(bytes - 1));
        ensure!(
            is_known(first) && is_known(last),
            InvalidArgument,
            "{bytes} bytes at {first:#x} are not CUDA's"
        );
        Ok(())
    }

    fn attach(&mut self, queue: &Queue, staging: &Window) -> Result<Guard> {
        let board = Window::whole(queue.link.board().locate(0).0.0.clone());
        let pin = &mut *lock(&queue.board_pin);
        if pin.is_none() {
            *pin = Some(Pinned::guard(board, self.context)?);
        }
        Pinned::guard(staging.clone(), self.context)
    }

    fn copy_out(&mut self, memory: &Memory, offset: u64, to: &Window) -> Result<()> {
        let from = address_of(memory) + offset;
        // SAFETY: the caller of `enqueue` vouches for the device's memory, and the staging is pinned.
        self.context.run(|| unsafe {
            driver!(cuMemcpyDtoHAsync_v2(to.as_ptr().cast(), from, to.len(), self.callers))
        })
    }

    fn fire(&mut self, Trigger { word, value, .. }: Trigger) -> Result<()> {
        // SAFETY: the word is in the staging. With no flags, the write comes after a memory barrier.
        self.context.run(|| unsafe {
            driver!(cuStreamWriteValue32_v2(
                self.callers,
                seen_by_device(word.as_ptr())?,
                value,
                0
            ))?;
            driver!(cuEventRecord(self.fired, self.callers))?;
            driver!(cuStreamWaitEvent(self.returning, self.fired, 0))
        })
    }

    fn await_agent(&mut self, queue: &Queue, Receipt { slot, serial }: Receipt) -> Result<Guard> {
        let (board, offset) = queue.link.board().locate(slot);
        // It compares cyclically, so a slot that has been used again since still lets it pass.
        let reached = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: `attach` has pinned the board, which holds the slot.
        self.context.run(|| unsafe {
            let word = seen_by_device(board.0.as_ptr().add(offset))?;
            driver!(cuStreamWaitValue32_v2(self.returning, word, serial, reached))
        })?;
        Ok(Box::new(()))
    }

    fn copy_in(&mut self, from: &Window, memory: &Memory, offset: u64) -> Result<()> {
        let (to, len) = (address_of(memory) + offset, from.len());
        // SAFETY: as in `copy_out`.
        self.context.run(|| unsafe {
            driver!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), len, self.returning))
        })
    }

    fn free(&mut self, slot: usize) -> Result<()> {
        // SAFETY: both are live.
        self.context.run(|| unsafe { driver!(cuEventRecord(self.freed[slot], self.returning)) })
    }

    fn await_free(&mut self, slot: usize) -> Result<()> {
        // SAFETY: both are live.
        self.context
            .run(|| unsafe { driver!(cuStreamWaitEvent(self.callers, self.freed[slot], 0)) })
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn drain(&mut self) {
        // SAFETY: it is live.
        let _ = self.context.run(|| unsafe { driver!(cuStreamSynchronize(self.returning)) });
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        // SAFETY: they are ours, and those that were never made are skipped.
        let _ = self.context.run(|| unsafe {
            let mut events =
                self.freed.into_iter().chain([self.fired]).filter(|event| !event.is_null());
            events.try_for_each(|event| driver!(cuEventDestroy_v2(event)))?;
            if self.returning.is_null() {
                Ok(())
            } else {
                driver!(cuStreamDestroy_v2(self.returning))
            }
        });
    }
}

/// The context of the allocation at an address, which is null for memory from a pool. It reads nothing there.
fn owner_of(address: u64) -> Option<Context> {
    let (mut context, wanted): (CUcontext, _) =
        (null_mut(), sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT);
    // SAFETY: that attribute is a context.
    unsafe { driver!(cuPointerGetAttribute((&raw mut context).cast(), wanted, address)) }.ok()?;
    Some(Context(context))
}

/// For the MPI layer: a blocking copy, one end of which is `on_device`. `None` if that is not CUDA's, or CUDA is off.
///
/// # Safety
/// Both ends must hold `bytes`.
pub unsafe fn copy(to: usize, from: usize, bytes: usize, on_device: usize) -> Option<Result<()>> {
    DRIVER.as_ref().ok()?;
    let context = owner_of(on_device as u64).filter(|context| !context.0.is_null())?;
    // The per-thread stream, so that it does not wait for the program's kernels.
    let stream: CUstream = std::ptr::without_provenance_mut(2);
    // SAFETY: by this function's contract. Addresses are unified, so the driver finds the direction.
    Some(context.run(|| unsafe {
        driver!(cuMemcpyAsync(to as u64, from as u64, bytes, stream))?;
        driver!(cuStreamSynchronize(stream))
    }))
}
