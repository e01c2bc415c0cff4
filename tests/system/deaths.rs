//! A death is an error that names the dead, never a hang.

use dpucoll_tests::case::{Case, Kind};
use dpucoll_tests::cluster::Cluster;
use dpucoll_tests::process::{Process, assert_says};
use rustix::process::Signal;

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
