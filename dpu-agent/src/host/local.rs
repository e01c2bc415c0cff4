//! The link to a process on this machine: a shared board, shared buffers, and system calls for the
//! rest of its memory.

use super::{HostLink, ProcessCopy, Region, Transfer};
use crate::transfer::{Finished, Readiness};
use dpucoll_common::board::{Board, Geometry, Sleeper};
use dpucoll_common::control::bell;
use dpucoll_common::descriptor::{Area, Completion, Descriptor, Space};
use dpucoll_common::error::Context;
use dpucoll_common::memory::{Mapping, ProcessMemory, Window, Words};
use dpucoll_common::{ErrorKind, Result, ensure, error};
use foldhash::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

pub struct LocalLink {
    board: Board<Words>,
    position: u64,
    wakeup: UnixStream,
    shared: HashMap<u32, Window>,
    /// `None` if the process can be neither attached to nor opened.
    pub process: Option<Arc<ProcessMemory>>,
    copies: Vec<ProcessCopy>,
    has_news: bool,
}

impl LocalLink {
    /// Also returns the board's file and the wake-up socket's other end, for the host.
    pub fn new(geometry: Geometry) -> Result<(Self, [OwnedFd; 2])> {
        let (mapping, file) = Mapping::create_shared("dpucoll-board", geometry.bytes())?;
        let board = Board::new(Words(Arc::new(mapping)), geometry)?;
        let (wakeup, theirs) =
            UnixStream::pair().or_fail(ErrorKind::System, "cannot create a session's socket")?;
        let link = Self {
            board,
            position: 0,
            wakeup,
            shared: HashMap::default(),
            process: None,
            copies: Vec::new(),
            has_news: false,
        };
        Ok((link, [file, theirs.into()]))
    }
}

impl HostLink for LocalLink {
    fn wakeup_file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.wakeup.as_fd())
    }

    fn note_wakeup(&mut self) -> bool {
        bell::silence(&self.wakeup)
    }

    fn arm(&mut self) -> Readiness {
        self.board.announce_sleep(Sleeper::Agent);
        if self.board.has_requests(self.position) { Readiness::Busy } else { Readiness::Armed }
    }

    fn disarm(&mut self) {
        self.board.cancel_sleep(Sleeper::Agent);
    }

    fn next_request(&mut self) -> Result<Option<Descriptor>> {
        self.board.pop(&mut self.position)
    }

    fn resolve(&self, area: &Area) -> Result<Region> {
        let (Area { key, address, .. }, len) = (*area, area.bytes());
        match area.space()? {
            Space::Shared => {
                let buffer = self
                    .shared
                    .get(&key)
                    .ok_or_else(|| error!(InvalidArgument, "this session has no buffer {key}"))?;
                let size = buffer.len();
                let outside = || {
                    error!(
                        InvalidArgument,
                        "{len} bytes at offset {address} lie outside a buffer of {size}"
                    )
                };
                buffer.get(address as usize, len as usize).map(Region::Mapped).ok_or_else(outside)
            }
            Space::Process => {
                ensure!(
                    address.checked_add(len).is_some(),
                    InvalidArgument,
                    "{len} bytes at {address:#x} wrap around"
                );
                let memory = self.process.clone().ok_or_else(|| {
                    error!(
                        MemoryAccess,
                        "the agent may not attach to this process, which cannot open /proc/self/mem either; \
                         use buffers from the library, or make the process dumpable"
                    )
                })?;
                Ok(Region::Process { memory, address })
            }
            space => Err(error!(Protocol, "a local session cannot use {space:?} memory here")),
        }
    }

    fn start(&mut self, transfer: Transfer) {
        let region = self.resolve(&transfer.area).unwrap_or(Region::Absent);
        self.copies.push(ProcessCopy { region, transfer });
    }

    fn poll(&mut self, _: &mut Vec<Finished>) {}

    fn take_copies(&mut self, copies: &mut Vec<ProcessCopy>) {
        copies.append(&mut self.copies);
    }

    fn complete(&mut self, slot: u32, completion: &Completion) {
        self.board.complete(slot, completion);
        self.has_news = true;
    }

    fn flush(&mut self) {
        if std::mem::take(&mut self.has_news) && self.board.must_wake(Sleeper::Host) {
            bell::ring(&self.wakeup);
        }
    }

    fn board(&self) -> Option<&Board<Words>> {
        Some(&self.board)
    }

    fn share(&mut self, key: u32, window: Option<Window>) {
        match window {
            Some(window) => self.shared.insert(key, window),
            None => self.shared.remove(&key),
        };
    }
}
