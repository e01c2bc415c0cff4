//! The one invariant: results arrive while no rank runs.

use dpucoll_tests::case::{Memory, frozen_cases};
use dpucoll_tests::cluster::{Cluster, NOBODY, scaled};
use dpucoll_tests::process::{Process, eventually, require_root};
use rustix::process::Signal;

/// The agents are held until every rank has stopped, so that all the work is done after that.
pub fn check_frozen(mut ranks: Vec<Process>, what: &str, agents: &[&Process]) {
    let outputs: Vec<Vec<(u64, usize)>> =
        ranks.iter().map(|rank| serde_json::from_str(&rank.line()).unwrap()).collect();
    let cases = frozen_cases(what, ranks.len(), Memory::Library);
    let inputs: Vec<_> = cases.iter().map(|case| case.inputs()).collect();
    let is_right = |rank: usize| {
        let mut all = cases.iter().zip(&inputs).zip(&outputs[rank]);
        all.all(|((case, inputs), (address, len))| {
            case.fault(inputs, rank, &ranks[rank].memory(*address, *len)).is_none()
        })
    };
    agents.iter().for_each(|agent| agent.stop());
    for (index, rank) in ranks.iter().enumerate() {
        rank.tell("post");
        eventually("the rank stops", || rank.is_stopped());
        assert!((agents.is_empty() && index + 1 == ranks.len()) || !is_right(index));
    }
    agents.iter().for_each(|agent| agent.signal(Signal::CONT));
    (0..ranks.len()).for_each(|rank| eventually("the result arrives", || is_right(rank)));
    assert!(ranks.iter().all(Process::is_stopped));
    for rank in &mut ranks {
        rank.signal(Signal::CONT);
        assert!(rank.wait().success(), "{}", rank.rest());
    }
}

fn freeze(cluster: &Cluster, what: &str, memory: &str) {
    let agents: Vec<_> = cluster.agents.iter().map(|agent| &agent.process).collect();
    check_frozen(cluster.spawn(&[0, 0, 1], &["freeze", what, memory]), what, &agents);
}

#[test]
fn result_arrives_while_every_rank_is_stopped() {
    let cluster = Cluster::new(2, &[]);
    ["library", "heap"]
        .iter()
        .for_each(|memory| freeze(&cluster, &scaled(64 << 20).to_string(), memory));
}

#[test]
#[ignore = "it needs root; tests/run --all runs it"]
fn result_arrives_in_the_stopped_heap_of_another_user() {
    require_root();
    freeze(&Cluster::as_user(Some(NOBODY), 2, &[]), &(64 << 20).to_string(), "heap");
}

#[test]
fn every_collective_finishes_while_every_rank_is_stopped() {
    let cluster = Cluster::new(2, &[]);
    ["library", "heap"].iter().for_each(|memory| freeze(&cluster, "all", memory));
}
