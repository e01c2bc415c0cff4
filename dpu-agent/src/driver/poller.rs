//! Lets the driver sleep until a host, a peer, a worker or the control plane has something for it.

use crate::fabric::Link;
use crate::protocol::SessionId;
use dpucoll_common::error::Context;
use dpucoll_common::{ErrorKind, Result};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::event::{PollFd, PollFlags, Timespec};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::time::Duration;

/// No thread sleeps for longer.
pub const TICK: Duration = Duration::from_millis(100);
const ALARM: Token = Token(usize::MAX);
const SHARED_QUEUES: Token = Token(usize::MAX - 1);

#[derive(Clone, Copy)]
pub enum Source {
    Session(SessionId),
    Peer(usize),
    SharedQueues,
}

/// Wakes the driver from another thread, at no cost while it is awake.
pub struct Alarm {
    waker: Waker,
    is_set: AtomicBool,
    has_mail: AtomicBool,
}

impl Alarm {
    /// Call after publishing work.
    pub fn ring(&self) {
        fence(SeqCst);
        if self.is_set.load(Relaxed) && self.is_set.swap(false, Relaxed) {
            let _ = self.waker.wake();
        }
    }

    /// Call after sending a command. Looking at an empty channel would cost every turn a fence.
    pub fn ring_with_mail(&self) {
        self.has_mail.store(true, SeqCst);
        self.ring();
    }

    pub fn take_mail(&self) -> bool {
        self.has_mail.load(Relaxed) && self.has_mail.swap(false, SeqCst)
    }

    /// The driver must look for work once more after this.
    pub fn set(&self) {
        self.is_set.store(true, Relaxed);
        fence(SeqCst);
    }

    pub fn clear(&self) {
        self.is_set.store(false, Relaxed);
    }
}

pub struct Poller {
    poll: Poll,
    events: Events,
    pub alarm: Arc<Alarm>,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let failed = "cannot set up the agent's event loop";
        let poll = Poll::new().or_fail(ErrorKind::System, failed)?;
        let waker = Waker::new(poll.registry(), ALARM).or_fail(ErrorKind::System, failed)?;
        let alarm = Arc::new(Alarm { waker, is_set: false.into(), has_mail: false.into() });
        Ok(Self { poll, events: Events::with_capacity(256), alarm })
    }

    /// Watching ends when the descriptor is closed.
    pub fn watch(&self, file: BorrowedFd<'_>, source: Source) -> Result<()> {
        let (token, interest) = match source {
            Source::Session(SessionId(index)) => (2 * index, Interest::READABLE),
            Source::Peer(index) => (2 * index + 1, Interest::READABLE | Interest::WRITABLE),
            Source::SharedQueues => (SHARED_QUEUES.0, Interest::READABLE),
        };
        let registry = self.poll.registry();
        match registry.register(&mut SourceFd(&file.as_raw_fd()), Token(token), interest) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(()),
            watched => watched.or_fail(ErrorKind::System, "cannot watch a connection"),
        }
    }

    /// `index` is the connection's.
    pub fn watch_link(&self, link: &dyn Link, index: usize) -> Result<()> {
        for queue in link.shared_queues() {
            self.watch(queue.wakeup_file(), Source::SharedQueues)?;
        }
        link.wakeup_file().map_or(Ok(()), |file| self.watch(file, Source::Peer(index)))
    }

    /// Waits for up to `timeout`. Returns what has become ready, and whether its other end has closed.
    pub fn wait(&mut self, mut timeout: Duration) -> impl Iterator<Item = (Source, bool)> {
        // epoll counts in whole milliseconds.
        if !timeout.is_zero() && timeout < Duration::from_millis(1) {
            let short = Timespec::try_from(std::mem::take(&mut timeout)).ok();
            let epoll = self.poll.registry().as_fd();
            let _ = rustix::event::poll(&mut [PollFd::new(&epoll, PollFlags::IN)], short.as_ref());
        }
        self.events.clear();
        let _ = self.poll.poll(&mut self.events, Some(timeout));
        self.events.iter().filter(|event| event.token() != ALARM).map(|event| {
            let source = match event.token() {
                SHARED_QUEUES => Source::SharedQueues,
                Token(token) if token % 2 == 0 => Source::Session(SessionId(token / 2)),
                Token(token) => Source::Peer(token / 2),
            };
            (source, event.is_read_closed())
        })
    }
}
