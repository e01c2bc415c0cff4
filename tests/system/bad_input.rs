//! Mistakes get an error that names them, and cost nothing else.
#![allow(unsafe_code)]

use dpucoll::raw::Operation;
use dpucoll::{Block, Collective, DataType, ErrorKind, JoinOptions, Op, Session, TeamId};
use dpucoll_tests::case::{Case, Kind};
use dpucoll_tests::cluster::Cluster;
use dpucoll_tests::process::assert_says;

#[test]
fn a_missing_agent_is_named_with_the_fix() {
    let error = Session::connect_to("/nonexistent/agent.sock").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AgentUnavailable);
    assert_says(error, &["/nonexistent/agent.sock", "dpucoll run"]);
}

#[test]
fn wrong_arguments_are_refused_before_anything_is_posted() {
    let cluster = Cluster::new(1, &[]);
    let ranks = cluster.team(&[0, 0]);
    let (team, sum) = (&ranks[0].team, || Collective::allreduce(Op::Sum));
    let mut buffer = ranks[0].session.alloc::<u8>(2 << 20).unwrap();
    let start = buffer.as_mut_ptr();
    // SAFETY: each of these is refused, so no memory is touched.
    let raw = |operation: Operation| unsafe { operation.post(team) }.map(drop);
    let bytes = || Operation::new(sum(), DataType::U8);
    let overlapping = [Block { offset: 0, count: 2 }, Block { offset: 1, count: 2 }];
    let refusals = [
        (team.run(Collective::allreduce(Op::BitAnd), &mut [1.0f32]), "band is not defined on f32"),
        (team.run(Collective::allreduce(Op::MinLoc), &mut [1]), "minloc is not defined on i32"),
        (team.run(sum(), (&[1, 2], &mut [0])), "the output has 1 elements, and the call needs 2"),
        (team.run(Collective::broadcast(2), &mut [0]), "there is no rank 2 in a team of 2"),
        (team.run(Collective::alltoall(), &mut [0; 3]), "do not fit a team of 2"),
        (
            team.run(Collective::allgatherv(&overlapping), &mut [0; 3]),
            "blocks of ranks 0 and 1 overlap",
        ),
        (team.run(Collective::allgatherv(&overlapping[..1]), &mut [0; 3]), "needs 2 counts, not 1"),
        (raw(bytes().in_place(start.wrapping_add(1), 2 << 20)), "outside a library buffer"),
        (raw(bytes().in_place(std::ptr::null_mut(), 100)), "null pointer"),
        (raw(bytes().input(start, 100).output(start.wrapping_add(1), 100)), "overlap"),
    ];
    for (outcome, cause) in refusals {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_says(error, &[cause]);
    }
    assert_eq!(
        ranks[0].session.alloc::<u64>(usize::MAX).unwrap_err().kind(),
        ErrorKind::LimitReached
    );
    Case::new(Kind::Allreduce, 2, 100).run(&ranks);
}

#[test]
fn a_wrong_way_of_joining_is_named() {
    let cluster = Cluster::new(1, &[]);
    let session = cluster.agents[0].connect();
    let join_all = |options: Vec<JoinOptions>| {
        let id = session.new_team_id()?;
        let teams = options
            .into_iter()
            .map(|options| session.join(&id, options))
            .collect::<Result<Vec<_>, _>>()?;
        teams.iter().try_for_each(dpucoll::Team::ready)
    };
    let of = JoinOptions::new;
    for (options, cause) in [
        (vec![of(2, 2)], "there is no rank 2"),
        (vec![of(0, 2), of(0, 2)], "two processes joined as rank 0"),
        (vec![of(0, 2), of(1, 3)], "a team of 3"),
        (vec![of(0, 1).algorithms("allreduce=magic")], "use recursive-doubling or"),
        (vec![of(0, 2), of(1, 2).algorithms("broadcast=ring")], "differently"),
        (vec![of(0, 1).name("x".repeat(129))], "at most 128 bytes"),
    ] {
        assert_says(join_all(options).unwrap_err(), &[cause]);
    }
    assert_says("nonsense".parse::<TeamId>().unwrap_err(), &["32 hex digits"]);
}
