//! SIGHUP starts a successor, and no job notices.

use dpucoll_tests::case::{Case, Kind};
use dpucoll_tests::cluster::{Agent, Cluster, SECRET, each};
use dpucoll_tests::process::{Process, assert_says, built, eventually, state_of, success};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::process::Command;

/// An agent that this test did not start itself.
struct Successor {
    pid: u32,
    fabric: String,
}

fn signal(pid: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}

fn has_ended(pid: u32) -> bool {
    state_of(pid).is_none_or(|state| state == 'Z')
}

impl Successor {
    /// It writes to the first agent's log.
    fn next_of(agent: &Agent) -> Self {
        let mut entries = std::iter::repeat_with(|| {
            serde_json::from_str::<Value>(&agent.process.line()).unwrap()
        });
        let ready =
            entries.find(|entry| entry["fields"]["message"] == "ready").unwrap()["fields"].take();
        assert_eq!([&ready["host"], &ready["http"]], [&agent.host, &agent.http]);
        Self {
            pid: ready["pid"].as_u64().unwrap() as u32,
            fabric: ready["fabric"].as_str().unwrap().into(),
        }
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        if !has_ended(self.pid) {
            signal(self.pid, Signal::KILL);
        }
    }
}

fn start_job(cluster: &Cluster) -> Vec<Process> {
    let ranks = cluster.spawn(&[0, 1], &["steady", "1", "300000"]);
    ranks.iter().for_each(|rank| assert_says(rank.line(), &["running"]));
    ranks
}

fn end_job(mut ranks: Vec<Process>) {
    ranks[0].tell("stop");
    ranks.iter_mut().for_each(|rank| assert!(rank.wait().success(), "{}", rank.rest()));
}

#[test]
fn jobs_go_on_across_generations_and_each_old_agent_ends_with_its_last() {
    for settings in [&[][..], &[SECRET, ("TLS", "true")]] {
        let mut cluster = Cluster::new(2, settings);
        let first = start_job(&cluster);
        cluster.agents[0].process.signal(Signal::HUP);
        let second_agent = Successor::next_of(&cluster.agents[0]);
        // It spans a new agent and an old one.
        let second = start_job(&cluster);
        signal(second_agent.pid, Signal::HUP);
        let third_agent = Successor::next_of(&cluster.agents[0]);
        end_job(start_job(&cluster));
        assert!(cluster.agents[0].process.is_running() && !has_ended(second_agent.pid));
        assert!(
            third_agent.fabric != second_agent.fabric
                && third_agent.fabric != cluster.agents[0].fabric
        );

        end_job(first);
        assert!(cluster.agents[0].process.wait().success());
        let last_agent = Successor::next_of(&cluster.agents[0]);
        assert_eq!(last_agent.fabric, cluster.agents[0].fabric);
        end_job(start_job(&cluster));
        end_job(second);
        eventually("the rest end", || has_ended(second_agent.pid) && has_ended(third_agent.pid));
        assert_eq!(cluster.agents[0].get("/readyz").0, 200);
        signal(last_agent.pid, Signal::TERM);
        eventually("the socket goes with the last", || !cluster.socket(0).exists());
    }
}

#[test]
fn a_running_job_makes_new_sessions_teams_and_connections_at_its_old_agent() {
    let cluster = Cluster::new(3, &[]);
    let (before, old) = (cluster.team(&[0, 1]), &cluster.agents[0]);
    old.process.signal(Signal::HUP);
    let _successor = Successor::next_of(old);
    let after = cluster.team(&[0, 2, 1, 0]);
    assert_eq!(after[0].session.welcome().fabric_address, old.fabric);
    Case::new(Kind::Allreduce, 4, 1 << 20).run(&after);
    each(&before, |rank| rank.team.duplicate().unwrap().ready().unwrap());
}

#[test]
fn an_idle_agent_leaves_its_name_and_one_whose_successor_fails_goes_on() {
    let mut cluster = Cluster::new(0, &[]);
    let (file, program) =
        (cluster.folder.path().join("agent.toml"), cluster.public_copy("dpucoll-agent"));
    std::fs::write(&file, "").unwrap();
    cluster.agents.push(Agent::start(
        Agent::command(&program, &cluster.socket(0), 0, &[]).arg("--config").arg(&file),
    ));
    let agent = &mut cluster.agents[0];
    std::fs::write(&file, "[engine]\nthreads = 0").unwrap();
    agent.process.signal(Signal::HUP);
    assert_says(
        agent.process.line() + &agent.process.line(),
        &["engine.threads", "this agent goes on"],
    );
    drop(agent.connect());

    // As a package replaces it.
    std::fs::write(&file, "[limits]\nteams_per_session = 7").unwrap();
    success(Command::new("install").arg(built("dpucoll-agent")).arg(&program));
    agent.process.signal(Signal::HUP);
    let successor = Successor::next_of(agent);
    assert!(agent.process.wait().success() && successor.fabric == agent.fabric);
    assert_eq!(agent.connect().welcome().limits.0, 7);
}

#[test]
fn a_new_job_meets_at_a_rendezvous_whose_old_agent_still_serves() {
    let cluster = Cluster::new(2, &[]);
    let (_earlier_job, old) = (cluster.agents[0].connect(), &cluster.agents[0]);
    old.process.signal(Signal::HUP);
    let _successor = Successor::next_of(old);
    let start = |rank: usize| {
        let mut command = Command::new(built("dpucoll"));
        command.args(["perf", "allreduce", "--sizes", "8", "--iterations", "1"]);
        command
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", "2")
            .env("DPUCOLL_RENDEZVOUS", &old.fabric);
        Process::start(command.env("DPUCOLL_AGENT", &cluster.agents[rank].host))
    };
    [0, 1].map(start).iter_mut().for_each(|rank| assert!(rank.wait().success(), "{}", rank.rest()));
}

#[test]
fn a_running_job_stays_in_view_after_a_reload_and_no_counter_goes_back() {
    let cluster = Cluster::new(2, &[]);
    let (job, agent) = (start_job(&cluster), &cluster.agents[0]);
    let mut counted = agent.metric("operations_total");
    let mut has_not_gone_back = || {
        let now = agent.metric("operations_total");
        assert!(now >= std::mem::replace(&mut counted, now) && now > 0.0);
    };
    agent.process.signal(Signal::HUP);
    let _successor = Successor::next_of(agent);
    has_not_gone_back();
    let id = agent.status()["jobs"][0]["id"].take();
    assert!(agent.metric("job_bytes_total") > 0.0);
    let why = format!("why {}", id.as_str().unwrap());
    for (words, part) in [
        ("status", "2 ranks"),
        ("top --interval 0s", "test-rank"),
        ("trace", "allreduce"),
        (&why, "2 of the job's 2"),
    ] {
        assert_says(
            success(crate::command_line::dpucoll(words).arg("--agent").arg(&agent.host)),
            &[part],
        );
    }
    has_not_gone_back();
    end_job(job);
    eventually("the old agent ends", || {
        has_not_gone_back();
        has_ended(agent.process.pid)
    });
    has_not_gone_back();
}
