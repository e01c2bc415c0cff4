//! No order of posting, and no other work, stops an operation.

use crate::hostless::SMALLEST;
use dpucoll::{Collective, Op};
use dpucoll_tests::cluster::{Cluster, each};
use dpucoll_tests::process::eventually;

#[test]
fn many_teams_posted_in_opposite_orders_finish_with_the_smallest_pool_and_ring() {
    let cluster = Cluster::new(3, &SMALLEST);
    each(&cluster.team(&[0, 1, 2]), |rank| {
        let mut teams: Vec<_> =
            (0..128u32).map(|index| (index, rank.team.duplicate().unwrap())).collect();
        if rank.team.rank() == 1 {
            teams.reverse();
        }
        let post = |(index, team): &(u32, dpucoll::Team)| {
            (*index, team.post(Collective::allreduce(Op::Sum), vec![*index; 1 << 20]).unwrap())
        };
        for (index, request) in teams.iter().map(post).collect::<Vec<_>>() {
            assert!(request.wait().unwrap().iter().all(|value| *value == 3 * index));
        }
    });
}

#[test]
fn barriers_overtake_another_teams_gibibyte() {
    let cluster = Cluster::new(2, &[]);
    let (heavy, light) = (cluster.team(&[0, 1]), cluster.team(&[0, 1]));
    let buffers = [vec![7u8; 1 << 30], vec![0; 1 << 30]];
    let transfers: Vec<_> = heavy
        .iter()
        .zip(buffers)
        .map(|(rank, buffer)| rank.team.post(Collective::broadcast(0), buffer).unwrap())
        .collect();
    eventually("the transfer starts", || cluster.agents[0].metric("fabric_sent_bytes_total") > 1e6);
    each(&light, |rank| (0..3).for_each(|_| rank.team.run(Collective::barrier(), ()).unwrap()));
    assert!(!transfers[1].test(), "the barriers waited for the transfer");
    transfers
        .into_iter()
        .for_each(|transfer| assert!(transfer.wait().unwrap().iter().all(|byte| *byte == 7)));
    assert!(cluster.agents.iter().all(|agent| agent.process.size("VmHWM") < 64 << 20));
}

#[test]
fn a_full_ring_holds_the_host_back_and_loses_nothing() {
    let cluster = Cluster::new(1, &[("HOST__RING_ENTRIES", "2")]);
    let ranks = cluster.team(&[0]);
    let agent = &cluster.agents[0].process;
    agent.stop();
    std::thread::scope(|scope| {
        let poster = scope.spawn(|| {
            (0..2000)
                .map(|index| {
                    ranks[0].team.post(Collective::allreduce(Op::Max), vec![index]).unwrap()
                })
                .collect::<Vec<_>>()
        });
        std::thread::sleep(std::time::Duration::from_millis(200));
        assert!(!poster.is_finished());
        agent.signal(rustix::process::Signal::CONT);
        assert!(
            poster
                .join()
                .unwrap()
                .into_iter()
                .map(|request| request.wait().unwrap()[0])
                .eq(0..2000)
        );
    });
}
