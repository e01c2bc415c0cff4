//! Solves A x = b by Jacobi-preconditioned conjugate gradient, where x is known to be sin(row).
//!
//!     dpucoll run -n 4 -- target/release/cg --poisson 64 --pipelined

mod market;
mod matrix;
mod solvers;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use dpucoll::{Collective, Op, Session};
use matrix::{Matrix, Rows};
use solvers::Solver;
use std::path::PathBuf;
use std::time::Instant;

#[derive(Parser)]
struct Arguments {
    /// Points along each side of a cube
    #[arg(long, value_name = "SIDE", default_value_t = 48, value_parser = clap::value_parser!(u32).range(1..=1024))]
    poisson: u32,
    /// A symmetric positive definite matrix in Matrix Market's coordinate format, instead
    #[arg(long, value_name = "FILE", conflicts_with = "poisson")]
    matrix: Option<PathBuf>,
    /// Hide each allreduce behind the preconditioner and the product
    #[arg(long)]
    pipelined: bool,
    /// Stop once the residual has fallen by this factor
    #[arg(long, default_value_t = 1e-8)]
    tolerance: f64,
    #[arg(long, default_value_t = 10_000)]
    most_iterations: u32,
}

fn main() -> Result<()> {
    let (arguments, team) = (Arguments::parse(), Session::connect()?.world()?);
    let rows = match &arguments.matrix {
        Some(path) => market::read(path, &team).with_context(|| format!("cannot read {path:?}"))?,
        None => Rows::poisson(arguments.poisson as usize, &team),
    };
    let answer: Vec<f64> = rows.own.clone().map(|row| (row as f64 + 1.0).sin()).collect();
    let (mut matrix, mut b) = (Matrix::new(rows, &team)?, answer.clone());
    matrix.multiply(&answer, &mut b)?;

    team.run(Collective::barrier(), ())?;
    let (mut solver, started) = (
        Solver::new(matrix, &team, arguments.tolerance, arguments.most_iterations),
        Instant::now(),
    );
    let x = if arguments.pipelined { solver.pipelined(&b)? } else { solver.classic(&b)? };
    let (time, mut product) = (started.elapsed(), b.clone());

    // The recurrences drift from the true residual, so it is worked out afresh.
    solver.matrix.multiply(&x, &mut product)?;
    let residual = b.iter().zip(&product).map(|(b, product)| (b - product).powi(2)).sum();
    let mut sums = [
        residual,
        b.iter().map(|b| b * b).sum(),
        solver.reduction_wait.as_secs_f64(),
        solver.matrix.halo_wait.as_secs_f64(),
    ];
    team.run(Collective::allreduce(Op::Sum), &mut sums)?;
    let (residual, mean_us) =
        ((sums[0] / sums[1]).sqrt(), |seconds: f64| 1e6 * seconds / f64::from(team.size()));
    ensure!(
        residual < 100.0 * arguments.tolerance,
        "the residual is still {residual:e}; is the matrix symmetric?"
    );
    if team.rank() == 0 {
        let figures = serde_json::json!({
            "iterations": solver.iterations, "residual": residual, "time_us": time.as_micros() as u64,
            "reduction_wait_us": mean_us(sums[2]), "halo_wait_us": mean_us(sums[3]),
        });
        println!("{figures}");
    }
    Ok(())
}
