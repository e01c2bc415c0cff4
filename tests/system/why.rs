//! One view of a job across its agents: `dpucoll why` and `dpucoll trace --job`.

use crate::command_line::{dpucoll, json_lines};
use dpucoll_tests::cluster::{Agent, Cluster, NOBODY};
use dpucoll_tests::process::{
    Process, assert_says, built, eventually, failure, require_root, success,
};
use serde_json::{Value, json};
use std::os::unix::process::CommandExt;
use std::process::Command;

fn start_mesh(cluster: &Cluster, layout: &[usize]) -> Vec<Process> {
    let mut commands = cluster.commands(&built("test-rank"), layout, &["mesh"]);
    let start = |command: &mut Command| Process::start(command.env("DPUCOLL_JOB_NAME", "mesh"));
    let ranks: Vec<_> = commands.iter_mut().map(start).collect();
    ranks.iter().for_each(|rank| assert_says(rank.line(), &["running"]));
    all_make(&ranks, "world");
    ranks
}

fn all_make(ranks: &[Process], team: &str) {
    ranks.iter().for_each(|rank| rank.tell(team));
    ranks.iter().for_each(|rank| assert_says(rank.line(), &["done"]));
}

fn why(agent: &Agent) -> Value {
    json_lines(dpucoll("why mesh --json --agent").arg(&agent.host)).remove(0)
}

fn await_verdict(agent: &Agent, verdict: &str) -> Value {
    let mut said = Value::Null;
    eventually(verdict, || {
        said = why(agent);
        said["verdict"] == verdict
    });
    said
}

#[test]
fn every_agent_follows_the_waits_across_teams_and_nodes_to_the_same_rank() {
    for layout in [[0, 0, 1, 1], [0, 1, 2, 3], [0, 0, 0, 0]] {
        let cluster = Cluster::new(layout[3] + 1, &[]);
        let ranks = start_mesh(&cluster, &layout);
        for team in ["row", "column"].repeat(10) {
            all_make(&ranks, team);
        }
        assert_eq!(why(&cluster.agents[0])["verdict"], "running");
        // Rank 1 waits for 3, which waits for 2. So does rank 0.
        [(1, "column"), (3, "row"), (0, "column")]
            .iter()
            .for_each(|(rank, team)| ranks[*rank].tell(team));
        eventually("all three wait", || {
            let said = why(&cluster.agents[0]);
            let is_old = |wait: &&Value| wait["seconds"].as_f64() > Some(1.0);
            said["waits"].as_array().unwrap().iter().filter(is_old).count() >= 3
        });
        for agent in &cluster.agents {
            let said = await_verdict(agent, "stuck");
            assert!(said["root"]["rank"] == 2 && said["others"] == json!([]), "{said}");
            let process = format!("process {}", ranks[2].pid);
            assert_says(
                &said["sentence"],
                &["waits for rank 2", &process, "last finished allreduce"],
            );
        }
        let blamed = cluster.agents[layout[2]].get("/metrics").1;
        let mut blamed =
            blamed.lines().filter(|line| line.starts_with("dpucoll_job_holding_up_seconds{"));
        assert_says(blamed.next().unwrap(), &["rank=\"2\""]);
    }
}

#[test]
fn ranks_that_wait_for_each_other_in_different_teams_are_a_cycle() {
    let cluster = Cluster::new(2, &[]);
    let ranks = start_mesh(&cluster, &[0, 1, 1, 0]);
    ranks.iter().zip(["row", "column", "column", "row"]).for_each(|(rank, team)| rank.tell(team));
    let steps = [
        "rank 0 waits for rank 1 in allreduce on team \"row\"",
        "rank 1 waits for rank 3 in allreduce on team \"column\"",
        "rank 3 waits for rank 2",
        "rank 2 waits for rank 0",
    ];
    assert_says(await_verdict(&cluster.agents[1], "cycle")["sentence"].as_str().unwrap(), &steps);
}

#[test]
fn an_agent_that_does_not_answer_is_named() {
    let cluster = Cluster::new(3, &[]);
    let _ranks = start_mesh(&cluster, &[0, 1, 2, 2]);
    cluster.agents[1].process.stop();
    let shown = success(dpucoll("why mesh --agent").arg(&cluster.agents[2].host));
    assert_says(
        shown,
        &["2 of the job's 3 agents", &format!("{} did not", cluster.agents[1].fabric)],
    );
    assert_says(failure(dpucoll("why other --agent").arg(&cluster.agents[2].host)), &["other"]);
}

#[test]
#[ignore = "it needs root; tests/run --all runs it"]
fn another_user_learns_nothing_of_the_job() {
    require_root();
    let cluster = Cluster::new(2, &[]);
    let (_ranks, program) = (start_mesh(&cluster, &[0, 0, 1, 1]), cluster.public_copy("dpucoll"));
    for words in [&["why", "mesh"][..], &["trace", "--job", "mesh"]] {
        let mut command = Command::new(&program);
        command.args(words).env("DPUCOLL_AGENT", &cluster.agents[0].host).current_dir("/");
        success(&mut command);
        assert_says(failure(command.uid(NOBODY).gid(NOBODY)), &["no job"]);
    }
}

#[test]
#[ignore = "it needs root; tests/run --all runs it"]
fn one_trace_has_all_nodes_on_one_clock() {
    require_root();
    let mut cluster = Cluster::new(1, &[]);
    let own = Agent::command(&built("dpucoll-agent"), &cluster.socket(1), 1, &[]);
    let mut a_day_ahead = Command::new("unshare");
    a_day_ahead.args(["--time", "--monotonic", "86400"]).arg(own.get_program());
    a_day_ahead.envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))));
    cluster.agents.push(Agent::start(&mut a_day_ahead));
    let ranks = start_mesh(&cluster, &[0, 0, 1, 1]);
    all_make(&ranks, "column");
    let trace =
        json_lines(dpucoll("trace --job mesh --agent").arg(&cluster.agents[0].host)).remove(0);
    let events = trace["traceEvents"].as_array().unwrap();
    let columns = events.iter().filter(|event| event["args"]["name"] == "team column");
    let columns: Vec<_> = columns.map(|event| &event["pid"]).collect();
    let ends = events.iter().filter(|event| event["ph"] == "e" && columns.contains(&&event["pid"]));
    let ends: Vec<_> = ends.map(|event| event["ts"].as_i64().unwrap()).collect();
    assert_eq!((columns.len(), ends.len()), (2, 4));
    assert!(ends.iter().all(|end| end.abs_diff(ends[0]) < 10_000_000), "{ends:?}");
}
