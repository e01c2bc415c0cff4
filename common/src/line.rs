//! A connected socket, which may turn to TLS after its first messages. On a socket that does not block, any call
//! can be made again after `WouldBlock`.

use crate::lock;
use crate::tls::{self, Side};
use rustix::io::retry_on_intr;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, OnceLock};

/// With one message.
const MAX_FILES: usize = 3;
/// TLS asks for a few KiB at a time, which would be a system call each.
const READ_AHEAD_BYTES: usize = 128 << 10;

struct Encryption {
    session: rustls::Connection,
    ahead: Vec<u8>,
    unread: std::ops::Range<usize>,
}

pub struct Line {
    socket: OwnedFd,
    encryption: OnceLock<Box<Mutex<Encryption>>>,
}

impl From<OwnedFd> for Line {
    fn from(socket: OwnedFd) -> Self {
        Self { socket, encryption: OnceLock::new() }
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Line {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

struct Sink<'a>(BorrowedFd<'a>, &'a [BorrowedFd<'a>]);

impl Write for Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !self.1.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(self.1));
        }
        Ok(retry_on_intr(|| net::sendmsg(self.0, parts, &mut control, SendFlags::NOSIGNAL))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Encryption {
    /// Decrypts some more. Returns false at the end of the stream.
    fn take_in(&mut self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        if self.unread.is_empty() {
            self.unread = 0..retry_on_intr(|| rustix::io::read(socket, &mut self.ahead[..]))?;
        }
        let taken = self.session.read_tls(&mut &self.ahead[self.unread.clone()])?;
        self.unread.start += taken;
        self.session
            .process_new_packets()
            .map_err(|error| io::Error::other(format!("TLS: {error}")))?;
        Ok(taken > 0)
    }

    fn flush(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        while self.session.wants_write() {
            self.session.write_tls(&mut Sink(socket, &[]))?;
        }
        Ok(())
    }
}

impl Line {
    pub fn is_encrypted(&self) -> bool {
        self.encryption.get().is_some()
    }

    /// Does the handshake, and returns what proofs of a secret must be bound to.
    pub fn encrypt(&self, side: Side) -> io::Result<[u8; 32]> {
        let fresh = (!self.is_encrypted())
            .then(|| tls::session(side))
            .transpose()
            .map_err(io::Error::other)?;
        let start = |session| {
            Mutex::new(Encryption { session, ahead: vec![0; READ_AHEAD_BYTES], unread: 0..0 })
        };
        let _ = fresh.map(|session| self.encryption.set(Box::new(start(session))));
        let own = &mut *lock(self.encryption.get().ok_or(io::ErrorKind::NotConnected)?);
        loop {
            own.flush(self.as_fd())?;
            if !own.session.is_handshaking() {
                return tls::binding(&own.session).map_err(io::Error::other);
            }
            if !own.take_in(self.as_fd())? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    /// Zero means that the other end has closed.
    pub fn read(&self, into: &mut [u8]) -> io::Result<usize> {
        let Some(mut own) = self.encryption.get().map(|own| lock(own)) else {
            return Ok(retry_on_intr(|| net::recv(self, &mut *into, RecvFlags::empty()))?.0);
        };
        loop {
            match own.session.reader().read(into) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    own.take_in(self.as_fd())?
                }
                // Every message says how long it is, so one that is cut short shows.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(0),
                read => return read,
            };
        }
    }

    /// Like `read`, but slower. Descriptors that come are added to `files`.
    pub fn receive(&self, into: &mut [u8], files: &mut Vec<OwnedFd>) -> io::Result<usize> {
        if self.is_encrypted() {
            return self.read(into);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let (mut control, mut into) =
            (RecvAncillaryBuffer::new(&mut space), [IoSliceMut::new(into)]);
        let read =
            retry_on_intr(|| net::recvmsg(self, &mut into, &mut control, RecvFlags::CMSG_CLOEXEC))?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = message {
                files.extend(passed);
                files.truncate(MAX_FILES);
            }
        }
        Ok(read.bytes)
    }

    /// Takes some of `bytes`, and with them `files`. What it has taken may need `flush`.
    pub fn send(&self, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<usize> {
        let Some(mut own) = self.encryption.get().map(|own| lock(own)) else {
            return Sink(self.as_fd(), files).write(bytes);
        };
        own.flush(self.as_fd())?;
        own.session.writer().write(bytes)
    }

    pub fn flush(&self) -> io::Result<()> {
        self.encryption.get().map_or(Ok(()), |own| lock(own).flush(self.as_fd()))
    }

    pub fn needs_flush(&self) -> bool {
        self.encryption.get().is_some_and(|own| lock(own).session.wants_write())
    }
}
