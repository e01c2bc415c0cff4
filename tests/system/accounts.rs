//! Accounts by job, who may see them, and users' shares of the fabric.

use crate::command_line::{dpucoll, json_lines};
use dpucoll::{Collective, Op};
use dpucoll_tests::cluster::{Cluster, NOBODY, each};
use dpucoll_tests::process::{Process, assert_says, built, eventually, require_root, success};
use serde_json::Value;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

const NAME: &str = "a \"job\"\n\x1b[2J{x}\\";

fn start_job(cluster: &Cluster, layout: &[usize], name: &str) -> Vec<Process> {
    let mut commands = cluster.commands(&built("test-rank"), layout, &["steady", "1000"]);
    let start = |command: &mut Command| Process::start(command.env("DPUCOLL_JOB_NAME", name));
    let ranks: Vec<_> = commands.iter_mut().map(start).collect();
    ranks.iter().for_each(|rank| assert_says(rank.line(), &["running"]));
    ranks
}

#[test]
fn a_job_is_shown_while_it_runs_and_logged_once_when_it_ends() {
    let cluster = Cluster::new(1, &[]);
    let (agent, mut ranks) = (&cluster.agents[0], start_job(&cluster, &[0, 0], NAME));
    let shown = success(dpucoll("top --interval 200ms --agent").arg(&agent.host));
    assert_says(&shown, &["MB/s", "exposed", &format!("{NAME:?}")]);
    assert!(!shown.contains('\x1b') && shown.lines().count() == 3, "{shown}");
    let job = json_lines(dpucoll("top --json --interval 0s --agent").arg(&agent.host))[0]["jobs"]
        [0]
    .take();
    assert!(
        job["name"] == NAME
            && job["processes"] == 2
            && job["user"] == rustix::process::geteuid().as_raw()
    );
    assert!(agent.metric("job_cpu_seconds_total") > 0.0);
    assert_says(agent.get("/metrics").1, &[r#"name="a \"job\"\n"#]);

    ranks[0].tell("stop");
    let count =
        serde_json::from_str::<Value>(&ranks[0].line()).unwrap()["count"].as_u64().unwrap() + 2;
    assert!(ranks.iter_mut().all(|rank| rank.wait().success()));
    let record = serde_json::from_str::<Value>(&agent.process.line()).unwrap()["fields"].take();
    assert!(
        record["message"] == "job ended" && record["name"] == NAME && record["id"] == job["id"],
        "{record}"
    );
    assert_eq!(
        [&record["operations"], &record["bytes"], &record["failed"]],
        [count, 8000 * count, 0]
    );
    assert!(!agent.get("/metrics").1.contains("dpucoll_job_"));
}

#[test]
fn time_counts_as_hidden_or_exposed_and_the_late_rank_is_named_on_another_node() {
    const LATE: Duration = Duration::from_millis(400);
    let cluster = Cluster::new(4, &[]);
    let ranks = cluster.team(&[0, 1, 2, 3]);
    let post = |rank: usize| {
        ranks[rank].team.post(Collective::allreduce(Op::Sum), vec![1u8; 100]).unwrap()
    };
    let [waiting, computing, other] = [0, 2, 3].map(post);
    std::thread::scope(|scope| {
        scope.spawn(|| waiting.wait().unwrap());
        eventually("all have posted", || {
            [0, 2, 3].iter().all(|node| cluster.agents[*node].metric("operations_in_flight") == 1.0)
        });
        std::thread::sleep(LATE);
        post(1).wait().unwrap();
    });
    [computing, other].into_iter().for_each(|request| drop(request.wait().unwrap()));
    // A wait is reported with the next request.
    ranks.iter().for_each(|rank| drop(rank.team.last_algorithm()));
    let [waited, computed] = [0, 2].map(|node| cluster.agents[node].status()["jobs"][0].take());
    let seconds =
        |job: &Value| ["exposed_seconds", "hidden_seconds"].map(|name| job[name].as_f64().unwrap());
    let ([exposed, little], [none, hidden]) = (seconds(&waited), seconds(&computed));
    assert!(exposed > little && hidden > none.max(LATE.as_secs_f64()), "{waited} {computed}");
    assert_eq!([&waited["slowest_rank"][0], &computed["slowest_rank"][0]], [1, 1]);
}

#[test]
fn only_the_busiest_jobs_get_series() {
    let cluster = Cluster::new(1, &[]);
    let waiting = |_| {
        Process::start(&mut cluster.commands(&built("test-rank"), &[0, 0], &["repeat", "1"])[0])
    };
    let _jobs: Vec<_> = (0..70).map(waiting).collect();
    eventually("all are known", || {
        cluster.agents[0].status()["jobs"].as_array().unwrap().len() == 70
    });
    assert_eq!(cluster.agents[0].get("/metrics").1.matches("dpucoll_job_bytes_total{").count(), 64);
}

#[test]
#[ignore = "it needs root; tests/run --all runs it"]
fn another_user_sees_no_name_or_address_unless_the_operator_allows_it() {
    require_root();
    for is_allowed in [false, true] {
        let cluster = Cluster::new(1, &[("SHOW_ALL_JOBS", &is_allowed.to_string())]);
        let (agent, ranks) = (&cluster.agents[0], start_job(&cluster, &[0, 0], "a-private-name"));
        let (program, port) =
            (cluster.public_copy("dpucoll"), agent.http.rsplit(':').next().unwrap());
        let get = |path| {
            format!(
                "exec 3<>/dev/tcp/127.0.0.1/{port}; printf 'GET {path} HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
            )
        };
        for line in [
            "$0 status".into(),
            "$0 top --interval 0s".into(),
            "$0 trace".into(),
            get("/metrics"),
            get("/v1/status"),
        ] {
            let mut shell = Command::new("bash");
            shell
                .args(["-c", &line])
                .arg(&program)
                .env("DPUCOLL_AGENT", &agent.host)
                .current_dir("/");
            assert_says(success(&mut shell), &["a-private-name"]);
            let shown = success(shell.uid(NOBODY).gid(NOBODY));
            assert_eq!(shown.contains("a-private-name"), is_allowed, "{shown}");
            assert!(is_allowed || !shown.contains(&format!("process {}", ranks[0].pid)), "{shown}");
        }
    }
}

#[test]
fn a_users_jobs_together_take_no_more_than_its_share_of_the_fabric() {
    const BYTES: usize = 4 << 20;
    for shards in ["0", "2"] {
        let cluster = Cluster::new(
            2,
            &[("LIMITS__FABRIC_RATE_PER_USER", "20MB/s"), ("ENGINE__SHARDS", shards)],
        );
        let ranks: Vec<_> = [(); 2].iter().flat_map(|()| cluster.team(&[0, 1])).collect();
        let since = Instant::now();
        each(&ranks, |rank| {
            let request = rank.team.post(Collective::allreduce(Op::Sum), vec![1u8; BYTES]).unwrap();
            assert!(request.wait().unwrap() == vec![2; BYTES]);
        });
        // Each stripe's last chunk goes before it has been paid for.
        assert!(since.elapsed().as_secs_f64() > 0.8 * (2 * BYTES) as f64 / 20e6);
    }
}
