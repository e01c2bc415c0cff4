//! The `dpucoll` command.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::print_stdout, clippy::print_stderr)]

mod doctor;
mod inspect;
mod launch;
mod perf;
mod plan;
mod run;
mod top;
mod tune;
mod units;
mod why;
mod workload;

use clap::{CommandFactory, Parser};
use dpucoll_common::launcher::Placement;
use dpucoll_common::variables::{complain, unread};
use std::io::Write;
use std::process::ExitCode;

/// Collectives that an agent finishes while the host computes.
#[derive(Parser)]
#[command(name = "dpucoll", version)]
enum Command {
    /// Run a program with the agents that it needs
    Run(run::Arguments),
    /// Measure a collective, and check every result
    Perf(perf::Arguments),
    /// Under your launcher: race dpucoll against your MPI, and write the table of what to offload
    Tune(tune::Arguments),
    /// Predict a collective's algorithm and time on any cluster
    Plan(plan::Arguments),
    /// Show an agent's teams, their work in flight, and who is being waited for
    Status(inspect::StatusArguments),
    /// Show an agent's jobs, live: their rates, the agent's CPU, time hidden and exposed, and the slowest rank
    Top(top::Arguments),
    /// Ask all of a job's agents who holds it up
    Why(why::Arguments),
    /// Write an agent's recent operations as a timeline that Perfetto opens
    Trace(inspect::TraceArguments),
    /// Check this host's RDMA, limits and agents, and say how to fix each fault
    Doctor(doctor::Arguments),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// A job's own agent, so that this one file is all that a job needs
    #[command(hide = true)]
    Agent(dpucoll_agent::Arguments),
    /// For a rank that has found its job to span machines
    #[command(hide = true)]
    LendAgent,
}

fn main() -> ExitCode {
    let (command, warnings) = (Command::parse(), unread());
    // Once for a job: its agents and the ranks that this command starts have the same variables.
    let is_first =
        || Placement::from_environment().ok().flatten().is_none_or(|placement| placement.rank == 0);
    if !warnings.is_empty()
        && !matches!(command, Command::Agent(_) | Command::LendAgent)
        && !launch::is_own_copy()
        && is_first()
    {
        warnings.iter().for_each(|warning| complain(format_args!("dpucoll: {warning}")));
    }
    let outcome = match command {
        Command::Top(arguments) => top::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Why(arguments) => why::main(arguments).map(|()| ExitCode::SUCCESS),
        Command::Run(arguments) => run::main(arguments),
        Command::Perf(arguments) => perf::main(arguments),
        Command::Tune(arguments) => tune::main(arguments),
        Command::Plan(arguments) => plan::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Status(arguments) => inspect::status(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Trace(arguments) => inspect::trace(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Doctor(arguments) => doctor::main(&arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "dpucoll", &mut script);
            std::io::stdout().write_all(&script).map(|()| ExitCode::SUCCESS).map_err(Into::into)
        }
        Command::LendAgent => launch::lend_agent(),
        Command::Agent(arguments) => Ok(dpucoll_agent::main(arguments)),
    };
    outcome.unwrap_or_else(|error| {
        // A reader such as `head` that has seen enough is not worth a message.
        if error
            .downcast_ref::<std::io::Error>()
            .is_none_or(|error| error.kind() != std::io::ErrorKind::BrokenPipe)
        {
            complain(format_args!("dpucoll: {error:#}"));
        }
        ExitCode::FAILURE
    })
}
