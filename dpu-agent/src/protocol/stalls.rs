//! The operations in which a team's ranks have been waiting for each other in their node engine.
//!
//! The agent has no part in those. A rank that waits for long says so again and again, which shows the operation in
//! the agent's status, and tells the rank of any death. One that is not mentioned for a second has finished.

use super::causes::name_ranks;
use super::interface::Stall;
use super::members::Members;
use super::roll_call::Overdue;
use super::status::OperationStatus;
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, Result};
use std::collections::BTreeMap;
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

    pub fn timed_out(&self, overdue: Overdue, members: &Members) -> Error {
        let absent: Vec<_> = self.absentees(members).collect();
        let first = absent.first().map_or(0, |rank| rank.0);
        overdue.because(&format!("{} did not arrive", name_ranks(absent))).blaming(first)
    }
}

impl Stalls {
    pub fn note(&mut self, rank: Rank, stall: Stall, now: Instant) {
        self.0.insert(rank, (stall, now));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, (_, heard)| now - *heard < FORGOTTEN_AFTER);
    }

    pub fn oldest_arrival(&self) -> Option<Instant> {
        self.0.values().filter_map(|(stall, heard)| heard.checked_sub(stall.waited)).min()
    }

    /// Each operation once, as the rank that has waited the longest sees it.
    pub fn status(&self, members: &Members, now: Instant) -> Vec<OperationStatus> {
        let status = |(stall, heard): &(Stall, Instant)| OperationStatus {
            sequence: stall.sequence,
            collective: stall.collective,
            bytes: stall.bytes,
            seconds: (stall.waited + (now - *heard)).as_secs_f64(),
            waiting_for_ranks: stall.absentees(members).collect(),
            waiting_for_agent: None,
        };
        let mut all: Vec<_> = self.0.values().map(status).collect();
        all.sort_by(|a, b| a.sequence.cmp(&b.sequence).then(b.seconds.total_cmp(&a.seconds)));
        all.dedup_by_key(|operation| (operation.sequence, operation.collective));
        all
    }
}
