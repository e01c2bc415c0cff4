//! What `DPUCOLL_MPI_REPORT=1` prints: rank 0's calls, and where each went.

use crate::policy::Reason;
use dpucoll_common::launcher::variable;
use dpucoll_common::lock;
use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

/// By the reason for passing the call on, if there was one, and by function.
type Counts = BTreeMap<(Option<Reason>, &'static str), u64>;

static COUNTS: OnceLock<Mutex<Counts>> = OnceLock::new();

pub fn start(rank: u32) {
    if rank == 0 && variable("DPUCOLL_MPI_REPORT").is_some_and(|value| value != "0") {
        COUNTS.get_or_init(Mutex::default);
    }
}

pub fn is_on() -> bool {
    COUNTS.get().is_some()
}

pub fn count(function: &'static str, passed: Option<Reason>) {
    if let Some(counts) = COUNTS.get() {
        *lock(counts).entry((passed, function)).or_default() += 1;
    }
}

pub fn print() {
    let Some(counts) = COUNTS.get().map(lock) else { return };
    let total = |passed: bool| {
        counts
            .iter()
            .filter(|((reason, _), _)| reason.is_some() == passed)
            .map(|(_, count)| count)
            .sum::<u64>()
    };
    let mut text = format!("dpucoll: offloaded {}, passed {}\n", total(false), total(true));
    for ((reason, function), count) in counts.iter() {
        let fate = reason.map_or("on the agent".into(), |reason| format!("left to MPI: {reason}"));
        text += &format!("  {count:>9} MPI_{function:<22} {fate}\n");
    }
    eprint!("{text}");
}
