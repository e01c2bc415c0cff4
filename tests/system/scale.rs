//! Large teams, racks and shards.

use crate::command_line::{dpucoll, json_lines};
use crate::deaths::running;
use dpucoll_tests::case::{Case, Kind, collectives};
use dpucoll_tests::cluster::{Cluster, scaled};
use dpucoll_tests::process::{assert_says, eventually};
use fastrand::Rng;
use rustix::process::Signal;

const SHARDED: [(&str, &str); 2] = [("ENGINE__SHARDS", "3"), ("ENGINE__CHUNK_SIZE", "8K")];

fn all_match_the_reference_twice(
    cluster: &Cluster,
    layout: &[usize],
    counts: &[usize],
) -> Vec<String> {
    let (ranks, rng) = (cluster.team(layout), &mut Rng::with_seed(layout.len() as u64));
    let run = |(kind, count): (Kind, &usize)| {
        let case = Case::random(kind, ranks.len(), *count, rng);
        assert!(case.run(&ranks) == case.run(&ranks));
        format!("{kind} {count} {}", ranks[0].team.last_algorithm().unwrap())
    };
    collectives().flat_map(|kind| counts.iter().map(move |count| (kind, count))).map(run).collect()
}

#[test]
fn a_team_of_many_nodes_works_in_levels_and_batches() {
    let cluster = Cluster::new(19, &[("ENGINE__THREADS", "1"), ("ENGINE__SPIN", "0s")]);
    let ranks = cluster.team(&(0..19).collect::<Vec<_>>());
    Case::new(Kind::Allreduce, 19, 70_000).run(&ranks);
    assert!(cluster.agents[1..].iter().all(|agent| agent.metric("peers") < 18.0));

    let layout: Vec<_> = (0..22).map(|rank| rank * 5 % 19).collect();
    let used = all_match_the_reference_twice(&cluster, &layout, &[3, 700]).join(",");
    assert_says(used, &["allgather 700 multi-level", "reduce-scatter 700 multi-level"]);
    let ranks = cluster.team(&layout);
    for count in [3, 700] {
        Case::new(Kind::Alltoall, ranks.len(), count).run(&ranks);
        assert_eq!(ranks[0].team.last_algorithm().unwrap(), "batched");
    }
}

#[test]
fn nodes_with_racks_work_in_levels() {
    let cluster =
        Cluster::each_with(["a", "b ü\"", "a", "b ü\"", "c"].map(|rack| [("FABRIC__RACK", rack)]));
    let used = all_match_the_reference_twice(&cluster, &[0, 1, 2, 3, 4, 0], &[70_001]).join(",");
    assert_says(used, &["allreduce 70001 multi-level", "broadcast 70001 multi-level"]);
}

#[test]
fn shards_give_the_bits_that_one_thread_gives() {
    let [sharded, plain] =
        [&SHARDED[..], &[("ENGINE__SHARDS", "0")]].map(|own| Cluster::new(3, own));
    let (teams, rng) =
        ([&sharded, &plain].map(|own| own.team(&[0, 1, 2, 1])), &mut Rng::with_seed(11));
    for kind in collectives().chain([Kind::ReduceScatter; 3]) {
        let case = Case::random(kind, 4, scaled(160_000) + 40_009, rng);
        assert!(case.run(&teams[0]) == case.run(&teams[1]), "{kind}");
    }
    for (cluster, wanted) in [(&sharded, 3), (&plain, 0)] {
        let threads = std::fs::read_dir(format!("/proc/{}/task", cluster.agents[0].process.pid));
        let names =
            threads.unwrap().map(|task| std::fs::read(task.unwrap().path().join("comm")).unwrap());
        assert_eq!(names.filter(|name| name.starts_with(b"shard-")).count(), wanted);
    }
}

#[test]
fn a_death_in_a_sharded_operation_is_named_and_its_staging_comes_back() {
    let cluster = Cluster::new(3, &SHARDED);
    let ranks = running(&cluster, &[0, 1, 2], "200000");
    ranks[1].signal(Signal::KILL);
    [0, 2].iter().for_each(|rank| assert_says(ranks[*rank].line(), &["RankLost Some(1)"]));
    let ranks = running(&cluster, &[0, 1, 2], "200000");
    cluster.agents[2].process.signal(Signal::KILL);
    [0, 1].iter().for_each(|rank| assert_says(ranks[*rank].line(), &["NodeLost Some(2)"]));
    eventually("its staging is back", || cluster.agents[0].metric("staging_bytes") == 0.0);
}

fn planned_us(arguments: &str) -> f64 {
    json_lines(&mut dpucoll(&format!("plan {arguments} --json")))[0]["time_us"].as_f64().unwrap()
}

#[test]
fn plan_is_within_a_third_of_the_timed_simulator() {
    for case in [
        "allreduce --nodes 2 --sizes 16M",
        "allreduce --nodes 16 --sizes 16M --threads 2",
        "allreduce --nodes 16 --sizes 4M --no-host-agent",
        "allreduce --nodes 8 --sizes 8M --ranks-per-node 1 --no-host-agent --request-time 20us",
        "allreduce --nodes 72 --sizes 16M --ranks-per-node 1",
        "allreduce --nodes 72 --sizes 8 --ranks-per-node 1",
        "broadcast --nodes 20 --sizes 16M --ranks-per-node 2",
        "reduce --nodes 20 --sizes 16M --ranks-per-node 2",
        "allgather --nodes 32 --sizes 16M --ranks-per-node 2",
        "reduce-scatter --nodes 32 --sizes 16M --ranks-per-node 2",
        "alltoall --nodes 32 --sizes 16M --ranks-per-node 2",
    ] {
        let ratio = planned_us(case) / planned_us(&format!("{case} --simulate"));
        assert!((0.75..1.34).contains(&ratio), "{case}: {ratio}");
    }
}

#[test]
fn plan_charges_for_the_window_on_a_long_link() {
    // 64 MiB through a window of 12 MiB takes at least five times the way there and back.
    let case = "allreduce --nodes 2 --ranks-per-node 1 --sizes 64M --threads 1 --latency 10ms";
    for arguments in [case.into(), format!("{case} --simulate")] {
        assert!(planned_us(&arguments) > 5.0 * 60e3, "{arguments}");
    }
}
