//! Control messages on a socket that tokio watches.

use dpucoll_common::control::{self, Inbox};
use dpucoll_common::error::Context;
use dpucoll_common::limits::MAX_REQUEST_BYTES;
use dpucoll_common::{ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct Channel(AsyncFd<OwnedFd>);

impl Channel {
    /// The socket must be non-blocking.
    pub fn new(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        super::reactor::watch(socket.into(), Interest::READABLE | Interest::WRITABLE).map(Self)
    }

    #[cfg(feature = "verbs")]
    pub fn local_address(&self) -> Option<std::net::IpAddr> {
        Some(std::net::SocketAddr::try_from(rustix::net::getsockname(&self.0).ok()?).ok()?.ip())
    }

    pub fn notice_silence(&self, patience: std::time::Duration) -> Result<()> {
        control::notice_silence(&self.0, patience)
            .or_fail(ErrorKind::System, "cannot set up a socket")
    }

    pub fn into_socket(self) -> OwnedFd {
        self.0.into_inner()
    }

    pub async fn receive_with_files<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        let mut inbox = Inbox::new(MAX_REQUEST_BYTES);
        let message =
            self.0.async_io(Interest::READABLE, |socket| inbox.read(socket.as_fd())).await;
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
            let sent = self
                .0
                .async_io(Interest::WRITABLE, |socket| {
                    control::send_some(socket.as_fd(), rest, files)
                })
                .await;
            (rest, files) = (&rest[sent.or_fail(ErrorKind::NodeLost, failed)?..], &[]);
        }
        Ok(())
    }
}
