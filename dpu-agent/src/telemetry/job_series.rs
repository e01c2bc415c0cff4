//! Running jobs as metrics. They are made for each scrape, so a job's series end with it.

use crate::protocol::JobStatus;
use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, Result};

/// Those that have moved the most.
const MOST_JOBS: usize = 64;
const LABELS: [&str; 3] = ["id", "user", "name"];

pub fn job_series(jobs: &[JobStatus]) -> Result<Vec<MetricFamily>> {
    let registry = Registry::new_custom(Some("dpucoll_job".into()), None)?;
    let labelled = || {
        jobs.iter()
            .take(MOST_JOBS)
            .map(move |job| ([job.id.clone(), job.user.to_string(), job.name.clone()], job))
    };
    let counter = |name, help, value: fn(&JobStatus) -> f64| {
        let series = CounterVec::new(Opts::new(name, help), &LABELS)?;
        labelled().for_each(|(labels, job)| series.with_label_values(&labels).inc_by(value(job)));
        registry.register(Box::new(series))
    };
    counter("operations_total", "A job's operations on this node.", |job| job.operations as f64)?;
    counter("bytes_total", "Sizes of their largest local buffers.", |job| job.bytes as f64)?;
    counter("cpu_seconds_total", "Its share of the agent's CPU time.", |job| job.cpu_seconds)?;
    counter("exposed_seconds_total", "Time that a process waited for operations.", |job| {
        job.exposed_seconds
    })?;
    let gauge = |name, help, value: fn(&JobStatus) -> f64| {
        let series = GaugeVec::new(Opts::new(name, help), &LABELS)?;
        labelled().for_each(|(labels, job)| series.with_label_values(&labels).set(value(job)));
        registry.register(Box::new(series))
    };
    // It falls a little when a wait is reported after its operation.
    gauge("hidden_seconds", "Time that operations ran while a process did not wait.", |job| {
        job.hidden_seconds
    })?;
    gauge("slowest_rank", "The rank that has been waited for the longest, or -1.", |job| {
        job.slowest_rank.map_or(-1.0, |(rank, _)| rank.0.into())
    })?;
    let help = "How long others have been waiting for this rank here, which waits for none.";
    let holding_up =
        GaugeVec::new(Opts::new("holding_up_seconds", help), &[&LABELS[..], &["rank"]].concat())?;
    for (labels, job) in labelled() {
        if let Some((rank, seconds)) = job.holding_up {
            holding_up
                .with_label_values(&[&labels[..], &[rank.0.to_string()]].concat())
                .set(seconds);
        }
    }
    registry.register(Box::new(holding_up))?;
    Ok(registry.gather())
}
