//! Runs three OpenCL kernels across every rank's device, and compares each with a run on one device.
//!
//!     dpucoll run -n 3 -- target/release/kernels
#![allow(unsafe_code)]

use anyhow::{Result, ensure};
use clap::Parser;
use dpucoll::{Collective, Op, Session, Team};
use many_devices::{Argument, Kernel};
use std::path::PathBuf;
use std::time::Instant;

const COLUMNS: usize = 512;

#[derive(Parser)]
struct Arguments {
    /// Rows of each problem, in units of 64
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    scale: u16,
    /// Another source for the three kernels
    #[arg(long, value_name = "FILE")]
    source: Option<PathBuf>,
}

/// Returns rank 0's result, and the share of the work that this rank did.
type Problem = fn(&mut Kernel, usize, bool) -> Result<(Vec<f64>, f64)>;

fn numbers<T>(count: usize, is_held: bool, from: fn(u8) -> T) -> Vec<T> {
    (0..count * usize::from(is_held)).map(|index| from((index * index % 251) as u8)).collect()
}

fn matrix_times_vector(
    kernel: &mut Kernel,
    rows: usize,
    is_first: bool,
) -> Result<(Vec<f64>, f64)> {
    let [matrix, vector, mut product] = [rows * COLUMNS, COLUMNS, rows]
        .map(|count| numbers(count, is_first, |byte| f32::from(byte % 16)));
    let mut arguments = [
        Argument::scatter(&matrix),
        Argument::broadcast(&vector),
        Argument::gather(&mut product),
        Argument::value(COLUMNS as u32),
    ];
    // SAFETY: the arrays have the sizes that the kernel indexes.
    let taken = unsafe { kernel.run(&[rows], &[8], &mut arguments) }?;
    Ok((product.into_iter().map(f64::from).collect(), taken as f64 / rows as f64))
}

fn histogram(kernel: &mut Kernel, rows: usize, is_first: bool) -> Result<(Vec<f64>, f64)> {
    let (samples, mut bins) = (numbers(rows * COLUMNS, is_first, |byte| byte), vec![1u32; 256]);
    // SAFETY: there is a bin for every byte.
    let taken = unsafe {
        kernel.run(
            &[rows * COLUMNS],
            &[64],
            &mut [Argument::scatter(&samples), Argument::reduce(&mut bins, Op::Sum)],
        )
    }?;
    Ok((bins.into_iter().map(f64::from).collect(), taken as f64 / (rows * COLUMNS) as f64))
}

fn collatz(kernel: &mut Kernel, rows: usize, is_first: bool) -> Result<(Vec<f64>, f64)> {
    let mut steps = numbers(rows * COLUMNS, is_first, u16::from);
    // SAFETY: there is an element for every work-item.
    let taken = unsafe {
        kernel.run(
            &[COLUMNS, rows],
            &[32, 1],
            &mut [Argument::gather(&mut steps), Argument::value(COLUMNS as u32)],
        )
    }?;
    Ok((steps.into_iter().map(f64::from).collect(), taken as f64 / rows as f64))
}

/// The first run compiles and finds the devices' speeds, and the second is timed.
fn time(
    team: &Team,
    source: &str,
    name: &str,
    problem: Problem,
    rows: usize,
) -> Result<(Vec<f64>, f64, u128)> {
    let mut kernel = Kernel::build(team, source, name)?;
    problem(&mut kernel, rows, team.rank() == 0)?;
    let since = Instant::now();
    problem(&mut kernel, rows, team.rank() == 0)
        .map(|(result, share)| (result, share, since.elapsed().as_micros()))
}

fn main() -> Result<()> {
    let (arguments, world) = (Arguments::parse(), Session::connect()?.world()?);
    let source =
        arguments.source.map_or(Ok(include_str!("kernels.cl").into()), std::fs::read_to_string)?;
    let rows = 64 * usize::from(arguments.scale);
    for (name, problem) in [
        ("matrix_times_vector", matrix_times_vector as Problem),
        ("histogram", histogram),
        ("collatz", collatz),
    ] {
        let (result, share, micros) = time(&world, &source, name, problem, rows)?;
        let mut shares = vec![0.0; world.size() as usize];
        world.run(Collective::allgather(), (&[share], &mut shares))?;
        if world.rank() == 0 {
            let (alone, _, alone_micros) =
                time(&world.subset(&[0])?, &source, name, problem, rows)?;
            ensure!(result == alone, "{} gives another result on one device", name);
            let checksum: f64 = result
                .iter()
                .zip((1..8).cycle())
                .map(|(value, weight)| value * f64::from(weight))
                .sum();
            println!(
                "{}",
                serde_json::json!({"kernel": name, "checksum": checksum, "shares": shares, "time_us": micros as u64, "one_device_us": alone_micros as u64})
            );
        }
    }
    Ok(())
}
