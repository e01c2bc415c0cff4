//! From what a node has done to logs, metrics and the flight recorder.

use super::node::Node;
use crate::protocol::{JobStatus, News, Record, SessionId, Status};
use crate::settings::Settings;
use crate::telemetry::{Jobs, Metrics, Recorder, Viewer};
use crate::wire::Peer;
use dpucoll_common::types::Kind;
use rustix::time::{ClockId, clock_gettime};
use std::sync::Arc;
use std::time::{Duration, Instant};
use strum::VariantArray;

pub struct Reporter {
    address: Peer,
    metrics: Arc<Metrics>,
    recorder: Recorder,
    pub jobs: Jobs,
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

impl Reporter {
    pub fn new(address: Peer, metrics: Arc<Metrics>) -> Self {
        Self { address, metrics, recorder: Recorder::default(), jobs: Jobs::default() }
    }

    pub fn take_news(&mut self, node: &mut Node) {
        self.metrics.peers.set(node.parts.fabric.connection_count() as i64);
        self.metrics.count_traffic(&mut node.parts.fabric.new, &mut node.datapath.memory_bytes);
        for news in node.news.drain(..) {
            match news {
                News::Finished(record) => {
                    let owner =
                        record.sessions.first().and_then(|session| self.jobs.user_of(*session));
                    self.jobs.add(&record);
                    self.recorder.add(record, owner, &self.metrics);
                }
                News::TeamFailed(team, fault) => {
                    tracing::warn!(?team, error = ?fault.to_string(), "team failed");
                    self.metrics.count_error(fault.kind());
                }
                News::Refused(kind) => self.metrics.count_error(kind),
                News::NoHelper(peer, cause) => {
                    tracing::warn!(%peer, cause = ?cause.to_string(), "teams form without their aggregator or card")
                }
                News::UnknownNotice(peer) => {
                    tracing::debug!(%peer, "an unknown notice was ignored")
                }
            }
        }
    }

    pub fn settle_accounts(&mut self, node: &mut Node) {
        self.take_news(node);
        for (session, waited, board) in node.parts.sessions.take_waits() {
            self.jobs.note_waiting(session, waited);
            let Some(board) = board else { continue };
            for &kind in Kind::VARIANTS {
                let [operations, bytes] = board.take_tally(kind);
                if operations > 0 || bytes > 0 {
                    self.jobs.add_by_ranks(session, operations, bytes);
                    self.metrics.count_by_ranks(kind, operations, bytes);
                }
            }
        }
        self.jobs.share_out(cpu_time(), node.is_running() || !node.striped.is_empty());
    }

    /// The accounts must have been settled.
    pub fn close_account(&mut self, session: SessionId, now: Instant) {
        let has_worked = |job: &JobStatus| job.operations + job.failed > 0;
        let Some(job) = self.jobs.close(session, now).filter(has_worked) else { return };
        let JobStatus { id, user, name, seconds, operations, failed, bytes, cpu_seconds, .. } = job;
        tracing::info!(
            id,
            user,
            name,
            seconds,
            operations,
            failed,
            bytes,
            cpu_seconds,
            hidden_seconds = job.hidden_seconds,
            exposed_seconds = job.exposed_seconds,
            slowest_rank = job.slowest_rank.map(|(rank, _)| rank.0),
            "job ended"
        );
    }

    pub fn jobs(&self, viewer: Viewer, now: Instant) -> Vec<JobStatus> {
        let mut jobs = self.jobs.status(now);
        jobs.iter_mut().for_each(|job| viewer.redact_job(job));
        jobs
    }

    /// `registered` is what the session that shares the most memory does, and `in_shards` their staging in use.
    pub fn set_gauges(
        &self,
        node: &Node,
        settings: &Settings,
        [registered, in_shards]: [usize; 2],
        (now, busy): (Instant, Duration),
    ) {
        let (Self { metrics, .. }, usage, sessions) = (self, node.usage(), &node.parts.sessions);
        metrics.engine_busy_seconds.inc_by(busy.as_secs_f64());
        metrics
            .oldest_operation_seconds
            .set(usage.oldest_arrival.map_or(0.0, |at| (now - at).as_secs_f64()));
        metrics.sessions.set(sessions.len() as i64);
        metrics.teams.set(usage.teams as i64);
        metrics.operations_in_flight.set(sessions.pending().sum::<usize>() as i64);
        metrics.staging_bytes.set((node.parts.staging.bytes_in_use() + in_shards) as i64);

        let limits = &settings.limits;
        for (quota, used, most) in [
            ("sessions", sessions.len(), limits.sessions),
            ("teams_per_session", usage.most_teams, limits.teams_per_session),
            (
                "operations_per_session",
                sessions.pending().max().unwrap_or(0),
                limits.operations_per_session,
            ),
            ("registered_per_session", registered, limits.registered_per_session),
            ("aggregated_teams", usage.helped_teams, limits.aggregated_teams),
        ] {
            metrics.quota_usage.with_label_values(&[quota]).set(used as f64 / most.max(1) as f64);
        }
    }

    pub fn records(&self, viewer: Viewer) -> Vec<Record> {
        self.recorder.records(viewer)
    }

    pub fn status(&self, node: &Node, viewer: Viewer, now: Instant) -> Status {
        let mut teams = node.parts.protocol.status();
        for team in &mut teams {
            viewer.redact_team(team, team.session.and_then(|session| self.jobs.user_of(session)));
        }
        Status {
            address: self.address.to_string(),
            release: env!("CARGO_PKG_VERSION").into(),
            cpu_seconds: cpu_time().as_secs_f64(),
            sessions: node.parts.sessions.len(),
            teams,
            jobs: self.jobs(viewer, now),
            peers: node.parts.fabric.versions(),
        }
    }
}
