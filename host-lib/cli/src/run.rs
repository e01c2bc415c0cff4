//! `dpucoll run`

use crate::launch::{self, Layout, OnFailure};
use anyhow::{Context, Result, ensure};
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    layout: Layout,
    /// Offload the program's MPI collectives. Use it under mpirun or srun
    #[arg(long, conflicts_with = "ranks")]
    mpi: bool,
    /// When a rank fails, let the others go on, as those that shrink their team can
    #[arg(long, requires = "ranks")]
    keep_going: bool,
    /// The program and its arguments. Without -n, it replaces this process, under any launcher
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn main(Arguments { layout, mpi, keep_going, command }: Arguments) -> Result<ExitCode> {
    let program = || {
        let mut program = Command::new(&command[0]);
        program.args(&command[1..]);
        program
    };
    if layout.ranks.is_some() {
        return launch::job(
            &layout,
            if keep_going { OnFailure::KeepGoing } else { OnFailure::EndAll },
            program,
        );
    }
    let mut program = program();
    if mpi {
        program.env("LD_PRELOAD", preloads()?);
    }
    program.envs(
        launch::shared_agent(spans_machines(&command))?.map(|agent| ("DPUCOLL_AGENT", agent)),
    );
    Err(program.exec()).with_context(|| format!("cannot run {:?}", command[0]))
}

/// The MPI layer, after whatever is preloaded already so that a profiler still sees every call.
fn preloads() -> Result<OsString> {
    let own = std::env::current_exe().context("cannot find this program's file")?;
    let places = ["libdpucoll_mpi.so", "../lib/dpucoll/libdpucoll_mpi.so"]
        .map(|place| own.with_file_name(place));
    let layer = places.iter().find(|place| place.exists());
    let layer = layer.with_context(|| {
        format!("{} is missing; `cargo build --release --workspace` makes it", places[0].display())
    })?;
    ensure!(
        !layer.to_string_lossy().contains([' ', ':']),
        "the loader cannot preload {layer:?}; move it to a path with no space or colon"
    );
    Ok(std::env::var_os("LD_PRELOAD")
        .into_iter()
        .chain([layer.into()])
        .collect::<Vec<_>>()
        .join(":".as_ref()))
}

/// Whether the command is a torchrun that joins other machines, which only its arguments say.
fn spans_machines(command: &[OsString]) -> bool {
    let mut words =
        command.iter().filter_map(|word| word.to_str()).flat_map(|word| word.split('='));
    words
        .find(|word| *word == "--nnodes")
        .and(words.next())
        .is_some_and(|nodes| !matches!(nodes, "1" | "1:1"))
}
