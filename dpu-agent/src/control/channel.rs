//! Control messages on a socket that tokio watches.

use dpucoll_common::control::{self, Inbox};
use dpucoll_common::error::Context;
use dpucoll_common::limits::MAX_REQUEST_BYTES;
use dpucoll_common::line::Line;
use dpucoll_common::tls::Side;
use dpucoll_common::{ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct Channel(AsyncFd<Line>);

impl Channel {
    /// The socket must be non-blocking.
    pub fn new(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        super::reactor::watch(Line::from(socket.into()), Interest::READABLE | Interest::WRITABLE)
            .map(Self)
    }

    #[cfg(feature = "verbs")]
    pub fn local_address(&self) -> Option<std::net::IpAddr> {
        Some(std::net::SocketAddr::try_from(rustix::net::getsockname(&self.0).ok()?).ok()?.ip())
    }

    #[cfg(feature = "verbs")]
    pub fn bear_silence(&self) {
        let _ = control::bear_silence(&self.0);
    }

    pub fn notice_silence(&self, patience: std::time::Duration) -> Result<()> {
        control::notice_silence(&self.0, patience)
            .or_fail(ErrorKind::System, "cannot set up a socket")
    }

    /// Returns what proofs must be bound to, which without TLS is nothing.
    pub async fn encrypt(&self, side: Option<Side>) -> Result<Vec<u8>> {
        let Some(side) = side else { return Ok(Vec::new()) };
        // A handshake's messages fit in a new socket's buffer.
        let binding = self.0.async_io(Interest::READABLE, |line| line.encrypt(side)).await;
        binding
            .map(Vec::from)
            .or_fail(ErrorKind::Denied, "the TLS handshake failed; `tls` needs hosts that have it")
    }

    pub fn line(&self) -> &Line {
        self.0.get_ref()
    }

    pub fn into_line(self) -> Line {
        self.0.into_inner()
    }

    pub async fn receive_with_files<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        self.receive_up_to(MAX_REQUEST_BYTES).await
    }

    pub async fn receive_up_to<T: DeserializeOwned>(
        &self,
        bytes: usize,
    ) -> Result<(T, Vec<OwnedFd>)> {
        let mut inbox = Inbox::new(bytes);
        let message = self.0.async_io(Interest::READABLE, |line| inbox.read(line)).await;
        message.or_fail(ErrorKind::NodeLost, "cannot read a control message")
    }

    pub async fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(self.receive_with_files().await?.0)
    }

    pub async fn send(&self, message: &impl Serialize, mut files: &[BorrowedFd<'_>]) -> Result<()> {
        let failed = "cannot send a control message";
        let bytes = control::encode(message).or_fail(ErrorKind::Protocol, failed)?;
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let sent = self.0.async_io(Interest::WRITABLE, |line| line.send(rest, files)).await;
            (rest, files) = (&rest[sent.or_fail(ErrorKind::NodeLost, failed)?..], &[]);
        }
        self.0.async_io(Interest::WRITABLE, Line::flush).await.or_fail(ErrorKind::NodeLost, failed)
    }
}
