//! What users ask of an agent. Its elders still serve jobs under its address, so their answers are added to its own.

use super::channel::Channel;
use super::{Agent, survey};
use crate::driver::Command;
use crate::protocol::Status;
use crate::telemetry::{Slice, Viewer, timeline};
use dpucoll_common::control::Topic;
use dpucoll_common::{Result, error};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::time::Duration;

/// A stopped elder does not keep the rest from being shown.
const ELDER_ANSWERS_WITHIN: Duration = Duration::from_millis(400);

/// To an elder, with a socket for the answer.
#[derive(Serialize, Deserialize)]
pub struct Query {
    viewer: Viewer,
    topic: Topic,
}

impl Query {
    /// Of this agent alone. `None` if it has no such job.
    async fn own_answer(&self, agent: &Agent) -> Result<Option<Value>> {
        let (driver, viewer) = (&agent.driver, self.viewer);
        match &self.topic {
            Topic::Status => {
                Ok(Some(json!(driver.ask(|reply| Command::Status(viewer, reply)).await?)))
            }
            Topic::Trace => {
                Ok(Some(json!(driver.ask(|reply| Command::Trace(viewer, reply)).await?)))
            }
            Topic::JobStatus(job) => survey::status(driver, viewer, job).await,
            Topic::JobTrace(job) => survey::trace(driver, viewer, job).await,
        }
    }

    pub async fn answer_successor(self, agent: &Agent, channel: Channel) {
        let _ = channel.send(&self.own_answer(agent).await, &[]).await;
    }

    async fn elders_answers(
        &self,
        agent: &Agent,
        patience: Duration,
    ) -> Vec<Result<Option<Value>>> {
        let mut answers = Vec::new();
        for elder in agent.elders.living() {
            answers.extend(tokio::time::timeout(patience, elder.ask(self)).await.ok().flatten());
        }
        answers
    }

    async fn of_elders<T: DeserializeOwned>(&self, agent: &Agent) -> impl Iterator<Item = T> {
        let answers = self.elders_answers(agent, ELDER_ANSWERS_WITHIN).await;
        answers.into_iter().filter_map(|answer| serde_json::from_value(answer.ok()??).ok())
    }
}

pub async fn status(agent: &Agent, viewer: Viewer) -> Result<Status> {
    let mut status = agent.driver.ask(|reply| Command::Status(viewer, reply)).await?;
    for elder in (Query { viewer, topic: Topic::Status }).of_elders::<Status>(agent).await {
        status.cpu_seconds += elder.cpu_seconds;
        status.sessions += elder.sessions;
        status.teams.extend(elder.teams);
        status.jobs.extend(elder.jobs);
        status.peers.extend(elder.peers);
    }
    status.jobs.sort_by_key(|job| std::cmp::Reverse(job.bytes));
    Ok(status)
}

pub async fn report(agent: &Agent, viewer: Viewer, topic: Topic) -> Result<Value> {
    let query = Query { viewer, topic };
    match &query.topic {
        Topic::Status => Ok(json!(status(agent, viewer).await?)),
        Topic::Trace => {
            let mut slices = agent.driver.ask(|reply| Command::Trace(viewer, reply)).await?;
            slices.extend(query.of_elders::<Vec<Slice>>(agent).await.flatten());
            Ok(timeline(slices))
        }
        Topic::JobStatus(job) | Topic::JobTrace(job) => {
            let mut answer = query.own_answer(agent).await.transpose();
            if answer.is_none() {
                let answers =
                    query.elders_answers(agent, survey::TRACE_WITHIN + ELDER_ANSWERS_WITHIN).await;
                answer = answers.into_iter().find_map(Result::transpose);
            }
            answer.unwrap_or_else(|| {
                Err(error!(
                    InvalidArgument,
                    "you have no job {job:?} here; `dpucoll top` lists them"
                ))
            })
        }
    }
}
