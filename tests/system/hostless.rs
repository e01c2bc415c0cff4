//! Persistent operations, chains and triggers.

use dpucoll::{Chain, Collective, Op, Part};
use dpucoll_tests::cluster::{Cluster, each};
use dpucoll_tests::process::eventually;
use fastrand::Rng;
use std::time::Duration;

pub const SMALLEST: [(&str, &str); 2] = [("ENGINE__POOL_SIZE", "4K"), ("HOST__RING_ENTRIES", "1")];

fn sum() -> Collective {
    Collective::allreduce(Op::Sum)
}

#[test]
fn persistent_operations_start_many_times_in_different_orders() {
    let cluster = Cluster::new(3, &SMALLEST);
    each(&cluster.team(&[0, 1, 2, 2]), |rank| {
        let set_up = |index: usize| {
            (index, rank.team.persistent(sum(), vec![0; [2, 100_003][index % 2]]).unwrap())
        };
        let mut operations: Vec<_> = (0..8).map(set_up).collect();
        let mut rng = Rng::with_seed(rank.team.rank().into());
        for round in 0..4 {
            rng.shuffle(&mut operations);
            operations
                .iter_mut()
                .for_each(|(index, operation)| operation.data().fill((*index * 10 + round) as u32));
            let requests: Vec<_> = operations
                .drain(..)
                .map(|(index, operation)| (index, operation.start().unwrap()))
                .collect();
            operations.extend(
                requests.into_iter().map(|(index, request)| (index, request.wait().unwrap())),
            );
            for (index, operation) in &mut operations {
                assert!(
                    operation
                        .data()
                        .iter()
                        .all(|value| *value as usize == 4 * (*index * 10 + round))
                );
            }
        }
    });
}

#[test]
fn triggers_fire_in_different_orders_and_not_before() {
    let cluster = Cluster::new(3, &SMALLEST);
    each(&cluster.team(&[0, 1, 2, 2]), |rank| {
        let post = |index: u32| {
            (
                index,
                rank.team.post_triggered(sum(), vec![0; [1, 100_003][index as usize % 2]]).unwrap(),
            )
        };
        let mut operations: Vec<_> = (0..12).map(post).collect();
        // Every trigger is with the agents by now, and would have read zeros had it started.
        rank.team.run(Collective::barrier(), ()).unwrap();
        Rng::with_seed(rank.team.rank().into()).shuffle(&mut operations);
        operations.iter_mut().for_each(|(index, operation)| operation.data().fill(*index + 1));
        let requests: Vec<_> =
            operations.into_iter().map(|(index, operation)| (index, operation.fire())).collect();
        for (index, request) in requests {
            assert!(request.wait().unwrap().iter().all(|value| *value == 4 * (index + 1)));
        }
    });
}

#[test]
fn a_chain_runs_to_its_end_with_no_call_by_the_host() {
    const SHARE: usize = 50_000;
    let cluster = Cluster::new(2, &[]);
    let ranks = cluster.team(&[0, 1, 1]);
    let post = |rank: &dpucoll_tests::cluster::Rank| {
        let all = (0..3 * SHARE as u64).map(|index| index + u64::from(rank.team.rank())).collect();
        Chain::new(vec![all, vec![0; SHARE]])
            .then(&rank.team, Collective::reduce_scatter(Op::Sum), Part::whole(0), Part::whole(1))
            .then(&rank.team, Collective::allgather(), Part::whole(1), Part::whole(0))
            .then_in_place(&rank.team, sum(), Part::of(0, 0..2))
            .post()
            .unwrap()
    };
    let mut requests = vec![post(&ranks[0]), post(&ranks[1])];
    assert!(!requests[0].wait_for(Duration::from_millis(20)));
    requests.push(post(&ranks[2]));
    eventually("all three have run", || {
        cluster.agents.iter().all(|agent| {
            agent.get("/metrics").1.contains("dpucoll_operations_total{")
                && agent.metric("operations_total") == 3.0
        })
    });
    for request in requests {
        let all = request.wait().unwrap().remove(0);
        assert!(
            all.iter()
                .zip(0..)
                .all(|(value, index)| *value == (3 * index + 3) * if index < 2 { 3 } else { 1 })
        );
    }
}
