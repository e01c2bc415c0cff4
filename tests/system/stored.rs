//! Files that earlier releases have stored. The samples never change. `test_mpi_choice.py` reads the table's.

use crate::command_line::{dpucoll, json_lines};
use dpucoll_tests::case::{Case, Kind};
use dpucoll_tests::cluster::Cluster;
use dpucoll_tests::process::{assert_says, built, source, success};
use serde_json::Value;
use std::process::Command;

#[test]
fn an_agents_settings_of_version_1_keep_their_values() {
    let mut agent = Command::new(built("dpucoll-agent"));
    let shown = success(
        agent.args(["--check-config", "--config"]).arg(source("tests/stored/agent-1.toml")),
    );
    let values = "dpu1.example switch.example mlx5_2 9461 9s 131072 16777216 40µs 1001 501 1002 1003 201 34359738368 660s 21s";
    assert_says(shown, &values.split(' ').collect::<Vec<_>>());
}

#[test]
fn a_hosts_settings_of_version_1_are_read() {
    let cluster = Cluster::new(1, &[]);
    let mut status = dpucoll("status --agent");
    status
        .arg(&cluster.agents[0].host)
        .env("DPUCOLL_HOST_CONFIG", source("tests/stored/host-1.toml"));
    assert_says(success(&mut status), &["0 teams"]);
}

#[test]
fn a_trace_has_every_field_of_version_1() {
    fn covers(new: &Value, old: &Value) -> bool {
        match old.as_object() {
            Some(fields) => {
                fields.iter().all(|(name, old)| new.get(name).is_some_and(|new| covers(new, old)))
            }
            None => std::mem::discriminant(new) == std::mem::discriminant(old),
        }
    }
    let cluster = Cluster::new(1, &[]);
    let ranks = cluster.team(&[0]);
    Case::new(Kind::Allreduce, 1, 1).run(&ranks);
    let new = json_lines(dpucoll("trace --agent").arg(&cluster.agents[0].host)).remove(0);
    let old: Value =
        serde_json::from_slice(&std::fs::read(source("tests/stored/trace-1.json")).unwrap())
            .unwrap();
    for (index, event) in old["traceEvents"].as_array().unwrap().iter().enumerate() {
        let own = &new["traceEvents"][index];
        assert!(own["ph"] == event["ph"] && covers(own, event), "{own}");
    }
}
