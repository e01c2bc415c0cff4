//! What one host can find out alone: its RDMA, its limits and its agents.

use anyhow::Result;
use dpucoll::internal::{Connection, HostSettings};
use dpucoll::{Collective, JoinOptions, Op, Session};
use dpucoll_common::auth::Key;
use dpucoll_common::control::{HostAddress, Reply, Request};
use dpucoll_common::launcher::Placement;
use dpucoll_common::rdma::{self, Candidate, Route};
use rustix::process::{Resource, getrlimit};
use std::fmt;

/// Every buffer in use takes its size.
const USEFUL_MEMLOCK_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Level {
    Ok,
    /// It costs speed, or would matter in another set-up.
    Note,
    #[strum(to_string = "FAULT")]
    Fault,
}

#[derive(Default)]
pub struct Findings(Vec<(Level, &'static str, String)>);

impl Findings {
    pub fn has_fault(&self) -> bool {
        self.0.iter().any(|finding| finding.0 == Level::Fault)
    }

    fn add(
        &mut self,
        subject: &'static str,
        if_bad: Level,
        outcome: Result<String, impl ToString>,
    ) {
        self.0.push(match outcome {
            Ok(text) => (Level::Ok, subject, text),
            Err(cause) => (if_bad, subject, cause.to_string()),
        });
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .try_for_each(|(level, subject, text)| writeln!(f, "{level:<6}{subject:<10}{text}"))
    }
}

/// Returns the port's MTU.
#[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
fn try_opening(settings: &rdma::Settings, candidate: Candidate<'_>) -> dpucoll::Result<u32> {
    #[cfg(feature = "verbs")]
    return Ok(128 << rdma::Devices::default().open(settings, candidate)?.mtu);
    #[cfg(not(feature = "verbs"))]
    Err(rdma::not_built())
}

fn check_rdma(findings: &mut Findings, settings: &HostSettings, if_bad: Level) {
    let (ports, settings) = (rdma::survey(), &settings.rdma);
    for port in &ports {
        let gids: Vec<_> = port.gids.iter().map(ToString::to_string).collect();
        let state = match port.gids.first() {
            _ if !port.is_active => Err(format!("{port} is down")),
            None => Err(format!("{port} has no GID")),
            Some(gid) => try_opening(settings, (port, *gid))
                .map(|mtu| {
                    format!("{port} is up, {}, MTU {mtu}, GIDs {}", port.rate, gids.join(", "))
                })
                .map_err(|cause| format!("{port} is skipped: {cause}")),
        };
        findings.add("port", Level::Note, state);
    }
    let chosen = settings.candidates(&ports, Route::default()).and_then(|all| {
        let opened = all.into_iter().map(|(port, gid)| {
            try_opening(settings, (port, gid)).map(|_| format!("the default is {port}, GID {gid}"))
        });
        opened.reduce(|first, next| first.clone().or(next).or(first)).unwrap_or(Ok(String::new()))
    });
    findings.add("RDMA", if_bad, chosen);
    let memlock = match getrlimit(Resource::Memlock).current {
        Some(limit) if limit < USEFUL_MEMLOCK_BYTES && !rustix::process::geteuid().is_root() => {
            Err(format!(
                "{} KiB is too little for RDMA; use `ulimit -l unlimited`, or memlock in /etc/security/limits.conf",
                limit >> 10
            ))
        }
        _ => Ok("enough for RDMA".into()),
    };
    findings.add("memlock", if_bad, memlock);
}

fn check_attach(connection: &Connection) -> Result<String> {
    let probe = Key::random()?;
    let reply = connection
        .ask(
            &Request::OpenLocal {
                probe_address: (&raw const probe).expose_provenance() as u64,
                probe,
            },
            &[],
        )?
        .0;
    anyhow::ensure!(
        matches!(reply, Reply::OpenedLocal { can_attach: true, .. }),
        "ordinary memory goes through /proc/self/mem, at half the speed; use library buffers, or run \
         the agent as this user with kernel.yama.ptrace_scope=0 and process_vm_readv allowed"
    );
    Ok("cross-memory attach works".into())
}

fn try_operation(agent: &str) -> Result<String> {
    let session = Session::connect_to(agent)?;
    let team = session.join(&session.new_team_id()?, JoinOptions::new(0, 1).name("doctor"))?;
    let (input, mut output) = (vec![7u32; 4096], vec![0; 4096]);
    team.run(
        Collective::allreduce(Op::Sum).timeout(std::time::Duration::from_secs(20)),
        (&input, &mut output),
    )?;
    anyhow::ensure!(input == output, "the agent gave a wrong result");
    Ok("the agent read and wrote ordinary memory".into())
}

fn check_agent(findings: &mut Findings, settings: &HostSettings, agent: &str) {
    let connection = match Connection::open(agent, settings) {
        Ok(connection) => connection,
        Err(error) => return findings.add("agent", Level::Fault, Err(error)),
    };
    let (theirs, ours) = (&connection.welcome.release, env!("CARGO_PKG_VERSION"));
    let version = format!("{agent} is version {}", theirs.escape_debug());
    findings.add(
        "agent",
        Level::Note,
        if theirs == ours {
            Ok(version)
        } else {
            Err(format!(
                "{version} and this host {ours}; they work together, but upgrade the older"
            ))
        },
    );
    if !connection.is_remote {
        findings.add("attach", Level::Note, check_attach(&connection));
    }
    findings.add("operation", Level::Fault, try_operation(agent));
}

pub fn examine() -> Result<Findings> {
    let (settings, mut findings) = (HostSettings::load()?, Findings::default());
    let mut agents = settings.agents.clone();
    if agents.is_empty() {
        agents.extend(
            settings.agent()?.or(crate::launch::shared_agent(Placement::from_environment()?)?),
        );
    }
    let needs_rdma = agents.iter().any(|agent| matches!(agent.parse(), Ok(HostAddress::Remote(_))));
    check_rdma(&mut findings, &settings, if needs_rdma { Level::Fault } else { Level::Note });
    agents.iter().for_each(|agent| check_agent(&mut findings, &settings, agent));
    let layer =
        crate::launch::preload::layer().map(|file| format!("the layer is {}", file.display()));
    findings.add("MPI", Level::Note, layer);
    Ok(findings)
}
