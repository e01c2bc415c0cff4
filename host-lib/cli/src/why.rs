//! `dpucoll why`

use crate::inspect::Agent;
use anyhow::Result;
use dpucoll_agent::Survey;
use dpucoll_agent::diagnosis::{Suspect, Verdict, Wait, diagnose_job};
use dpucoll_common::control::Topic;
use dpucoll_common::types::{Rank, name_ranks};
use serde_json::json;
use std::io::Write;
use std::time::Duration;

const SHOWN_WAITS: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// Its id or its name, as `dpucoll top` shows them on this node
    job: String,
    #[command(flatten)]
    agent: Agent,
    #[arg(long)]
    json: bool,
}

fn span(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.1} s"),
        _ => humantime::format_duration(Duration::from_secs(seconds as u64)).to_string(),
    }
}

/// A name is its user's text, so it is quoted and never reaches the terminal raw.
fn operation(wait: &Wait) -> String {
    let kind = wait.collective.map_or("an operation", Into::into);
    format!("{kind} on team {:?}", wait.team)
}

fn rank_and_place(suspect: &Suspect) -> String {
    let place =
        suspect.host.as_ref().map_or(String::new(), |host| format!(" ({})", host.escape_debug()));
    format!("{}{place}", suspect.rank)
}

fn listed<'a>(ranks: impl IntoIterator<Item = &'a Rank>) -> String {
    name_ranks(ranks.into_iter().copied())
}

fn sentence(verdict: &Verdict, has_silent: bool) -> String {
    match verdict {
        Verdict::Stuck { root, wait, others } => {
            let last =
                root.last_finished.map_or("has finished no collective".into(), |(kind, ago)| {
                    format!("last finished {kind} {} ago", span(ago))
                });
            let also = if others.is_empty() {
                String::new()
            } else {
                format!("; it also waits for {}", listed(others))
            };
            let (who, what, time) = (rank_and_place(root), operation(wait), span(wait.seconds));
            format!(
                "The job waits for {who}, which {last} and has kept {what} waiting for {time}{also}."
            )
        }
        Verdict::Cycle { cycle } => {
            let next = cycle.iter().cycle().skip(1);
            let steps = cycle.iter().zip(next).map(|((rank, wait), (next, _))| {
                format!("{rank} waits for {next} in {}", operation(wait))
            });
            let time = span(cycle.iter().map(|(_, wait)| wait.seconds).fold(f64::MAX, f64::min));
            format!(
                "The job has been in a cycle for {time}: {}.",
                steps.collect::<Vec<_>>().join(", and ")
            )
        }
        Verdict::Elsewhere { wait } => {
            let cause = if has_silent {
                "an agent that did not answer"
            } else {
                "the network, since every rank has posted it"
            };
            format!("For {}, {} has waited for {cause}.", span(wait.seconds), operation(wait))
        }
        Verdict::Running { slowest: Some((suspect, seconds)) } => format!(
            "Nothing is stuck; the others have waited the longest for {}, {} in all.",
            rank_and_place(suspect),
            span(*seconds)
        ),
        Verdict::Running { slowest: None } => {
            "Nothing is stuck, and no rank has been waited for.".into()
        }
    }
}

pub fn main(arguments: Arguments) -> Result<()> {
    let Survey { answers, silent } =
        serde_json::from_value(arguments.agent.report(Topic::JobStatus(arguments.job))?)?;
    let (diagnosis, mut out) = (diagnose_job(&answers), std::io::stdout());
    let sentence = sentence(&diagnosis.verdict, !silent.is_empty());
    if arguments.json {
        let mut report = json!(diagnosis);
        (report["agents"], report["silent_agents"]) =
            (json!(answers.len() + silent.len()), json!(silent));
        report["sentence"] = json!(sentence);
        return Ok(writeln!(out, "{report}")?);
    }
    writeln!(
        out,
        "{} of the job's {} agents answered.",
        answers.len(),
        answers.len() + silent.len()
    )?;
    silent
        .iter()
        .try_for_each(|agent| writeln!(out, "The agent at {} did not.", agent.escape_debug()))?;
    for wait in diagnosis.waits.iter().filter(|wait| !wait.waiting.is_empty()).take(SHOWN_WAITS) {
        let lacking =
            if wait.missing.is_empty() { "another node".into() } else { listed(&wait.missing) };
        writeln!(
            out,
            "  {}, {}: posted by {}, waiting for {lacking}",
            operation(wait),
            span(wait.seconds),
            listed(&wait.waiting)
        )?;
    }
    Ok(writeln!(out, "{sentence}")?)
}
