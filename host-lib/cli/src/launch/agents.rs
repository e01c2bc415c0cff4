//! A job's own agent. It listens on an abstract socket, so even SIGKILL leaves no file, and it exits
//! by itself once the processes that keep it have ended.

use anyhow::{Context, Result, bail};
use dpucoll::internal::{Connection, HostSettings};
use dpucoll_common::auth::Key;
use dpucoll_common::control::Request;
use dpucoll_common::launcher::variable;
use rustix::thread::CpuSet;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

const START_WITHIN: Duration = Duration::from_secs(60);
const RETRY_EVERY: Duration = Duration::from_millis(2);
const THREADS: &str = "DPUCOLL_ENGINE__THREADS";
const MOST_THREADS: u32 = 64;

pub struct JobAgent {
    address: String,
}

impl JobAgent {
    pub fn named(job: Key) -> Self {
        let name = u128::from_le_bytes(
            job.derive("agent", &rustix::process::geteuid().as_raw().to_le_bytes()).0,
        );
        Self { address: format!("@dpucoll-{name:032x}") }
    }

    fn command(&self, is_public: bool) -> Result<Command> {
        let mut command =
            Command::new(std::env::current_exe().context("cannot find this program's file")?);
        command
            .args(["agent", "--keeper", &std::process::id().to_string()])
            .env("DPUCOLL_HOST__LISTEN", &self.address);
        let listen = if is_public { "0.0.0.0:0" } else { "127.0.0.1:0" };
        let defaults = [
            ("DPUCOLL_FABRIC__LISTEN", listen),
            ("DPUCOLL_HTTP__LISTEN", "off"),
            ("DPUCOLL_LOG__LEVEL", "error"),
        ];
        command.envs(defaults.into_iter().filter(|(name, _)| variable(name).is_none()));
        // In a group of its own, Ctrl-C does not reach it before its ranks.
        command
            .env_remove("LD_PRELOAD")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .process_group(0);
        super::family::unblock_signals(&mut command);
        Ok(command)
    }

    fn keep(&self) -> dpucoll::Result<()> {
        Connection::open(&self.address, &HostSettings::default())?
            .ask(&Request::Keep, &[])
            .map(|_| ())
    }

    /// Starts the agent as a child, and returns its address once it answers.
    pub fn start(
        self,
        settings: &[(&str, String)],
        adopt: &mut dyn FnMut(&Child),
    ) -> Result<String> {
        let mut agent = self
            .command(false)?
            .envs(settings.iter().cloned())
            .spawn()
            .context("cannot start an agent")?;
        adopt(&agent);
        self.await_answer(|| Ok(agent.try_wait()?.is_some()))
    }

    /// Starts the agent unless another rank has.
    pub fn join_or_start(self, is_public: bool, cores: Option<CpuSet>) -> Result<String> {
        let (started, turn) = (
            Instant::now(),
            SocketAddr::from_abstract_name(format!("{}-starting", &self.address[1..]))?,
        );
        // Binding this name is a lock that a crash cannot leave held.
        let _turn = loop {
            match UnixListener::bind_addr(&turn) {
                Ok(turn) => break turn,
                Err(error) if started.elapsed() > START_WITHIN => {
                    return Err(error).context("another rank is stuck starting the agent");
                }
                Err(_) => std::thread::sleep(RETRY_EVERY),
            }
        };
        if self.keep().is_ok() {
            return Ok(self.address);
        }
        let mut command = self.command(is_public)?;
        // The job's cores are idle while its ranks wait, and a few threads could not serve a full node.
        let threads = cores.map(|cores| cores.count().clamp(1, MOST_THREADS).to_string());
        command.envs(
            threads.filter(|_| variable(THREADS).is_none()).map(|threads| (THREADS, threads)),
        );
        let agent =
            super::family::start_detached(command, cores).context("cannot start an agent")?;
        self.await_answer(|| agent.has_ended())
    }

    fn await_answer(self, mut has_ended: impl FnMut() -> Result<bool>) -> Result<String> {
        let started = Instant::now();
        while let Err(error) = self.keep() {
            if has_ended()? {
                bail!("the job's agent did not start");
            } else if started.elapsed() > START_WITHIN {
                return Err(error.into());
            }
            std::thread::sleep(RETRY_EVERY);
        }
        Ok(self.address)
    }
}
