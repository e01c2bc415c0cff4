//! Teams whose data passes through an aggregator.

use crate::command_line::{dpucoll, json_lines};
use crate::deaths::running;
use dpucoll::{Collective, Op};
use dpucoll_tests::case::{Case, Kind, collectives};
use dpucoll_tests::cluster::{Agent, Cluster, Rank, SECRET, helper, scaled, team_of, uses_verbs};
use dpucoll_tests::process::{assert_says, built, eventually, failure};
use fastrand::Rng;
use rustix::process::Signal;

fn is_aggregated(ranks: &[Rank]) -> bool {
    Case::new(Kind::Allreduce, ranks.len(), 30_000).run(ranks);
    ranks[0].team.last_algorithm().unwrap() == "aggregator"
}

#[test]
fn every_collective_matches_the_reference_and_four_pass_through_it() {
    let (cluster, hub) =
        Cluster::aggregated(3, &[("ENGINE__CHUNK_SIZE", "16K")], &[("ENGINE__POOL_SIZE", "4K")]);
    let rng = &mut Rng::with_seed(8);
    for layout in [&[0, 1, 2, 1][..], &[2, 0], &[1, 0, 0, 2, 2]]
        .iter()
        .cycle()
        .take(if uses_verbs() { 1 } else { 12 })
    {
        let ranks = cluster.team(layout);
        for (kind, count) in
            collectives().flat_map(|kind| [0, 7, 40_009].map(|count| (kind, count)))
        {
            let case = Case::random(kind, ranks.len(), count, rng);
            assert!(case.run(&ranks) == case.run(&ranks));
            let passes_through =
                matches!(kind, Kind::Allreduce | Kind::Reduce | Kind::Broadcast | Kind::Barrier);
            assert_eq!(ranks[0].team.last_algorithm().unwrap() == "aggregator", passes_through);
        }
    }
    eventually("it forgets the teams", || hub.status()["teams"].as_array().unwrap().is_empty());
}

#[test]
fn each_node_sends_the_message_once_and_memory_is_bounded() {
    let (cluster, hub) = Cluster::aggregated(3, &[], &[]);
    let bytes = scaled(96 << 20);
    dpucoll_tests::cluster::each(&cluster.team(&[0, 1, 2]), |rank| {
        rank.team.run(Collective::allreduce(Op::Sum), vec![1u8; bytes]).unwrap()
    });
    assert!(cluster.agents.iter().all(|agent| {
        (1.0..1.01).contains(&(agent.metric("fabric_sent_bytes_total") / bytes as f64))
    }));
    assert!(hub.process.size("VmHWM") < 64 << 20);
}

#[test]
fn a_team_does_without_one_that_is_full_or_absent_or_not_everyones() {
    let (cluster, hub) = Cluster::aggregated(2, &[], &[("LIMITS__AGGREGATED_TEAMS", "1")]);
    let first = cluster.team(&[0, 1]);
    assert!(is_aggregated(&first) && !is_aggregated(&cluster.team(&[0, 1])));
    drop(first);
    eventually("there is room again", || is_aggregated(&cluster.team(&[1, 0])));

    let stranger = Cluster::new(1, &[SECRET]);
    assert!(!is_aggregated(&team_of(
        vec![cluster.agents[0].connect(), stranger.agents[0].connect()],
        |options| options
    )));
    drop(hub);
    assert!(!is_aggregated(&cluster.team(&[0, 1])));
}

#[test]
fn its_death_or_a_ranks_is_an_error() {
    let (cluster, hub) = Cluster::aggregated(3, &[], &[]);
    let ranks = running(&cluster, &[0, 1, 2], "50000");
    ranks[1].signal(Signal::KILL);
    [0, 2].iter().for_each(|rank| assert_says(ranks[*rank].line(), &["RankLost Some(1)"]));
    let ranks = running(&cluster, &[0, 1, 2], "50000");
    hub.process.signal(Signal::KILL);
    ranks.iter().for_each(|rank| assert_says(rank.line(), &["NodeLost", &hub.fabric]));
}

#[test]
fn the_commands_start_one_and_model_it() {
    let line = json_lines(&mut dpucoll(
        "perf allreduce -n 4 --nodes 3 --aggregator --sizes 1M --iterations 1 --json",
    ))
    .remove(0);
    assert_eq!((&line["algorithm"], &line["wrong"]), (&"aggregator".into(), &0.into()));
    let plan = json_lines(&mut dpucoll(
        "plan allreduce --nodes 8 --aggregator --link-rate 1gbit --sizes 64M --json",
    ))
    .remove(0);
    assert!((plan["time_us"].as_f64().unwrap() / (f64::from(64 << 20) / 125.0) - 1.0).abs() < 0.01);
}

#[test]
#[ignore = "it needs root; tests/run --all runs it"]
fn one_that_listens_beyond_loopback_needs_a_secret() {
    dpucoll_tests::process::require_root();
    dpucoll_tests::cluster::enter_private_network();
    let open = [("ROLE", "aggregator"), ("FABRIC__LISTEN", "0.0.0.0:0")];
    assert_says(
        failure(&mut Agent::command(&built("dpucoll-agent"), "".as_ref(), 0, &open)),
        &["needs fabric.secret"],
    );
}

#[test]
fn a_tree_of_them_matches_the_reference_and_each_link_carries_the_message_once() {
    let top = helper(&[]);
    let leaves = [(); 2].map(|()| helper(&[("FABRIC__AGGREGATOR", &top.fabric)]));
    let above = [&leaves[0], &leaves[1], &leaves[0], &leaves[1], &top];
    let cluster =
        Cluster::each_with(above.map(|own| [SECRET, ("FABRIC__AGGREGATOR", &own.fabric)]));
    let (ranks, bytes) = (cluster.team(&[0, 1, 2, 3, 4, 1]), scaled(32 << 20));
    dpucoll_tests::cluster::each(&ranks, |rank| {
        rank.team.run(Collective::allreduce(Op::Sum), vec![1u8; bytes]).unwrap()
    });
    for (agent, links) in [(&cluster.agents[1], 1.0), (&leaves[0], 3.0), (&top, 3.0)] {
        let sent = || agent.metric("fabric_sent_bytes_total") / bytes as f64;
        eventually("it has sent the message once on each link", || {
            (links..1.01 * links).contains(&sent())
        });
    }
    let rng = &mut Rng::with_seed(9);
    for (kind, count) in collectives().flat_map(|kind| [7, 40_009].map(|count| (kind, count))) {
        let case = Case::random(kind, ranks.len(), count, rng);
        assert!(case.run(&ranks) == case.run(&ranks));
    }
    assert!(is_aggregated(&ranks));

    // Two nodes below one aggregator have no need of the top, and two that share none do without.
    let pair = cluster.team(&[0, 2]);
    drop(ranks);
    eventually("the top forgets the team", || top.metric("teams") == 0.0);
    drop(top);
    assert!(is_aggregated(&pair) && !is_aggregated(&cluster.team(&[0, 1])));
}
