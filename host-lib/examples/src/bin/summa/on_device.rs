//! The product on an OpenCL device, with CLBlast. Panels go from device to device, and the host only enqueues.
#![allow(unsafe_code)]

use crate::product::{Line, Product};
use anyhow::{Context, Result, ensure};
use dpucoll::{Collective, DataType, Request};
use libloading::Library;
use many_devices::{Device, Lane, Mark};
use opencl3::memory::{Buffer, ClMem};
use opencl3::types::{cl_command_queue, cl_event, cl_mem};
use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    i32, i32, i32, usize, usize, usize, f32, cl_mem, usize, usize, cl_mem, usize, usize, f32, cl_mem, usize, usize,
    *mut cl_command_queue, *mut cl_event,
) -> i32;
const ROW_MAJOR: i32 = 101;
const AS_IT_IS: i32 = 111;
const TRANSPOSED: i32 = 112;

/// Room for a panel of A and one of B, and the point after which they are ready: to be used, or to be filled.
type Panels = ([Buffer<u8>; 2], Mark);

pub struct OnDevice {
    lines: [Line; 2],
    blocks: [Buffer<u8>; 2],
    c: Buffer<u8>,
    most_depth: usize,
    travelling: VecDeque<Panels>,
    spare: VecDeque<Panels>,
    broadcasts: Vec<Request<()>>,
    lane: Lane,
    device: Device,
    sgemm: Sgemm,
}

impl OnDevice {
    pub fn new(lines: [Line; 2], most_depth: usize) -> Result<Self> {
        // SAFETY: loading CLBlast runs nothing but its own set-up, and this is the signature in clblast_c.h.
        let sgemm = unsafe {
            let clblast = Library::new("libclblast.so.1")
                .context("cannot load CLBlast; install libclblast1")?;
            // Its cache of kernels must not be torn down before the device is.
            *Box::leak(Box::new(clblast)).get::<Sgemm>(b"CLBlastSgemm")?
        };
        let device = Device::open()?;
        let holding = |values: &[f32]| {
            let mut buffer = device.buffer(4 * values.len())?;
            device.write(&mut buffer, 0, bytemuck::cast_slice(values)).map(|()| buffer)
        };
        let blocks = [holding(&lines[0].block)?, holding(&lines[1].block)?];
        let (c, lane) =
            (holding(&vec![0.0; lines[0].width * lines[1].width])?, Lane::new(&device)?);
        let (travelling, spare, broadcasts) = Default::default();
        Ok(Self {
            lines,
            blocks,
            c,
            most_depth,
            travelling,
            spare,
            broadcasts,
            lane,
            device,
            sgemm,
        })
    }
}

impl Product for OnDevice {
    fn request(&mut self, panel: &Range<usize>) -> Result<()> {
        let new = |line: &Line| self.device.buffer(4 * line.width * self.most_depth);
        let panels = match self.spare.pop_front() {
            Some((panels, used)) => used.hold_up(&self.lane.queue).map(|()| panels)?,
            None => [new(&self.lines[0])?, new(&self.lines[1])?],
        };
        for ((line, block), buffer) in self.lines.iter().zip(&self.blocks).zip(&panels) {
            let (owner, Range { start, end }) = line.locate(panel);
            let sides = [(block, 4 * start..4 * end), (buffer, 0..4 * (end - start))];
            let broadcast = Collective::broadcast(owner);
            self.broadcasts.push(self.lane.enqueue(&line.team, broadcast, DataType::F32, sides)?);
        }
        self.travelling.push_back((panels, Mark::of(&self.lane.queue)?));
        Ok(())
    }

    fn add(&mut self, depth: usize) -> Result<Duration> {
        let (panels, arrival) = self.travelling.pop_front().context("no panel is coming")?;
        arrival.hold_up(&self.device.queue)?;
        let ([m, n], [a, b]) =
            (self.lines.each_ref().map(|line| line.width), panels.each_ref().map(ClMem::get));
        let (c, queue, no_event) =
            (self.c.get(), &mut self.device.queue.get(), std::ptr::null_mut());
        if m * n > 0 {
            // SAFETY: CLBlast checks the buffers' sizes.
            #[rustfmt::skip]
            let status = unsafe {
                (self.sgemm)(ROW_MAJOR, TRANSPOSED, AS_IT_IS, m, n, depth, 1.0, a, 0, m, b, 0, n, 1.0, c, 0, n, queue, no_event)
            };
            ensure!(status == 0, "CLBlast failed with status {status}");
        }
        self.spare.push_back((panels, Mark::of(&self.device.queue)?));
        // A session holds only so many operations.
        let early = self.broadcasts.len().saturating_sub(1024);
        self.broadcasts.drain(..early).try_for_each(Request::wait)?;
        Ok(Duration::ZERO)
    }

    fn finish(&mut self) -> Result<Vec<f32>> {
        self.broadcasts.drain(..).try_for_each(Request::wait)?;
        let mut c = vec![0.0; self.lines[0].width * self.lines[1].width];
        self.device.read(&self.c, 0, bytemuck::cast_slice_mut(&mut c)).map(|()| c)
    }
}
