//! The flight recorder: recent operations, with each local rank's arrival.

use super::metrics::Metrics;
use super::viewer::Viewer;
use crate::protocol::Record;
use dpucoll_common::Error;
use dpucoll_common::types::Kind;
use foldhash::HashMap;
use prometheus::{Counter, Histogram, IntCounter};
use serde_json::{Value, json};
use std::collections::{BTreeMap, VecDeque};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

const RECORDS: usize = 2048;
/// A timeline keeps the newest records that fit in this many slices.
const MAX_SLICES: usize = 100_000;

/// The series of one algorithm, looked up once so that counting takes no lock.
struct Series {
    operations: IntCounter,
    bytes: IntCounter,
    seconds: Histogram,
    straggler_wait: Histogram,
    phases: [Counter; 3],
}

#[derive(Default)]
pub struct Recorder {
    /// With their owners.
    records: VecDeque<(Record, Option<Option<u32>>)>,
    series: HashMap<(Kind, &'static str), Series>,
}

impl Recorder {
    pub fn add(&mut self, record: Record, owner: Option<Option<u32>>, metrics: &Metrics) {
        let times = record.arrivals.iter().map(|(_, time)| *time);
        if let (None, Some(matched)) = (&record.error, record.matched) {
            let (first, last) =
                (times.clone().min().unwrap_or(matched), times.max().unwrap_or(matched));
            let labels = [record.collective.into(), record.algorithm];
            let series =
                self.series.entry((record.collective, record.algorithm)).or_insert_with(|| {
                    Series {
                        operations: metrics.operations.with_label_values(&labels),
                        bytes: metrics.operation_bytes.with_label_values(&labels),
                        seconds: metrics.operation_seconds.with_label_values(&labels),
                        straggler_wait: metrics
                            .straggler_wait_seconds
                            .with_label_values(&labels[..1]),
                        phases: ["local_wait", "remote_wait", "transfer"]
                            .map(|phase| metrics.phase_seconds.with_label_values(&[phase])),
                    }
                });
            let spans = [last - first, matched - last, record.finished - matched]
                .map(|span| span.as_secs_f64());
            series.operations.inc();
            series.bytes.inc_by(record.bytes);
            series.seconds.observe(spans[2]);
            series.straggler_wait.observe(spans[0] + spans[1]);
            series.phases.iter().zip(spans).for_each(|(phase, span)| phase.inc_by(span));
        }
        if self.records.len() == RECORDS {
            self.records.pop_front();
        }
        self.records.push_back((record, owner));
    }

    pub fn records(&self, viewer: Viewer) -> Vec<Record> {
        self.records
            .iter()
            .filter(|(_, owner)| viewer.may_see(*owner))
            .map(|(record, _)| record.clone())
            .collect()
    }
}

/// The records in the Trace Event format that Perfetto opens: a process for each team, and in it a
/// track for each rank. Times are microseconds since 1970, so that agents' traces line up.
pub fn timeline(records: &[Record]) -> Value {
    let (now, epoch) =
        (Instant::now(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default());
    let micros = |time: Instant| epoch.saturating_sub(now - time).as_micros() as u64;
    let (mut events, mut teams) = (Vec::new(), BTreeMap::new());
    let posts = records
        .iter()
        .rev()
        .flat_map(|record| record.arrivals.iter().map(move |arrival| (record, arrival)));
    for (slice, (record, (rank, arrived))) in posts.take(MAX_SLICES / 2).enumerate() {
        let next = teams.len() + 1;
        let team = *teams.entry(&record.team).or_insert(next);
        let waited = record.matched.unwrap_or(record.finished) - *arrived;
        let details = json!({
            "collective": record.collective, "sequence": record.id.sequence, "algorithm": record.algorithm, "bytes": record.bytes,
            "waited_us": waited.as_micros() as u64, "error": record.error.as_ref().map(Error::to_string),
        });
        // Async slices, since a rank's operations overlap. Those with one name share a track.
        let event = |phase, time| json!({"ph": phase, "cat": "operation", "name": rank.to_string(), "id": slice, "pid": team, "tid": team, "ts": micros(time)});
        let mut begin = event("b", *arrived);
        begin["args"] = details;
        events.extend([begin, event("e", record.finished)]);
    }
    let name = |(name, team)| json!({"ph": "M", "name": "process_name", "pid": team, "args": {"name": format!("team {name}")}});
    events.extend(teams.into_iter().map(name));
    json!({ "traceEvents": events })
}
