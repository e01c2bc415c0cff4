//! Starting a job's ranks and agents, and leaving nothing behind.

mod agents;
mod cores;
mod family;
pub mod preload;

use agents::JobAgent;
use anyhow::{Context, Result, ensure};
use dpucoll::TeamId;
use dpucoll::internal::{Connection, HostSettings, STARTER};
use dpucoll_common::auth::Key;
use dpucoll_common::launcher::Placement;
use family::Family;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

/// Tells the copies that a command starts of itself that they are ranks.
const AS_RANK: &str = "DPUCOLL_PERF_RANK";

#[derive(clap::Args)]
pub struct Layout {
    /// Start this many ranks on this machine
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub ranks: Option<u32>,
    /// Spread them over this many agents of the job's own, joined by loopback
    #[arg(long, value_name = "K", requires = "ranks", value_parser = clap::value_parser!(u32).range(1..))]
    pub nodes: Option<u32>,
    /// Also start an aggregator for those agents
    #[arg(long, requires = "nodes")]
    pub aggregator: bool,
}

/// What one rank's failure does to the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnFailure {
    EndAll,
    KeepGoing,
}

/// Runs copies of a program to their end, or to a signal.
pub fn job(
    layout: &Layout,
    on_failure: OnFailure,
    program: impl Fn() -> Command,
) -> Result<ExitCode> {
    let (ranks, nodes) = (layout.ranks.unwrap_or(2), layout.nodes);
    ensure!(nodes.unwrap_or(1) <= ranks, "{ranks} ranks cannot fill {} nodes", nodes.unwrap_or(1));
    let settings = HostSettings::load()?;
    // From here on, returning ends every process that has been started.
    let mut family = Family::new()?;
    let agents = match (nodes, settings.agent()?) {
        (None, Some(only)) if settings.agents.is_empty() => vec![only],
        (None, Some(_)) => settings.agents.clone(),
        _ => {
            let mut start = |settings: &[_]| {
                JobAgent::named(Key::random()?)
                    .start(settings, &mut |agent| family.adopt_agent(agent))
            };
            let mut shared = Vec::new();
            if layout.aggregator {
                shared.push((
                    "DPUCOLL_FABRIC__SECRET",
                    format!("{:032x}", u128::from_le_bytes(Key::random()?.0)),
                ));
                let hub = start(&[shared[0].clone(), ("DPUCOLL_ROLE", "aggregator".into())])?;
                shared.push((
                    "DPUCOLL_FABRIC__AGGREGATOR",
                    Connection::open(&hub, &settings)?.welcome.fabric_address,
                ));
            }
            (0..nodes.unwrap_or(1)).map(|_| start(&shared)).collect::<Result<_>>()?
        }
    };
    let id = TeamId {
        token: Key::random()?,
        agent: Connection::open(&agents[0], &settings)?.welcome.fabric_address,
    };
    let topology = dpucoll_agent::schedule::Topology::blocks(ranks, agents.len() as u32);
    for rank in topology.ranks() {
        let mut command = program();
        command.env("DPUCOLL_RANK", rank.0.to_string()).env("DPUCOLL_SIZE", ranks.to_string());
        command
            .env("DPUCOLL_AGENT", &agents[topology.node_of(rank).index()])
            .env("DPUCOLL_TEAM_ID", id.to_string());
        if rank.0 > 0 {
            command.stdin(Stdio::null());
        }
        let name = command.get_program().to_owned();
        family.start_rank(command).with_context(|| format!("cannot run {name:?}"))?;
    }
    family.supervise(on_failure)
}

pub fn is_own_copy() -> bool {
    std::env::var_os(AS_RANK).is_some()
}

/// Has every rank run `rank`: those of the launcher, or else copies of this command.
pub fn as_ranks(
    layout: &Layout,
    variables: &[(&str, String)],
    rank: impl FnOnce() -> Result<ExitCode>,
) -> Result<ExitCode> {
    if is_own_copy() {
        return rank();
    }
    let program = std::env::current_exe().context("cannot find this program's file")?;
    let again = || {
        let mut command = Command::new(&program);
        command.args(std::env::args_os().skip(1)).env(AS_RANK, "1").envs(variables.to_vec());
        command
    };
    match (layout.ranks, Placement::from_environment()?) {
        (None, Some(_)) => become_rank(again()),
        _ => job(layout, OnFailure::EndAll, again),
    }
}

/// Under another launcher: replaces this process with the program, so it returns only an error.
pub fn become_rank(mut program: Command) -> Result<ExitCode> {
    let placement = Placement::from_environment()?;
    if let Some(agent) = shared_agent(placement)? {
        // The program may be a launcher itself, whose ranks turn out to span machines.
        if placement.is_none_or(|placement| placement.is_one_machine) {
            let mut starter = OsString::from(format!("{agent} "));
            starter.push(std::env::current_exe().context("cannot find this program's file")?);
            program.env(STARTER, starter);
        }
        program.env("DPUCOLL_AGENT", agent);
    }
    Err(program.exec()).with_context(|| format!("cannot run {:?}", program.get_program()))
}

/// Under another launcher: the agent that this job's ranks on this machine share, which stays for as
/// long as this process. `None` if an agent is configured.
pub fn shared_agent(placement: Option<Placement>) -> Result<Option<String>> {
    if HostSettings::load()?.agent()?.is_some() {
        return Ok(None);
    }
    let job =
        placement.map_or_else(Key::random, |placement| Ok(placement.job.on_this_machine()))?;
    let is_public = placement.is_some_and(|placement| !placement.is_one_machine);
    JobAgent::named(job)
        .join_or_start(is_public, placement.as_ref().and_then(cores::of_job))
        .map(Some)
}

/// For a rank: prints the address of its job's agent, and keeps that until its own input closes.
pub fn lend_agent() -> Result<ExitCode> {
    let first = std::env::var(STARTER).context("only `dpucoll run` has an agent lent")?;
    let cores = Placement::from_environment()?.as_ref().and_then(cores::of_job);
    let agent = JobAgent::named(Key::default().derive("public", first.as_bytes()));
    writeln!(std::io::stdout(), "{}", agent.join_or_start(true, cores)?)?;
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;
    Ok(ExitCode::SUCCESS)
}
