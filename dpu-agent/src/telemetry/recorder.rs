//! The flight recorder: recent operations, with each local rank's arrival.

use super::jobs::Owner;
use super::metrics::Metrics;
use super::timeline::{Clock, Slice};
use crate::protocol::{Record, SessionId};
use dpucoll_common::types::Kind;
use foldhash::HashMap;
use prometheus::{Counter, Histogram, IntCounter};
use std::collections::VecDeque;

const RECORDS: usize = 2048;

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
    records: VecDeque<(Record, Option<Owner>)>,
    series: HashMap<(Kind, &'static str), Series>,
}

impl Recorder {
    pub fn add(&mut self, record: Record, owner: Option<Owner>, metrics: &Metrics) {
        let times = record.arrivals.iter().map(|arrival| arrival.at);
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
        self.keep(record, owner);
    }

    /// For the trace alone.
    pub fn keep(&mut self, record: Record, owner: Option<Owner>) {
        if self.records.len() == RECORDS {
            self.records.pop_front();
        }
        self.records.push_back((record, owner));
    }

    /// The newest first. `host` says where a session's process is, if it is still there.
    pub fn slices<'a>(
        &'a self,
        is_wanted: impl Fn(Option<Owner>) -> bool + 'a,
        host: impl Fn(SessionId, Option<Owner>) -> Option<String> + Copy + 'a,
    ) -> impl Iterator<Item = Slice> {
        let clock = Clock::read();
        let records = self.records.iter().rev().filter(move |(_, owner)| is_wanted(*owner));
        records.flat_map(move |(record, owner)| {
            Slice::each_of(record, clock, move |session| host(session, *owner))
        })
    }
}
