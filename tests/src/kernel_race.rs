//! Times each kernel beside the plain loop that it replaces, and prints a line of JSON for each.
#![allow(unsafe_code)]

use dpucoll_common::types::{DataType, Op, Wire};
use dpucoll_reduce::{Form, Instructions, Operands, Reducer, Stage};
use std::hint::black_box;
use std::time::Instant;

const TURNS: usize = 9;
const BYTES_A_TURN: usize = 64 << 20;

type Work<'a> = &'a dyn Fn(&[f32], &[f32], &mut [f32]);

fn race(name: &str, bytes: usize, kernel: Work<'_>, plain: Work<'_>) {
    let count = bytes / size_of::<f32>();
    let first: Vec<_> = (0..count).map(|index| index as f32).collect();
    let (second, mut outputs) = (vec![0.5; count], [vec![1.0; count], vec![2.0; count]]);
    let (mut times, repeats) = ([[0.0; TURNS]; 2], BYTES_A_TURN / bytes);
    for turn in 0..TURNS {
        for ((work, output), times) in [kernel, plain].iter().zip(&mut outputs).zip(&mut times) {
            let since = Instant::now();
            (0..repeats).for_each(|_| work(black_box(&first), &second, black_box(output)));
            times[turn] = 1e6 * since.elapsed().as_secs_f64() / repeats as f64;
        }
    }
    assert!(outputs[0] == outputs[1], "{name} differs from the plain loop");
    let [kernel_us, plain_us] =
        times.map(|mut times| *times.select_nth_unstable_by(TURNS / 2, f64::total_cmp).1);
    println!(
        "{}",
        serde_json::json!({"kernel": name, "bytes": bytes, "kernel_us": kernel_us, "plain_us": plain_us})
    );
}

fn main() {
    let reducer =
        Reducer { dtype: DataType::F32, op: Op::Sum, ranks: 2, wide: false, wire: Wire::Exact };
    let sum = reducer.kernel(Stage { from: Form::Element, to: Form::Element }).unwrap();
    let plain_sum: Work<'_> = &|first, second, output| {
        output.iter_mut().zip(first.iter().zip(second)).for_each(|(sum, (a, b))| *sum = a + b);
    };
    // In the second-level cache, in the last, and past it, where stores are streamed.
    for (bytes, streams) in [(64 << 10, false), (2 << 20, false), (64 << 20, true)] {
        for instructions in [Instructions::Avx2, Instructions::Avx512] {
            let Some(kernel) = sum.using(instructions) else { continue };
            let run: Work<'_> = &|first, second, output| {
                let operands = Operands {
                    inputs: &[first.as_ptr().cast(), second.as_ptr().cast()],
                    outputs: &[output.as_mut_ptr().cast()],
                    streamed: streams.into(),
                    count: output.len(),
                };
                // SAFETY: the three slices are of one length.
                unsafe { kernel.run(&operands) }
            };
            race(&format!("sum with {instructions:?}"), bytes, run, plain_sum);
        }
        // SAFETY: both slices hold `bytes`.
        let copy: Work<'_> = &|from, _, to| unsafe {
            dpucoll_reduce::copy(from.as_ptr().cast(), to.as_mut_ptr().cast(), bytes, streams)
        };
        race("copy", bytes, copy, &|from, _, to| to.copy_from_slice(from));
    }
}
