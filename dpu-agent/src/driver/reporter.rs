//! From what a node has done to logs, metrics and the flight recorder.

use super::node::Node;
use crate::protocol::{JobStatus, News, Record, SessionId, Status};
use crate::settings::Settings;
use crate::telemetry::diagnosis::{Verdict, diagnose};
use crate::telemetry::{Clock, Jobs, MOST_SLICES, Metrics, Owner, Recorder, Slice, Viewer};
use crate::wire::{Peer, Subject, TeamKey};
use dpucoll_common::types::Kind;
use dpucoll_common::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::{Duration, Instant};
use strum::VariantArray;

pub struct Reporter {
    address: Peer,
    metrics: Arc<Metrics>,
    recorder: Recorder,
    pub jobs: Jobs,
    pub for_inquiries: Vec<News>,
}

/// What the driver knows beyond its node.
pub struct Gauges {
    /// Of the session that shares the most memory.
    pub registered_bytes: usize,
    pub shards_staging_bytes: usize,
    /// Since they were last set.
    pub busy: Duration,
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

impl Reporter {
    pub fn new(address: Peer, metrics: Arc<Metrics>) -> Self {
        Self {
            address,
            metrics,
            recorder: Recorder::default(),
            jobs: Jobs::default(),
            for_inquiries: Vec::new(),
        }
    }

    fn owner_of(&self, record: &Record) -> Option<Owner> {
        self.jobs.owner(record.arrivals.first()?.session)
    }

    pub fn take_news(&mut self, node: &mut Node) {
        self.metrics.peers.set(node.parts.fabric.connection_count() as i64);
        self.metrics.count_traffic(&mut node.parts.fabric.new, &mut node.datapath.memory_bytes);
        for news in node.news.drain(..) {
            match news {
                News::Finished(record) => {
                    self.jobs.add(&record);
                    let owner = self.owner_of(&record);
                    self.recorder.add(record, owner, &self.metrics);
                }
                News::Waited(record) => {
                    self.jobs.blame(&record);
                    let owner = self.owner_of(&record);
                    self.recorder.keep(record, owner);
                }
                News::Formed(sessions) => self.jobs.unite(&sessions),
                news @ (News::Inquiry { .. } | News::Answer { .. }) => {
                    self.for_inquiries.push(news)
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
            if let Some(kind) = board.take_finished() {
                self.jobs.note_finished(session, kind, Instant::now());
            }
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

    pub fn set_gauges(&self, node: &Node, settings: &Settings, gauges: Gauges, now: Instant) {
        let Gauges { registered_bytes: registered, shards_staging_bytes: in_shards, busy } = gauges;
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

    fn slices(&self, is_wanted: impl Fn(Option<Owner>) -> bool, most: usize) -> Vec<Slice> {
        // A session's number may have gone to another job since.
        let host = |session, owner| {
            self.jobs
                .process(session)
                .filter(|own| Some(own.owner) == owner)
                .map(|own| own.host.to_string())
        };
        self.recorder.slices(is_wanted, host).take(most.min(MOST_SLICES)).collect()
    }

    pub fn trace(&self, viewer: Viewer) -> Vec<Slice> {
        self.slices(|owner| viewer.may_see(owner.map(|owner| owner.user)), MOST_SLICES)
    }

    pub fn status(&self, node: &Node, viewer: Viewer, now: Instant) -> Status {
        let (mut teams, mut jobs) = (node.parts.protocol.status(), self.jobs.status(now));
        for team in &mut teams {
            for member in &mut team.members {
                let Some(process) = member.session.and_then(|session| self.jobs.process(session))
                else {
                    continue;
                };
                member.last_finished =
                    process.last_finished.map(|(kind, at)| (kind, (now - at).as_secs_f64()));
                team.job.get_or_insert_with(|| process.owner.id());
            }
        }
        for job in &mut jobs {
            let own = teams.iter().filter(|team| team.job.as_ref() == Some(&job.id));
            if let Verdict::Stuck { root, wait, .. } = diagnose(own, std::iter::empty()).verdict {
                job.holding_up = Some((root.rank, wait.seconds));
            }
        }
        let mut status = Status {
            address: self.address.to_string(),
            release: env!("CARGO_PKG_VERSION").into(),
            cpu_seconds: cpu_time().as_secs_f64(),
            sessions: node.parts.sessions.len(),
            teams,
            jobs,
            peers: node.parts.fabric.versions(),
        };
        viewer.redact(&mut status);
        status
    }

    /// Its agents, each with a team that is there. There are none if the viewer has no such job here.
    pub fn find_job(
        &self,
        node: &Node,
        viewer: Viewer,
        name: &str,
    ) -> Result<Vec<(Peer, TeamKey)>> {
        let found: Vec<_> =
            self.jobs.named(name).filter(|owner| viewer.may_see(Some(owner.user))).collect();
        let ids = || found.iter().map(Owner::id).collect::<Vec<_>>().join(", ");
        ensure!(
            found.len() < 2,
            InvalidArgument,
            "several jobs have that name; give one of the ids {}",
            ids()
        );
        let agents = node
            .parts
            .protocol
            .agents_of(|session| self.jobs.owner(session).is_some_and(|own| found.contains(&own)));
        ensure!(
            found.is_empty() || !agents.is_empty(),
            InvalidArgument,
            "no team of that job has formed yet; see `dpucoll status`"
        );
        Ok(agents.into_iter().collect())
    }

    /// For another of the team's agents.
    pub fn answer(&self, node: &Node, team: TeamKey, subject: Subject, now: Instant) -> Value {
        let owner =
            node.parts.protocol.session_of(team).and_then(|session| self.jobs.owner(session));
        match subject {
            Subject::Clock => json!(Clock::read().micros),
            Subject::Trace(most) => json!(self.slices(|own| own.is_some() && own == owner, most)),
            Subject::Status => {
                let (mut status, id) =
                    (self.status(node, Viewer::Operator, now), owner.map(|owner| owner.id()));
                status.teams.retain(|team| team.job.is_some() && team.job == id);
                status.jobs.retain(|job| Some(&job.id) == id.as_ref());
                status.peers.clear();
                json!(status)
            }
        }
    }
}
