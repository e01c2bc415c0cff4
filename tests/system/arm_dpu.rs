//! Ranks here, and agents on the emulated Arm computer of `tests/rdma-lab`.

use crate::frozen::check_frozen;
use dpucoll::{DataType, Op, Session};
use dpucoll_tests::case::{Case, Kind, collectives, reductions};
use dpucoll_tests::cluster::{Cluster, Rank, rank_commands, team_of};
use dpucoll_tests::process::{Process, built};

fn arm_agents() -> Vec<String> {
    std::env::var("DPUCOLL_TEST_DPU").unwrap().split(',').map(String::from).collect()
}

fn team(first: &str, second: &str) -> Vec<Rank> {
    team_of(
        [first, second, first].map(|agent| Session::connect_to(agent).unwrap()).into(),
        |options| options,
    )
}

#[test]
#[ignore = "it needs the Arm guest; tests/rdma-lab runs it"]
fn arm_agents_give_the_same_bits_as_x86_agents() {
    let (arm, x86) = (
        arm_agents(),
        Cluster::new(
            2,
            &[
                ("RDMA__DEVICE", "rxe0"),
                ("FABRIC__LISTEN", "198.18.0.1:0"),
                dpucoll_tests::cluster::SECRET,
                ("FABRIC__TIMEOUT", "60s"),
            ],
        ),
    );
    let teams = [
        team(&arm[0], &arm[1]),
        team(&x86.agents[0].host, &x86.agents[1].host),
        team(&x86.agents[0].host, &arm[1]),
    ];
    let moves = collectives().flat_map(|kind| [7, 20_011].map(|count| Case::new(kind, 3, count)));
    let small =
        reductions().map(|(dtype, op)| Case { dtype, op, ..Case::new(Kind::Allreduce, 3, 301) });
    let large = [DataType::F16, DataType::Bf16, DataType::F64].map(|dtype| Case {
        dtype,
        op: Op::Average,
        ..Case::new(Kind::Allreduce, 3, 70_001)
    });
    for case in moves.chain(small).chain(large) {
        let [arm, x86, mixed] = teams.each_ref().map(|ranks| case.run(ranks));
        assert!(arm == x86 && mixed == x86, "{case:?}");
    }
}

#[test]
#[ignore = "it needs the Arm guest; tests/rdma-lab runs it"]
fn arm_agents_finish_for_stopped_ranks() {
    let (arm, bytes) = (arm_agents(), (4 << 20).to_string());
    for memory in ["library", "heap"] {
        let mut commands =
            rank_commands(&built("test-rank"), &[&arm[0], &arm[1]], &["freeze", &bytes, memory]);
        check_frozen(commands.iter_mut().map(Process::start).collect(), &bytes, &[]);
    }
}
