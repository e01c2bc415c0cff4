//! The processes that a job starts, and those that they start in turn.

#![allow(unsafe_code)]

use super::OnFailure;
use anyhow::Result;
use dpucoll_common::variables::complain;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use rustix::thread::{CpuSet, sched_setaffinity};
use std::collections::HashMap;
use std::io::{self, PipeReader};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode};
use std::time::{Duration, Instant};

/// After one rank fails, the others get this long to report the error that the agent gives them.
const REPORT_WITHIN: Duration = Duration::from_millis(500);
const EXIT_WITHIN: Duration = Duration::from_secs(3);
const STOP_SIGNALS: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

/// Dropping it ends them all.
pub struct Family {
    signals: libc::sigset_t,
    ranks: HashMap<Pid, u32>,
    agents: Vec<Pid>,
    started: u32,
}

impl Family {
    pub fn new() -> io::Result<Self> {
        // Orphans come to this process, so none of a rank's children gets away.
        process::set_child_subreaper(Some(process::getpid()))?;
        // SAFETY: the set is initialised before it is used.
        let signals = unsafe {
            let mut signals = std::mem::zeroed();
            libc::sigemptyset(&mut signals);
            STOP_SIGNALS
                .iter()
                .chain(&[libc::SIGCHLD])
                .for_each(|signal| _ = libc::sigaddset(&mut signals, *signal));
            libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
            signals
        };
        Ok(Self { signals, ranks: HashMap::new(), agents: Vec::new(), started: 0 })
    }

    pub fn adopt_agent(&mut self, agent: &Child) {
        self.agents.push(Pid::from_child(agent));
    }

    pub fn start_rank(&mut self, mut command: Command) -> io::Result<()> {
        unblock_signals(&mut command);
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe {
            command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?))
        };
        self.ranks.insert(Pid::from_child(&command.spawn()?), self.started);
        self.started += 1;
        Ok(())
    }

    /// Waits until every rank has ended or a signal has come. To keep going, one success is enough.
    pub fn supervise(&mut self, on_failure: OnFailure) -> Result<ExitCode> {
        let (mut failures, mut code) = (0, 0);
        while !self.ranks.is_empty() && (failures == 0 || on_failure == OnFailure::KeepGoing) {
            let signal = self.next_signal(Duration::from_secs(3600));
            if STOP_SIGNALS.contains(&signal) {
                return Ok(ExitCode::from(128 + signal as u8));
            }
            // A rank that was killed is the cause, and those that then got an error are not.
            let mut failed = self.reap();
            failed.sort_by_key(|(_, status)| status.terminating_signal().is_none());
            if on_failure == OnFailure::EndAll && !failed.is_empty() {
                failed.truncate(1);
                self.await_exit(REPORT_WITHIN, |family| family.ranks.is_empty());
            }
            for (rank, status) in failed {
                code = status
                    .terminating_signal()
                    .map_or(status.exit_status().unwrap_or(1), |signal| 128 + signal);
                failures += 1;
                match status.terminating_signal() {
                    Some(signal) => {
                        complain(format_args!("dpucoll: rank {rank} was killed by signal {signal}"))
                    }
                    None => {
                        complain(format_args!("dpucoll: rank {rank} exited with status {code}"))
                    }
                }
            }
        }
        Ok(ExitCode::from(if on_failure == OnFailure::KeepGoing && failures < self.started {
            0
        } else {
            code as u8
        }))
    }

    fn next_signal(&self, timeout: Duration) -> i32 {
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos().into(),
        };
        // SAFETY: both pointers are to live values, and no details are asked for.
        unsafe { libc::sigtimedwait(&self.signals, std::ptr::null_mut(), &timeout) }
    }

    /// Collects the children that have ended, and returns the ranks among them that failed.
    fn reap(&mut self) -> Vec<(u32, WaitStatus)> {
        let mut failed = Vec::new();
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            self.agents.retain(|agent| *agent != pid);
            failed.extend(
                self.ranks
                    .remove(&pid)
                    .filter(|_| status.exit_status() != Some(0))
                    .map(|rank| (rank, status)),
            );
        }
        failed
    }

    fn await_exit(&mut self, patience: Duration, is_over: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + patience;
        self.reap();
        while !is_over(self) && Instant::now() < deadline {
            self.next_signal(
                deadline.saturating_duration_since(Instant::now()).min(Duration::from_millis(50)),
            );
            self.reap();
        }
    }

    /// Children that have not been reaped, so that none of the ids can have been reused.
    fn children(&self, agents_too: bool) -> Vec<Pid> {
        let own = std::process::id().to_string();
        let child = |entry: std::fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let stat = std::fs::read(entry.path().join("stat")).ok()?;
            (String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(1)? == own)
                .then_some(pid)
        };
        let all = std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child);
        all.filter(|pid| agents_too || !self.agents.contains(pid)).collect()
    }

    fn end(&mut self, agents_too: bool) {
        let mut signal = Signal::TERM;
        // Each that dies may leave orphans, which are children in the next round.
        while let children @ [_, ..] = &self.children(agents_too)[..] {
            for child in children {
                let _ = process::kill_process(*child, signal)
                    .and_then(|()| process::kill_process(*child, Signal::CONT));
            }
            self.await_exit(EXIT_WITHIN, |family| {
                !family.children(agents_too).iter().any(|child| children.contains(child))
            });
            if self.children(agents_too).iter().any(|child| children.contains(child))
                && std::mem::replace(&mut signal, Signal::KILL) == Signal::KILL
            {
                return;
            }
        }
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        self.end(false);
        self.end(true);
    }
}

/// A child would inherit the signals that a [`Family`] blocks.
pub fn unblock_signals(command: &mut Command) {
    // SAFETY: an empty set is all zeros, and the call is safe after a fork.
    unsafe {
        command.pre_exec(|| {
            libc::pthread_sigmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
            Ok(())
        })
    };
}

/// A process that is not this one's child, so that the program which replaces this one never sees it.
pub struct Detached(PipeReader);

pub fn start_detached(mut command: Command, cores: Option<CpuSet>) -> io::Result<Detached> {
    let (life, held) = io::pipe()?;
    let held_number = held.as_raw_fd();
    // SAFETY: the closure makes only system calls that are safe after a fork.
    unsafe {
        command.pre_exec(move || {
            if libc::fork() != 0 {
                libc::_exit(0);
            }
            // A launcher waits for its sockets to close, so the agent must hold none of them.
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            libc::fcntl(held_number, libc::F_SETFD, 0);
            libc::setsid();
            cores.iter().for_each(|cores| _ = sched_setaffinity(None, cores));
            Ok(())
        })
    };
    command.spawn()?.wait()?;
    Ok(Detached(life))
}

impl Detached {
    pub fn has_ended(&self) -> Result<bool> {
        Ok(poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default()))? > 0)
    }
}
