//! What the engine tells telemetry: records of finished operations, gauges, and its present state.

use super::Engine;
use super::operation::{Operation, Progress};
use super::session::Session;
use super::team::{Phase, Team};
use crate::settings::Role;
use crate::telemetry::{MemberStatus, OperationStatus, Record, Status, TeamStatus};
use dpucoll_common::Error;
use rustix::time::{ClockId, clock_gettime};
use std::time::Instant;

/// Operations listed for each team.
const SHOWN_OPERATIONS: usize = 16;

impl Engine {
    pub(super) fn record(&mut self, operation: &Operation, fault: Option<&Error>) {
        let posts = operation.posts.iter().flatten();

        let running = match &operation.progress {
            Progress::Running(running) => Some(running),
            Progress::Gathering(_) => None,
        };
        let call = posts
            .clone()
            .next()
            .map(|post| &post.call)
            .or(running.and_then(|running| running.calls.first()));
        let (Some(call), Some(team)) = (call, self.teams.get_mut(&operation.team)) else { return };
        let record = Record {
            team: team.name.clone(),
            id: operation.id,
            collective: call.kind,
            algorithm: running
                .map_or(if operation.is_declined() { "by-ranks" } else { "none" }, |running| {
                    running.execution.binding.program.choice.name
                }),
            bytes: posts
                .clone()
                .map(|post| post.bytes)
                .max()
                .unwrap_or(call.count * call.dtype.size() as u64),
            arrivals: posts.map(|post| (post.seat.rank, post.arrived)).collect(),
            matched: running.and_then(|running| running.matched),
            finished: Instant::now(),
            error: fault.cloned(),
        };
        team.last_algorithm = record.algorithm;
        self.recorder.add(record, &self.metrics);
    }

    pub(super) fn update_gauges(&self) {
        let arrivals = self
            .operations
            .iter()
            .flat_map(|(_, operation)| operation.posts.iter().flatten().map(|post| post.arrived));
        let oldest = arrivals
            .min()
            .map_or(0.0, |arrived| self.now.saturating_duration_since(arrived).as_secs_f64());
        self.metrics.oldest_operation_seconds.set(oldest);
        self.metrics.sessions.set(self.io.sessions.len() as i64);
        self.metrics.teams.set(self.teams.len() as i64);
        self.metrics
            .operations_in_flight
            .set(self.io.sessions.iter().map(|(_, session)| session.pending as i64).sum());
        self.metrics.staging_bytes.set(self.io.staging.bytes_in_use() as i64);

        let (limits, sessions) = (&self.settings.limits, &self.io.sessions);
        let heaviest = |of: fn(&Session) -> usize| {
            sessions.iter().map(|(_, session)| of(session)).max().unwrap_or(0)
        };
        let quotas = [
            ("sessions", sessions.len(), limits.sessions),
            (
                "teams_per_session",
                heaviest(|session| session.teams.len()),
                limits.teams_per_session,
            ),
            (
                "operations_per_session",
                heaviest(|session| session.pending),
                limits.operations_per_session,
            ),
            (
                "registered_per_session",
                heaviest(|session| session.registered_bytes),
                limits.registered_per_session,
            ),
            (
                "aggregated_teams",
                if self.settings.role == Role::Aggregator { self.teams.len() } else { 0 },
                limits.aggregated_teams,
            ),
        ];
        for (quota, used, most) in quotas {
            self.metrics
                .quota_usage
                .with_label_values(&[quota])
                .set(used as f64 / most.max(1) as f64);
        }
    }

    pub(super) fn status(&self) -> Status {
        let mut teams: Vec<_> = self.teams.values().map(|team| self.team_status(team)).collect();
        teams.sort_by(|a, b| a.name.cmp(&b.name));
        let (address, release) =
            (self.io.fabric.address.to_string(), env!("CARGO_PKG_VERSION").into());
        let cpu = clock_gettime(ClockId::ProcessCPUTime);
        Status {
            address,
            release,
            cpu_seconds: cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9,
            sessions: self.io.sessions.len(),
            teams,
        }
    }

    fn team_status(&self, team: &Team) -> TeamStatus {
        let mut operations: Vec<_> =
            team.operations.values().map(|key| &self.operations[key.0]).collect();
        operations.sort_by_key(|operation| operation.priority());
        let member = |(rank, member): (_, &super::team::Member)| MemberStatus {
            rank,
            host: member.session().map(|session| self.io.sessions[session.0].host.to_string()),
            in_flight: member.pending,
        };
        TeamStatus {
            name: team.name.to_string(),
            size: team.size,
            nodes: team.group().map(|group| group.topology.node_count()),
            state: match (&team.fault, &team.phase) {
                (Some(_), _) => "failed",
                (_, Phase::Forming(_)) => "forming",
                _ => "ready",
            }
            .into(),
            error: team.fault.as_ref().map(Error::to_string),
            members: team.members.iter().map(|(rank, state)| member((*rank, state))).collect(),
            operations: operations
                .into_iter()
                .take(SHOWN_OPERATIONS)
                .map(|operation| self.operation_status(operation))
                .collect(),
        }
    }

    fn operation_status(&self, operation: &Operation) -> OperationStatus {
        let first = operation.posts.iter().flatten().min_by_key(|post| post.arrived);
        OperationStatus {
            sequence: operation.id.sequence,
            collective: first.map(|post| post.call.kind),
            bytes: first.map_or(0, |post| post.bytes),
            seconds: first
                .map_or(0.0, |post| self.now.saturating_duration_since(post.arrived).as_secs_f64()),
            waiting_for_ranks: operation.absentees().collect(),
            waiting_for_agent: operation
                .awaited_nodes()
                .next()
                .map(|node| operation.group.peer(node).to_string()),
        }
    }
}
