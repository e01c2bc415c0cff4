//! The operations in which a team's ranks have been waiting for each other in their node engine.
//!
//! The agent has no part in those. A rank that waits for long says so again and again, which shows the operation in
//! the agent's status, and tells the rank of any death. It says when that ends, unless it has failed or is stopped,
//! so one that is not mentioned for a second is forgotten.

use crate::protocol::context::Context;
use crate::protocol::failing::roll_call::Overdue;
use crate::protocol::interface::Stall;
use crate::protocol::membership::members::Members;
use crate::protocol::status::{Arrival, OperationStatus, Record};
use crate::wire::TeamKey;
use dpucoll_common::descriptor::{Lane, OperationId};
use dpucoll_common::types::Rank;
use dpucoll_common::types::name_ranks;
use dpucoll_common::{Error, Result};
use smallvec::smallvec;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

const FORGOTTEN_AFTER: Duration = Duration::from_secs(1);

/// By the rank that waits, with when it last said so.
#[derive(Default)]
pub struct Stalls(BTreeMap<Rank, (Stall, Instant)>);

impl Stall {
    fn absentees(&self, members: &Members) -> impl Iterator<Item = Rank> {
        let bits = self.missing.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
        members.ranks().zip(bits).filter(|(_, is_missing)| *is_missing).map(|(rank, _)| rank)
    }

    /// Fails if a rank that it waits for has gone.
    pub fn check(&self, members: &Members) -> Result<()> {
        let departure = self.absentees(members).find_map(|rank| members.departure(rank));
        departure.cloned().map_or(Ok(()), Err)
    }

    /// For one that has ended well. Notes the wait in its rank's account too.
    pub fn record(
        &self,
        rank: Rank,
        team: &Arc<str>,
        members: &Members,
        team_key: TeamKey,
        cx: &mut Context,
    ) -> Option<Record> {
        let (session, now) = (members.session(rank)?, cx.now);
        let awaited = self.absentees(members).find_map(|rank| members.session(rank));
        let culprit = awaited.map(|session| cx.accounts.of(session).culprit(now));
        let account = cx.accounts.of(session);
        if let Some(culprit) = culprit {
            account.note_wait(culprit, self.waited, now);
        }
        let at = now.checked_sub(self.waited)?;
        Some(Record {
            team: self.communicator.as_ref().unwrap_or(team).clone(),
            team_key,
            id: OperationId { lane: Lane::ORDINARY, sequence: self.sequence },
            collective: self.collective?,
            algorithm: "by-ranks",
            bytes: self.bytes,
            arrivals: smallvec![Arrival { rank, job_rank: account.job_rank, session, at }],
            matched: Some(now),
            culprit,
            finished: now,
            error: None,
        })
    }

    /// The error of one that has run out of time.
    pub fn timed_out(&self, overdue: Overdue, members: &Members) -> Error {
        let absent: Vec<_> = self.absentees(members).collect();
        let first = absent.first().map_or(0, |rank| rank.0);
        overdue.because(&format!("{} did not arrive", name_ranks(absent))).blaming(first)
    }
}

impl Stalls {
    /// Replaces what the rank last said.
    pub fn note(&mut self, rank: Rank, stall: Stall, now: Instant) {
        self.0.insert(rank, (stall, now));
    }

    /// Its wait has ended.
    pub fn forget(&mut self, rank: Rank) {
        self.0.remove(&rank);
    }

    /// Whether no rank waits.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Forgets those that have not been mentioned lately.
    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, (_, heard)| now - *heard < FORGOTTEN_AFTER);
    }

    /// When the longest wait began.
    pub fn oldest_arrival(&self) -> Option<Instant> {
        self.0.values().filter_map(|(stall, heard)| heard.checked_sub(stall.waited)).min()
    }

    /// Each operation once, as the rank that has waited the longest sees it.
    pub fn status(&self, members: &Members) -> Vec<OperationStatus> {
        let mut stalls: Vec<_> = self.0.iter().map(|(rank, (stall, _))| (*rank, stall)).collect();
        let operation = |stall: &Stall| {
            (stall.sequence, stall.collective, stall.communicator.clone(), stall.missing)
        };
        stalls.sort_by_key(|(_, stall)| (operation(stall), Reverse(stall.waited)));
        let status = |waiting: &[(Rank, &Stall)]| {
            let stall = waiting[0].1;
            OperationStatus {
                sequence: stall.sequence,
                lane: None,
                communicator: stall.communicator.as_deref().map(String::from),
                collective: stall.collective,
                bytes: Some(stall.bytes),
                seconds: Some(stall.waited.as_secs_f64()),
                known_for_seconds: stall.waited.as_secs_f64(),
                posted_by: waiting.iter().map(|(rank, _)| *rank).collect(),
                waiting_for_ranks: stall.absentees(members).collect(),
                waiting_for_agent: None,
            }
        };
        stalls.chunk_by(|a, b| operation(a.1) == operation(b.1)).map(status).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Question;
    use crate::protocol::examples::Cluster;

    fn waiting_for_second_rank() -> Question {
        let (sequence, collective, bytes, waited, communicator) = Default::default();
        Question::Stalled(Stall {
            sequence,
            collective,
            bytes,
            waited,
            missing: std::array::from_fn(|byte| 2 * u8::from(byte == 0)),
            communicator,
        })
    }

    #[test]
    fn a_wait_is_shown_while_it_is_mentioned_and_learns_of_a_death() {
        let mut cluster = Cluster::with_team(&[0, 0]);
        cluster.ask(0, waiting_for_second_rank());
        assert_eq!(cluster.agent(0).status()[0].operations[0].waiting_for_ranks, [Rank(1)]);
        cluster.wait(FORGOTTEN_AFTER);
        assert!(cluster.agent(0).status()[0].operations.is_empty());
        cluster.kill_rank(1);
        let asked = cluster.ask(0, waiting_for_second_rank());
        assert!(cluster.outcome(asked).ends_with("has ended"));
    }
}
