//! OpenCL, which can neither write nor watch a word of host memory. An event's callback fires the trigger, and
//! the return queue waits for a user event.

use super::backend::{Backend, SLOTS, Trigger};
use super::pieces::Memory;
use crate::link::Guard;
use crate::posting::queue::Queue;
use crate::{Error, Result};
use cl3::command_queue::{self as commands, CL_QUEUE_CONTEXT, CL_QUEUE_DEVICE};
use cl3::event::{self, CL_COMPLETE};
use cl3::memory::{CL_MEM_CONTEXT, CL_MEM_SIZE, get_mem_object_info};
use cl3::types::{CL_NON_BLOCKING, cl_command_queue, cl_context, cl_event, cl_int};
use dpucoll_common::descriptor::Receipt;
use dpucoll_common::memory::Window;
use dpucoll_common::{ensure, error};
use std::ffi::c_void;
use std::ptr::{null, with_exposed_provenance_mut as handle};
use std::sync::atomic::Ordering::Release;

fn refusal(code: cl_int) -> Error {
    error!(InvalidArgument, "OpenCL refuses: {}", cl3::error_codes::ClError(code))
}

struct Event(cl_event);

/// Completes a user event when it is dropped.
struct Gate(Event);

pub struct Queues {
    callers: cl_command_queue,
    returning: cl_command_queue,
    context: cl_context,
    freed: [Option<Event>; SLOTS],
}

// SAFETY: OpenCL allows queues and events to be used from any thread.
unsafe impl Send for Queues {}
// SAFETY: as above.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    fn of(made: Result<cl_event, cl_int>) -> Result<Self> {
        made.map(Self).map_err(refusal)
    }

    fn hold_up(&self, queue: cl_command_queue) -> Result<()> {
        // SAFETY: the queue and the event are live.
        Self::of(unsafe { commands::enqueue_barrier_with_wait_list(queue, 1, &self.0) }).map(drop)
    }

    /// Later commands wait for it, and it for all earlier ones, on an out-of-order queue too.
    fn barrier(queue: cl_command_queue) -> Result<Self> {
        // SAFETY: the queue is live.
        Self::of(unsafe { commands::enqueue_barrier_with_wait_list(queue, 0, null()) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this reference is ours. The event lasts while commands need it.
        let _ = unsafe { event::release_event(self.0) };
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let _ = event::set_user_event_status(self.0.0, CL_COMPLETE);
    }
}

extern "C" fn when_copied(_: cl_event, status: cl_int, trigger: *mut c_void) {
    // SAFETY: it is the box that `fire` gave, and OpenCL calls this once.
    let Trigger { word, value, team } = *unsafe { Box::from_raw(trigger.cast::<Trigger>()) };
    match word.word().filter(|_| status == CL_COMPLETE) {
        // Callbacks may come out of order.
        Some(word) => drop(word.fetch_max(value.into(), Release)),
        None => drop(team.abort()),
    }
}

impl Queues {
    /// `callers` must be a queue.
    pub unsafe fn new(callers: cl_command_queue) -> Result<Self> {
        let part = |name| {
            commands::get_command_queue_info(callers, name).map(|info| info.to_ptr() as usize)
        };
        let (context, device) = (part(CL_QUEUE_CONTEXT), part(CL_QUEUE_DEVICE));
        let (context, device) =
            (handle(context.map_err(refusal)?), handle(device.map_err(refusal)?));
        // SAFETY: the queue is live, and keeps its context and its device.
        #[allow(deprecated, reason = "its successor needs OpenCL 2.0")]
        let returning = unsafe {
            let returning = commands::create_command_queue(context, device, 0).map_err(refusal)?;
            commands::retain_command_queue(callers).map_err(refusal).map(|()| returning)?
        };
        Ok(Self { callers, returning, context, freed: Default::default() })
    }
}

impl Backend for Queues {
    fn check(&self, memory: &Memory, bytes: u64) -> Result<()> {
        let info = |name| get_mem_object_info(handle(memory.handle), name).map_err(refusal);
        let (size, end) = (info(CL_MEM_SIZE)?.to_size(), memory.offset.saturating_add(bytes));
        ensure!(
            end <= size as u64,
            InvalidArgument,
            "it needs {end} bytes of a buffer that has {size}"
        );
        let is_ours = info(CL_MEM_CONTEXT)?.to_ptr() as usize == self.context.addr();
        ensure!(is_ours, InvalidArgument, "a buffer is not of the queue's context");
        Ok(())
    }

    fn attach(&mut self, _: &Queue, _: &Window) -> Result<Guard> {
        Ok(Box::new(()))
    }

    fn copy_out(&mut self, memory: &Memory, offset: u64, to: &Window) -> Result<()> {
        let (buffer, offset, before) = (
            handle(memory.handle),
            (memory.offset + offset) as usize,
            Event::barrier(self.callers)?,
        );
        let (len, to) = (to.len(), to.as_ptr().cast());
        // SAFETY: the stream keeps its staging until the queues have drained, and OpenCL checks the buffer.
        Event::of(unsafe {
            commands::enqueue_read_buffer(
                self.callers,
                buffer,
                CL_NON_BLOCKING,
                offset,
                len,
                to,
                1,
                &before.0,
            )
        })
        .map(drop)
    }

    fn fire(&mut self, trigger: Trigger) -> Result<()> {
        let (copied, trigger) = (Event::barrier(self.callers)?, Box::into_raw(Box::new(trigger)));
        event::set_event_callback(copied.0, CL_COMPLETE, when_copied, trigger.cast())
            .map_err(refusal)?;
        copied.hold_up(self.returning)
    }

    fn await_agent(&mut self, _: &Queue, _: Receipt) -> Result<Guard> {
        let gate = Gate(Event::of(event::create_user_event(self.context))?);
        gate.0.hold_up(self.returning).map(|()| Box::new(gate) as Guard)
    }

    fn copy_in(&mut self, from: &Window, memory: &Memory, offset: u64) -> Result<()> {
        let (buffer, offset) = (handle(memory.handle), (memory.offset + offset) as usize);
        let (len, from) = (from.len(), from.as_ptr().cast());
        // SAFETY: as in `copy_out`.
        Event::of(unsafe {
            commands::enqueue_write_buffer(
                self.returning,
                buffer,
                CL_NON_BLOCKING,
                offset,
                len,
                from,
                0,
                null(),
            )
        })
        .map(drop)
    }

    fn free(&mut self, slot: usize) -> Result<()> {
        self.freed[slot] = Some(Event::barrier(self.returning)?);
        Ok(())
    }

    fn await_free(&mut self, slot: usize) -> Result<()> {
        self.freed[slot].iter().try_for_each(|freed| freed.hold_up(self.callers))
    }

    fn flush(&mut self) -> Result<()> {
        [self.callers, self.returning].into_iter().try_for_each(commands::flush).map_err(refusal)
    }

    fn drain(&mut self) {
        let _ = self.flush();
        let _ = commands::finish(self.returning);
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        for queue in [self.callers, self.returning] {
            // SAFETY: these references are ours.
            let _ = unsafe { commands::release_command_queue(queue) };
        }
    }
}
