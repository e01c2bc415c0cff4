//! Starting a successor and leaving it the listening sockets, and being one.
//!
//! The successor's standard input is a socket to its predecessor. It says that it has read its settings; the
//! predecessor stops accepting and sends its bequests; the successor says that it serves. Until then, the
//! predecessor can go on as if nothing had happened. Two releases speak this, so it may only grow.

use super::channel::Channel;
use super::elders::{Elder, Elders};
use super::listeners::Sockets;
use crate::settings::Settings;
use crate::telemetry::JobKey;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

const STAGE: &str = "DPUCOLL_SUCCESSION";
const READY_WITHIN: Duration = Duration::from_secs(20);
/// So many fit in a control message.
const JOBS_AT_ONCE: usize = 256;

#[derive(Serialize, Deserialize)]
struct Candidate {
    pid: u32,
    /// `host.listen`, `fabric.listen` and `http.listen`.
    listens: [String; 3],
}

#[derive(Serialize, Deserialize)]
enum Bequest {
    /// Of the next elder.
    Jobs(Vec<JobKey>),
    /// With its channel, or with none if it is the sender.
    Elder { generation: usize },
    /// With its file.
    Ledger,
    /// It comes last, with the listening sockets.
    Sockets,
}

fn listens(settings: &Settings) -> [String; 3] {
    // An aggregator's is named after its process.
    let host = settings.host.listen.split("dpucoll-aggregator-").next().unwrap_or_default();
    [host, &settings.fabric.listen, &settings.http.listen].map(String::from)
}

fn again(program: &Path, stage: &str) -> Command {
    let mut command = Command::new(program);
    command.args(std::env::args_os().skip(1)).env(STAGE, stage);
    command
}

/// A successor must not be its predecessor's child, or a service manager would not see it die. Returns whether
/// this process was only the step between them.
pub fn detach() -> Result<bool> {
    let is_between = std::env::var_os(STAGE).is_some_and(|stage| stage == "between");
    is_between.then(|| again(&std::env::current_exe()?, "successor").spawn()).transpose()?;
    Ok(is_between)
}

/// A successor that has read its settings, and has been given nothing yet.
pub struct Heir {
    pub pid: u32,
    pub channel: Channel,
}

impl Heir {
    pub async fn start(program: &Path, settings: &Settings) -> Result<Self> {
        ensure!(
            std::process::id() != 1,
            "it is its container's first process, and the rest would end with it"
        );
        let (own, theirs) = UnixStream::pair()?;
        let mut between = tokio::process::Command::from(again(program, "between"));
        between
            .stdin(OwnedFd::from(theirs))
            .status()
            .await
            .with_context(|| format!("cannot run {program:?}"))?;
        drop(between);
        own.set_nonblocking(true)?;
        let channel = Channel::new(own)?;
        let Candidate { pid, listens: theirs } =
            tokio::time::timeout(READY_WITHIN, channel.receive())
                .await?
                .context("the successor did not start; its own message says why")?;
        ensure!(
            theirs == listens(settings),
            "a change of host.listen, fabric.listen or http.listen needs a restart"
        );
        Ok(Self { pid, channel })
    }

    async fn leave_elder(
        &self,
        generation: usize,
        jobs: &[JobKey],
        channel: Option<BorrowedFd<'_>>,
    ) -> Result<()> {
        for some in jobs.chunks(JOBS_AT_ONCE) {
            self.channel.send(&Bequest::Jobs(some.into()), &[]).await?;
        }
        Ok(self.channel.send(&Bequest::Elder { generation }, channel.as_slice()).await?)
    }

    /// Returns once it serves. `own` is this agent's generation and jobs, unless it has no work left.
    pub async fn bequeath(
        &self,
        sockets: &Sockets,
        ledger: BorrowedFd<'_>,
        elders: &[Arc<Elder>],
        own: Option<(usize, Vec<JobKey>)>,
    ) -> Result<()> {
        for elder in elders {
            let jobs: Vec<_> = elder.jobs.iter().copied().collect();
            self.leave_elder(elder.generation, &jobs, Some(elder.channel.line().as_fd())).await?;
        }
        if let Some((generation, jobs)) = own {
            self.leave_elder(generation, &jobs, None).await?;
        }
        self.channel.send(&Bequest::Ledger, &[ledger]).await?;
        self.channel.send(&Bequest::Sockets, &sockets.files()).await?;
        Ok(tokio::time::timeout(READY_WITHIN, self.channel.receive::<()>()).await??)
    }
}

/// What a successor has been left.
pub struct Estate {
    pub sockets: Vec<OwnedFd>,
    pub elders: Elders,
    pub ledger: Option<OwnedFd>,
    /// It waits to hear that this agent serves.
    pub predecessor: Channel,
}

impl Estate {
    /// `None` if this agent succeeds none.
    pub async fn claim(settings: &Settings) -> Result<Option<Self>> {
        if std::env::var_os(STAGE).is_none() {
            return Ok(None);
        }
        let socket = std::io::stdin().as_fd().try_clone_to_owned()?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        let (predecessor, elders, mut jobs) =
            (Channel::new(socket.try_clone()?)?, Elders::default(), Vec::new());
        predecessor
            .send(&Candidate { pid: std::process::id(), listens: listens(settings) }, &[])
            .await?;
        let mut ledger = None;
        loop {
            match predecessor.receive_with_files().await {
                Ok((Bequest::Jobs(more), _)) => jobs.extend(more),
                Ok((Bequest::Elder { generation }, mut files)) => {
                    let channel =
                        Channel::new(files.pop().map_or_else(|| socket.try_clone(), Ok)?)?;
                    elders.add(Elder {
                        generation,
                        jobs: jobs.drain(..).collect(),
                        channel,
                        turn: ().into(),
                    });
                }
                Ok((Bequest::Ledger, mut files)) => ledger = files.pop(),
                Ok((Bequest::Sockets, sockets)) => {
                    return Ok(Some(Self { sockets, elders, ledger, predecessor }));
                }
                Err(_) => bail!("the running agent has kept its sockets; its own message says why"),
            }
        }
    }

    /// The least that no elder has.
    pub fn generation(&self) -> usize {
        let taken: Vec<_> = self.elders.living().iter().map(|elder| elder.generation).collect();
        (0..).find(|generation| !taken.contains(generation)).unwrap_or(0)
    }
}
