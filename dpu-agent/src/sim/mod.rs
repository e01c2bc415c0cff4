//! The simulator: real sessions, protocol, schedules and data path on a virtual clock and network, from a seed.
//!
//! It stands in for sockets, handshakes, host memory and threads, and for nothing above them. It checks that no
//! rank hangs or gets a wrong result; that no buffer is handed back while in use; that survivors name the same
//! failure and shrink to the same team; and that an agent's memory stays bounded and is all given back.

mod agenda;
mod agent;
mod history;
mod host;
mod network;
mod rank;
mod scenario;
pub mod timed;
mod workload;
mod world;

use dpucoll_common::memory::{Mapping, Window};
use dpucoll_common::variables::complain;
use scenario::Scenario;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use world::{Tally, World};

/// Of addresses. Only what a run uses takes memory.
const MEMORY_BYTES: usize = 4 << 30;
const SHOWN_FAILURES: usize = 5;

/// Runs the agent's protocol under seeded faults. It exits with 0 only if every check held.
#[derive(clap::Parser)]
#[command(name = "tests/simulate")]
pub struct Arguments {
    /// How many seeds to run [default: 1000, or 1 with --seed or --nodes]
    #[arg(long, value_name = "N")]
    seeds: Option<u64>,
    /// The first seed [default: 0]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// Instead, one team of this many nodes forms, reduces, loses a node and shrinks
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(2..=16384))]
    nodes: Option<u32>,
    /// Print each agent's teams after each of its turns
    #[arg(long)]
    trace: bool,
}

fn run(scenario: Scenario, memory: &Window, traces: bool) -> Result<Tally, String> {
    let run = AssertUnwindSafe(|| World::new(scenario, memory.clone(), traces).run());
    catch_unwind(run).unwrap_or_else(|_| Err("it panicked".into()))
}

pub fn main(Arguments { seeds, seed, nodes, trace }: Arguments) -> ExitCode {
    let count = seeds.unwrap_or(if seed.is_some() || nodes.is_some() { 1 } else { 1000 });
    let scenario = |seed| {
        nodes.map_or_else(|| Scenario::random(seed), |nodes| Scenario::large(seed, nodes as usize))
    };
    let memory = match Mapping::anonymous(MEMORY_BYTES) {
        Ok(memory) => memory.into(),
        Err(error) => {
            complain(error);
            return ExitCode::FAILURE;
        }
    };
    let (mut all, mut failures) = (Tally::default(), 0);
    for seed in (0..count).map(|index| seed.unwrap_or(0).wrapping_add(index)) {
        match run(scenario(seed), &memory, trace) {
            Ok(Tally { events, operations, errors, shrinks, notices }) => {
                for (phase, (count, bytes)) in ["Forming", "Shrinking"].iter().zip(notices) {
                    nodes.inspect(|_| {
                        say(format_args!("{phase} took {count} notices, of {bytes} bytes in all."))
                    });
                }
                (all.events, all.operations) = (all.events + events, all.operations + operations);
                (all.errors, all.shrinks) = (all.errors + errors, all.shrinks + shrinks);
            }
            Err(violation) => {
                let size = nodes.map_or(String::new(), |nodes| format!(" --nodes {nodes}"));
                let details =
                    if nodes.is_none() { format!("{:?}\n", scenario(seed)) } else { String::new() };
                say(format_args!(
                    "FAILED: {violation}\n{details}Replay it with: tests/simulate --seed {seed}{size}\n"
                ));
                failures += 1;
                if failures == SHOWN_FAILURES {
                    break;
                }
            }
        }
    }
    if failures > 0 {
        return ExitCode::FAILURE;
    }
    let Tally { events, operations, errors, shrinks, .. } = all;
    say(format_args!(
        "Every check held in {count} runs: {events} events, {operations} results, {errors} errors, {shrinks} ranks' shrinks."
    ));
    ExitCode::SUCCESS
}

/// Nobody may be reading.
fn say(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rare_orders_of_leaving_and_dying_hold() {
        let memory = Mapping::anonymous(64 << 20).unwrap().into();
        for seed in [77_484, 150_331, 372_951, 981_371] {
            run(Scenario::random(seed), &memory, false).unwrap();
        }
    }

    #[test]
    fn a_seed_replays_the_same_run() {
        let memory = Mapping::anonymous(64 << 20).unwrap().into();
        let runs = || {
            (0..100)
                .map(|seed| run(Scenario::random(seed), &memory, false).unwrap())
                .collect::<Vec<_>>()
        };
        let first = runs();
        assert_eq!(first, runs());
        assert!(first.iter().any(|tally| tally.shrinks > 0));
    }
}
