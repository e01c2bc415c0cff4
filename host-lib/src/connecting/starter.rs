//! `dpucoll run` cannot know whether its program is a launcher that joins other machines, so the agent that it starts
//! listens only on loopback. A rank that finds its job to span machines has it start one that they can reach.

use crate::connecting::connection::Connection;
use crate::connecting::settings::HostSettings;
use dpucoll_common::control::Request;
use dpucoll_common::launcher::{Placement, variable};
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::process::{Command, Stdio};

/// The variable that holds that first agent's address, a space, and the `dpucoll` command's file.
pub const STARTER: &str = "DPUCOLL_STARTER";

/// As far as the launcher's variables show.
pub fn spans_machines() -> bool {
    let is_own =
        |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    variable("MASTER_ADDR").is_some_and(|host| !is_own(&host))
        && matches!(Placement::from_environment(), Ok(Some(placement)) if !placement.is_one_machine)
}

/// The agent to use in place of `agent`, which stays for as long as this process. If it cannot start, the command has
/// said why, and the first one may still do.
pub fn public_agent(agent: &str, settings: &HostSettings) -> Option<String> {
    let starter = variable(STARTER)?;
    let (_, program) = starter.split_once(' ').filter(|(first, _)| *first == agent)?;
    let mut command = Command::new(program);
    command.arg("lend-agent").env_remove("DPUCOLL_AGENT").env_remove("LD_PRELOAD");
    let mut lender = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()?;
    let address =
        lender.stdout.take().and_then(|printed| BufReader::new(printed).lines().next()?.ok());
    let keep = |address: &String| Connection::open(address, settings)?.ask(&Request::Keep, &[]);
    let kept = address.filter(|address| keep(address).is_ok());
    // A child that another thread has forked may hold its input open.
    let _ = lender.kill();
    let _ = lender.wait();
    kept
}
