//! What an operator sees of an agent, and does to it.

use crate::command_line::{dpucoll, json_lines};
use dpucoll::{Collective, ErrorKind, JoinOptions, Op};
use dpucoll_tests::case::{Case, Kind};
use dpucoll_tests::cluster::{Agent, Cluster, team_of};
use dpucoll_tests::process::{assert_says, built, eventually, failure, source, success};
use rustix::process::Signal;
use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

#[test]
fn status_trace_and_metrics_show_who_is_waited_for_and_keep_names_as_text() {
    const NAME: &str = "a \"team\"\n\x1b[2J";
    let cluster = Cluster::new(1, &[]);
    let agent = &cluster.agents[0];
    let ranks = team_of(vec![agent.connect(), agent.connect()], |options| options.name(NAME));
    let early = ranks[0].team.post(Collective::allreduce(Op::Sum), vec![0u8; 2048]).unwrap();
    eventually("it is in flight", || agent.metric("operations_in_flight") == 1.0);
    let status = success(dpucoll("status --agent").arg(&agent.host));
    assert_says(&status, &["allreduce 0 of 2 KiB", "waiting for rank 1", &format!("{NAME:?}")]);
    assert!(!status.contains('\x1b') && agent.status()["teams"][0]["name"] == NAME);

    std::thread::sleep(Duration::from_millis(200));
    ranks[1].team.run(Collective::allreduce(Op::Sum), &mut [0u8; 2048]).unwrap();
    early.wait().unwrap();
    assert!(agent.metric("straggler_wait_seconds_sum") >= 0.2);
    let trace = json_lines(dpucoll("trace --agent").arg(&agent.host)).remove(0);
    let time = |phase: &str, name: &str| {
        trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .find(|event| event["ph"] == phase && event["name"] == name)
            .unwrap()["ts"]
            .as_u64()
            .unwrap()
    };
    assert!(
        time("b", "rank 0") + 200_000 <= time("b", "rank 1")
            && time("b", "rank 1") <= time("e", "rank 0")
    );
}

#[test]
fn sigterm_finishes_what_is_in_flight_and_admits_nothing_new() {
    let mut cluster = Cluster::new(2, &[]);
    let ranks = cluster.team(&[0, 1]);
    let early = ranks[0].team.post(Collective::allreduce(Op::Sum), vec![1; 500_000]).unwrap();
    let agent = &mut cluster.agents[0];
    eventually("it is in flight", || agent.metric("operations_in_flight") == 1.0);
    agent.process.signal(Signal::TERM);
    eventually("it drains", || agent.get("/readyz").0 == 503);
    let late = ranks[0]
        .session
        .join(&ranks[0].session.new_team_id().unwrap(), JoinOptions::new(0, 1))
        .unwrap();
    assert_says(late.ready().unwrap_err(), &["shutting down"]);

    let mut other = vec![2; 500_000];
    ranks[1].team.run(Collective::allreduce(Op::Sum), &mut other).unwrap();
    assert!(
        early.wait().unwrap() == other
            && other[0] == 3
            && agent.process.wait().success()
            && !cluster.socket(0).exists()
    );
    assert_eq!(
        ranks[0].team.run(Collective::barrier(), ()).unwrap_err().kind(),
        ErrorKind::AgentUnavailable
    );
}

#[test]
fn an_agent_that_stops_in_mid_operation_hands_back_no_buffer_that_it_still_writes() {
    for _ in 0..40 {
        let mut cluster = Cluster::new(
            1,
            &[
                ("LIMITS__DRAIN_TIMEOUT", "0s"),
                ("ENGINE__THREADS", "8"),
                ("ENGINE__CHUNK_SIZE", "4M"),
            ],
        );
        let ranks = cluster.team(&[0, 0]);
        let buffers = || ranks.iter().map(|rank| (rank, vec![0u8; 16 << 20]));
        let requests: Vec<_> = buffers()
            .chain(buffers())
            .map(|(rank, buffer)| rank.team.post(Collective::allreduce(Op::Sum), buffer).unwrap())
            .collect();
        cluster.agents[0].process.signal(Signal::TERM);
        let mut buffers: Vec<_> = requests
            .into_iter()
            .map(|request| request.wait().unwrap_or_else(|failure| failure.into_parts().1))
            .collect();
        let marks = |buffer: &Vec<u8>| (0..buffer.len()).step_by(64 << 10);
        buffers.iter_mut().for_each(|buffer| marks(buffer).for_each(|place| buffer[place] = 7));
        assert!(cluster.agents[0].process.wait().success());
        assert!(buffers.iter().all(|buffer| marks(buffer).all(|place| buffer[place] == 7)));
    }
}

#[test]
fn an_agent_restarts_at_the_addresses_where_it_crashed_and_never_displaces_one_that_runs() {
    let mut cluster = Cluster::new(2, &[]);
    let (_old, fabric) = (cluster.team(&[0, 1]), cluster.agents[1].fabric.clone());
    let mut again = Agent::command(
        &built("dpucoll-agent"),
        &cluster.socket(1),
        1,
        &[("FABRIC__LISTEN", &fabric)],
    );
    assert_says(failure(&mut again), &["another agent listens there"]);
    cluster.agents.pop();
    cluster.agents.push(Agent::start(&mut again));
    Case::new(Kind::Allreduce, 2, 100_000).run(&cluster.team(&[0, 1]));
}

fn check_config(text: &[u8]) -> (bool, String) {
    let file = tempfile::Builder::new().prefix("agent").suffix(".toml").tempfile().unwrap();
    std::fs::write(&file, text).unwrap();
    dpucoll_tests::process::outcome(
        Command::new(built("dpucoll-agent")).args(["--check-config", "--config"]).arg(file.path()),
    )
}

#[test]
fn a_wrong_setting_is_refused_with_the_file_the_key_and_what_was_expected() {
    for (text, words) in [
        ("[engine]\nthreds = 2", ["threds", "threads"]),
        ("[engine]\nthreads = 0", ["engine.threads", "1 to 64"]),
        ("[engine]\nthreads = \"many\"", ["engine.threads", "whole number"]),
        ("[engine]\nthreads = 2.5", ["engine.threads", "whole number"]),
        ("[engine]\nchunk_size = \"big\"", ["engine.chunk_size", "256KiB"]),
        ("[fabric]\ntimeout = 5", ["fabric.timeout", "with a unit"]),
        ("[fabric]\ntransport = \"rdma\"", ["fabric.transport", "verbs"]),
        ("role = \"switch\"", ["role", "aggregator"]),
        ("[host]\nlisten = \"10.0.0.1:7461\"", ["host.listen", "host.secret"]),
    ] {
        let (is_accepted, printed) = check_config(text.as_bytes());
        assert!(!is_accepted, "{text}");
        assert_says(printed, &[".toml", words[0], words[1]]);
    }
    let (_, printed) = check_config(b"[fabric]\nsecret = \"a-secret-that-lacks-its-quote");
    assert!(printed.contains("line 2") && !printed.contains("lacks"), "{printed}");
    let plain = check_config(b"[engine]\nchunk_size = 65536\nspin = \"1ms\"");
    assert_eq!(
        plain,
        check_config(
            "\u{feff}[engine]\r\nchunk_size = \"64 kB\"\r\nspin = \"1000 us\"\r\n".as_bytes()
        )
    );
}

#[test]
fn settings_are_taken_as_people_type_them_and_likely_mistakes_are_named() {
    let clean = check_config(
        b"[host]\nsocket_mode = \"0660\"\n[fabric]\ntimeout = \"8s\"\n[http]\nlisten = \"off\"",
    );
    for mode in ["0o660", "\"0o660\"", "660"] {
        let typed = format!(
            "[host]\nsocket_mode = {mode}\n[fabric]\ntimeout = \"8S\"\n[http]\nlisten = \"OFF\""
        );
        assert_eq!(check_config(typed.as_bytes()), clean);
    }
    for (text, words) in [
        ("secret = \"at least 16 other characters\"", "fabric.secret is a placeholder"),
        ("advertise = \"0.0.0.0\"", "fabric.advertise is 0.0.0.0"),
        ("advertise = \"[::]:7460\"", "fabric.advertise is ::"),
    ] {
        let (is_accepted, printed) = check_config(format!("[fabric]\n{text}").as_bytes());
        assert!(is_accepted && printed.contains(words), "{printed}");
    }
    for mut command in
        [dpucoll("agent --check-config"), dpucoll("run -n 2 -- true"), dpucoll("plan barrier")]
    {
        command
            .env("DPUCOLL_FABRIC_SECRET", "not-to-be-shown")
            .env("DPUCOLL_HAEP", "off")
            .env("DPUCOLL_WIRE", "exact");
        let printed = dpucoll_tests::process::outcome(&mut command).1;
        assert_says(
            &printed,
            &["nothing reads DPUCOLL_FABRIC_SECRET", "DPUCOLL_FABRIC__SECRET", "DPUCOLL_HAEP"],
        );
        assert!(
            printed.matches("nothing reads").count() == 2 && !printed.contains("not-to-be-shown"),
            "{printed}"
        );
    }
}

#[test]
fn no_command_panics_on_a_closed_pipe() {
    let cluster = Cluster::new(1, &[]);
    let lines = [
        "agent --check-config",
        "--help",
        "completions bash",
        "doctor",
        "plan allreduce",
        "status",
        "trace",
    ];
    for line in lines.into_iter().chain([
        "top --interval 0s",
        "perf barrier -n 1",
        "run -n 1 -- false",
        "status --agent /none",
    ]) {
        let closed = || std::io::pipe().unwrap().1;
        let status = dpucoll(line)
            .env("DPUCOLL_AGENT", &cluster.agents[0].host)
            .stdout(closed())
            .stderr(closed())
            .status();
        assert!(matches!(status.unwrap().code(), Some(0 | 1)), "{line}");
    }
}

/// The first column of a page's tables.
fn documented(page: &str) -> BTreeSet<String> {
    let text = std::fs::read_to_string(source(page)).unwrap();
    let table = text.split("\n## Hosts").next().unwrap();
    table
        .lines()
        .filter_map(|line| Some(line.strip_prefix("| `")?.split('`').next()?.into()))
        .collect()
}

#[test]
fn the_reference_page_and_the_sample_list_every_setting_with_its_default() {
    let (_, defaults) = check_config(b"");
    let (mut keys, mut section) = (BTreeSet::new(), String::new());
    for line in defaults.lines() {
        match line.trim().split_once(": ") {
            Some((name, value)) if value.ends_with('{') => section = format!("{name}."),
            Some((name, _)) => drop(keys.insert(format!("{section}{name}"))),
            None => {}
        }
    }
    assert_eq!(documented("docs/settings.md"), keys);

    let page = std::fs::read_to_string(source("docs/settings.md")).unwrap();
    let rows = page
        .split("\n## Hosts")
        .next()
        .unwrap()
        .lines()
        .map(|line| line.split('|').map(str::trim).collect::<Vec<_>>());
    let stated = rows
        .filter(|row| row.len() > 2 && row[2].starts_with('`'))
        .map(|row| format!("{} = {}\n", row[1], row[2]).replace('`', ""));
    assert_eq!(check_config(stated.collect::<String>().as_bytes()), (true, defaults.clone()));

    let sample = std::fs::read_to_string(source("deploy/agent.toml")).unwrap();
    assert_eq!(check_config(sample.as_bytes()), (true, defaults));
    keys.iter().for_each(|key| {
        assert_says(&sample, &[&format!("#{} = ", key.rsplit('.').next().unwrap())])
    });
}

#[test]
fn the_reference_page_lists_every_metric() {
    let cluster = Cluster::new(1, &[]);
    let ranks = cluster.team(&[0, 0]);
    Case::new(Kind::Allreduce, 2, 1).run(&ranks);
    // One series exists only while a rank is waited for.
    let unmatched = Case::new(Kind::Allreduce, 2, 1 << 16).prepare(&ranks[0].session, 0);
    let request = unmatched.post(&ranks[0]);
    let mut page = String::new();
    eventually("rank 1 holds the job up", || {
        page = cluster.agents[0].get("/metrics").1;
        page.contains("holding_up")
    });
    ranks[0].team.abort().unwrap();
    request.wait().unwrap_err();
    let served = page
        .lines()
        .filter_map(|line| Some(line.strip_prefix("# TYPE ")?.split(' ').next()?.into()));
    assert_eq!(documented("docs/metrics.md"), served.collect());
}
