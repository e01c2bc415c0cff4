//! Watching processes end. A job's own agent lives as long as any process that keeps it.

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::io;
use std::os::fd::OwnedFd;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

/// A process's socket does not show its death, since a child that it forked may hold it open.
pub struct Process(AsyncFd<OwnedFd>);

impl Process {
    pub fn watch(pid: i32) -> io::Result<Self> {
        let pid = Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?;
        super::reactor::watch(pidfd_open(pid, PidfdFlags::empty())?, Interest::READABLE).map(Self)
    }

    /// A process that has passed its own pidfd. Any other file could only end that host's own session.
    pub fn lent(pidfd: OwnedFd) -> Option<Self> {
        super::reactor::watch(pidfd, Interest::READABLE).map(Self).ok()
    }

    pub async fn ended(&self) {
        let _ = self.0.readable().await;
    }
}

/// `None` for a service, which nobody keeps.
pub struct Keepers(Option<watch::Sender<()>>);

impl Keepers {
    pub fn new(first: Option<i32>) -> io::Result<Self> {
        let keepers = Self(first.map(|_| watch::Sender::new(())));
        first.map_or(Ok(()), |pid| keepers.add(pid)).map(|()| keepers)
    }

    pub fn add(&self, pid: i32) -> io::Result<()> {
        if let Some(all) = &self.0 {
            let (process, hold) = (Process::watch(pid)?, all.subscribe());
            tokio::spawn(async move {
                process.ended().await;
                drop(hold);
            });
        }
        Ok(())
    }

    pub async fn all_gone(&self) {
        match &self.0 {
            Some(all) => all.closed().await,
            None => std::future::pending().await,
        }
    }
}
