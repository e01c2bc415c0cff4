//! From what a node has done to logs, metrics and the flight recorder.

use super::node::Node;
use crate::protocol::{News, Record, Status};
use crate::settings::Settings;
use crate::telemetry::{Metrics, Recorder};
use crate::wire::Peer;
use rustix::time::{ClockId, clock_gettime};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub struct Reporter {
    address: Peer,
    metrics: Arc<Metrics>,
    recorder: Recorder,
}

impl Reporter {
    pub fn new(address: Peer, metrics: Arc<Metrics>) -> Self {
        Self { address, metrics, recorder: Recorder::default() }
    }

    pub fn take_news(&mut self, node: &mut Node) {
        self.metrics.peers.set(node.parts.fabric.connection_count() as i64);
        self.metrics.count_traffic(&mut node.parts.fabric.new, &mut node.datapath.memory_bytes);
        for news in node.news.drain(..) {
            match news {
                News::Finished(record) => self.recorder.add(record, &self.metrics),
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

    pub fn records(&self) -> Vec<Record> {
        self.recorder.records()
    }

    pub fn status(&self, node: &Node) -> Status {
        let cpu = clock_gettime(ClockId::ProcessCPUTime);
        Status {
            address: self.address.to_string(),
            release: env!("CARGO_PKG_VERSION").into(),
            cpu_seconds: cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9,
            sessions: node.parts.sessions.len(),
            teams: node.parts.protocol.status(),
            peers: node.parts.fabric.versions(),
        }
    }
}
