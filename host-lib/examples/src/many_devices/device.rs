//! This rank's OpenCL device. OpenCL is loaded at run time.
#![allow(unsafe_code)]

use anyhow::{Context as _, Result};
use dpucoll::device::{Memory, Stream};
use dpucoll::{Collective, DataType, Request, Team};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{self, CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU};
use opencl3::event::Event;
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::types::CL_BLOCKING;
use std::ops::Range;

pub struct Device {
    pub queue: CommandQueue,
    pub context: Context,
}

/// A queue for collectives, so that they run beside the device's kernels.
pub struct Lane {
    stream: Stream,
    pub queue: CommandQueue,
}

impl Lane {
    pub fn new(device: &Device) -> Result<Self> {
        let queue = CommandQueue::create_default(&device.context, 0)?;
        // SAFETY: it is a queue.
        Ok(Self { stream: unsafe { Stream::opencl(queue.get()) }?, queue })
    }

    /// Each side is a range of a buffer's bytes.
    pub fn enqueue(
        &mut self,
        team: &Team,
        collective: Collective,
        dtype: DataType,
        sides: [(&Buffer<u8>, Range<usize>); 2],
    ) -> Result<Request<()>> {
        let sides = sides.map(|(buffer, bytes)| {
            Memory::opencl(buffer.get(), bytes.start, bytes.len() / dtype.size())
        });
        // SAFETY: OpenCL keeps a buffer for the commands that use it.
        Ok(unsafe { self.stream.enqueue(team, collective, dtype, sides) }?)
    }
}

/// The point that a queue has come to, for another to wait for.
pub struct Mark(Event);

impl Mark {
    pub fn of(queue: &CommandQueue) -> Result<Self> {
        // SAFETY: it names no other event.
        let mark = Self(unsafe { queue.enqueue_marker_with_wait_list(&[]) }?);
        Ok(queue.flush().map(|()| mark)?)
    }

    pub fn hold_up(&self, queue: &CommandQueue) -> Result<()> {
        // SAFETY: the event is live.
        Ok(unsafe { queue.enqueue_barrier_with_wait_list(&[self.0.get()]) }.map(drop)?)
    }

    pub fn wait(&self) -> Result<()> {
        Ok(self.0.wait()?)
    }
}

impl Device {
    /// A machine's ranks take its GPUs in turn or, if it has none, its other devices.
    pub fn open() -> Result<Self> {
        let mut kinds = [CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ALL]
            .into_iter()
            .filter_map(|kind| device::get_all_devices(kind).ok());
        let devices = kinds
            .find(|devices| !devices.is_empty())
            .context("there is no OpenCL device; install a driver, such as pocl-opencl-icd")?;
        let names =
            ["DPUCOLL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"];
        let local_rank: usize =
            names.iter().find_map(|name| std::env::var(name).ok()?.parse().ok()).unwrap_or(0);
        let context =
            Context::from_device(&device::Device::new(devices[local_rank % devices.len()]))?;
        Ok(Self { queue: CommandQueue::create_default(&context, 0)?, context })
    }

    pub fn buffer(&self, bytes: usize) -> Result<Buffer<u8>> {
        // SAFETY: no host memory is involved.
        Ok(unsafe {
            Buffer::create(&self.context, CL_MEM_READ_WRITE, bytes.max(1), std::ptr::null_mut())
        }?)
    }

    pub fn write(&self, buffer: &mut Buffer<u8>, offset: usize, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            // SAFETY: the call blocks, and OpenCL checks the range.
            unsafe { self.queue.enqueue_write_buffer(buffer, CL_BLOCKING, offset, bytes, &[]) }?;
        }
        Ok(())
    }

    pub fn read(&self, buffer: &Buffer<u8>, offset: usize, bytes: &mut [u8]) -> Result<()> {
        if !bytes.is_empty() {
            // SAFETY: as in `write`.
            unsafe { self.queue.enqueue_read_buffer(buffer, CL_BLOCKING, offset, bytes, &[]) }?;
        }
        Ok(())
    }
}
