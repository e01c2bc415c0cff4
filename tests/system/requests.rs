//! Buffers and requests.

use dpucoll::{Collective, ErrorKind, Op};
use dpucoll_tests::cluster::{Cluster, each};
use dpucoll_tests::process::{built, eventually, success};
use std::time::Duration;

fn sum() -> Collective {
    Collective::allreduce(Op::Sum)
}

#[test]
fn requests_can_be_awaited_together() {
    let cluster = Cluster::new(2, &[]);
    each(&cluster.team(&[0, 1]), |rank| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        std::thread::sleep(Duration::from_millis(50) * rank.team.rank());
        let tasks: Vec<_> = (0..300)
            .map(|index| {
                runtime.spawn(rank.team.post(sum(), vec![index; 1 + index as usize * 97]).unwrap())
            })
            .collect();
        for (task, index) in tasks.into_iter().zip(0..) {
            assert!(
                runtime.block_on(task).unwrap().unwrap().iter().all(|value| *value == 2 * index)
            );
        }
    });
}

#[test]
fn a_wait_that_times_out_leaves_the_request_pending() {
    let cluster = Cluster::new(1, &[]);
    let ranks = cluster.team(&[0, 0]);
    let request = ranks[0].team.post(sum(), vec![1]).unwrap();
    assert!(!request.wait_for(Duration::from_millis(30)) && !request.test());
    ranks[1].team.run(sum(), &mut [2]).unwrap();
    eventually("it tests as finished", || request.test());
    assert_eq!(request.wait().unwrap(), [3]);
}

#[test]
fn a_dropped_request_still_gives_the_others_its_input() {
    let cluster = Cluster::new(1, &[]);
    let ranks = cluster.team(&[0, 0]);
    drop(ranks[0].team.post(sum(), vec![1; 1 << 20]).unwrap());
    let reuse = vec![100; 1 << 20];
    let mut own = vec![2; 1 << 20];
    ranks[1].team.run(sum(), &mut own).unwrap();
    assert!(own.iter().all(|value| *value == 3) && reuse.iter().all(|value| *value == 100));
}

#[test]
fn halves_of_a_buffer_go_to_different_operations() {
    let cluster = Cluster::new(1, &[]);
    each(&cluster.team(&[0, 0]), |rank| {
        let mut front = rank.session.alloc::<i64>(1001).unwrap();
        front.fill(3);
        let back = front.split_off(500);
        let requests = [
            rank.team.post(sum(), front),
            rank.team.post(Collective::allreduce(Op::Product), back),
        ];
        let [mut front, back] = requests.map(|request| request.unwrap().wait().unwrap());
        front.unsplit(back).unwrap();
        assert_eq!(front[..], [[6; 500].as_slice(), &[9; 501]].concat());
    });
}

#[test]
fn posting_past_the_limit_in_flight_is_refused_and_harms_nothing() {
    let cluster = Cluster::new(1, &[]);
    let ranks = cluster.team(&[0, 0]);
    let requests: Vec<_> =
        std::iter::from_fn(|| ranks[0].team.post(Collective::barrier(), ()).ok()).collect();
    assert_eq!(requests.len(), 16384);
    assert_eq!(
        ranks[0].team.run(Collective::barrier(), ()).unwrap_err().kind(),
        ErrorKind::LimitReached
    );
    for request in requests {
        ranks[1].team.run(Collective::barrier(), ()).unwrap();
        request.wait().unwrap();
    }
}

#[test]
fn posting_to_an_engine_that_is_awake_makes_no_system_call_and_no_allocation() {
    let cluster = Cluster::new(1, &[("ENGINE__SPIN", "1h"), ("ENGINE__THREADS", "1")]);
    let mut strace = cluster.commands("strace".as_ref(), &[0], &["-qq"]).remove(0);
    let printed = success(strace.arg(built("test-rank")).arg("post-quietly"));
    let between = printed.split_once("first-mark").unwrap().1.split_once("second-mark").unwrap().0;
    assert!(between.lines().count() == 2 && printed.contains("\"0 allocations"), "{printed}");
}
