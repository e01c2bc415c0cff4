//! The control connection between a host and its agent.
//!
//! A message is a 32-bit little-endian length and that much JSON, whose unknown fields are ignored
//! so that either side can be the newer. On a Unix socket, descriptors travel with the length.

use crate::auth::{Key, Proof};
use crate::error::Context;
use crate::line::Line;
use crate::rdma::{Endpoint, Gid};
use crate::team::check_address;
use crate::{Error, ErrorKind, Result, ensure};
use rustix::net;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::time::Duration;

/// Where a system agent listens for local hosts.
pub const SYSTEM_SOCKET: &str = "/run/dpucoll/agent.sock";

/// Where an agent listens for hosts.
#[derive(Clone, Debug)]
pub enum HostAddress {
    /// A path, or `@name` for an abstract socket, which only its owner's processes use.
    Local(SocketAddr),
    /// `host:port`, for the verbs link.
    Remote(String),
}

impl std::str::FromStr for HostAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let local = match text.strip_prefix('@') {
            Some(name) => SocketAddr::from_abstract_name(name),
            None if text.contains('/') || !text.contains(':') => SocketAddr::from_pathname(text),
            None => return check_address(text).map(|()| Self::Remote(text.into())),
        };
        local
            .map(Self::Local)
            .or_fail(ErrorKind::InvalidArgument, format_args!("{text:?} cannot name a socket"))
    }
}

/// The protocol versions that one side speaks.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Versions {
    pub oldest: u32,
    pub newest: u32,
}

impl Versions {
    pub const HOST: Self = Self { oldest: 4, newest: 4 };

    /// The newest version that both sides speak.
    pub fn agree(self, theirs: Self) -> Result<u32> {
        let version = self.newest.min(theirs.newest);
        ensure!(
            version >= self.oldest.max(theirs.oldest),
            Protocol,
            "one side speaks protocol {} to {} and the other {} to {}; upgrade the older",
            self.oldest,
            self.newest,
            theirs.oldest,
            theirs.newest
        );
        Ok(version)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Hello {
        versions: Versions,
        nonce: Key,
        /// The same for a job's processes on one machine.
        job: Option<Key>,
    },
    /// The second message, which has no reply. With TLS, that handshake comes before it.
    Introduce(Introduction),
    /// Over TCP, the third: of the greeting, the welcome and the introduction.
    Prove(Proof),
    /// Opens a local session. The agent tries to read `probe` at `probe_address`.
    OpenLocal {
        probe_address: u64,
        probe: Key,
    },
    /// Opens a verbs session.
    OpenRemote(Box<RemoteEnds>),
    /// Finishes opening. A local host sends a pidfd of itself with it and, if it cannot be attached to,
    /// its `/proc/self/mem`.
    Ready,
    /// Carries a sealed memory file.
    Share {
        key: u32,
    },
    /// Has no reply.
    Unshare {
        key: u32,
    },
    /// Asks a job's own agent to stay until this process ends, and to keep off its cores.
    Keep,
    Report(Topic),
}

/// One side's queue pairs in a verbs session.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoteEnds {
    pub main: crate::rdma::Endpoints,
    /// One for each of the agent's shards, on the first port.
    pub shards: Vec<Endpoint>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Introduction {
    pub job_name: String,
    /// The agent as this host has dialled it.
    pub agent: String,
    pub machine: String,
    /// For a local host, the kernel's word counts in place of these two.
    pub user: u32,
    pub process: u32,
}

/// A job is named by its id or its name, and all its agents are asked.
#[derive(Debug, Serialize, Deserialize)]
pub enum Topic {
    Status,
    Trace,
    JobStatus(String),
    JobTrace(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Welcome(Welcome),
    Proved(Proof),
    /// Carries the board and the bell.
    OpenedLocal {
        can_attach: bool,
    },
    OpenedRemote(Box<RemoteEnds>),
    Done,
    Report(serde_json::Value),
    Refused(Error),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub version: u32,
    pub release: String,
    pub nonce: Key,
    pub fabric_address: String,
    pub ring_entries: u32,
    /// The most teams, and operations in flight, that a session may have.
    pub limits: (usize, usize),
    /// That copy and reduce.
    pub threads: usize,
    pub shards: u8,
    /// It reaches the host's memory over a link, so ranks that are waiting anyway should combine their data first.
    pub is_on_card: bool,
    /// What each of its devices can do, in words.
    pub rdma_paths: Vec<String>,
    pub has_rdma_fabric: bool,
    /// Of the ports on which the agent can be reached, so that a host can choose one in their subnet.
    pub gids: Vec<Gid>,
    pub requires_tls: bool,
    /// For a local host: a key that no other user is given, and whether all the cluster's agents give the same.
    pub user_key: Option<(Key, bool)>,
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 4];
    serde_json::to_writer(&mut bytes, message)?;
    let len = u32::try_from(bytes.len() - 4).map_err(io::Error::other)?;
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    Ok(bytes)
}

/// Assembles one message. It never reads past its end, so the socket can change hands after it.
pub struct Inbox {
    limit: usize,
    bytes: Vec<u8>,
    filled: usize,
    files: Vec<OwnedFd>,
}

impl Inbox {
    pub fn new(limit: usize) -> Self {
        Self { limit, bytes: vec![0; 4], filled: 0, files: Vec::new() }
    }

    /// Reads until the message is whole. After `WouldBlock` it can be called again.
    pub fn read<T: DeserializeOwned>(&mut self, line: &Line) -> io::Result<(T, Vec<OwnedFd>)> {
        while self.filled < self.bytes.len() {
            match line.receive(&mut self.bytes[self.filled..], &mut self.files)? {
                0 => {
                    return Err(io::Error::new(
                        io::ErrorKind::UnexpectedEof,
                        "the connection closed",
                    ));
                }
                read => self.filled += read,
            }
            if let Ok(header) = <[u8; 4]>::try_from(&self.bytes[..self.filled]) {
                let len = u32::from_le_bytes(header) as usize;
                if len > self.limit {
                    return Err(io::Error::other(format!(
                        "a message of {len} bytes is over the limit of {}",
                        self.limit
                    )));
                }
                self.bytes.resize(4 + len, 0);
            }
        }
        Ok((serde_json::from_slice(&self.bytes[4..])?, std::mem::take(&mut self.files)))
    }
}

/// Who is at the other end of a Unix socket. A process in a PID namespace that this one cannot see has id 0.
#[allow(unsafe_code)]
pub fn peer_credentials(socket: BorrowedFd<'_>) -> io::Result<libc::ucred> {
    let (mut peer, mut len) =
        (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as u32);
    // SAFETY: the option fills in at most `len` bytes of the record.
    let code = unsafe {
        let socket = std::os::fd::AsRawFd::as_raw_fd(&socket);
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    if code == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}

/// The socket pair by which a local host and its agent wake each other and see each other end.
pub mod bell {
    use rustix::io::Errno;
    use rustix::net::{self, RecvFlags, SendFlags};
    use std::os::fd::AsFd;

    /// Never blocks: a full socket has woken its reader already.
    pub fn ring(bell: impl AsFd) {
        let _ = net::send(bell, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Discards rings. Returns false if the other end has closed.
    pub fn silence(bell: impl AsFd) -> bool {
        let read = net::recv(bell, &mut [0; 256][..], RecvFlags::DONTWAIT);
        matches!(read, Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR))
    }
}

/// Makes a TCP control connection fail once its other end's machine has been silent for `patience`.
/// The kernel answers the probes, so a process that is only stopped does not count.
pub fn notice_silence(socket: impl std::os::fd::AsFd, patience: Duration) -> io::Result<()> {
    let second = Duration::from_secs(1);
    net::sockopt::set_socket_keepalive(&socket, true)?;
    net::sockopt::set_tcp_keepidle(&socket, second)?;
    net::sockopt::set_tcp_keepintvl(&socket, second)?;
    Ok(net::sockopt::set_tcp_user_timeout(&socket, patience.max(2 * second).as_millis() as u32)?)
}

/// For a session that outlives the port that this connection uses.
pub fn bear_silence(socket: impl std::os::fd::AsFd) -> io::Result<()> {
    Ok(net::sockopt::set_socket_keepalive(&socket, false)?)
}
