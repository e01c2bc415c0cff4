//! Seeded kills, stops and cuts at random moments of mixed traffic.

use dpucoll_tests::case::{Case, Kind};
use dpucoll_tests::cluster::{Agent, Cluster, enter_private_network};
use dpucoll_tests::process::{Process, assert_says, built, eventually, require_root, success};
use fastrand::Rng;
use rustix::process::Signal;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

const SETTINGS: [(&str, &str); 2] = [("FABRIC__TIMEOUT", "3s"), ("ENGINE__CHUNK_SIZE", "16K")];
/// The firewall knows the last agent's packets by its group.
const GROUP: u32 = 4242;

fn restart_last(cluster: &mut Cluster) {
    cluster.agents.truncate(3);
    let mut command = Agent::command(&built("dpucoll-agent"), &cluster.socket(3), 3, &SETTINGS);
    cluster.agents.push(Agent::start(command.gid(GROUP)));
}

fn firewall(rules: &str) {
    success(Command::new("nft").arg(rules));
}

/// One end of a connection may have given it up before the other knows, which fails the next team to use it.
fn await_recovery(cluster: &Cluster) {
    eventually("every pair of agents is connected again", || {
        cluster
            .spawn(&[0, 1, 2, 3], &["repeat", "50000"])
            .iter()
            .all(|rank| rank.line().starts_with("running"))
    });
}

/// Returns how long the last survivor took to report a death.
fn strike(
    cluster: &mut Cluster,
    ranks: &[Process],
    layout: &[usize],
    rng: &mut Rng,
) -> Option<Duration> {
    let (victim, fault, since) = (rng.usize(..ranks.len()), rng.u8(..20), Instant::now());
    let elsewhere =
        || ranks.iter().zip(layout).filter(|(_, node)| **node != 3).map(|(rank, _)| rank);
    let lost = |cluster: &Cluster| {
        elsewhere()
            .for_each(|rank| assert_says(rank.line(), &["NodeLost", &cluster.agents[3].fabric]))
    };
    match fault {
        0 => {
            firewall(&format!(
                "table ip cut {{ chain out {{ type filter hook output priority 0; meta skgid {GROUP} drop; }}; }}"
            ));
            lost(cluster);
            firewall("delete table ip cut");
            await_recovery(cluster);
            None
        }
        1 => {
            cluster.agents[3].process.stop();
            lost(cluster);
            cluster.agents[3].process.signal(Signal::CONT);
            await_recovery(cluster);
            None
        }
        2..6 => {
            cluster.agents[3].process.signal(Signal::KILL);
            lost(cluster);
            let took = since.elapsed();
            restart_last(cluster);
            Some(took)
        }
        _ => {
            // A short stop is no fault, and leaves work piled up for the kill that follows.
            if fault < 12 {
                let stopped = if rng.bool() {
                    &ranks[rng.usize(..ranks.len())]
                } else {
                    &cluster.agents[3].process
                };
                stopped.stop();
                std::thread::sleep(Duration::from_millis(rng.u64(..30)));
                stopped.signal(Signal::CONT);
            }
            let since = Instant::now();
            ranks[victim].signal(Signal::KILL);
            let others = ranks.iter().filter(|rank| rank.pid != ranks[victim].pid);
            others
                .for_each(|rank| assert_says(rank.line(), &[&format!("RankLost Some({victim})")]));
            Some(since.elapsed())
        }
    }
}

fn endure(faults: usize) {
    require_root();
    enter_private_network();
    let (mut cluster, rng) = (Cluster::new(3, &SETTINGS), &mut Rng::with_seed(7));
    restart_last(&mut cluster);
    let mut bystanders = cluster.spawn(&[0, 1, 2], &["mixed", "0"]);
    bystanders.iter().for_each(|rank| assert_says(rank.line(), &["running"]));
    // Shards start, and connect, when first needed.
    Case::new(Kind::Allreduce, 4, 1_000_000).run(&cluster.team(&[0, 1, 2, 3]));
    let files = cluster.agents[0].process.entries("fd").len();

    let mut delays = Vec::new();
    for seed in 1..=faults {
        let mut layout = vec![rng.usize(..3), 3];
        layout.extend((0..rng.usize(..3)).map(|_| rng.usize(..4)));
        rng.shuffle(&mut layout);
        let ranks = cluster.spawn(&layout, &["mixed", &seed.to_string()]);
        ranks.iter().for_each(|rank| assert_says(rank.line(), &["running"]));
        std::thread::sleep(Duration::from_micros(rng.u64(..20_000)));
        delays.extend(strike(&mut cluster, &ranks, &layout, rng));
    }
    delays.sort();
    println!(
        "{faults} faults; deaths reached the last rank in {:?} (median), {:?} (most)",
        delays[delays.len() / 2],
        delays.last().unwrap()
    );

    assert!(bystanders.iter_mut().all(Process::is_running));
    drop(bystanders);
    for agent in &cluster.agents {
        let gauges =
            ["sessions", "teams", "staging_bytes", "registered_bytes", "operations_in_flight"];
        eventually("nothing is left", || gauges.iter().all(|gauge| agent.metric(gauge) == 0.0));
    }
    assert!(cluster.agents[0].process.entries("fd").len() <= files);
    Case::new(Kind::Allreduce, 4, 100_000).run(&cluster.team(&[0, 1, 2, 3]));
}

#[test]
#[ignore = "it needs root; tests/run --all runs it"]
fn forty_faults_give_named_errors_and_harm_no_bystander() {
    endure(40);
}

mod long {
    #[test]
    #[ignore = "it takes ten minutes; tests/run --long runs it"]
    fn a_thousand_faults_give_named_errors_and_harm_no_bystander() {
        super::endure(1000);
    }
}
