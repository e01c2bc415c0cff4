//! One job cannot take what others need.

use dpucoll::{Collective, JoinOptions, Op, TeamId};
use dpucoll_common::auth::Key;
use dpucoll_tests::case::{Case, Kind};
use dpucoll_tests::cluster::{Agent, Cluster, Rank};
use dpucoll_tests::process::eventually;

const MIB: usize = 1 << 20;

fn peak(agent: &Agent) -> usize {
    agent.process.size("VmHWM")
}

#[test]
fn small_sends_that_nobody_has_received_wait_in_their_senders_memory() {
    const SENDS: usize = 16_000;
    let cluster = Cluster::new(2, &[]);
    let (ranks, bystanders) = (cluster.team(&[0, 1]), cluster.team(&[0, 1]));
    let send = |index| {
        let mut message = vec![0; 8 << 10];
        message[index % 1000] = index;
        let message: Vec<u64> = bytemuck::cast_vec(message);
        ranks[0].team.post(Collective::send(1, index as u64 % 3), message).unwrap()
    };
    let sends: Vec<_> = (0..SENDS).map(send).collect();
    Case::new(Kind::Allreduce, 2, 1000).run(&bystanders);
    let mut message = vec![0u64; 8 << 10];
    for index in
        (0..SENDS).filter(|index| index % 3 == 2).chain((0..SENDS).filter(|index| index % 3 < 2))
    {
        ranks[1].team.run(Collective::receive(0, index as u64 % 3), &mut message).unwrap();
        assert_eq!(message[index % 1000], index as u64);
    }
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    cluster.agents.iter().for_each(|agent| assert!(peak(agent) < 128 * MIB, "{}", peak(agent)));
}

/// Joins teams of two that nobody else joins, and frees each at once.
fn join_and_free(cluster: &Cluster, meeting: &str, count: u128) {
    let session = cluster.agents[0].connect();
    for index in 0..count {
        let id = TeamId { token: Key(index.to_le_bytes()), agent: meeting.into() };
        let team = session.join(&id, JoinOptions::new(0, 2)).unwrap();
        // Now and then it lets the agent catch up.
        if index % 4096 == 0 {
            let _ = team.abort();
        }
    }
}

#[test]
fn a_client_that_joins_and_frees_teams_for_ever_leaves_room_for_others_and_little_behind() {
    let cluster = Cluster::new(2, &[]);
    for agent in &cluster.agents {
        join_and_free(&cluster, &agent.fabric, 270_000);
        Case::new(Kind::Allreduce, 2, 10).run(&cluster.team(&[0, 1]));
        Case::new(Kind::Allreduce, 2, 10).run(&cluster.team(&[1, 0]));
        eventually("its teams are forgotten", || cluster.agents[0].metric("teams") <= 128.0);
        assert!(peak(agent) < 256 * MIB, "{}", peak(agent));
    }
}

#[test]
fn a_rank_may_join_a_team_and_end_before_it_has_formed() {
    let cluster = Cluster::new(2, &[]);
    let id = cluster.agents[0].connect().new_team_id().unwrap();
    drop(cluster.agents[0].connect().join(&id, JoinOptions::new(0, 2)).unwrap());
    eventually("it has ended", || {
        let status = cluster.agents[0].status();
        status["sessions"] == 0 && status["teams"][0]["state"] == "forming"
    });
    let late = cluster.agents[1].connect().join(&id, JoinOptions::new(1, 2)).unwrap();
    assert_eq!(late.nodes().unwrap(), 2);
}

#[test]
fn small_operations_past_the_allowance_move_by_credit() {
    let cluster = Cluster::new(3, &[]);
    let ranks = cluster.team(&[0, 1, 2, 0]);
    // Each rank posts 6 MiB before the next posts any.
    let post = |rank: &Rank| {
        let sum =
            |index| rank.team.post(Collective::allreduce(Op::Sum), vec![index; 15_000]).unwrap();
        (0..100u32).map(sum).collect::<Vec<_>>()
    };
    for requests in ranks.iter().map(post).collect::<Vec<_>>() {
        for (request, index) in requests.into_iter().zip(0..) {
            assert!(request.wait().unwrap().iter().all(|sum| *sum == 4 * index));
        }
    }
}
