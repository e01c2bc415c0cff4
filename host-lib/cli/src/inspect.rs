//! `dpucoll status` and `dpucoll trace`

use crate::units::show_size;
use anyhow::{Context, Result, bail};
use dpucoll::internal::{Connection, HostSettings};
use dpucoll_agent::Status;
use dpucoll_common::control::{Reply, Request};
use serde_json::Value;
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Agent {
    /// The agent's socket or host:port [default: the one that a rank would use]
    #[arg(long, value_name = "ADDRESS")]
    agent: Option<String>,
}

#[derive(clap::Args)]
pub struct StatusArguments {
    #[command(flatten)]
    agent: Agent,
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct TraceArguments {
    #[command(flatten)]
    agent: Agent,
    /// Where to write it [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Agent {
    pub fn status(&self) -> Result<Status> {
        Ok(serde_json::from_value(report(self.agent.as_deref(), &Request::Status)?)?)
    }
}

fn report(address: Option<&str>, request: &Request) -> Result<Value> {
    let settings = HostSettings::load()?;
    let address = address
        .map(String::from)
        .or(settings.agent()?)
        .context("no agent is configured or running; name one with --agent")?;
    match Connection::open(&address, &settings)?.ask(request, &[])?.0 {
        Reply::Report(report) => Ok(report),
        _ => bail!("the agent at {address} sent no report"),
    }
}

/// The state of the agent that a rank would use.
pub fn own_agent() -> Result<Status> {
    Agent { agent: None }.status()
}

pub fn status(arguments: &StatusArguments) -> Result<()> {
    let (report, mut out) =
        (report(arguments.agent.agent.as_deref(), &Request::Status)?, std::io::stdout());
    if arguments.json {
        return Ok(writeln!(out, "{report}")?);
    }
    let status: Status = serde_json::from_value(report)?;
    writeln!(
        out,
        "agent {} ({}): {} sessions, {} teams",
        status.address,
        status.release,
        status.sessions,
        status.teams.len()
    )?;
    for team in status.teams {
        // Names and errors are users' text, so they are quoted and never reach the terminal raw.
        writeln!(out, "\nteam {:?}: {}, {} ranks", team.name, team.state, team.size)?;
        team.error.iter().try_for_each(|error| writeln!(out, "  error: {error:?}"))?;
        for member in team.members {
            writeln!(
                out,
                "  {}: {}, {} in flight",
                member.rank,
                member.host.as_deref().unwrap_or("gone"),
                member.in_flight
            )?;
        }
        for operation in team.operations {
            let (number, size, age) =
                (operation.sequence, show_size(operation.bytes), operation.seconds);
            let what = match operation.collective {
                Some(kind) => format!("{kind} {number} of {size}, {age:.3} s old"),
                None => format!("operation {number}, which only other nodes have posted"),
            };
            let ranks: Vec<_> =
                operation.waiting_for_ranks.iter().map(ToString::to_string).collect();
            let state = match operation.waiting_for_agent {
                _ if !ranks.is_empty() => format!("waiting for {}", ranks.join(", ")),
                Some(agent) => format!("waiting for the agent at {agent}"),
                None => "moving data".into(),
            };
            writeln!(out, "  {what}: {state}")?;
        }
    }
    Ok(())
}

pub fn trace(arguments: &TraceArguments) -> Result<()> {
    let timeline = report(arguments.agent.agent.as_deref(), &Request::Trace)?.to_string() + "\n";
    match &arguments.output {
        Some(path) => std::fs::write(path, timeline)
            .with_context(|| format!("cannot write {}", path.display())),
        None => Ok(std::io::stdout().write_all(timeline.as_bytes())?),
    }
}
