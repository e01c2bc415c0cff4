//! The least that `perf` needs of a device: buffers, blocking copies, and a stream.

#![allow(unsafe_code)]

use anyhow::{Context as _, Result};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use dpucoll::device::{Memory, Stream};
use dpucoll_common::launcher::Placement;
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{self, CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU};
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::types::CL_BLOCKING;
use std::sync::Arc;

/// An input and an output, by index.
pub trait Gpu {
    fn stream(&self) -> Result<Stream>;
    fn memory(&self, side: usize, len: usize) -> Memory;
    fn write(&mut self, side: usize, bytes: &[u8]) -> Result<()>;
    fn read(&self, side: usize, bytes: &mut [u8]) -> Result<()>;
    fn finish(&self) -> Result<()>;
}

/// A machine's ranks take its devices in turn.
fn own_among(devices: usize) -> Result<usize> {
    let rank = Placement::from_environment()?.map_or(0, |placement| placement.local_rank as usize);
    rank.checked_rem(devices).context("there is no such device; install its driver")
}

pub struct OpenCl(CommandQueue, [Buffer<u8>; 2]);

impl OpenCl {
    pub fn new(bytes: [usize; 2]) -> Result<Self> {
        let kinds = [CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ALL].map(device::get_all_devices);
        let all = kinds.into_iter().flatten().find(|all| !all.is_empty()).unwrap_or_default();
        let context = Context::from_device(&device::Device::new(all[own_among(all.len())?]))?;
        // SAFETY: no host memory is involved.
        let [input, output] = bytes.map(|bytes| unsafe {
            Buffer::create(&context, CL_MEM_READ_WRITE, bytes.max(1), std::ptr::null_mut())
        });
        Ok(Self(CommandQueue::create_default(&context, 0)?, [input?, output?]))
    }
}

impl Gpu for OpenCl {
    fn stream(&self) -> Result<Stream> {
        // SAFETY: it is a queue.
        Ok(unsafe { Stream::opencl(self.0.get()) }?)
    }

    fn memory(&self, side: usize, len: usize) -> Memory {
        Memory::opencl(self.1[side].get(), 0, len)
    }

    fn write(&mut self, side: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the call blocks, and OpenCL checks the range.
        Ok(unsafe { self.0.enqueue_write_buffer(&mut self.1[side], CL_BLOCKING, 0, bytes, &[]) }
            .map(drop)?)
    }

    fn read(&self, side: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as in `write`.
        Ok(unsafe { self.0.enqueue_read_buffer(&self.1[side], CL_BLOCKING, 0, bytes, &[]) }
            .map(drop)?)
    }

    fn finish(&self) -> Result<()> {
        Ok(self.0.finish()?)
    }
}

pub struct Cuda(Arc<CudaStream>, [CudaSlice<u8>; 2]);

impl Cuda {
    pub fn new([input, output]: [usize; 2]) -> Result<Self> {
        dpucoll::device::check_cuda()?;
        let stream =
            CudaContext::new(own_among(CudaContext::device_count()? as usize)?)?.new_stream()?;
        let buffers = [stream.alloc_zeros(input.max(1))?, stream.alloc_zeros(output.max(1))?];
        Ok(Self(stream, buffers))
    }
}

impl Gpu for Cuda {
    fn stream(&self) -> Result<Stream> {
        // SAFETY: the case drops it before `self`.
        Ok(unsafe { Stream::cuda(self.0.cu_stream().cast()) }?)
    }

    fn memory(&self, side: usize, len: usize) -> Memory {
        Memory::cuda(self.1[side].device_ptr(&self.0).0, len)
    }

    fn write(&mut self, side: usize, bytes: &[u8]) -> Result<()> {
        self.0.memcpy_htod(bytes, &mut self.1[side])?;
        self.finish()
    }

    fn read(&self, side: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.memcpy_dtoh(&self.1[side].slice(..bytes.len()), bytes)?;
        self.finish()
    }

    fn finish(&self) -> Result<()> {
        Ok(self.0.synchronize()?)
    }
}
