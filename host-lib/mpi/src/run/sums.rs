//! Adding up what has come over the host MPI, with the agent's kernels and so with its bits.
#![allow(unsafe_code)]

use dpucoll_common::types::{DataType, Op};
use dpucoll_reduce::{Form, Kernel, Operands, Reducer, Stage};
use std::ops::Range;

/// For a reduction whose partial sums have the type of its elements.
#[derive(Clone, Copy)]
pub struct Adder {
    kernel: Kernel,
    width: usize,
}

impl Adder {
    pub fn new(dtype: DataType, op: Op, ranks: u32) -> Option<Self> {
        let reducer = Reducer { dtype, op, ranks, wide: false, wire: Default::default() };
        let kernel = reducer.kernel(Stage { from: Form::Element, to: Form::Element })?;
        Some(Self { kernel, width: dtype.size() })
    }

    /// Combines the bytes at `first` with as many at `second`, into the first.
    pub fn add(&self, memory: &mut [u8], first: Range<usize>, second: usize) {
        let count = first.len() / self.width;
        if let Ok([first, second]) =
            memory.get_disjoint_mut([first.clone(), second..second + first.len()])
        {
            let output = first.as_mut_ptr();
            let operands = Operands {
                inputs: &[output, second.as_ptr()],
                outputs: &[output],
                streamed: 0,
                count,
            };
            // SAFETY: both slices hold `count` elements.
            unsafe { self.kernel.run(&operands) };
        }
    }
}
