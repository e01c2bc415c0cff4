//! One rank's block of C, and adding the product of two panels to it: on the CPU, or with CLBlast.
#![allow(unsafe_code)]

use anyhow::{Context, Result, ensure};
use libloading::Library;
use many_devices::Device;
use opencl3::memory::{Buffer, ClMem};
use opencl3::types::{cl_command_queue, cl_event, cl_mem};

/// C is m by n. A panel of A is stored transposed, as `depth` by m, and one of B as `depth` by n.
pub trait Product {
    fn add(&mut self, a: &[f32], b: &[f32], depth: usize) -> Result<()>;
    fn finish(&mut self) -> Result<Vec<f32>>;
}

pub fn product(opencl: bool, m: usize, n: usize, most_depth: usize) -> Result<Box<dyn Product>> {
    if !opencl || m * n * most_depth == 0 {
        return Ok(Box::new(OnCpu { m, n, c: vec![0.0; m * n] }));
    }
    // SAFETY: loading CLBlast runs nothing but its own set-up.
    let clblast = unsafe { Library::new("libclblast.so.1") }
        .context("cannot load CLBlast; install libclblast1")?;
    let device = Device::open()?;
    let [a, b, mut c] = [
        device.buffer(4 * m * most_depth)?,
        device.buffer(4 * n * most_depth)?,
        device.buffer(4 * m * n)?,
    ];
    device.write(&mut c, 0, &vec![0; 4 * m * n])?;
    // Its cache of kernels must not be torn down before the device is.
    Ok(Box::new(OnDevice {
        m,
        n,
        buffers: [a, b, c],
        device,
        clblast: Box::leak(Box::new(clblast)),
    }))
}

struct OnCpu {
    m: usize,
    n: usize,
    c: Vec<f32>,
}

impl Product for OnCpu {
    fn add(&mut self, a: &[f32], b: &[f32], depth: usize) -> Result<()> {
        let Self { m, n, ref mut c } = *self;
        ensure!(
            (a.len(), b.len(), c.len()) == (depth * m, depth * n, m * n),
            "a panel has the wrong size"
        );
        // SAFETY: the sizes have just been checked.
        unsafe {
            matrixmultiply::sgemm(
                m,
                depth,
                n,
                1.0,
                a.as_ptr(),
                1,
                m as isize,
                b.as_ptr(),
                n as isize,
                1,
                1.0,
                c.as_mut_ptr(),
                n as isize,
                1,
            )
        };
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<f32>> {
        Ok(std::mem::take(&mut self.c))
    }
}

struct OnDevice {
    m: usize,
    n: usize,
    buffers: [Buffer<u8>; 3],
    device: Device,
    clblast: &'static Library,
}

#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    i32, i32, i32, usize, usize, usize, f32, cl_mem, usize, usize, cl_mem, usize, usize, f32, cl_mem, usize, usize,
    *mut cl_command_queue, *mut cl_event,
) -> i32;
const ROW_MAJOR: i32 = 101;
const AS_IT_IS: i32 = 111;
const TRANSPOSED: i32 = 112;

impl Product for OnDevice {
    fn add(&mut self, a: &[f32], b: &[f32], depth: usize) -> Result<()> {
        self.device.write(&mut self.buffers[0], 0, bytemuck::cast_slice(a))?;
        self.device.write(&mut self.buffers[1], 0, bytemuck::cast_slice(b))?;
        let (m, n, [a, b, c], mut queue) =
            (self.m, self.n, self.buffers.each_ref().map(ClMem::get), self.device.queue.get());
        // SAFETY: this is the function's signature in clblast_c.h, and CLBlast checks the buffers' sizes.
        let status = unsafe {
            let sgemm = self.clblast.get::<Sgemm>(b"CLBlastSgemm")?;
            sgemm(
                ROW_MAJOR,
                TRANSPOSED,
                AS_IT_IS,
                m,
                n,
                depth,
                1.0,
                a,
                0,
                m,
                b,
                0,
                n,
                1.0,
                c,
                0,
                n,
                &mut queue,
                std::ptr::null_mut(),
            )
        };
        ensure!(status == 0, "CLBlast failed with status {status}");
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<f32>> {
        let mut c = vec![0.0; self.m * self.n];
        self.device.read(&self.buffers[2], 0, bytemuck::cast_slice_mut(&mut c)).map(|()| c)
    }
}
