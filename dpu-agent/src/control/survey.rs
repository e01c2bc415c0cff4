//! Asks all of a job's agents about it.

use crate::driver::{Command, Handle, Inquiry};
use crate::protocol::Status;
use crate::telemetry::{Clock, MOST_SLICES, Slice, Viewer, timeline};
use crate::wire::{Peer, Subject, TeamKey};
use dpucoll_common::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::time::Duration;
use tokio::task::JoinSet;

const STATUS_WITHIN: Duration = Duration::from_millis(1500);
pub const TRACE_WITHIN: Duration = Duration::from_secs(10);
/// The first may have to make the connection, and of the rest the quickest counts.
const CLOCK_READINGS: usize = 6;

#[derive(Serialize, Deserialize)]
pub struct Survey<T = Status> {
    pub answers: Vec<T>,
    /// The addresses of the agents that have not answered.
    pub silent: Vec<String>,
}

#[derive(Clone)]
struct Correspondent {
    driver: Handle,
    peer: Peer,
    team: TeamKey,
}

impl Correspondent {
    async fn ask<T: DeserializeOwned>(&self, subject: Subject) -> Option<T> {
        let inquiry = |reply| {
            Command::Inquire(Inquiry { peer: self.peer.clone(), team: self.team, subject, reply })
        };
        serde_json::from_value(self.driver.ask(inquiry).await.ok()?).ok()
    }

    /// By this machine's clock, with how many microseconds that may be off.
    async fn slices(&self, most: usize) -> Option<(Vec<Slice>, i64)> {
        let mut best = (i64::MAX, 0);
        for _ in 0..CLOCK_READINGS {
            let asked = Clock::read().micros;
            let theirs: i64 = self.ask(Subject::Clock).await?;
            let half_trip = (Clock::read().micros - asked) / 2;
            best = best.min((half_trip, (asked + half_trip).saturating_sub(theirs)));
        }
        let mut slices: Vec<Slice> = self.ask(Subject::Trace(most)).await?;
        slices
            .iter_mut()
            .flat_map(|slice| &mut slice.times)
            .for_each(|time| *time = time.saturating_add(best.1));
        Some((slices, best.0))
    }
}

/// `ask` is given each agent, and how many there are. `None` if the viewer has no such job here.
async fn ask_all<T: Send + 'static, F: Future<Output = Option<T>> + Send + 'static>(
    driver: &Handle,
    viewer: Viewer,
    job: &str,
    patience: Duration,
    ask: impl Fn(Correspondent, usize) -> F,
) -> Result<Option<Survey<T>>> {
    let agents = driver.ask(|reply| Command::FindJob(viewer, job.into(), reply)).await??;
    let mut asked = JoinSet::new();
    for (peer, team) in agents.iter().cloned() {
        let answer =
            ask(Correspondent { driver: driver.clone(), peer: peer.clone(), team }, agents.len());
        asked.spawn(
            async move { (peer, tokio::time::timeout(patience, answer).await.ok().flatten()) },
        );
    }
    let mut answers = asked.join_all().await;
    answers.sort_by(|a, b| a.0.cmp(&b.0));
    let silent = answers
        .iter()
        .filter(|(_, answer)| answer.is_none())
        .map(|(peer, _)| peer.to_string())
        .collect();
    Ok((!agents.is_empty()).then(|| Survey {
        silent,
        answers: answers.into_iter().filter_map(|(_, answer)| answer).collect(),
    }))
}

pub async fn status(driver: &Handle, viewer: Viewer, job: &str) -> Result<Option<Value>> {
    let ask = |agent: Correspondent, _| async move { agent.ask::<Status>(Subject::Status).await };
    Ok(ask_all(driver, viewer, job, STATUS_WITHIN, ask).await?.map(|survey| json!(survey)))
}

pub async fn trace(driver: &Handle, viewer: Viewer, job: &str) -> Result<Option<Value>> {
    let ask =
        |agent: Correspondent, agents| async move { agent.slices(MOST_SLICES / agents).await };
    Ok(ask_all(driver, viewer, job, TRACE_WITHIN, ask).await?.map(|Survey { answers, silent }| {
        let doubt = answers.iter().map(|(_, doubt)| *doubt).max();
        let mut timeline = timeline(answers.into_iter().flat_map(|(slices, _)| slices).collect());
        timeline["otherData"] = json!({ "silent_agents": silent, "clocks_within_us": doubt });
        timeline
    }))
}
