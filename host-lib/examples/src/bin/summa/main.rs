//! C = A B by SUMMA. The ranks form a grid, and each holds a block of all three matrices. Step by step,
//! a panel of A's columns is broadcast along each row of the grid and a panel of B's rows down each
//! column, and every rank adds their product to its block of C. Later panels travel meanwhile.
//!
//!     dpucoll run -n 4 -- target/release/summa 1000 700 900 --check

mod on_cpu;
mod on_device;
mod product;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use dpucoll::{Collective, Op, Session, Team};
use product::{Line, Product};
use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

#[derive(Parser)]
struct Arguments {
    /// Rows of A and C
    m: u32,
    /// Columns of B and C
    n: u32,
    /// Columns of A, and rows of B
    k: u32,
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..))]
    panel: u32,
    /// Steps whose panels travel while one is multiplied
    #[arg(long, default_value_t = 8)]
    ahead: u8,
    /// Multiply with CLBlast on an OpenCL device
    #[arg(long)]
    opencl: bool,
    /// Compare every element with a serial product
    #[arg(long)]
    check: bool,
}

fn a(row: usize, column: usize) -> f32 {
    ((row * 31 + column * 17) % 101) as f32 / 50.0 - 1.0
}

fn b(row: usize, column: usize) -> f32 {
    ((row * 13 + column * 29) % 103) as f32 / 51.0 - 1.0
}

fn share(length: u32, team: &Team) -> (Range<usize>, usize) {
    let (length, each) = (length as usize, length.div_ceil(team.size()) as usize);
    let start = length.min(each * team.rank() as usize);
    (start..length.min(start + each), each)
}

impl Line {
    fn new(
        team: Team,
        k: u32,
        across: &Range<usize>,
        element: impl Fn(usize, usize) -> f32,
    ) -> Self {
        let (own, depth) = share(k, &team);
        let block = own
            .flat_map(|k| across.clone().map(move |other| (k, other)))
            .map(|(k, other)| element(k, other))
            .collect();
        Self { team, block, width: across.len(), depth }
    }
}

/// No panel crosses from one rank's block to the next, in either matrix.
fn panels(k: usize, widths: [usize; 3]) -> impl Iterator<Item = Range<usize>> {
    let from = move |start: usize| {
        (start < k).then(|| {
            start..widths.iter().map(|width| (start / width + 1) * width).fold(k, usize::min)
        })
    };
    std::iter::successors(from(0), move |last| from(last.end))
}

fn main() -> Result<()> {
    let Arguments { m, n, k, panel, ahead, opencl, check } = Arguments::parse();
    let session = Session::connect()?;
    let world = session.world()?;
    let grid_rows = (1..=world.size().isqrt()).rfind(|rows| world.size() % rows == 0).unwrap_or(1);
    let line = |colour| world.split(Some(colour), 0)?.context("every rank has a colour");
    let (row, column) = (line(world.rank() % grid_rows)?, line(world.rank() / grid_rows)?);

    let (rows, columns) = (share(m, &column).0, share(n, &row).0);
    let lines = [Line::new(row, k, &rows, |k, i| a(i, k)), Line::new(column, k, &columns, b)];
    let mut steps = panels(k as usize, [panel as usize, lines[0].depth, lines[1].depth]);
    let mut product: Box<dyn Product> = match opencl {
        true => Box::new(on_device::OnDevice::new(lines, panel.min(k) as usize)?),
        false => Box::new(on_cpu::OnCpu::new(session, lines)),
    };

    world.run(Collective::barrier(), ())?;
    let (started, mut waited, mut travelling) = (Instant::now(), Duration::ZERO, VecDeque::new());
    loop {
        for panel in steps.by_ref().take(usize::from(ahead) + 1 - travelling.len()) {
            product.request(&panel)?;
            travelling.push_back(panel.len());
        }
        let Some(depth) = travelling.pop_front() else { break };
        waited += product.add(depth)?;
    }
    let (c, time) = (product.finish()?, started.elapsed());

    let places = rows.flat_map(|i| columns.clone().map(move |j| (i, j))).take_while(|_| check);
    let serial =
        |(i, j)| (0..k as usize).map(|k| f64::from(a(i, k)) * f64::from(b(k, j))).sum::<f64>();
    let error = places
        .zip(&c)
        .map(|(place, got)| (serial(place) - f64::from(*got)).abs())
        .max_by(f64::total_cmp);
    let mut worst = [time.as_secs_f64() * 1e6, waited.as_secs_f64() * 1e6, error.unwrap_or(0.0)];
    world.run(Collective::allreduce(Op::Max), &mut worst)?;
    ensure!(worst[2] <= 1e-6 * f64::from(k), "an element is off by {}", worst[2]);
    if world.rank() == 0 {
        println!(
            "{}",
            serde_json::json!({"time_us": worst[0], "broadcast_wait_us": worst[1], "largest_error": check.then_some(worst[2])})
        );
    }
    Ok(())
}
