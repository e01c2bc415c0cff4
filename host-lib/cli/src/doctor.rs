//! `dpucoll doctor`

use anyhow::Result;
use dpucoll::internal::{Connection, HostSettings};
use dpucoll::{Collective, JoinOptions, Op, Session};
use dpucoll_common::auth::Key;
use dpucoll_common::control::{HostAddress, Reply, Request};
use dpucoll_common::rdma::Port;
use rustix::process::{Resource, getrlimit};
use std::io::Write;
use std::process::ExitCode;

/// A session's own memory takes 9 MiB of this, and every buffer in use takes its size.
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
struct Findings(Vec<(Level, &'static str, String)>);

impl Findings {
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

fn ports() -> dpucoll::Result<Vec<Port>> {
    #[cfg(feature = "verbs")]
    return dpucoll_common::rdma::survey();
    #[cfg(not(feature = "verbs"))]
    Err(dpucoll_common::rdma::not_built())
}

fn check_rdma(findings: &mut Findings, settings: &HostSettings, if_bad: Level) {
    let ports = ports();
    for port in ports.iter().flatten() {
        let gids: Vec<_> = port.gids.iter().map(ToString::to_string).collect();
        let state = format!("{port} is up, MTU {}, GIDs {}", 128 << port.mtu, gids.join(", "));
        findings.add(
            "port",
            Level::Note,
            port.is_active.then_some(state).ok_or(format!("{port} is down")),
        );
    }
    let chosen = ports.and_then(|ports| {
        settings
            .rdma
            .choose(&ports, None)
            .map(|(port, gid)| format!("the default is {port}, GID {gid}"))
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

pub fn main() -> Result<ExitCode> {
    let (settings, mut findings) = (HostSettings::load()?, Findings::default());
    let mut agents = settings.agents.clone();
    if agents.is_empty() {
        agents.extend(settings.agent()?.or(crate::launch::shared_agent(false)?));
    }
    let needs_rdma = agents.iter().any(|agent| matches!(agent.parse(), Ok(HostAddress::Remote(_))));
    check_rdma(&mut findings, &settings, if needs_rdma { Level::Fault } else { Level::Note });
    agents.iter().for_each(|agent| check_agent(&mut findings, &settings, agent));
    for (level, subject, text) in &findings.0 {
        writeln!(std::io::stdout(), "{level:<6}{subject:<10}{text}")?;
    }
    Ok(if findings.0.iter().any(|finding| finding.0 == Level::Fault) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}
