//! Collectives that a node's ranks do themselves, through the Rust library.
#![allow(unsafe_code)]

use dpucoll::{Collective, ErrorKind, Op, Team};
use dpucoll_tests::case::{Case, Kind, Memory, collectives, reductions};
use dpucoll_tests::cluster::{Cluster, Rank, each, enter_engine, team_of};
use dpucoll_tests::process::{Process, assert_says, eventually};
use fastrand::Rng;
use rustix::process::Signal;
use std::time::Duration;

fn in_engine(cluster: &Cluster, size: usize) -> Vec<Rank> {
    let ranks = cluster.team(&vec![0; size]);
    each(&ranks, |rank| enter_engine(&rank.team));
    ranks
}

fn is_by_ranks(team: &Team) -> bool {
    team.last_algorithm().unwrap() == "by-ranks"
}

/// Ranks for which `blocks` holds say that they will only wait. Returns the outputs, which have been checked.
fn run(case: &Case, ranks: &[Rank], blocks: impl Fn(usize) -> bool + Sync) -> Vec<Vec<u8>> {
    let parts: Vec<_> =
        ranks.iter().zip(0..).map(|(rank, index)| case.prepare(&rank.session, index)).collect();
    let operations: Vec<_> =
        parts.iter().map(|part| part.operation.clone()).zip(ranks).enumerate().collect();
    each(&operations, |(index, (operation, rank))| {
        // SAFETY: the parts outlive the wait.
        let request = unsafe { operation.clone().awaited(blocks(*index)).post(&rank.team) };
        request.unwrap().wait().unwrap_or_else(|error| panic!("{error} in {case:?}"));
    });
    case.check(&parts)
}

#[test]
fn ranks_that_block_do_every_collective_themselves() {
    let (cluster, mut rng) = (Cluster::new(1, &[]), Rng::with_seed(1));
    for size in [2, 3, 8, 9, 21] {
        let ranks = in_engine(&cluster, size);
        for kind in collectives() {
            for count in [0, rng.usize(1..9), rng.usize(9..600), rng.usize(30_000..60_000) / size] {
                run(&Case::random(kind, size, count, &mut rng), &ranks, |_| true);
                assert!(is_by_ranks(&ranks[0].team), "{kind} of {count} on {size}");
            }
        }
    }
}

#[test]
fn the_bits_are_the_agents_for_every_type_and_operator() {
    let cluster = Cluster::new(1, &[]);
    for size in [3, 10] {
        let by_ranks = in_engine(&cluster, size);
        let sessions = by_ranks.iter().map(|rank| rank.session.clone()).collect();
        let on_agent = team_of(sessions, |options| options.keep_to_agent());
        let kinds = [Kind::Allreduce, Kind::Reduce, Kind::ReduceScatter, Kind::Scan, Kind::Exscan]
            .into_iter()
            .cycle();
        for (index, ((dtype, op), kind)) in
            reductions().flat_map(|pair| [pair; 3]).zip(kinds).enumerate()
        {
            if !(kind.scans() && op == Op::Average) {
                let case = Case { dtype, op, ..Case::new(kind, size, [5, 4500][index % 2]) };
                assert!(run(&case, &by_ranks, |_| true) == case.run(&on_agent), "{case:?}");
            }
        }
        assert!(is_by_ranks(&by_ranks[0].team) && !is_by_ranks(&on_agent[0].team));
    }
}

#[test]
fn a_rank_may_block_in_a_call_that_another_only_posts() {
    let (cluster, mut rng) = (Cluster::new(1, &[]), Rng::with_seed(2));
    let ranks = in_engine(&cluster, 3);
    for (kind, poster) in collectives().zip((0..3).cycle()) {
        for (count, is_small) in [(3, !kind.has_private_counts()), (40_000, kind == Kind::Barrier)]
        {
            let case = Case { count, ..Case::random(kind, 3, count, &mut rng) };
            run(&case, &ranks, |rank| rank != poster);
            let may_be_small = matches!(kind, Kind::Allgatherv | Kind::ReduceScatterv);
            assert!(is_by_ranks(&ranks[0].team) == is_small || may_be_small, "{case:?}");
        }
    }
}

#[test]
fn small_posts_need_nothing_more_of_their_ranks_nor_of_the_agent() {
    let cluster = Cluster::new(1, &[]);
    for size in [2, 12] {
        let ranks = in_engine(&cluster, size);
        cluster.agents[0].process.stop();
        let post = |rank: &Rank| {
            rank.team.post(Collective::allreduce(Op::Sum), vec![rank.team.rank(); 100]).unwrap()
        };
        for request in ranks.iter().map(post).collect::<Vec<_>>() {
            assert!(request.test());
            assert_eq!(request.wait().unwrap(), [(0..size as u32).sum::<u32>(); 100]);
        }
        cluster.agents[0].process.signal(Signal::CONT);
    }
}

#[test]
fn a_rank_may_be_far_ahead_and_wait_in_any_order() {
    let (cluster, mut rng) = (Cluster::new(1, &[]), Rng::with_seed(3));
    let ranks = in_engine(&cluster, 2);
    let post = |rank: &Rank, index: u32| {
        (index, rank.team.post(Collective::allreduce(Op::Sum), vec![index; 30]).unwrap())
    };
    let mut requests: Vec<_> =
        ranks.iter().flat_map(|rank| (0..500).map(move |index| post(rank, index))).collect();
    rng.shuffle(&mut requests);
    for (index, request) in requests {
        assert_eq!(request.wait().unwrap(), [2 * index; 30]);
    }
    run(&Case::new(Kind::Allreduce, 2, 5), &ranks, |_| false);
    assert!(is_by_ranks(&ranks[0].team), "every slot has come back");
}

#[test]
fn a_triggered_call_meets_a_small_post() {
    let cluster = Cluster::new(1, &[]);
    let ranks = in_engine(&cluster, 2);
    let plain = ranks[0].team.post(Collective::allreduce(Op::Sum), vec![1u32; 4]).unwrap();
    let mut triggered =
        ranks[1].team.post_triggered(Collective::allreduce(Op::Sum), vec![0u32; 4]).unwrap();
    assert!(!plain.wait_for(Duration::from_millis(30)));
    triggered.data().fill(2);
    assert_eq!([triggered.fire().wait().unwrap(), plain.wait().unwrap()], [[3; 4]; 2]);
}

#[test]
fn threads_with_teams_of_their_own_share_a_ranks_staging() {
    let cluster = Cluster::new(1, &[]);
    let ranks = in_engine(&cluster, 2);
    let teams: Vec<_> = (0..6)
        .flat_map(|_| &ranks)
        .map(|rank| rank.team.duplicate().unwrap())
        .zip(0u32..)
        .collect();
    each(&teams, |(team, index)| {
        enter_engine(team);
        for round in 0..40 {
            let mut values = vec![index / 2 + round; 50_000];
            team.run(Collective::allreduce(Op::Sum), &mut values).unwrap();
            assert!(values.iter().all(|value| *value == 2 * (index / 2 + round)));
        }
    });
}

#[test]
fn calls_that_disagree_fail_on_every_rank_with_both_named() {
    let cluster = Cluster::new(1, &[]);
    for (lens, size) in [([3, 4], 3), ([3, 50_000], 3), ([50_000, 50_001], 3), ([2, 1], 10)] {
        for error in each(&in_engine(&cluster, size), |rank| {
            let mut values = vec![0u8; lens[usize::from(rank.team.rank() == 1)]];
            rank.team.run(Collective::broadcast(0), &mut values).unwrap_err()
        }) {
            assert_eq!(error.kind(), ErrorKind::Mismatch);
            assert_says(
                error,
                &[
                    &format!("rank 1 passed broadcast of {} u8", lens[1]),
                    &format!("of {} u8", lens[0]),
                ],
            );
        }
    }
}

#[test]
fn a_timeout_names_the_late_rank_and_fails_the_team() {
    let cluster = Cluster::new(1, &[]);
    for len in [1, 100_000] {
        let ranks = in_engine(&cluster, 3);
        let limited = Collective::allreduce(Op::Sum).timeout(Duration::from_millis(200));
        for error in
            each(&ranks[..2], |rank| rank.team.run(limited.clone(), vec![0u32; len]).unwrap_err())
        {
            assert_eq!((error.kind(), error.rank()), (ErrorKind::TimedOut, Some(2)));
            assert_says(error, &["timed out after 200ms", "rank 2 did not arrive"]);
        }
        assert_eq!(
            ranks[2].team.run(Collective::barrier(), ()).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
    }
}

#[test]
fn an_abort_ends_a_wait_and_survivors_count_the_engines_calls() {
    let cluster = Cluster::new(1, &[]);
    let ranks = cluster.team(&[0, 0]);
    each(&ranks, |rank| (0..50).for_each(|_| rank.team.run(Collective::barrier(), ()).unwrap()));
    assert!(is_by_ranks(&ranks[0].team));
    let waiting = ranks[0].team.post(Collective::barrier(), ()).unwrap();
    ranks[1].team.abort().unwrap();
    assert_says(waiting.wait().unwrap_err(), &["barrier 50", "rank 1 aborted the team"]);
    assert_eq!(each(&ranks, |rank| rank.team.shrink().unwrap().completed), [50; 2]);
}

fn processes(cluster: &Cluster, size: usize) -> Vec<Process> {
    let ranks = cluster.spawn(&vec![0; size], &["engine"]);
    ranks.iter().for_each(|rank| assert_eq!(rank.line(), "running"));
    ranks
}

#[test]
fn a_dead_rank_is_an_error_that_names_it() {
    let cluster = Cluster::new(1, &[]);
    for (size, len) in [(3, "1"), (3, "1000000"), (10, "1")] {
        let ranks = processes(&cluster, size);
        let others =
            || ranks.iter().enumerate().filter(|(rank, _)| *rank != 1).map(|(_, other)| other);
        others().for_each(|rank| rank.tell(len));
        ranks[1].signal(Signal::KILL);
        others().for_each(|rank| {
            assert_says(rank.line(), &["RankLost Some(1)", "rank 1 (process", "has ended"])
        });
    }
}

#[test]
fn the_agent_shows_a_call_that_is_stuck_there_and_counts_those_that_are_not() {
    let cluster = Cluster::new(1, &[]);
    let (ranks, agent) = (processes(&cluster, 2), &cluster.agents[0]);
    ranks[0].tell("1000");
    let operation = || agent.status()["teams"][0]["operations"][0].clone();
    eventually("it shows", || {
        operation()["collective"] == "allreduce" && operation()["waiting_for_ranks"][0] == 1
    });
    assert_eq!(operation()["bytes"], 4000);
    ranks[1].tell("1000");
    ranks.iter().for_each(|rank| assert_eq!(rank.line(), "by-ranks true"));
    let job = || agent.status()["jobs"][0].clone();
    assert!(
        job()["bytes"] == 4000 && job()["exposed_seconds"].as_f64().unwrap() > 0.004,
        "{}",
        job()
    );
    assert_eq!(
        agent.metric("operations_total{algorithm=\"by-ranks\",collective=\"allreduce\""),
        1.0
    );
    eventually("it is forgotten", || operation().is_null());
}

#[test]
fn memory_that_a_rank_cannot_touch_is_still_an_error() {
    let cluster = Cluster::new(1, &[]);
    let ranks = in_engine(&cluster, 2);
    let case = Case { memory: Memory::Heap, ..Case::new(Kind::Allreduce, 2, 100) };
    let good = case.prepare(&ranks[0].session, 0);
    let bad = good.operation.clone().in_place(std::ptr::without_provenance_mut(4096), 100);
    // SAFETY: the good buffers outlive the waits, and nothing lies at the bad address.
    let requests = unsafe { [bad.post(&ranks[1].team), good.operation.post(&ranks[0].team)] };
    assert_eq!(
        requests.map(|request| request.unwrap().wait().unwrap_err().error().kind()),
        [ErrorKind::MemoryAccess; 2]
    );
}
