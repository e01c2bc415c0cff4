//! Calls that disagree, timeouts and aborts fail on every rank, and say why.

use dpucoll::{Block, Collective, ErrorKind, Op, Result, Team};
use dpucoll_tests::cluster::{Cluster, each};
use dpucoll_tests::process::{assert_says, eventually};
use rustix::process::Signal;
use std::time::Duration;

type Attempt = fn(&Team, bool) -> Result<()>;

fn sum() -> Collective {
    Collective::allreduce(Op::Sum)
}

/// The flag is set on the one rank that differs.
const MISTAKES: [(Attempt, &[&str]); 11] = [
    (
        |team, odd| team.run(sum(), vec![0f32; if odd { 1024 } else { 2048 }]),
        &["1024 f32", "2048 f32"],
    ),
    (|team, odd| team.run(sum(), vec![0u8; 65536 + usize::from(odd)]), &["65536 u8", "65537 u8"]),
    (
        |team, odd| team.run(sum(), vec![0u8; if odd { 0 } else { 1 << 20 }]),
        &["of 0 u8", "1048576 u8"],
    ),
    (
        |team, odd| if odd { team.run(sum(), &mut [0i32]) } else { team.run(sum(), &mut [0f32]) },
        &["1 i32", "1 f32"],
    ),
    (
        |team, odd| team.run(if odd { Collective::allreduce(Op::Max) } else { sum() }, &mut [0]),
        &["with max", "with sum"],
    ),
    (
        |team, odd| team.run(if odd { Collective::barrier() } else { sum() }, &mut [0]),
        &["barrier", "allreduce"],
    ),
    (
        |team, _| team.run(Collective::broadcast(team.rank() % 2), &mut [0]),
        &["rooted at rank 0", "rooted at rank 1"],
    ),
    (
        |team, _| team.run(Collective::broadcast((team.rank() + 1) % 5), vec![0; 99_999]),
        &["rooted at"],
    ),
    (
        |team, _| {
            team.run(Collective::gatherv(team.rank(), &Block::packed([1; 5])), (&[0], &mut [0; 5]))
        },
        &["rooted at"],
    ),
    (
        |team, odd| {
            team.run(
                if odd {
                    Collective::gatherv(0, &Block::packed([1; 5]))
                } else {
                    Collective::gather(0)
                },
                (&[0], &mut [0; 5]),
            )
        },
        &["gatherv", "gather of"],
    ),
    (
        |team, odd| {
            team.run(
                Collective::alltoallv(
                    &Block::packed([1 + u64::from(odd); 5]),
                    &Block::packed([1; 5]),
                ),
                (&[0; 10], &mut [0; 5]),
            )
        },
        &["sends 2 i32", "expects 1"],
    ),
];

#[test]
fn calls_that_disagree_fail_on_every_rank_with_both_sides_arguments() {
    let (aggregated, _hub) = Cluster::aggregated(4, &[], &[]);
    for (cluster, layout) in [
        (&Cluster::new(1, &[]), [0; 5]),
        (&Cluster::new(4, &[]), [0, 1, 2, 3, 1]),
        (&aggregated, [0, 1, 2, 3, 1]),
    ] {
        each(&cluster.team(&layout), |rank| {
            for ((call, words), odd) in
                MISTAKES.iter().flat_map(|mistake| [0, 2, 4].map(|odd| (mistake, odd)))
            {
                let error =
                    call(&rank.team.duplicate().unwrap(), rank.team.rank() == odd).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
                assert_says(error, words);
            }
        });
    }
}

#[test]
fn a_send_and_a_receive_that_disagree_both_fail() {
    let cluster = Cluster::new(2, &[]);
    each(&cluster.team(&[0, 1]), |rank| {
        let (own, ends) =
            (rank.team.rank() as usize, [Collective::send(1, 0), Collective::receive(0, 0)]);
        assert_says(
            rank.team.run(ends[own].clone(), vec![0u8; 3 + own]).unwrap_err(),
            &["3 u8", "4 u8"],
        );
    });
}

#[test]
fn a_timeout_names_the_ranks_that_have_not_arrived() {
    let (aggregated, _hub) = Cluster::aggregated(3, &[], &[]);
    for cluster in [&Cluster::new(3, &[]), &aggregated] {
        let ranks = cluster.team(&[0, 0, 1, 2, 2]);
        let patient = ranks[3].team.post(sum(), vec![0]).unwrap();
        let error =
            ranks[0].team.run(sum().timeout(Duration::from_millis(300)), &mut [0]).unwrap_err();
        for error in [
            error,
            patient.wait().unwrap_err().into(),
            ranks[2].team.run(sum(), &mut [0]).unwrap_err(),
        ] {
            assert_eq!((error.kind(), error.rank()), (ErrorKind::TimedOut, Some(1)));
            assert_says(error, &["ranks 1, 2, 4 did not arrive"]);
        }
    }
}

#[test]
fn an_abort_ends_one_teams_work_everywhere() {
    let cluster = Cluster::new(2, &[]);
    let (ranks, others) = (cluster.team(&[0, 1]), cluster.team(&[0, 1]));
    let waiting = ranks[0].team.post(Collective::receive(1, 0), vec![0]).unwrap();
    ranks[1].team.abort().unwrap();
    assert_says(waiting.wait().unwrap_err(), &["rank 1 aborted"]);
    each(&others, |rank| rank.team.run(Collective::barrier(), ()).unwrap());
}

#[test]
fn an_operation_whose_last_frame_came_before_a_failure_succeeds() {
    let cluster = Cluster::new(2, &[]);
    let ranks = cluster.team(&[0, 1]);
    let slow = ranks[1].team.post(sum(), vec![2]).unwrap();
    eventually("its half has been sent", || {
        cluster.agents[0].status().to_string().contains(r#""waiting_for_ranks":[0]"#)
    });
    // Stopped, the agent will read the other half and the failure at one go.
    cluster.agents[1].process.stop();
    ranks[0].team.run(sum(), &mut [1]).unwrap();
    ranks[0].team.abort().unwrap();
    // The engine answers this only after the turn that sends the abort.
    cluster.agents[0].status();
    cluster.agents[1].process.signal(Signal::CONT);
    assert_eq!(slow.wait().unwrap(), [3]);
    assert_says(ranks[1].team.run(sum(), &mut [0]).unwrap_err(), &["rank 0 aborted"]);
}
