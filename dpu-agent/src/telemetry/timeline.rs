//! Operations in the Trace Event format that Perfetto opens: a process for each team, and in it a track for each rank.

use crate::protocol::{Record, SessionId};
use dpucoll_common::Error;
use dpucoll_common::types::{Kind, Rank};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

/// Of all a timeline's agents together. Each gives its newest.
pub const MOST_SLICES: usize = 50_000;

/// This machine's monotonic clock, in microseconds.
#[derive(Clone, Copy)]
pub struct Clock {
    pub micros: i64,
    read_at: Instant,
}

/// One rank's part in one operation, by its agent's [`Clock`].
#[derive(Serialize, Deserialize)]
pub struct Slice {
    team_id: String,
    team: String,
    job_rank: Rank,
    pub times: [i64; 2],
    details: Details,
}

#[derive(Serialize, Deserialize)]
struct Details {
    collective: Kind,
    sequence: u64,
    algorithm: String,
    bytes: u64,
    rank_in_team: Rank,
    host: Option<String>,
    waited_us: u64,
    error: Option<String>,
}

impl Clock {
    pub fn read() -> Self {
        let time = clock_gettime(ClockId::Monotonic);
        Self { micros: time.tv_sec * 1_000_000 + time.tv_nsec / 1000, read_at: Instant::now() }
    }

    fn at(self, earlier: Instant) -> i64 {
        self.micros - (self.read_at - earlier).as_micros() as i64
    }
}

impl Slice {
    pub fn each_of(
        record: &Record,
        clock: Clock,
        host: impl Fn(SessionId) -> Option<String>,
    ) -> impl Iterator<Item = Self> {
        record.arrivals.iter().map(move |arrival| Self {
            team_id: record.team_key.public_id(),
            team: record.team.to_string(),
            job_rank: arrival.job_rank,
            times: [arrival.at, record.finished].map(|time| clock.at(time)),
            details: Details {
                collective: record.collective,
                sequence: record.id.sequence,
                algorithm: record.algorithm.into(),
                bytes: record.bytes,
                rank_in_team: arrival.rank,
                host: host(arrival.session),
                waited_us: (record.matched.unwrap_or(record.finished) - arrival.at).as_micros()
                    as u64,
                error: record.error.as_ref().map(Error::to_string),
            },
        })
    }
}

/// The slices go by this machine's clock. The timeline's times are microseconds since 1970.
pub fn timeline(slices: Vec<Slice>) -> Value {
    let epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let shift = epoch.as_micros() as i64 - Clock::read().micros;
    let (mut events, mut teams) = (Vec::new(), BTreeMap::new());
    for (number, slice) in slices.into_iter().enumerate() {
        let next = teams.len() + 1;
        let team = *teams.entry((slice.team, slice.team_id)).or_insert(next);
        // Async slices, since a rank's operations overlap. Those with one name share a track.
        let name = slice.job_rank.to_string();
        let event = |phase, time: i64| json!({"ph": phase, "cat": "operation", "name": name, "id": number, "pid": team, "tid": team, "ts": time.saturating_add(shift)});
        let mut begin = event("b", slice.times[0]);
        begin["args"] = json!(slice.details);
        events.extend([begin, event("e", slice.times[1])]);
    }
    let name = |((name, _), team)| json!({"ph": "M", "name": "process_name", "pid": team, "args": {"name": format!("team {name}")}});
    events.extend(teams.into_iter().map(name));
    json!({ "traceEvents": events })
}
