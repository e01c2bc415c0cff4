//! Ordinary memory is safe to unmap, reuse and fork.
#![allow(unsafe_code)]

use dpucoll::raw::{Operation, Registration};
use dpucoll::{Collective, DataType, ErrorKind, JoinOptions, Op, TeamId};
use dpucoll_tests::case::{Case, Kind};
use dpucoll_tests::cluster::{Cluster, uses_verbs};
use dpucoll_tests::process::{Process, assert_says, built};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

const BYTES: usize = 256 << 10;

/// New pages that hold `value`, in place of those at `at` unless that is null.
fn map(at: *mut u8, value: u8) -> *mut u8 {
    let flags = if at.is_null() { MapFlags::PRIVATE } else { MapFlags::PRIVATE | MapFlags::FIXED };
    // SAFETY: `at` is null or an earlier result, which nothing borrows.
    unsafe {
        let start = mm::mmap_anonymous(at.cast(), BYTES, ProtFlags::READ | ProtFlags::WRITE, flags)
            .unwrap()
            .cast::<u8>();
        start.write_bytes(value, BYTES);
        start
    }
}

fn protect(start: *mut u8, flags: MprotectFlags) {
    // SAFETY: the pages came from `map`.
    unsafe { mm::mprotect(start.cast(), BYTES, flags) }.unwrap();
}

fn sum(input: *const u8, output: *mut u8) -> Operation {
    Operation::new(Collective::allreduce(Op::Sum), DataType::U8)
        .input(input, BYTES)
        .output(output, BYTES)
}

#[test]
fn new_read_only_pages_at_an_old_address_are_what_the_agent_reads() {
    let cluster = Cluster::new(1, &[]);
    let (ranks, mut input, mut output) = (cluster.team(&[0]), std::ptr::null_mut(), vec![0; BYTES]);
    for value in 1..5 {
        input = map(input, value);
        // SAFETY: both buffers outlive the registration and the wait.
        unsafe {
            let _registered = (value % 2 == 0)
                .then(|| Registration::new(&ranks[0].session, input, BYTES).unwrap());
            protect(input, MprotectFlags::READ);
            sum(input, output.as_mut_ptr()).post(&ranks[0].team).unwrap().wait().unwrap();
        }
        assert!(output.iter().all(|byte| *byte == value));
    }
}

#[test]
fn a_buffer_that_goes_away_under_an_operation_harms_only_its_own_team() {
    let cluster = Cluster::new(1, &[]);
    let (ranks, bystanders) = (cluster.team(&[0, 0]), cluster.team(&[0, 0]));
    let (input, output) = (vec![1; BYTES], map(std::ptr::null_mut(), 0));
    // SAFETY: the output's pages are this test's own, and nothing reads them until the end.
    let request = unsafe { sum(input.as_ptr(), output).post(&ranks[0].team) }.unwrap();
    protect(map(output, 9), MprotectFlags::empty());
    let outcome = ranks[1]
        .team
        .run(Collective::allreduce(Op::Sum), input.clone())
        .and(request.wait().map_err(Into::into));
    // RDMA goes on using the pages that were pinned.
    assert_eq!(
        outcome.err().map(|error| (error.kind(), error.rank())),
        (!uses_verbs()).then_some((ErrorKind::MemoryAccess, Some(0)))
    );
    protect(output, MprotectFlags::READ);
    // SAFETY: the pages are readable again.
    assert!(unsafe { std::slice::from_raw_parts(output, BYTES) }.iter().all(|byte| *byte == 9));
    Case::new(Kind::Allreduce, 2, 1000).run(&bystanders);
}

#[test]
fn a_rank_that_forks_gets_its_result_and_its_children_do_not_hide_its_death() {
    let cluster = Cluster::new(1, &[]);
    let mut commands = cluster.commands(&built("test-rank"), &[0, 0], &["fork"]);
    let id =
        commands[0].get_envs().find(|(name, _)| *name == "DPUCOLL_TEAM_ID").unwrap().1.unwrap();
    // This process stands in for rank 1, in the first team that `world` would form.
    let mut id: TeamId = id.to_str().unwrap().parse().unwrap();
    id.token = id.token.derive("world", &[0; 8]);
    let team = cluster.agents[0].connect().join(&id, JoinOptions::new(1, 2)).unwrap();
    let forker = Process::start(&mut commands[0]);
    assert_says(forker.line(), &["connect again after fork"]);
    assert_eq!(forker.line(), "forked");
    team.run(Collective::allreduce(Op::Sum), vec![1u32; 100_000]).unwrap();
    assert_eq!(forker.line(), "right");
    forker.signal(rustix::process::Signal::KILL);
    let error =
        team.run(Collective::barrier().timeout(dpucoll_tests::process::PATIENCE), ()).unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::RankLost, Some(0)));
}
