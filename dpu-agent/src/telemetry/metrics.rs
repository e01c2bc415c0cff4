//! The agent's own Prometheus metrics. No label takes a value that a user chooses.

use crate::fabric::Happenings;
use crate::transfer::RdmaCounters;
use dpucoll_common::ErrorKind;
use prometheus::core::Collector;
use prometheus::{
    Counter, CounterVec, Gauge, GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec,
    IntGauge, IntGaugeVec,
};
use prometheus::{Opts, Registry, Result, exponential_buckets};
use strum::VariantArray;

pub struct Metrics {
    pub registry: Registry,
    pub operations: IntCounterVec,
    pub operation_bytes: IntCounterVec,
    pub operation_seconds: HistogramVec,
    pub phase_seconds: CounterVec,
    pub straggler_wait_seconds: HistogramVec,
    errors: IntCounterVec,
    pub operations_in_flight: IntGauge,
    pub oldest_operation_seconds: Gauge,
    pub engine_busy_seconds: Counter,
    pub staging_bytes: IntGauge,
    pub registered_bytes: IntGauge,
    memory_traffic_bytes: IntCounter,
    pub fabric_sent_bytes: IntCounter,
    pub fabric_received_bytes: IntCounter,
    rdma_work_requests: IntCounterVec,
    rdma_doorbells: IntCounterVec,
    pub quota_usage: GaugeVec,
    pub sessions: IntGauge,
    pub teams: IntGauge,
    pub peers: IntGauge,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new_custom(Some("dpucoll".into()), None)?;
        fn add<M: Collector + Clone + 'static>(
            registry: &Registry,
            metric: Result<M>,
        ) -> Result<M> {
            metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
        }
        let by_algorithm = ["collective", "algorithm"];
        let counters = |name, help, labels: &[&str]| {
            add(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let counter = |name, help| add(&registry, IntCounter::new(name, help));
        let gauge = |name, help| add(&registry, IntGauge::new(name, help));
        let times = |name, help, labels: &[&str]| {
            let options =
                HistogramOpts::new(name, help).buckets(exponential_buckets(4e-6, 4.0, 13)?);
            add(&registry, HistogramVec::new(options, labels))
        };
        let build =
            add(&registry, IntGaugeVec::new(Opts::new("build_info", "Always 1."), &["version"]))?;
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let phases =
            Opts::new("operation_phase_seconds_total", "Time that operations spent in each phase.");

        let metrics = Self {
            operations: counters(
                "operations_total",
                "Operations that succeeded on this node.",
                &by_algorithm,
            )?,
            operation_bytes: counters(
                "operation_bytes_total",
                "Sizes of the largest local buffers of those operations.",
                &by_algorithm,
            )?,
            operation_seconds: times(
                "operation_duration_seconds",
                "Time from every rank having posted to completion.",
                &by_algorithm,
            )?,
            phase_seconds: add(&registry, CounterVec::new(phases, &["phase"]))?,
            straggler_wait_seconds: times(
                "straggler_wait_seconds",
                "Time from the first local rank's post to every rank's.",
                &["collective"],
            )?,
            errors: counters(
                "errors_total",
                "Teams that failed, and hosts or peers that were refused.",
                &["cause"],
            )?,
            operations_in_flight: gauge(
                "operations_in_flight",
                "Requests that hosts have posted and the agent has not completed.",
            )?,
            oldest_operation_seconds: add(
                &registry,
                Gauge::new("oldest_operation_seconds", "Age of the oldest operation in flight."),
            )?,
            engine_busy_seconds: add(
                &registry,
                Counter::new(
                    "engine_busy_seconds_total",
                    "Time that the engine's main thread had work.",
                ),
            )?,
            staging_bytes: gauge("staging_bytes", "Staging memory in use.")?,
            registered_bytes: gauge(
                "registered_bytes",
                "Host memory that local sessions share with the agent.",
            )?,
            memory_traffic_bytes: counter(
                "memory_traffic_bytes_total",
                "Bytes that operations read and wrote in the memory of the agent's machine.",
            )?,
            fabric_sent_bytes: counter("fabric_sent_bytes_total", "Bytes sent to other agents.")?,
            fabric_received_bytes: counter(
                "fabric_received_bytes_total",
                "Bytes received from other agents.",
            )?,
            rdma_work_requests: counters(
                "rdma_work_requests_total",
                "RDMA sends, reads and writes that were posted.",
                &["link"],
            )?,
            rdma_doorbells: counters(
                "rdma_doorbells_total",
                "Batches in which they were posted.",
                &["link"],
            )?,
            quota_usage: add(
                &registry,
                GaugeVec::new(
                    Opts::new(
                        "quota_usage_ratio",
                        "The share of each limit that its heaviest user takes.",
                    ),
                    &["quota"],
                ),
            )?,
            sessions: gauge("sessions", "Connected host processes.")?,
            teams: gauge("teams", "Teams with a member on this node.")?,
            peers: gauge("peers", "Connected agents.")?,
            registry,
        };
        // A series that starts at zero lets `increase` see the first error.
        ErrorKind::VARIANTS
            .iter()
            .for_each(|kind| metrics.errors.with_label_values(&[<&str>::from(kind)]).reset());
        ["host", "host-shards", "fabric"].iter().for_each(|link| metrics.rdma(link).count(0));
        Ok(metrics)
    }

    pub fn rdma(&self, link: &str) -> RdmaCounters {
        RdmaCounters(
            [&self.rdma_work_requests, &self.rdma_doorbells]
                .map(|counters| counters.with_label_values(&[link])),
        )
    }

    /// Takes what one thread has counted.
    pub fn count_traffic(&self, fabric: &mut Happenings, memory_bytes: &mut u64) {
        let [sent, received] =
            [&mut fabric.sent_bytes, &mut fabric.received_bytes].map(std::mem::take);
        for (counter, bytes) in [
            (&self.fabric_sent_bytes, sent as u64),
            (&self.fabric_received_bytes, received as u64),
            (&self.memory_traffic_bytes, std::mem::take(memory_bytes)),
        ] {
            if bytes > 0 {
                counter.inc_by(bytes);
            }
        }
    }

    pub fn count_by_ranks(&self, kind: dpucoll_common::types::Kind, operations: u64, bytes: u64) {
        let labels = [kind.into(), "by-ranks"];
        self.operations.with_label_values(&labels).inc_by(operations);
        self.operation_bytes.with_label_values(&labels).inc_by(bytes);
    }

    pub fn count_error(&self, kind: ErrorKind) {
        self.errors.with_label_values(&[<&str>::from(kind)]).inc();
    }
}
