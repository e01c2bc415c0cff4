//! Many jobs and users on one agent, and the confined places that they run in.

use crate::command_line::{dpucoll, json_lines};
use dpucoll::{Collective, ErrorKind, JoinOptions, Op, Session};
use dpucoll_tests::case::{Case, Kind};
use dpucoll_tests::cluster::{Agent, Cluster, NOBODY, SECRET, each};
use dpucoll_tests::process::{
    Process, assert_says, built, eventually, failure, require_root, state_of, success,
};
use std::os::unix::process::CommandExt;
use std::process::Command;

#[test]
fn each_quota_refuses_by_name_and_costs_other_jobs_nothing() {
    let limits = [
        ("LIMITS__SESSIONS_PER_USER", "4"),
        ("LIMITS__TEAMS_PER_SESSION", "2"),
        ("LIMITS__OPERATIONS_PER_SESSION", "3"),
        ("LIMITS__REGISTERED_PER_SESSION", "8M"),
    ];
    let cluster = Cluster::new(1, &limits);
    let (bystanders, ranks) = (cluster.team(&[0, 0]), cluster.team(&[0, 0]));
    let team = &ranks[0].team;
    let _second = team.subset(&[0]).unwrap();
    let errors = [
        (Session::connect_to(&cluster.agents[0].host).unwrap_err(), "limits.sessions_per_user"),
        (ranks[0].session.alloc::<u8>(9 << 20).unwrap_err(), "limits.registered_per_session"),
        (team.subset(&[0]).unwrap().ready().unwrap_err(), "limits.teams_per_session"),
        (
            [(); 4]
                .map(|()| team.post(Collective::barrier(), ()).unwrap())
                .into_iter()
                .last()
                .unwrap()
                .wait()
                .unwrap_err()
                .into(),
            "limits.operations_per_session",
        ),
    ];
    for (error, setting) in errors {
        assert_eq!(error.kind(), ErrorKind::LimitReached);
        assert_says(error, &[setting]);
    }
    Case::new(Kind::Allreduce, 2, 1000).run(&bystanders);
}

#[test]
fn agents_with_different_secrets_refuse_each_other_and_neither_shows_a_secret_or_a_token() {
    let secrets = ["the-first-clusters-secret", "the-other-clusters-secret"];
    let clusters = secrets
        .map(|secret| Cluster::new(1, &[("FABRIC__SECRET", secret), ("LOG__LEVEL", "trace")]));
    let sessions = clusters.each_ref().map(|cluster| cluster.agents[0].connect());
    let id = sessions[0].new_team_id().unwrap();
    let teams =
        [0, 1].map(|rank| sessions[rank].join(&id, JoinOptions::new(rank as u32, 2)).unwrap());
    assert_says(teams[1].ready().unwrap_err(), &["fabric.secret differ"]);
    for agent in clusters.iter().map(|cluster| &cluster.agents[0]) {
        let pages = agent.get("/metrics").1 + &agent.get("/v1/status").1;
        agent.process.signal(rustix::process::Signal::KILL);
        let shown = pages + &agent.process.rest();
        assert!(!shown.contains("clusters-secret") && !shown.contains(&id.to_string()[..32]));
    }
    assert!(
        !success(dpucoll("agent --check-config").env("DPUCOLL_FABRIC__SECRET", secrets[0]))
            .contains(secrets[0])
    );
}

#[test]
#[ignore = "it needs root; tests/run --all runs it"]
fn a_socket_admits_only_whom_its_mode_allows() {
    require_root();
    for (mode, check, words) in [
        ("0600", failure as fn(&mut Command) -> String, "Permission denied"),
        ("0666", success, "read and wrote"),
    ] {
        let cluster = Cluster::new(1, &[("HOST__SOCKET_MODE", mode)]);
        let mut doctor = Command::new(cluster.public_copy("dpucoll"));
        assert_says(
            check(doctor.arg("doctor").env("DPUCOLL_AGENT", &cluster.agents[0].host).uid(NOBODY)),
            &[words],
        );
    }
}

#[test]
fn a_failed_operation_leaves_nothing_of_another_tenant_in_its_output() {
    let cluster = Cluster::new(2, &[("HOST__EMULATE_DPU_SEED", "3"), ("ENGINE__POOL_SIZE", "1M")]);
    let post = |rank: &dpucoll_tests::cluster::Rank, value: u8, len| {
        rank.team.post(Collective::allreduce(Op::BitOr), (vec![value; len], vec![0; len])).unwrap()
    };
    for (round, len) in [33, 9001, 2 << 20].into_iter().cycle().take(30).enumerate() {
        each(&cluster.team(&[0, 1]), |rank| drop(post(rank, 0xf0, len).wait().unwrap()));
        let ranks = cluster.team(&[0, 1]);
        let requests = [0, 1].map(|rank| post(&ranks[rank], 0x01, len - round % 2 * rank));
        ranks[0].team.abort().unwrap();
        for request in requests {
            assert!(
                request
                    .wait()
                    .unwrap_or_else(|failure| failure.into_parts().1)
                    .1
                    .iter()
                    .all(|byte| *byte <= 1)
            );
        }
    }
}

#[test]
#[ignore = "it needs root; tests/run --all runs it"]
fn a_job_runs_unprivileged_with_a_small_dev_shm_and_with_attach_denied() {
    require_root();
    let cluster = Cluster::new(0, &[]);
    // strace makes the kernel's answer to every attach "not permitted", as a container's filter does.
    let confine = format!(
        "mount -t tmpfs -o size=64M tmpfs /dev/shm && exec strace -f --seccomp-bpf -o /dev/null -e trace=process_vm_readv,process_vm_writev \
             -e inject=process_vm_readv,process_vm_writev:error=EPERM setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups \"$@\""
    );
    for memory in ["library", "heap"] {
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", &confine, "sh"]).arg(cluster.public_copy("dpucoll"));
        assert_eq!(
            json_lines(
                command
                    .args(
                        "perf allreduce -n 2 --nodes 2 --sizes 96M --iterations 1 --json --memory"
                            .split(' ')
                    )
                    .arg(memory)
            )[0]["wrong"],
            0
        );
    }
}

#[test]
fn sixty_four_ranks_and_sixteen_other_jobs_share_one_agent() {
    let cluster = Cluster::new(1, &[]);
    let jobs: Vec<_> =
        [64].into_iter().chain([4; 16]).map(|size| cluster.team(&vec![0; size])).collect();
    each(&jobs, |ranks| {
        for kind in [Kind::Allreduce, Kind::Alltoall, Kind::ReduceScatter, Kind::Broadcast] {
            [5, 100_000 / ranks.len()]
                .into_iter()
                .for_each(|count| drop(Case::new(kind, ranks.len(), count).run(ranks)));
        }
    });
}

#[test]
fn a_million_operations_leave_memory_flat() {
    let cluster = Cluster::new(2, &[]);
    let ranks = cluster.team(&[0, 1]);
    let memory_after = |batches: u64| {
        each(&ranks, |rank| {
            for _ in 0..batches {
                let requests: Vec<_> = (0..200u64)
                    .map(|index| {
                        rank.team.post(Collective::allreduce(Op::Sum), vec![index]).unwrap()
                    })
                    .collect();
                assert!(
                    requests
                        .into_iter()
                        .map(|request| request.wait().unwrap()[0])
                        .eq((0..400).step_by(2))
                );
            }
        });
        cluster.agents[0].process.size("RssAnon")
    };
    let (before, after) = (memory_after(200), memory_after(5000));
    assert!(after < before + (1 << 20), "{before} grew to {after}");
}

#[test]
#[ignore = "it needs root; tests/run --all runs it"]
fn two_users_with_the_same_variables_are_not_one_team() {
    require_root();
    // On one agent, and on two with a secret and without.
    for (nodes, settings) in [(1, &[][..]), (2, &[]), (2, &[SECRET])] {
        let cluster = Cluster::new(nodes, &[settings, &[("LIMITS__JOIN_TIMEOUT", "2s")]].concat());
        let program = cluster.public_copy("dpucoll");
        let start = |(rank, user): (usize, u32)| {
            let mut command = Command::new(&program);
            command.args(["perf", "allreduce", "--sizes", "8", "--iterations", "1"]).uid(user);
            command
                .env("RANK", rank.to_string())
                .env("WORLD_SIZE", "2")
                .env("MASTER_PORT", "29500");
            command.env("LOCAL_WORLD_SIZE", (2 / nodes).to_string());
            command.env("DPUCOLL_RENDEZVOUS", &cluster.agents[0].fabric);
            Process::start(command.env("DPUCOLL_AGENT", &cluster.agents[rank % nodes].host))
        };
        for mut rank in [(0, NOBODY), (1, NOBODY)].map(start) {
            assert!(rank.wait().success(), "{}", rank.rest());
        }
        for mut rank in [(0, 61001), (1, 61002)].map(start) {
            assert!(!rank.wait().success());
            assert_says(rank.rest(), &["did not join"]);
        }
    }
}

#[test]
#[ignore = "it needs root; tests/run --all runs it"]
fn an_agent_listens_beyond_loopback_only_with_a_secret_which_may_lie_beside_its_settings() {
    require_root();
    let cluster = Cluster::new(0, &[]);
    let file = cluster.folder.path().join("agent.toml");
    std::fs::write(&file, "").unwrap();
    // In a network of its own, so that nothing can reach it.
    let agent = || {
        let open = [
            ("FABRIC__LISTEN", "0.0.0.0:0"),
            ("FABRIC__ADVERTISE", "here"),
            ("HTTP__LISTEN", "off"),
        ];
        let mut command = Agent::command("unshare".as_ref(), &cluster.socket(0), 0, &open);
        command.args(["--net"]).arg(built("dpucoll-agent")).arg("--config").arg(&file);
        command
    };
    assert_says(failure(&mut agent()), &["needs fabric.secret"]);
    std::fs::write(file.with_file_name("fabric.secret"), format!("{}\r\n", SECRET.1)).unwrap();
    assert!(Agent::start(&mut agent()).fabric.starts_with("here:"));
}

#[test]
#[ignore = "it needs root; tests/run --all runs it"]
fn a_buffer_whose_pages_never_arrive_holds_up_only_its_own_job() {
    require_root();
    for shards in ["0", "2"] {
        let cluster = Cluster::new(2, &[("ENGINE__SHARDS", shards), ("ENGINE__THREADS", "2")]);
        let mut stalled = Vec::new();
        for (layout, bytes) in
            [([0, 0], "65536"), ([0, 1], "4096"), ([0, 1], "8388608"), ([1, 1], "8388608")]
        {
            stalled.extend(cluster.spawn(&layout, &["absent-pages", bytes]));
        }
        stalled.iter().for_each(|rank| assert_says(rank.line(), &["running"]));
        let others = cluster.team(&[0, 0, 1]);
        let run_others =
            || [3, 1 << 20].map(|count| Case::new(Kind::Allreduce, 3, count).run(&others));
        eventually("the agents say so", || {
            run_others();
            cluster.agents.iter().all(|agent| {
                agent.process.entries("task").iter().any(|thread| state_of(*thread) == Some('D'))
            })
        });
        run_others();
        assert!(cluster.agents.iter().all(|agent| agent.get("/healthz").0 == 200));
        drop(stalled);
        eventually("their sessions go", || cluster.agents[1].status()["sessions"] == 1);
        run_others();
    }
}
