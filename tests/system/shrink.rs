//! Survivors agree on a new team, and go on.

use dpucoll::{Collective, ErrorKind, JoinOptions, Op};
use dpucoll_tests::cluster::{Cluster, each};
use dpucoll_tests::process::{PATIENCE, assert_says, eventually};
use rustix::process::Signal;
use std::time::Duration;

#[test]
fn survivors_agree_though_a_second_rank_or_agent_dies_meanwhile() {
    let rng = &mut fastrand::Rng::with_seed(11);
    for _ in 0..25 {
        let (cluster, layout) = (Cluster::new(6, &[]), [0, 1, 2, 3, 4, 5, 0, 3]);
        let ranks = cluster.spawn(&layout, &["survive"]);
        ranks.iter().for_each(|rank| assert_says(rank.line(), &["running"]));
        let mut alive: Vec<_> = (0..ranks.len()).collect();
        for _ in 0..2 {
            let (victim, with_its_agent) = (*rng.choice(&alive).unwrap(), rng.bool());
            (if with_its_agent { &cluster.agents[layout[victim]].process } else { &ranks[victim] })
                .signal(Signal::KILL);
            alive.retain(|rank| {
                *rank != victim && !(with_its_agent && layout[*rank] == layout[victim])
            });
            std::thread::sleep(Duration::from_micros(rng.u64(..12_000)));
        }
        let teams_formed = |rank: &usize| {
            let lines = std::iter::repeat_with(|| ranks[*rank].line())
                .take_while(|line| *line != format!("running {alive:?}"));
            lines
                .filter(|line| !line.starts_with("running"))
                .inspect(|line| assert_says(line, &["] after"]))
                .collect::<Vec<_>>()
        };
        let histories: Vec<_> = alive.iter().map(teams_formed).collect();
        assert!(histories.iter().all(|history| *history == histories[0]), "{histories:?}");
    }
}

#[test]
fn they_learn_what_all_completed_and_wait_for_each_other() {
    let cluster = Cluster::new(2, &[]);
    let mut ranks = cluster.team(&[0, 1, 1]);
    each(&ranks, |rank| (0..3).for_each(|_| rank.team.run(Collective::barrier(), ()).unwrap()));
    let unmatched = ranks[0].team.post(Collective::allreduce(Op::Sum), vec![1]).unwrap();
    ranks.remove(1);
    ranks[0].team.set_timeout(Some(Duration::from_millis(200)));
    assert_eq!(ranks[0].team.shrink().unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(unmatched.wait().is_err());
    ranks[0].team.set_timeout(None);
    each(&ranks, |rank| {
        let (shrunk, mut old_ranks) = (rank.team.shrink().unwrap(), [9; 2]);
        shrunk
            .team
            .duplicate()
            .unwrap()
            .run(Collective::allgather(), (&[rank.team.rank()], &mut old_ranks))
            .unwrap();
        assert_eq!((shrunk.ranks, old_ranks, shrunk.completed), (vec![0, 2], [0, 2], 3));
    });
}

#[test]
fn one_id_may_serve_two_teams_in_turn_and_both_may_shrink() {
    let cluster = Cluster::new(1, &[]);
    let session = cluster.agents[0].connect();
    let id = session.new_team_id().unwrap();
    let shrink = |()| {
        let team = session.join(&id, JoinOptions::new(0, 1)).unwrap();
        team.ready().and_then(|()| team.shrink()).unwrap().team
    };
    for team in [(); 2].map(shrink) {
        team.run(Collective::barrier(), ()).unwrap();
    }
}

#[test]
fn a_rank_that_tires_of_waiting_and_leaves_is_not_counted() {
    for (layout, quitter) in [([0, 1, 2], 0), ([0, 1, 2], 2), ([0, 1, 1], 1), ([0, 0, 1], 2)] {
        let cluster = Cluster::new(3, &[]);
        let mut ranks = cluster.team(&layout);
        let gone = ranks.remove(quitter);
        gone.team.set_timeout(Some(Duration::from_millis(300)));
        let team = std::sync::Mutex::new(Some(gone.team));
        // All but one wait from the start, so the quitter's node has spoken for it.
        let late = layout.iter().position(|node| *node != layout[quitter]).unwrap() as u32;
        each(&ranks, |rank| {
            if rank.team.rank() == late {
                let team = team.lock().unwrap().take().unwrap();
                assert_eq!(team.shrink().unwrap_err().kind(), ErrorKind::TimedOut);
                drop(team);
                // Its agent has read the departure once it has answered this.
                let id = gone.session.new_team_id().unwrap();
                gone.session.join(&id, dpucoll::JoinOptions::new(0, 1)).unwrap().ready().unwrap();
            }
            let shrunk = rank.team.shrink().unwrap();
            assert!(shrunk.ranks.iter().copied().eq((0..3).filter(|rank| *rank != quitter as u32)));
            shrunk.team.run(Collective::barrier().timeout(PATIENCE), ()).unwrap();
        });
    }
}

#[test]
fn each_side_of_a_partition_goes_on_by_itself() {
    let cluster = Cluster::new(3, &[("FABRIC__TIMEOUT", "2s")]);
    let ranks = cluster.team(&[0, 1, 2]);
    let survivors = |rank: &dpucoll_tests::cluster::Rank| {
        let (shrunk, mut sum) = (rank.team.shrink().unwrap(), [1 << rank.team.rank()]);
        shrunk.team.run(Collective::allreduce(Op::Sum), &mut sum).unwrap();
        (shrunk.ranks, sum[0])
    };
    cluster.agents[0].process.stop();
    assert_eq!(each(&ranks[1..], survivors), [(vec![1, 2], 6), (vec![1, 2], 6)]);
    eventually("both have given it up", || {
        cluster.agents[1..].iter().all(|agent| agent.metric("peers") == 1.0)
    });
    cluster.agents[0].process.signal(Signal::CONT);
    assert_eq!(survivors(&ranks[0]), (vec![0], 1));
}

#[test]
fn survivors_take_in_newcomers_who_come_later_than_the_agents_limit() {
    let cluster = Cluster::new(3, &[("LIMITS__JOIN_TIMEOUT", "1s")]);
    let mut ranks = cluster.team(&[0, 1, 1]);
    ranks.remove(0);
    let grown = each(&ranks, |rank| rank.team.shrink().unwrap().team.grow(2).unwrap());
    let sum =
        |team: &dpucoll::Team| team.post(Collective::allreduce(Op::Sum), vec![1 << team.rank()]);
    let mut requests: Vec<_> = grown.iter().map(|own| sum(&own.team).unwrap()).collect();
    std::thread::sleep(Duration::from_millis(1300));
    let join = |rank, agent: usize| {
        let session = cluster.agents[agent].connect();
        session.join(&grown[1].id, JoinOptions::new(rank, 4)).unwrap()
    };
    let newcomers = [join(2, 2), join(3, 1)];
    requests.extend(newcomers.iter().map(|team| sum(team).unwrap()));
    requests.into_iter().for_each(|request| assert_eq!(request.wait().unwrap(), [15]));
}
