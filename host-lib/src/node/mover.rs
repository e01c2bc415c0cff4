//! The engine's copies and reductions, on the real segment and a caller's real buffers.

#![allow(unsafe_code)]

use super::exchange::Seating;
use super::layout::owner;
use super::machine::{Location, Machine, Words};
use super::plan::Plan;
use super::segment::Segment;
use crate::memory::valgrind;
use dpucoll_common::call::Extent;
use dpucoll_common::processor::caches;
use dpucoll_reduce::{FloatModes, Operands};
use smallvec::SmallVec;
use std::ptr::{with_exposed_provenance_mut, without_provenance_mut};
use std::sync::LazyLock;

static STREAMED_FROM_BYTES: LazyLock<usize> = LazyLock::new(|| caches().shared_bytes / 2);

/// A caller's buffers for one call, with the promise that they may be used.
#[derive(Clone, Copy)]
pub struct Buffers {
    input: (usize, usize),
    output: (usize, usize),
}

impl Buffers {
    /// For a rank that wants the work done elsewhere.
    pub const NONE: Self = Self { input: (0, 0), output: (0, 0) };

    /// In place, the output is both.
    ///
    /// # Safety
    /// As far as `extent` reaches, the input must be readable and the output writable, and nothing else may use
    /// them, whenever an operation that was given this is advanced.
    #[inline]
    pub unsafe fn new([input, output]: [usize; 2], extent: Extent, is_in_place: bool) -> Self {
        let output = (output, extent.output as usize);
        Self { input: if is_in_place { output } else { (input, extent.input as usize) }, output }
    }

    /// The input and the output, each as its start and its bytes. In place, they are the same.
    pub fn ranges(&self) -> [(usize, usize); 2] {
        [self.input, self.output]
    }

    /// In the larger.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.input.1.max(self.output.1)
    }

    #[inline]
    pub fn are_host_memory(&self) -> bool {
        let is_host = |(address, bytes)| bytes == 0 || super::reach::is_host_memory(address, bytes);
        is_host(self.output) && (self.input == self.output || is_host(self.input))
    }

    #[inline]
    pub(super) fn mark_output_defined(&self) {
        valgrind::mark_defined(self.output.0, self.output.1);
    }
}

pub struct Mover<'a> {
    pub segment: &'a Segment,
    pub seating: &'a Seating,
    pub buffers: Buffers,
    pub plan: &'a Plan,
    /// This thread's, where they are known without asking the processor, which is slow.
    pub modes: Option<FloatModes>,
    /// Whether pieces are written past the cache.
    pub streams: bool,
}

impl Mover<'_> {
    /// `None` if the range does not lie inside, which only a broken rank's flag can cause.
    #[inline(always)]
    fn address(&self, place: Location, bytes: usize) -> Option<*mut u8> {
        let within = |(start, len): (usize, usize), at: usize| {
            (at.checked_add(bytes)? <= len).then(|| with_exposed_provenance_mut(start + at))
        };
        match place {
            Location::Input(at) => within(self.buffers.input, at),
            Location::Output(at) => within(self.buffers.output, at),
            Location::Segment(at) => self.segment.address(at, bytes),
        }
    }

    /// An output that cannot stay in the cache anyway is written past it, which saves reading it first.
    #[inline]
    fn streams(&self, to: Location) -> bool {
        if let Location::Segment(_) = to {
            self.streams
        } else {
            self.buffers.output.1 >= *STREAMED_FROM_BYTES
        }
    }
}

impl Words for Mover<'_> {
    #[inline(always)]
    fn load(&self, at: usize) -> u64 {
        self.segment.load(at)
    }

    #[inline]
    fn store(&self, at: usize, value: u64) {
        self.segment.store(at, value);
    }

    #[inline]
    fn update(&self, at: usize, change: impl FnMut(u64) -> Option<u64>) -> Result<u64, u64> {
        self.segment.update(at, change)
    }

    #[inline]
    fn fence(&self) {
        self.segment.fence();
    }
}

impl Machine for Mover<'_> {
    #[inline(always)]
    fn copy(&self, from: Location, to: Location, bytes: usize) {
        let Some((source, target)) = self.address(from, bytes).zip(self.address(to, bytes)) else {
            return;
        };
        // SAFETY: both ranges lie in the segment or in the buffers, for which their maker vouches.
        unsafe { dpucoll_reduce::copy(source, target, bytes, self.streams(to)) }
    }

    #[inline]
    fn reduce(
        &self,
        from: impl Iterator<Item = Location>,
        to: &[Location],
        bytes: usize,
        modes: FloatModes,
    ) {
        let (mut inputs, mut outputs) = (SmallVec::<[_; 8]>::new(), [std::ptr::null_mut(); 2]);
        for place in from {
            let Some(input) = self.address(place, bytes) else { return };
            inputs.push(input.cast_const());
        }
        for (place, output) in to.iter().zip(&mut outputs) {
            let Some(address) = self.address(*place, bytes) else { return };
            *output = address;
        }
        let Some((kernel, first)) = self.plan.kernel.as_ref().zip(to.first()) else { return };
        // Writing past the cache loses where the line has just been read.
        let streamed =
            usize::from(self.streams(*first) && !inputs.contains(&outputs[0].cast_const()));
        let count = bytes >> self.plan.call().dtype.size().trailing_zeros();
        let operands =
            Operands { inputs: &inputs, outputs: &outputs[..to.len().min(2)], streamed, count };
        // SAFETY: as in `copy`.
        let run = || unsafe { kernel.run(&operands) };
        if self.modes == Some(modes) { run() } else { modes.apply_to(run) }
    }

    #[inline(always)]
    fn prefetch(&self, at: usize, bytes: usize) {
        self.segment.address(at, bytes).inspect(|start| dpucoll_reduce::prefetch(*start, bytes));
    }

    fn address_of_input(&self, offset: usize) -> u64 {
        (self.buffers.input.0 + offset) as u64
    }

    /// Each call also reads the rank's proof, since in another PID namespace its id is some other process.
    fn pull(&self, rank: u32, address: u64, offset: usize, bytes: usize) -> bool {
        let Some(target) = self.address(Location::Output(offset), bytes) else { return false };
        let of_owner = |word| self.load(self.seating.areas[rank as usize] + word);
        let (mut done, mut proof) = (0, 0u64);
        while done < bytes {
            let part =
                |iov_base: *mut u8, iov_len| libc::iovec { iov_base: iov_base.cast(), iov_len };
            let theirs = |address: u64, len| part(without_provenance_mut(address as usize), len);
            let local =
                [part((&raw mut proof).cast(), 8), part(target.wrapping_add(done), bytes - done)];
            let remote = [
                theirs(of_owner(owner::PROOF_ADDRESS), 8),
                theirs(address + done as u64, bytes - done),
            ];
            let pid = of_owner(owner::PID) as libc::pid_t;
            // SAFETY: the local ranges are the proof and a part of the output. The kernel checks the remote ones.
            let read =
                unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
            if read <= 8 || proof != of_owner(owner::PROOF) {
                return false;
            }
            done += read as usize - 8;
        }
        true
    }
}
