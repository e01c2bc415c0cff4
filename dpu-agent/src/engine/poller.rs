//! Lets the engine sleep until a host, a peer, a worker or the control plane has something for it.

use dpucoll_common::error::Context;
use dpucoll_common::{ErrorKind, Result};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::time::Duration;

#[derive(Clone, Copy)]
pub enum Source {
    Alarm,
    Session(usize),
    Peer(usize),
}

/// Wakes the engine from another thread, at no cost while it is awake.
pub struct Alarm {
    event: OwnedFd,
    is_set: AtomicBool,
}

impl Alarm {
    /// Call after publishing work.
    pub fn ring(&self) {
        fence(SeqCst);
        if self.is_set.load(Relaxed) && self.is_set.swap(false, Relaxed) {
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    /// The engine must look for work once more after this.
    pub fn set(&self) {
        self.is_set.store(true, Relaxed);
        fence(SeqCst);
    }

    pub fn clear(&self) {
        self.is_set.store(false, Relaxed);
    }
}

pub struct Poller {
    epoll: OwnedFd,
    events: Vec<Event>,
    pub alarm: Arc<Alarm>,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let failed = "cannot set up the engine's event loop";
        let epoll =
            epoll::create(epoll::CreateFlags::CLOEXEC).or_fail(ErrorKind::System, failed)?;
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .or_fail(ErrorKind::System, failed)?;
        let alarm = Arc::new(Alarm { event, is_set: AtomicBool::new(false) });
        let poller = Self { epoll, events: Vec::with_capacity(256), alarm };
        poller.watch(poller.alarm.event.as_fd(), Source::Alarm)?;
        Ok(poller)
    }

    /// Watching ends when the descriptor is closed.
    pub fn watch(&self, file: BorrowedFd<'_>, source: Source) -> Result<()> {
        let (data, flags) = match source {
            Source::Alarm => (0, EventFlags::IN | EventFlags::ET),
            Source::Session(index) => (index << 2 | 1, EventFlags::IN),
            Source::Peer(index) => {
                (index << 2 | 2, EventFlags::IN | EventFlags::OUT | EventFlags::ET)
            }
        };
        epoll::add(&self.epoll, file, EventData::new_u64(data as u64), flags)
            .or_fail(ErrorKind::System, "cannot watch a connection")
    }

    pub fn forget(&self, file: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, file);
    }

    /// Waits for up to `timeout`, and returns what is ready.
    pub fn wait(&mut self, mut timeout: Duration) -> impl Iterator<Item = Source> {
        // epoll counts in whole milliseconds.
        if !timeout.is_zero() && timeout < Duration::from_millis(1) {
            let short = Timespec::try_from(std::mem::take(&mut timeout)).ok();
            let _ =
                rustix::event::poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], short.as_ref());
        }
        self.events.clear();
        let _ = epoll::wait(
            &self.epoll,
            spare_capacity(&mut self.events),
            Timespec::try_from(timeout).ok().as_ref(),
        );
        self.events.iter().map(|event| match event.data.u64() as usize {
            data if data & 1 != 0 => Source::Session(data >> 2),
            data if data & 2 != 0 => Source::Peer(data >> 2),
            _ => Source::Alarm,
        })
    }
}
