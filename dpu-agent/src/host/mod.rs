//! The host link: how the agent takes requests from one host and reaches its memory.

mod late;
mod local;
#[cfg(feature = "verbs")]
mod verbs;
#[cfg(feature = "verbs")]
mod verbs_mover;

pub use late::LateLink;
pub use local::LocalLink;
#[cfg(feature = "verbs")]
pub use {verbs::VerbsLink, verbs_mover::VerbsMover};

use crate::transfer::{Finished, Readiness, WorkId};
use dpucoll_common::board::Board;
use dpucoll_common::descriptor::{Area, Completion, Descriptor};
use dpucoll_common::memory::{ProcessMemory, Window, Words};
use dpucoll_common::{Error, Result, error};
use dpucoll_reduce::Kernel;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// A checked range of one session's memory, and the way to it.
#[derive(Clone, Debug)]
pub enum Region {
    /// The call does not use this buffer.
    Absent,
    Mapped(Window),
    /// Any thread can copy it, with a system call.
    Process {
        memory: Arc<ProcessMemory>,
        address: u64,
    },
    /// Only the link can copy it, and finishes later and in any order.
    Deferred(Area),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    FromHost,
    ToHost,
}

/// A copy between `window` and the same length at `offset` of a deferred region.
pub struct Transfer {
    pub direction: Direction,
    pub area: Area,
    pub offset: u64,
    pub window: Window,
    pub work: WorkId,
}

/// A transfer that takes a system call which may wait for long, and so is left to the driver.
pub struct ProcessCopy {
    pub region: Region,
    transfer: Transfer,
}

impl ProcessCopy {
    pub fn run(self) -> Finished {
        let Transfer { direction, offset, window, work, .. } = self.transfer;
        Finished { work, outcome: self.region.copy(direction, offset, &window) }
    }
}

/// A shard's own way to one host's memory, so that its transfers need not pass through the main thread.
pub trait Mover {
    fn start(&mut self, transfer: Transfer);
    /// Sends what has been started, and reports what has finished. Returns false once it can do no more.
    fn turn(&mut self, finished: &mut Vec<Finished>) -> bool;
    fn is_busy(&self) -> bool;
    /// Returns the transfers that it has not finished, for the session's link to make.
    fn close(self: Box<Self>) -> Vec<Transfer>;
}

pub trait HostLink {
    /// Becomes readable when a sleeping driver must wake.
    fn wakeup_file(&self) -> Option<BorrowedFd<'_>>;
    /// Called when that has become readable. Returns false if the host has gone.
    fn note_wakeup(&mut self) -> bool;
    fn arm(&mut self) -> Readiness;
    fn disarm(&mut self);

    /// A private copy of the next descriptor. An error ends the session.
    fn next_request(&mut self) -> Result<Option<Descriptor>>;
    fn resolve(&self, area: &Area) -> Result<Region>;
    /// Every transfer is reported by `poll`, or given by `take_copies`, even after the host has gone.
    fn start(&mut self, transfer: Transfer);
    fn poll(&mut self, finished: &mut Vec<Finished>);
    fn take_copies(&mut self, _copies: &mut Vec<ProcessCopy>) {}
    /// Called only after the operation's transfers have finished.
    fn complete(&mut self, slot: u32, completion: &Completion);
    /// Sends what has been started or completed, and wakes the host if it sleeps on that.
    fn flush(&mut self);
    fn tick(&mut self, _now: std::time::Instant) {}
    /// It has one at most for each shard. That stops by itself when the link is closed.
    fn take_mover(&mut self, _shard: crate::wire::ShardId) -> Option<Box<dyn Mover>> {
        None
    }
    /// The session has ended, so transfers need not finish well.
    fn close(&mut self, _cause: &Error) {}

    /// Where a host on this machine counts what its node engine does.
    fn board(&self) -> Option<&Board<Words>> {
        None
    }

    /// Adds or removes a mapping that descriptors name by `key`.
    fn share(&mut self, key: u32, window: Option<Window>);
}

impl Region {
    pub fn process(&self) -> Option<&Arc<ProcessMemory>> {
        if let Self::Process { memory, .. } = self { Some(memory) } else { None }
    }

    /// Copies now. The region must not be deferred.
    pub fn copy(&self, direction: Direction, offset: u64, window: &Window) -> Result<()> {
        match (self, direction) {
            (Self::Mapped(host), _) => {
                let host = host.part(offset as usize, window.len());
                let [from, to] = match direction {
                    Direction::FromHost => [host, window.clone()],
                    Direction::ToHost => [window.clone(), host],
                };
                Kernel::copy().apply(&[from], &[to], 0);
                Ok(())
            }
            (Self::Process { memory, address }, _) => {
                let (verb, copied) = match direction {
                    Direction::FromHost => ("read", memory.read(address + offset, window)),
                    Direction::ToHost => ("write", memory.write(address + offset, window)),
                };
                // A process loses its memory just before anything else shows its death.
                copied.map_err(|cause| match cause.raw_os_error() {
                    Some(libc::ESRCH) => error!(RankLost, "its process has ended"),
                    _ => error!(
                        MemoryAccess,
                        "cannot {verb} its buffer at {:#x}: {cause}",
                        address + offset
                    ),
                })
            }
            (Self::Absent | Self::Deferred(_), _) => {
                Err(error!(MemoryAccess, "its buffer is out of reach"))
            }
        }
    }
}
