//! `dpucoll run`

use crate::launch::{self, Layout};
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    layout: Layout,
    /// The program and its arguments. Without -n, it replaces this process, under any launcher
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn main(Arguments { layout, command }: Arguments) -> Result<ExitCode> {
    let program = || {
        let mut program = Command::new(&command[0]);
        program.args(&command[1..]);
        program
    };
    if let Some(ranks) = layout.ranks {
        return launch::job(ranks, layout.nodes, program);
    }
    let mut program = program();
    program.envs(
        launch::shared_agent(spans_machines(&command))?.map(|agent| ("DPUCOLL_AGENT", agent)),
    );
    Err(program.exec()).with_context(|| format!("cannot run {:?}", command[0]))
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
