//! When an operation's time runs out, asks every node who has not posted it, and then fails the team.

use super::Engine;
use super::group::name_ranks;
use super::session::Post;
use super::team::Phase;
use crate::fabric::Notice;
use crate::schedule::NodeId;
use dpucoll_common::auth::Key;
use dpucoll_common::descriptor::{Lane, OperationId};
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, error};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

const ANSWER_WITHIN: Duration = Duration::from_millis(500);

pub struct RollCall {
    /// Who ran out of time, and after how long.
    caller: (Rank, Duration),
    asked: Instant,
    unanswered: BTreeSet<NodeId>,
    absent: BTreeSet<Rank>,
}

/// `progress` is when the team was last known to be moving.
fn overdue(post: &Post, progress: Option<Instant>, now: Instant) -> Option<(Rank, Duration)> {
    let since = progress.filter(|_| post.is_patient).unwrap_or(post.arrived).max(post.arrived);
    post.timeout
        .filter(|timeout| now.saturating_duration_since(since) >= *timeout)
        .map(|timeout| (post.seat.rank, timeout))
}

fn timed_out((rank, timeout): (Rank, Duration), why: &str) -> Error {
    error!(TimedOut, "{rank} timed out after {}: {why}", humantime::format_duration(timeout))
}

impl Engine {
    pub(super) fn check_deadlines(&mut self) {
        let mut faults = Vec::new();
        for (key, team) in &self.teams {
            if let Phase::Forming(forming) = &team.phase {
                let late = forming.posts.iter().find_map(|post| overdue(post, None, self.now));
                faults.extend(
                    late.map(|caller| {
                        (*key, timed_out(caller, "some rank has not joined the team"))
                    }),
                );
            }
        }
        for (_, operation) in &mut self.operations {
            let is_moving = operation.running().is_some_and(|running| running.matched.is_some());
            let (group, mut posts) = (&operation.group, operation.posts.iter().flatten());
            if operation.roll_call.is_none()
                && let Some(team) = self.teams.get(&operation.team)
                && team.fault.is_none()
                && let progress = if is_moving { Some(self.now) } else { team.last_progress }
                && let Some(caller) = posts.find_map(|post| overdue(post, progress, self.now))
                && !faults.iter().any(|(team, _)| *team == operation.team)
            {
                group.notify(
                    &mut self.io.fabric,
                    group.other_nodes(),
                    &Notice::RollCall(operation.id),
                );
                let (unanswered, absent) =
                    (group.other_nodes().collect(), operation.absentees().collect());
                operation.roll_call =
                    Some(Box::new(RollCall { caller, asked: self.now, unanswered, absent }));
            }
            let Some(roll_call) = &operation.roll_call else { continue };
            if roll_call.unanswered.is_empty() || self.now - roll_call.asked > ANSWER_WITHIN {
                let unheard: Vec<Rank> =
                    roll_call.unanswered.iter().flat_map(|node| group.ranks_on(*node)).collect();
                faults.push((operation.team, roll_call.conclude(&unheard)));
            }
        }
        faults.into_iter().for_each(|(team, fault)| self.fail_team(team, fault));
    }

    pub(super) fn answer_roll_call(&mut self, key: Key, asker: NodeId, id: OperationId) {
        let Some((team, group)) = self.teams.get(&key).and_then(|team| Some((team, team.group()?)))
        else {
            return;
        };
        let absent = match team.operations.get(&id) {
            Some(operation) => self.operations[operation.0].absentees().collect(),
            // Nobody here has started it, unless it has finished here.
            None => {
                let takes_part = |rank: &Rank| {
                    id.lane.is_collective() || [id.lane.sender, id.lane.receiver].contains(rank)
                };
                let members = team.members.iter().filter(|(rank, _)| takes_part(rank));
                let has_finished = |posted, pending| {
                    id.lane == Lane::ORDINARY && posted > id.sequence && pending == 0
                };
                members
                    .filter(|(_, member)| !has_finished(member.posted, member.pending))
                    .map(|(rank, _)| *rank)
                    .collect()
            }
        };
        group.notify(&mut self.io.fabric, std::iter::once(asker), &Notice::Absent(id, absent));
    }

    pub(super) fn hear_absentees(
        &mut self,
        key: Key,
        from: NodeId,
        id: OperationId,
        ranks: Vec<Rank>,
    ) {
        let Some(team) = self.teams.get(&key) else { return };
        let (Some(group), Some(operation)) = (team.group(), team.operations.get(&id)) else {
            return;
        };
        let operation = &mut self.operations[operation.0];
        if let (Some(roll_call), Some(node)) =
            (&mut operation.roll_call, operation.group.node_at(group.peer(from)))
        {
            roll_call.unanswered.remove(&node);
            roll_call.absent.extend(ranks);
        }
    }
}

impl RollCall {
    fn conclude(&self, unheard: &[Rank]) -> Error {
        let absent = (!self.absent.is_empty())
            .then(|| format!("{} did not arrive", name_ranks(self.absent.iter().copied())));
        let silent = (!unheard.is_empty()).then(|| {
            format!("the agent of {} does not answer", name_ranks(unheard.iter().copied()))
        });
        let reasons: Vec<_> = absent.into_iter().chain(silent).collect();
        match self.absent.first().or(unheard.first()) {
            Some(rank) => timed_out(self.caller, &reasons.join(", and ")).blaming(rank.0),
            None => timed_out(self.caller, "every rank has arrived, and the data is still moving"),
        }
    }
}
