//! Posts a collective's pieces, and has the device feed them to the agent and fetch their results.

use super::backend::{Backend, SLOTS, Trigger};
use super::graph::Graph;
use super::pieces::{Memory, Plan};
use super::{cuda, opencl};
use crate::connecting::fork::Owner;
use crate::link::Guard;
use crate::memory::allocator::Allocation;
use crate::posting::queue::Queue;
use crate::raw::submit_all;
use crate::{Collective, DataType, ErrorKind, Request, Result, Team};
use dpucoll_common::descriptor::Receipt;
use dpucoll_common::error::Context;
use dpucoll_common::lock;
use dpucoll_common::memory::Window;
use dpucoll_common::types::Rank;
use std::ffi::c_void;
use std::sync::{Arc, Weak, mpsc};

/// The trigger, or in a graph a word for each slot, has a cache line of its own before the slots.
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
    /// That of the latest capture, and whose memory its staging is.
    graph: (Weak<Graph>, Weak<Queue>),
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
        Ok(Self {
            backend,
            stagings: Vec::new(),
            watches,
            graph: Default::default(),
            owner: Owner::this_process(),
        })
    }

    /// Enqueues a collective, which is in place if `input` and `output` are equal. Every rank must enqueue it
    /// on a stream too. The request only reports the outcome, and may be dropped.
    ///
    /// On a CUDA stream that is being captured, it runs in each replay of the graph, and every rank must capture
    /// it. The request then reports nothing, and a replay that fails ends the process.
    ///
    /// # Safety
    /// The memory must be of the stream's device, and stay allocated until the stream has passed this point.
    pub unsafe fn enqueue(
        &mut self,
        team: &Team,
        collective: Collective,
        dtype: DataType,
        sides: [Memory; 2],
    ) -> Result<Request<()>> {
        self.owner.check()?;
        let kind = collective.kind;
        let outcome = (|| {
            let plan = Plan::new(collective, dtype, sides, Rank(team.rank()), team.size())?;
            for (memory, bytes) in sides.iter().zip(plan.extents()).filter(|(_, bytes)| *bytes > 0)
            {
                self.backend.check(memory, bytes)?;
            }
            match self.backend.capturing()? {
                Some(graph) => self.capture(graph, team, &plan, sides),
                None => self.post(team, &plan, sides),
            }
        })();
        outcome.map_err(|error| error.within(format_args!("{kind} on team {:?}", team.name())))
    }

    fn post(&mut self, team: &Team, plan: &Plan, sides: [Memory; 2]) -> Result<Request<()>> {
        let (memory, first) = self.reserve(team.queue(), plan)?;
        let word = memory.window.part(0, 8);
        let operation = |(index, piece)| {
            let operation = plan.operation(piece, slot(&memory, plan, index).as_ptr());
            (team, operation.trigger(word.as_ptr().cast(), u64::from(first) + index as u64))
        };
        let operations: Vec<_> = plan.pieces.iter().enumerate().map(operation).collect();
        // SAFETY: they name only the staging, which the request keeps.
        let mut request = unsafe { submit_all(&operations, false) }?;
        request.guard(Box::new(memory.clone()));
        let exchange = |backend: &mut dyn Backend, index: usize| {
            let (value, receipt) = (first + index as u32, request.receipts()[index]);
            backend.fire(Trigger { word: word.clone(), value, team: team.clone() })?;
            let release = backend.await_agent(team.queue(), receipt)?;
            let _ = self.watches.send((team.queue().clone(), receipt, release));
            Ok(())
        };
        // Pieces that will never be fired would keep every rank waiting.
        feed(&mut *self.backend, plan, sides, &memory, exchange)
            .inspect_err(|_| _ = team.abort())?;
        Ok(request)
    }

    fn capture(
        &mut self,
        id: u64,
        team: &Team,
        plan: &Plan,
        sides: [Memory; 2],
    ) -> Result<Request<()>> {
        let (known, queue) = (self.graph.0.upgrade().filter(|graph| graph.id == id), team.queue());
        let graph = known.map_or_else(|| Graph::new(id), Ok)?;
        let is_same_session = self.graph.1.as_ptr() == Arc::as_ptr(queue);
        let latest = lock(&graph.staging).clone();
        let memory =
            match latest.filter(|own| is_same_session && own.window.len() >= staging_bytes(plan)) {
                Some(memory) => memory,
                None => {
                    let (attached, memory) = self.new_staging(queue, plan)?;
                    graph.keep(Box::new((attached, memory.clone())));
                    lock(&graph.staging).insert(memory).clone()
                }
            };
        self.graph = (Arc::downgrade(&graph), Arc::downgrade(queue));
        let exchange = |backend: &mut dyn Backend, index: usize| {
            let operation =
                plan.operation(&plan.pieces[index], slot(&memory, plan, index).as_ptr());
            let done = memory.window.part(8 * (index % SLOTS), 8);
            // SAFETY: it names only the staging, which the graph keeps.
            backend.record(graph.add(unsafe { operation.persistent(team) }?, done))
        };
        // The other ranks have counted all its pieces.
        feed(&mut *self.backend, plan, sides, &memory, exchange)
            .inspect_err(|_| _ = team.abort())?;
        Ok(Request::finished())
    }

    fn new_staging(&mut self, queue: &Arc<Queue>, plan: &Plan) -> Result<(Guard, Arc<Allocation>)> {
        // Growing in steps bounds what the earlier ones take.
        let bytes = staging_bytes(plan).max(LEAST_STAGING_BYTES);
        let bytes = bytes.next_multiple_of(bytes.next_power_of_two() / 4);
        let memory = Arc::new(queue.allocator.allocate(&*queue.link, bytes)?);
        Ok((self.backend.attach(queue, &memory.window)?, memory))
    }

    /// Returns the staging, and the first piece's trigger value.
    fn reserve(&mut self, queue: &Arc<Queue>, plan: &Plan) -> Result<(Arc<Allocation>, u32)> {
        let (pieces, latest) = (plan.pieces.len(), self.stagings.last_mut());
        if let Some(staging) = latest
            && Arc::ptr_eq(&staging.queue, queue)
            && staging.memory.window.len() >= staging_bytes(plan)
            && let Some(fired) = staging.fired.checked_add(pieces as u32 + 1)
        {
            return Ok((
                staging.memory.clone(),
                std::mem::replace(&mut staging.fired, fired - 1) + 1,
            ));
        }
        let (_attached, memory) = self.new_staging(queue, plan)?;
        self.stagings.push(Staging {
            _attached,
            memory: memory.clone(),
            queue: queue.clone(),
            fired: pieces as u32,
        });
        Ok((memory, 1))
    }
}

fn staging_bytes(plan: &Plan) -> usize {
    HEADER_BYTES + plan.pieces.len().min(SLOTS) * plan.slot_bytes()
}

fn slot(staging: &Allocation, plan: &Plan, piece: usize) -> Window {
    staging.window.part(HEADER_BYTES + piece % SLOTS * plan.slot_bytes(), usize::MAX)
}

/// Has the device copy each piece out and its result in. In between, `exchange` gives it to the agent and awaits it.
fn feed(
    backend: &mut dyn Backend,
    plan: &Plan,
    [input, output]: [Memory; 2],
    staging: &Allocation,
    mut exchange: impl FnMut(&mut dyn Backend, usize) -> Result<()>,
) -> Result<()> {
    for (index, piece) in plan.pieces.iter().enumerate() {
        let slot = slot(staging, plan, index);
        if index >= SLOTS {
            backend.await_free(index % SLOTS)?;
        }
        for (offset, staged, len) in plan.copies(&piece.inputs) {
            backend.copy_out(&input, offset, &slot.part(staged, len))?;
        }
        exchange(backend, index)?;
        for (offset, staged, len) in plan.copies(&piece.outputs) {
            backend.copy_in(&slot.part(plan.output_offset() + staged, len), &output, offset)?;
        }
        backend.free(index % SLOTS)?;
    }
    backend.await_free((plan.pieces.len() - 1) % SLOTS)?;
    backend.flush()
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
