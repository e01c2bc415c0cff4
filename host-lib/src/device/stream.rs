//! Posts a collective's pieces, and has the device feed them to the agent and fetch their results.

use super::backend::{Backend, SLOTS, Trigger};
use super::pieces::{Memory, Plan};
use super::{cuda, opencl};
use crate::allocator::Allocation;
use crate::fork::Owner;
use crate::link::Guard;
use crate::queue::Queue;
use crate::raw::submit_all;
use crate::{Collective, DataType, ErrorKind, Request, Result, Team};
use dpucoll_common::descriptor::Receipt;
use dpucoll_common::error::Context;
use dpucoll_common::types::Rank;
use std::ffi::c_void;
use std::sync::{Arc, mpsc};

/// The trigger has a cache line of its own, before the slots.
const HEADER_BYTES: usize = 128;
/// So that it has pages of its own, which the device can pin.
const LEAST_STAGING_BYTES: usize = 2 << 20;

/// One after another, a stream's collectives use the same staging.
struct Staging {
    _attached: Guard,
    memory: Arc<Allocation>,
    queue: Arc<Queue>,
    fired: u32,
}

/// A completion, and what to drop once it has come.
type Watch = (Arc<Queue>, Receipt, Guard);

/// An OpenCL queue or a CUDA stream, on which collectives can be enqueued. Dropping it waits for them.
pub struct Stream {
    backend: Box<dyn Backend>,
    /// The last is in use. Freeing an earlier one would mean waiting for the device.
    stagings: Vec<Staging>,
    watches: mpsc::Sender<Watch>,
    owner: Owner,
}

impl Stream {
    /// # Safety
    /// `queue` must be a `cl_command_queue`.
    pub unsafe fn opencl(queue: *mut c_void) -> Result<Self> {
        // SAFETY: by this function's contract.
        Self::new(Box::new(unsafe { opencl::Queues::new(queue) }?))
    }

    /// It has not run on a GPU yet, so it is refused unless `DPUCOLL_CUDA=1` is set.
    ///
    /// # Safety
    /// `stream` must be a `CUstream` that outlives the result, or null for the current context's default one.
    pub unsafe fn cuda(stream: *mut c_void) -> Result<Self> {
        // SAFETY: by this function's contract.
        Self::new(Box::new(unsafe { cuda::Streams::new(stream.cast()) }?))
    }

    fn new(backend: Box<dyn Backend>) -> Result<Self> {
        let (watches, all) = mpsc::channel::<Watch>();
        // It sleeps, and moves no data. It releases the device where that cannot see the agent's own signal.
        let watch = move || {
            all.into_iter().for_each(|(queue, receipt, _release)| queue.await_or_fail(receipt))
        };
        let thread = std::thread::Builder::new().name("dpucoll-stream".into()).spawn(watch);
        thread.or_fail(ErrorKind::System, "cannot start a stream's thread")?;
        Ok(Self { backend, stagings: Vec::new(), watches, owner: Owner::this_process() })
    }

    /// Enqueues a collective, which is in place if `input` and `output` are equal. Every rank must enqueue it
    /// on a stream too. The request only reports the outcome, and may be dropped.
    ///
    /// # Safety
    /// The memory must be of the stream's device, and stay allocated until the stream has passed this point.
    pub unsafe fn enqueue(
        &mut self,
        team: &Team,
        collective: Collective,
        dtype: DataType,
        [input, output]: [Memory; 2],
    ) -> Result<Request<()>> {
        self.owner.check()?;
        let kind = collective.kind;
        let in_context =
            |error: crate::Error| error.within(format_args!("{kind} on team {:?}", team.name()));
        let plan = Plan::new(collective, dtype, [input, output], (Rank(team.rank()), team.size()));
        let plan = plan.map_err(in_context)?;
        for (memory, bytes) in
            [input, output].iter().zip(plan.extents()).filter(|(_, bytes)| *bytes > 0)
        {
            self.backend.check(memory, bytes).map_err(in_context)?;
        }
        let (memory, first) = self.reserve(team.queue(), &plan).map_err(in_context)?;
        let slot = |index| {
            memory.window.part(HEADER_BYTES + index % SLOTS * plan.slot_bytes(), usize::MAX)
        };
        let word = memory.window.part(0, 8);
        let operation = |(index, piece)| {
            let value = u64::from(first) + index as u64;
            (team, plan.operation(piece, slot(index).as_ptr()).trigger(word.as_ptr().cast(), value))
        };
        let operations: Vec<_> = plan.pieces.iter().enumerate().map(operation).collect();
        let mut request = submit_all(&operations, false)?;
        request.guard(Box::new(memory.clone()));

        let Self { backend, watches, .. } = self;
        let mut feed = || -> Result<()> {
            for (index, (piece, receipt)) in plan.pieces.iter().zip(request.receipts()).enumerate()
            {
                if index >= SLOTS {
                    backend.await_free(index % SLOTS)?;
                }
                for (offset, staged, len) in plan.copies(&piece.inputs) {
                    backend.copy_out(&input, offset, &slot(index).part(staged, len))?;
                }
                backend.fire(Trigger {
                    word: word.clone(),
                    value: first + index as u32,
                    team: team.clone(),
                })?;
                let release = backend.await_agent(team.queue(), *receipt)?;
                let _ = watches.send((team.queue().clone(), *receipt, release));
                for (offset, staged, len) in plan.copies(&piece.outputs) {
                    backend.copy_in(
                        &slot(index).part(plan.output_offset() + staged, len),
                        &output,
                        offset,
                    )?;
                }
                backend.free(index % SLOTS)?;
            }
            backend.await_free((plan.pieces.len() - 1) % SLOTS)?;
            backend.flush()
        };
        // Pieces that will never be fired would keep every rank waiting.
        feed().inspect_err(|_| _ = team.abort()).map_err(in_context).map(|()| request)
    }

    /// Returns the staging, and the first piece's trigger value.
    fn reserve(&mut self, queue: &Arc<Queue>, plan: &Plan) -> Result<(Arc<Allocation>, u32)> {
        let (pieces, latest) = (plan.pieces.len(), self.stagings.last_mut());
        let bytes = HEADER_BYTES + pieces.min(SLOTS) * plan.slot_bytes();
        if let Some(staging) = latest
            && Arc::ptr_eq(&staging.queue, queue)
            && staging.memory.window.len() >= bytes
            && let Some(fired) = staging.fired.checked_add(pieces as u32 + 1)
        {
            return Ok((
                staging.memory.clone(),
                std::mem::replace(&mut staging.fired, fired - 1) + 1,
            ));
        }
        // Growing in steps bounds what the earlier ones take.
        let bytes = bytes.max(LEAST_STAGING_BYTES);
        let bytes = bytes.next_multiple_of(bytes.next_power_of_two() / 4);
        let memory = Arc::new(queue.allocator.allocate(&*queue.link, bytes)?);
        let _attached = self.backend.attach(queue, &memory.window)?;
        self.stagings.push(Staging {
            _attached,
            memory: memory.clone(),
            queue: queue.clone(),
            fired: pieces as u32,
        });
        Ok((memory, 1))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owner.is_this_process() {
            self.backend.drain();
        }
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}
