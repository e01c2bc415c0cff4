//! `dpucoll top`

use crate::inspect::Agent;
use anyhow::Result;
use dpucoll_agent::{JobStatus, Status};
use std::io::{IsTerminal, Write};
use std::time::Duration;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    agent: Agent,
    /// Between two views
    #[arg(long, value_parser = humantime::parse_duration, default_value = "1s")]
    interval: Duration,
    /// Stop after this many [default: one, unless the output is a terminal]
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
    /// Print each view as a line of JSON, with every job's totals
    #[arg(long)]
    json: bool,
}

/// Rates are since `before`, and times since the job's start.
fn row(job: &JobStatus, before: &Status) -> String {
    let new = JobStatus::default();
    let then = before
        .jobs
        .iter()
        .find(|then| then.id == job.id && then.seconds < job.seconds)
        .unwrap_or(&new);
    let rate = |figure: fn(&JobStatus) -> f64| {
        (figure(job) - figure(then)) / (job.seconds - then.seconds).max(1e-3)
    };
    let user = uzers::get_user_by_uid(job.user).map_or(job.user.to_string(), |user| {
        user.name().to_string_lossy().escape_debug().to_string()
    });
    let slowest = job
        .holding_up
        .or(job.slowest_rank)
        .map_or("-".into(), |(rank, seconds)| format!("{rank}, {seconds:.2} s"));
    // A name is its user's text, so it is quoted and never reaches the terminal raw.
    format!(
        "{:<9}{user:<10}{:>6}{:>9.0}{:>10.1}{:>7.1}{:>10.2}{:>11.2}  {slowest:<20}{:?}\n",
        job.id,
        job.processes,
        rate(|job| job.operations as f64),
        rate(|job| job.bytes as f64) / 1e6,
        100.0 * rate(|job| job.cpu_seconds),
        job.hidden_seconds,
        job.exposed_seconds,
        job.name
    )
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let (mut out, mut before) = (std::io::stdout(), arguments.agent.status()?);
    let is_live = out.is_terminal() && !arguments.json;
    for _ in 0..arguments.count.unwrap_or(if is_live { u64::MAX } else { 1 }) {
        std::thread::sleep(arguments.interval.max(Duration::from_millis(100)));
        let now = arguments.agent.status()?;
        if arguments.json {
            writeln!(out, "{}", serde_json::json!({ "jobs": now.jobs }))?;
            continue;
        }
        let rows: String = now.jobs.iter().map(|job| row(job, &before)).collect();
        write!(
            out,
            "{}agent {}\njob      user       procs    ops/s      MB/s  CPU %  hidden s  exposed s  waited for          name\n{rows}",
            if is_live { CLEAR_SCREEN } else { "" },
            now.address.escape_debug()
        )?;
        before = now;
    }
    Ok(())
}
