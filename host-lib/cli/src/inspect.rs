//! `dpucoll status` and `dpucoll trace`

use crate::units::show_size;
use anyhow::{Context, Result, bail};
use dpucoll::internal::{Connection, HostSettings};
use dpucoll_agent::Status;
use dpucoll_common::control::{Reply, Request, Topic};
use dpucoll_common::types::Rank;
use dpucoll_common::variables::complain;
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
    /// Only this job, by its id or its name, from all its agents and with their clocks aligned
    #[arg(long, value_name = "JOB")]
    job: Option<String>,
}

impl Agent {
    pub fn status(&self) -> Result<Status> {
        Ok(serde_json::from_value(self.report(Topic::Status)?)?)
    }

    pub fn report(&self, topic: Topic) -> Result<Value> {
        let settings = HostSettings::load()?;
        let address = self.agent.clone().or(settings.agent()?);
        let address =
            address.context("no agent is configured or running; name one with --agent")?;
        match Connection::open(&address, &settings)?.ask(&Request::Report(topic), &[])?.0 {
            Reply::Report(report) => Ok(report),
            _ => bail!("the agent at {address} sent no report"),
        }
    }
}

/// The state of the agent that a rank would use.
pub fn own_agent() -> Result<Status> {
    Agent { agent: None }.status()
}

pub fn status(arguments: &StatusArguments) -> Result<()> {
    let (report, mut out) = (arguments.agent.report(Topic::Status)?, std::io::stdout());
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
        let name = |rank: &Rank| match team.members.iter().find(|member| member.rank == *rank) {
            Some(member) if member.job_rank != *rank => {
                format!("{} (the team's {})", member.job_rank, rank.0)
            }
            _ => rank.to_string(),
        };
        for member in &team.members {
            let host = member.host.as_deref().unwrap_or("gone");
            writeln!(out, "  {}: {host}, {} in flight", name(&member.rank), member.in_flight)?;
        }
        for operation in team.operations {
            let number = operation.sequence;
            let mut what = match (operation.collective, operation.bytes, operation.seconds) {
                (Some(kind), Some(bytes), Some(age)) => {
                    format!("{kind} {number} of {}, {age:.3} s old", show_size(bytes))
                }
                _ => format!("operation {number}, which only other nodes have posted"),
            };
            what.extend(operation.communicator.map(|name| format!(", on {name:?}")));
            let ranks: Vec<_> = operation.waiting_for_ranks.iter().map(name).collect();
            let state = match operation.waiting_for_agent {
                _ if !ranks.is_empty() => format!("waiting for {}", ranks.join(", ")),
                Some(agent) => format!("waiting for the agent at {agent}"),
                None if operation.lane.is_none() => "waiting for another node".into(),
                None => "moving data".into(),
            };
            writeln!(out, "  {what}: {state}")?;
        }
    }
    Ok(())
}

pub fn trace(arguments: &TraceArguments) -> Result<()> {
    let timeline =
        arguments.agent.report(arguments.job.clone().map_or(Topic::Trace, Topic::JobTrace))?;
    for silent in timeline["otherData"]["silent_agents"].as_array().into_iter().flatten() {
        complain(format_args!("dpucoll: the agent at {silent} did not answer"));
    }
    let timeline = timeline.to_string() + "\n";
    match &arguments.output {
        Some(path) => std::fs::write(path, timeline)
            .with_context(|| format!("cannot write {}", path.display())),
        None => Ok(std::io::stdout().write_all(timeline.as_bytes())?),
    }
}
