//! A death is an error that names the dead, never a hang.

use dpucoll::{Collective, ErrorKind, Op};
use dpucoll_tests::case::{Case, Kind};
use dpucoll_tests::cluster::{Agent, Cluster, scaled, uses_verbs};
use dpucoll_tests::process::{Process, assert_says, built, eventually};
use rustix::process::Signal;
use std::time::Duration;

pub fn running(cluster: &Cluster, layout: &[usize], len: &str) -> Vec<Process> {
    let ranks = cluster.spawn(layout, &["repeat", len]);
    ranks.iter().for_each(|rank| assert_says(rank.line(), &["running"]));
    ranks
}

#[test]
fn a_killed_rank_is_named_to_the_others_and_other_jobs_go_on() {
    let cluster = Cluster::new(2, &[]);
    let bystanders = cluster.team(&[0, 1]);
    for len in ["1", "200000"] {
        let ranks = running(&cluster, &[0, 1, 1], len);
        ranks[2].signal(Signal::KILL);
        ranks[..2]
            .iter()
            .for_each(|rank| assert_says(rank.line(), &["RankLost Some(2)", "rank 2"]));
        Case::new(Kind::Allreduce, 2, 100_000).run(&bystanders);
    }
}

#[test]
fn a_killed_agent_is_named_to_its_own_ranks_and_to_the_others() {
    for len in ["1", "200000"] {
        let cluster = Cluster::new(3, &[]);
        let ranks = running(&cluster, &[0, 1, 2], len);
        cluster.agents[1].process.signal(Signal::KILL);
        assert_says(ranks[1].line(), &["AgentUnavailable", &cluster.agents[1].host]);
        [0, 2].iter().for_each(|rank| {
            assert_says(ranks[*rank].line(), &["NodeLost Some(1)", &cluster.agents[1].fabric])
        });
    }
}

#[test]
fn a_death_while_a_team_forms_fails_it() {
    let cluster = Cluster::new(3, &[]);
    let ranks = cluster.spawn(&[0, 1, 2], &["duplicate"]);
    ranks.iter().for_each(|rank| assert_says(rank.line(), &["running"]));
    ranks[0].tell("before the death");
    ranks[1].signal(Signal::KILL);
    assert_says(ranks[0].line(), &["RankLost Some(1)"]);
    ranks[2].tell("after it");
    assert_says(ranks[2].line(), &["RankLost Some(1)"]);

    for kills_the_agent in [false, true] {
        let mut commands = cluster.commands(&built("test-rank"), &[0, 1, 2], &["duplicate"]);
        let early: Vec<_> = commands[..2].iter_mut().map(Process::start).collect();
        eventually("two have joined", || {
            cluster.agents[..2].iter().all(|agent| agent.status().to_string().contains("forming"))
        });
        (if kills_the_agent { &cluster.agents[0].process } else { &early[0] }).signal(Signal::KILL);
        assert_says(
            early[1].line(),
            &["cannot form", if kills_the_agent { &cluster.agents[0].fabric } else { "rank 0" }],
        );
    }
}

#[test]
fn a_stopped_agent_is_lost_to_the_others_and_leaves_returned_buffers_alone_when_it_resumes() {
    let cluster = Cluster::new(2, &[("FABRIC__TIMEOUT", "3s")]);
    let (ranks, bytes) = (cluster.team(&[0, 1]), scaled(256 << 20));
    let [near, far] = [0, 1].map(|rank| {
        ranks[rank].team.post(Collective::allreduce(Op::Sum), vec![1u8; bytes]).unwrap()
    });
    cluster.agents[1].process.stop();
    let (error, mut near) = near.wait().map(drop).unwrap_err().into_parts();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::NodeLost, Some(1)));
    near.fill(7);
    assert!(
        !far.wait_for(Duration::from_millis(100)),
        "a buffer came back while its agent could still write"
    );

    cluster.agents[1].process.signal(Signal::CONT);
    let (_, mut far) = far.wait().map(drop).unwrap_err().into_parts();
    far.fill(7);
    Case::new(Kind::Allreduce, 2, 100_000).run(&cluster.team(&[0, 1]));
    assert!(near.iter().chain(&far).all(|byte| *byte == 7));
}

#[test]
fn a_rank_that_is_stopped_for_longer_than_any_timeout_is_not_dead() {
    let cluster = Cluster::new(2, &[("FABRIC__TIMEOUT", "3s")]);
    let ranks = running(&cluster, &[0, 1], "1000");
    ranks[1].stop();
    std::thread::sleep(Duration::from_secs(if uses_verbs() { 10 } else { 4 }));
    let before = cluster.agents[0].metric("operations_total");
    ranks[1].signal(Signal::CONT);
    eventually("the job goes on", || cluster.agents[0].metric("operations_total") > before + 5.0);
    assert_eq!(cluster.agents[0].metric("errors_total"), 0.0);
}

/// Two agents, of which only the first ever gives up on a silent peer.
fn impatient_and_patient() -> Cluster {
    let mut cluster = Cluster::new(1, &[("FABRIC__TIMEOUT", "3s")]);
    let (program, socket) = (built("dpucoll-agent"), cluster.socket(1));
    let mut patient = Agent::command(&program, &socket, 1, &[("FABRIC__TIMEOUT", "1h")]);
    cluster.agents.push(Agent::start(&mut patient));
    cluster
}

#[test]
fn an_idle_link_stays_up_between_agents_whose_timeouts_differ() {
    // The team meets at rank 0's agent, so each agent is the caller once.
    let clusters = [impatient_and_patient(), impatient_and_patient()];
    let teams = [clusters[0].team(&[0, 1]), clusters[1].team(&[1, 0])];
    std::thread::sleep(Duration::from_secs(4));
    teams.iter().for_each(|ranks| drop(Case::new(Kind::Allreduce, 2, 5).run(ranks)));
}

#[test]
fn an_agent_that_is_given_up_learns_why() {
    let cluster = impatient_and_patient();
    let ranks = cluster.team(&[0, 1]);
    Case::new(Kind::Allreduce, 2, 5).run(&ranks);
    cluster.agents[1].process.stop();
    eventually("the link is given up", || cluster.agents[0].metric("peers") == 0.0);
    cluster.agents[1].process.signal(Signal::CONT);
    let error = ranks[1].team.run(Collective::barrier(), ()).unwrap_err();
    assert_says(error, &["rank 0", "gave up on this agent", "nothing heard for 3s"]);
}

#[test]
fn an_enrolment_that_is_lost_with_its_link_fails_the_ranks_that_wait_for_it() {
    let cluster = Cluster::new(2, &[("FABRIC__TIMEOUT", "3s")]);
    let old = cluster.team(&[0, 1]);
    let id = old[0].session.new_team_id().unwrap();
    let join = |rank: usize| {
        old[rank].session.join(&id, dpucoll::JoinOptions::new(rank as u32, 2)).unwrap()
    };
    let waiting =
        join(0).post(Collective::barrier().timeout(dpucoll_tests::process::PATIENCE), ()).unwrap();
    cluster.agents[1].process.stop();
    eventually("the link is given up", || cluster.agents[0].metric("peers") == 0.0);
    // The agent may read this request before it finds that the link has closed.
    let late = join(1).post(Collective::barrier(), ()).unwrap();
    cluster.agents[1].process.signal(Signal::CONT);
    let outcomes =
        [waiting, late].map(|request| request.wait().map_err(|failure| failure.error().kind()));
    assert!(
        matches!(outcomes, [Ok(()), Ok(())] | [Err(ErrorKind::NodeLost), Err(ErrorKind::NodeLost)]),
        "{outcomes:?}"
    );
}
