//! `dpucoll run`

use crate::launch::{self, Layout, OnFailure, preload};
use anyhow::Result;
use std::ffi::OsString;
use std::process::{Command, ExitCode};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    layout: Layout,
    /// Offload the program's MPI collectives. Use it under mpirun or srun
    #[arg(long, conflicts_with = "ranks")]
    mpi: bool,
    /// Serve the PyTorch groups that ask for Gloo. The program's Python needs the dpucoll package
    #[arg(long)]
    gloo: bool,
    /// When a rank fails, let the others go on, as those that shrink their team can
    #[arg(long, requires = "ranks")]
    keep_going: bool,
    /// The program and its arguments. Without -n, it replaces this process, under any launcher
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn main(Arguments { layout, mpi, gloo, keep_going, command }: Arguments) -> Result<ExitCode> {
    let mut variables = if mpi { preload::variables()? } else { Vec::new() };
    if gloo {
        variables.push(("DPUCOLL_SERVE_GLOO", "1".into()));
    }
    let program = || {
        let mut program = Command::new(&command[0]);
        program.args(&command[1..]).envs(variables.iter().cloned());
        program
    };
    if layout.ranks.is_some() {
        return launch::job(
            &layout,
            if keep_going { OnFailure::KeepGoing } else { OnFailure::EndAll },
            program,
        );
    }
    launch::become_rank(program())
}
