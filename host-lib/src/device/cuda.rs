//! CUDA, through the driver API. A stream writes the trigger and watches the agent's completion itself.
//!
//! Commands are enqueued in an order in which they could run one by one, and the order between a trigger and its
//! completion is an event too, as the documentation of stream memory operations asks.

use super::backend::{Backend, Replay, SLOTS, Trigger};
use super::pieces::Memory;
use crate::Result;
use crate::link::Guard;
use crate::posting::queue::Queue;
use cudarc::driver::sys::{self, CUcontext, CUdeviceptr, CUevent, CUresult, CUstream};
use dpucoll_common::descriptor::Receipt;
use dpucoll_common::launcher::variable;
use dpucoll_common::memory::Window;
use dpucoll_common::{ensure, error, lock};
use std::ffi::c_void;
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

    /// For calls that would otherwise be refused, and end the capture, while any thread captures a graph.
    fn run_beside_captures<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it only swaps this thread's mode, and then swaps it back.
        self.run(|| unsafe {
            driver!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
            let outcome = work();
            driver!(cuThreadExchangeStreamCaptureMode(&mut mode)).and(outcome)
        })
    }

    /// `stream` must be a stream, or null.
    unsafe fn of(stream: CUstream) -> Result<Self> {
        check()?;
        let mut context = null_mut();
        // SAFETY: by this function's contract.
        unsafe { driver!(cuStreamGetCtx(stream, &mut context)) }.map(|()| Self(context))
    }

    /// It is urgent, and does not wait for the default stream.
    fn new_stream(self) -> Result<CUstream> {
        let (mut stream, apart) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it fills in one handle.
        self.run(|| unsafe { driver!(cuStreamCreateWithPriority(&mut stream, apart, -1)) })?;
        Ok(stream)
    }
}

/// Host memory that every context can reach.
struct Pinned(Window, Context);

impl Pinned {
    fn guard(window: Window, context: Context) -> Result<Guard> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the window has pages of its own, and is kept until they are unregistered.
        context.run_beside_captures(|| unsafe {
            driver!(cuMemHostRegister_v2(window.as_ptr().cast(), window.len(), flags))
        })?;
        Ok(Box::new(Self(window, context)))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it was registered at this address.
        let _ = self.1.run_beside_captures(|| unsafe {
            driver!(cuMemHostUnregister(self.0.as_ptr().cast()))
        });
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
        // SAFETY: by this function's contract.
        let context = unsafe { Context::of(callers) }?;
        let (returning, freed) = (context.new_stream()?, [null_mut(); SLOTS]);
        let mut own = Self { callers, returning, context, fired: null_mut(), freed };
        // SAFETY: each call fills in one handle.
        context.run(|| unsafe {
            let untimed = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            own.freed
                .iter_mut()
                .chain([&mut own.fired])
                .try_for_each(|event| driver!(cuEventCreate(event, untimed)))
        })?;
        Ok(own)
    }

    /// The return stream waits for what the caller's has been given so far.
    fn pass_on(&self) -> Result<()> {
        // SAFETY: all three are live.
        self.context.run(|| unsafe {
            driver!(cuEventRecord(self.fired, self.callers))?;
            driver!(cuStreamWaitEvent(self.returning, self.fired, 0))
        })
    }

    /// The capture's id and its graph, if the caller's stream is in one.
    fn capture(&self) -> Result<Option<(u64, sys::CUgraph)>> {
        use sys::CUstreamCaptureStatus::*;
        let (mut status, mut id, mut graph) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
        // SAFETY: the caller's stream is live, and its dependencies are not asked for.
        self.context.run(|| unsafe {
            driver!(cuStreamGetCaptureInfo_v2(
                self.callers,
                &mut status,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut()
            ))
        })?;
        ensure!(
            status != CU_STREAM_CAPTURE_STATUS_INVALIDATED,
            InvalidArgument,
            "the stream's capture has been invalidated by an earlier call; end it"
        );
        Ok((status == CU_STREAM_CAPTURE_STATUS_ACTIVE).then_some((id, graph)))
    }
}

impl Backend for Streams {
    fn check(&self, memory: &Memory, bytes: u64) -> Result<()> {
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
            driver!(cuStreamWriteValue32_v2(self.callers, seen_by_device(word.as_ptr())?, value, 0))
        })?;
        self.pass_on()
    }

    fn capturing(&self) -> Result<Option<u64>> {
        Ok(self.capture()?.map(|(id, _)| id))
    }

    fn record(&mut self, replay: Replay) -> Result<()> {
        unsafe extern "C" fn start(replay: *mut c_void) {
            // SAFETY: the graph keeps the box that `record` made.
            (unsafe { &*replay.cast::<Replay>() }.start)();
        }
        unsafe extern "C" fn forget(replay: *mut c_void) {
            // SAFETY: the driver calls this once, when no replay can run any more.
            drop(unsafe { Box::from_raw(replay.cast::<Replay>()) });
        }
        let (_, graph) =
            self.capture()?.ok_or_else(|| error!(InvalidArgument, "the capture has ended"))?;
        let (done, mut object) = (replay.done.as_ptr(), null_mut());
        let replay = Box::into_raw(Box::new(replay)).cast();
        let unordered = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let moved = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        let equal = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ as u32;
        // SAFETY: the graph takes over the box, which keeps the word's memory, and that is in the staging.
        self.context.run(|| unsafe {
            driver!(cuUserObjectCreate(&mut object, replay, Some(forget), 1, unordered))?;
            driver!(cuGraphRetainUserObject(graph, object, 1, moved))?;
            driver!(cuLaunchHostFunc(self.callers, Some(start), replay))?;
            self.pass_on()?;
            driver!(cuStreamWaitValue32_v2(self.returning, seen_by_device(done)?, 1, equal))?;
            driver!(cuStreamWriteValue32_v2(self.returning, seen_by_device(done)?, 0, 0))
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
        let _ = self
            .context
            .run_beside_captures(|| unsafe { driver!(cuStreamSynchronize(self.returning)) });
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        // SAFETY: they are ours, and those that were never made are skipped.
        let _ = self.context.run(|| unsafe {
            let mut events =
                self.freed.into_iter().chain([self.fired]).filter(|event| !event.is_null());
            events.try_for_each(|event| driver!(cuEventDestroy_v2(event)))?;
            driver!(cuStreamDestroy_v2(self.returning))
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

/// For the torch backend: a new stream in the context of `other`, which is never destroyed.
///
/// # Safety
/// `other` must be a stream.
pub unsafe fn stream_beside(other: *mut c_void) -> Result<*mut c_void> {
    // SAFETY: by this function's contract.
    Ok(unsafe { Context::of(other.cast()) }?.new_stream()?.cast())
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
