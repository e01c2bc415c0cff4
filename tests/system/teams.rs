//! Making teams from teams.

use dpucoll::{Collective, JoinOptions, Op, Team};
use dpucoll_tests::cluster::{Cluster, each};
use dpucoll_tests::process::{assert_says, eventually};

/// Each member's rank in `parent`.
fn members(team: &Team, parent: &Team) -> Vec<u32> {
    let mut all = vec![0; team.size() as usize];
    team.run(Collective::allgather(), (&[parent.rank()], &mut all)).unwrap();
    all
}

#[test]
fn split_orders_by_key_and_leaves_out_ranks_with_no_colour() {
    let cluster = Cluster::new(3, &[]);
    let found = each(&cluster.team(&[0, 1, 2, 0, 1, 2]), |rank| {
        let own = rank.team.rank();
        let child = rank.team.split((own != 3).then_some(own % 2), -i64::from(own / 4)).unwrap();
        child.map_or(vec![], |child| members(&child.duplicate().unwrap(), &rank.team))
    });
    assert_eq!(found, [&[4, 0, 2][..], &[5, 1], &[4, 0, 2], &[], &[4, 0, 2], &[5, 1]]);
}

#[test]
fn a_subset_forms_without_the_other_ranks() {
    let cluster = Cluster::new(3, &[]);
    let ranks = cluster.team(&[0, 1, 2, 1]);
    each(&ranks[2..], |rank| {
        assert_eq!(members(&rank.team.subset(&[3, 2]).unwrap(), &rank.team), [3, 2])
    });
    assert_eq!(members(&ranks[1].team.subset(&[1]).unwrap(), &ranks[1].team), [1]);
    assert_says(ranks[0].team.subset(&[0, 0]).unwrap_err(), &["listed twice"]);
    assert_says(ranks[0].team.subset(&[1]).unwrap_err(), &["rank 0 is not among"]);
}

#[test]
fn work_queues_behind_a_team_that_has_not_formed() {
    let cluster = Cluster::new(2, &[]);
    let sessions = [0, 1].map(|node| cluster.agents[node].connect());
    let id = sessions[0].new_team_id().unwrap();
    let post = |rank: usize| {
        let team = sessions[rank]
            .join(&id.to_string().parse().unwrap(), JoinOptions::new(rank as u32, 2))
            .unwrap();
        team.post(Collective::allreduce(Op::Sum), vec![2.5]).unwrap()
    };
    let early = post(1);
    assert!(!early.wait_for(std::time::Duration::from_millis(50)));
    assert_eq!([post(0).wait().unwrap(), early.wait().unwrap()], [[5.0]; 2]);
}

#[test]
fn threads_share_a_session_each_with_its_own_team() {
    let cluster = Cluster::new(2, &[("HOST__RING_ENTRIES", "4")]);
    each(&cluster.team(&[0, 1]), |rank| {
        let teams: Vec<_> =
            (0..4usize).map(|index| (index, rank.team.duplicate().unwrap())).collect();
        each(&teams, |(index, team)| {
            for round in 0..300 {
                let mut values =
                    rank.session.alloc::<u64>(1 + round * 1000 * index % 50_000).unwrap();
                values.fill((round + index) as u64);
                team.run(Collective::allreduce(Op::Sum), &mut values).unwrap();
                assert!(values.iter().all(|value| *value == 2 * (round + index) as u64));
            }
        });
    });
}

#[test]
fn ten_thousand_teams_leave_memory_and_descriptors_flat() {
    let cluster = Cluster::new(2, &[]);
    let ranks = cluster.team(&[0, 1, 1]);
    let churn = |teams: usize| {
        each(&ranks, |rank| {
            (0..teams).for_each(|_| {
                rank.team.duplicate().unwrap().run(Collective::barrier(), ()).unwrap()
            })
        });
        eventually("the teams are forgotten", || {
            cluster
                .agents
                .iter()
                .all(|agent| agent.status()["teams"].as_array().unwrap().len() == 1)
        });
        cluster
            .agents
            .iter()
            .map(|agent| (agent.process.size("RssAnon"), agent.process.entries("fd").len()))
            .collect::<Vec<_>>()
    };
    // The first round fills the flight recorder.
    for ((memory, files), (later_memory, later_files)) in churn(3000).into_iter().zip(churn(10_000))
    {
        assert!(later_memory < memory + (512 << 10), "{memory} grew to {later_memory}");
        // The connection that asked for the status may not have closed yet.
        assert!(later_files <= files + 1, "{files} grew to {later_files}");
    }
}
