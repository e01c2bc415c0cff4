//! `dpucoll run`, `perf` and `plan`.

use dpucoll_tests::case::{collectives, reductions};
use dpucoll_tests::process::{Process, assert_says, built, eventually, failure, state_of, success};
use rustix::process::Signal;
use serde_json::Value;
use std::process::Command;

pub fn dpucoll(arguments: &str) -> Command {
    let mut command = Command::new(built("dpucoll"));
    command.args(arguments.split_whitespace());
    command
}

pub fn json_lines(command: &mut Command) -> Vec<Value> {
    success(command).lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

fn descendants(pid: u32) -> Vec<u32> {
    let children =
        std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    children
        .split_whitespace()
        .map(|child| child.parse().unwrap())
        .flat_map(|child| [vec![child], descendants(child)].concat())
        .collect()
}

#[test]
fn perf_prints_a_table_with_nothing_wrong() {
    let table = success(&mut dpucoll("perf allreduce -n 4 --nodes 2 --sizes 8,1M --iterations 3"));
    assert_says(
        &table,
        &[
            "4 ranks on 2 nodes",
            "busbw",
            "agent CPU",
            "overlap",
            " 0  recursive-doubling",
            " 0  reduce-scatter-allgather",
        ],
    );
}

#[test]
fn perf_runs_every_collective_and_gives_the_fixed_fields() {
    let fields = "collective ranks nodes bytes dtype op algorithm time_us busbw_gbps host_cpu_us agent_cpu_us exposed_us overlap_pct wrong";
    for (kind, memory) in collectives().zip(["library", "heap"].into_iter().cycle()) {
        let lines = json_lines(&mut dpucoll(&format!(
            "perf {kind} -n 3 --nodes 2 --sizes 0,96,300K --iterations 2 --json --memory {memory}"
        )));
        assert!(
            !lines.is_empty()
                && lines
                    .iter()
                    .all(|line| line["wrong"] == 0 && line["collective"] == kind.to_string())
        );
        assert!(lines[0].as_object().unwrap().keys().eq(fields.split(' ')));
    }
}

#[test]
fn perf_checks_every_type_and_operator() {
    for (dtype, op) in reductions() {
        let lines = json_lines(&mut dpucoll(&format!(
            "perf allreduce -n 3 --sizes 20K --iterations 1 --json --dtype {dtype} --op {op}"
        )));
        assert_eq!(lines[0]["wrong"], 0);
    }
}

#[test]
fn perf_shows_the_algorithm_that_the_user_forced() {
    let mut command = dpucoll("perf broadcast -n 3 --nodes 3 --sizes 8 --iterations 1 --json");
    assert_eq!(json_lines(&mut command)[0]["algorithm"], "tree");
    assert_eq!(
        json_lines(command.env("DPUCOLL_ALGORITHM", "broadcast=ring"))[0]["algorithm"],
        "ring"
    );
}

#[test]
fn mistakes_on_the_command_line_are_named() {
    for (arguments, cause) in [
        ("perf allreduce --op band", "band is not defined on f32"),
        ("perf allreduce --sizes lots", "expected a size"),
        ("perf allreduce -n 2 --nodes 3", "2 ranks cannot fill 3 nodes"),
        ("perf allreduce --algorithm magic", "no algorithm \"magic\""),
        ("run -n 2 -- /nonexistent/program", "cannot run \"/nonexistent/program\""),
        ("plan allreduce --link-rate 200G", "expected a rate"),
    ] {
        assert_says(failure(&mut dpucoll(arguments)), &[cause]);
    }
    assert_says(
        failure(dpucoll("run -n 1 -- true").env("DPUCOLL_ENGINE__THREDS", "2")),
        &["threds"],
    );
}

#[test]
fn a_signal_or_a_dead_rank_ends_the_whole_job() {
    for (signal, of_a_rank, status) in [
        (Signal::INT, false, Some(130)),
        (Signal::KILL, true, Some(137)),
        (Signal::KILL, false, None),
    ] {
        let mut job = Process::start(
            dpucoll("run -n 3 --nodes 2 --").arg(built("test-rank")).args(["repeat", "1000"]),
        );
        let ranks =
            [(); 3].map(|()| job.line().trim_start_matches("running ").parse::<i32>().unwrap());
        let family = descendants(job.pid);
        assert_eq!(family.len(), 5);
        let target = if of_a_rank { ranks[0] } else { job.pid as i32 };
        rustix::process::kill_process(rustix::process::Pid::from_raw(target).unwrap(), signal)
            .unwrap();
        assert_eq!(job.wait().code(), status);
        // Sockets are abstract and shared memory has no name, so both go with the processes.
        assert!(status.is_none() || family.iter().all(|pid| state_of(*pid).is_none()));
        eventually("every process has gone", || family.iter().all(|pid| state_of(*pid).is_none()));
    }
}

#[test]
fn a_failed_rank_ends_the_others_and_their_children() {
    let script = "if [ $DPUCOLL_RANK = 0 ]; then read word; exit 7; fi; sleep 600 & echo $!; wait";
    let mut job = Process::start(dpucoll("run -n 2 -- sh -c").arg(script));
    let orphan = job.line().parse().unwrap();
    job.tell("go");
    assert_eq!((job.wait().code(), state_of(orphan)), (Some(7), None));
    assert_says(job.rest(), &["rank 0 exited with status 7"]);
}

#[test]
fn without_a_count_the_program_keeps_the_process_id_and_its_agent_ends_with_it() {
    let mut job = Process::start(dpucoll("run -- sh -c").arg("echo $$ $DPUCOLL_AGENT; read word"));
    let line = job.line();
    let (pid, agent) = line.split_once(' ').unwrap();
    assert_eq!(pid, job.pid.to_string());
    dpucoll::Session::connect_to(agent).unwrap();
    job.tell("go");
    assert!(job.wait().success());
    eventually("the agent has gone", || dpucoll::Session::connect_to(agent).is_err());
}

#[test]
fn plan_agrees_with_the_textbook_and_says_where_offload_loses() {
    let plan =
        |arguments: &str| json_lines(&mut dpucoll(&format!("plan {arguments} --json"))).remove(0);
    let wire_us = 2.0 * 0.75 * f64::from(16 << 20) / 125.0;
    let slow_links = plan("allreduce --nodes 4 --ranks-per-node 1 --link-rate 1gbit --sizes 16M");
    assert!(
        (slow_links["time_us"].as_f64().unwrap() / wire_us - 1.0).abs() < 0.01
            && slow_links["offload_loses"] == false
    );
    assert_eq!(plan("allreduce --nodes 1 --sizes 64M --no-host-agent")["offload_loses"], true);
    for kind in collectives() {
        assert_eq!(
            plan(&format!("{kind} --nodes 4096 --ranks-per-node 2 --sizes 64M"))["ranks"],
            8192
        );
    }
}

#[test]
fn doctor_passes_a_sound_host_and_says_how_to_fix_another() {
    assert_says(success(&mut dpucoll("doctor")), &["cross-memory attach works", "read and wrote"]);
    assert_says(
        success(dpucoll("doctor").env("DPUCOLL_HOST__CROSS_MEMORY_ATTACH", "false")),
        &["note  attach", "use library buffers", "read and wrote"],
    );
    assert_says(
        failure(dpucoll("doctor").env("DPUCOLL_AGENT", "/nonexistent")),
        &["FAULT agent", "start dpucoll-agent"],
    );
}
