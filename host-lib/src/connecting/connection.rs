//! The control connection to the agent.

use crate::connecting::fork::{Owner, Uninherited};
use crate::connecting::settings::HostSettings;
use dpucoll_common::auth::{Handshake, Key, Role};
use dpucoll_common::control::{
    self, HostAddress, Inbox, Introduction, Reply, Request, Versions, Welcome,
};
use dpucoll_common::error::Context;
use dpucoll_common::limits::MAX_REPLY_BYTES;
use dpucoll_common::line::Line;
use dpucoll_common::team::TeamId;
use dpucoll_common::tls::Side;
use dpucoll_common::{Error, ErrorKind, Result, ensure, error, lock};
use rustix::net::sockopt::{self, Timeout};
use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

const ANSWER_WITHIN: Duration = Duration::from_secs(30);

pub struct Connection {
    _uninherited: Uninherited,
    pub(crate) socket: Line,
    /// Held from a request to its reply.
    turn: Mutex<()>,
    pub(crate) owner: Owner,
    pub address: String,
    pub is_remote: bool,
    pub welcome: Welcome,
}

fn dial(address: &HostAddress, patience: Duration) -> io::Result<OwnedFd> {
    let socket = match address {
        HostAddress::Local(address) => {
            let socket = UnixStream::connect_addr(address)?;
            // Anyone can take an abstract name, and the agent gets to read this process's memory.
            let owner = control::peer_credentials(socket.as_fd())?.uid;
            if address.as_pathname().is_none()
                && ![0, rustix::process::geteuid().as_raw()].contains(&owner)
            {
                return Err(io::Error::other("it belongs to another user"));
            }
            OwnedFd::from(socket)
        }
        HostAddress::Remote(address) => {
            let mut attempts = address
                .to_socket_addrs()?
                .map(|address| TcpStream::connect_timeout(&address, Duration::from_secs(5)));
            let first = attempts.next().ok_or(io::ErrorKind::NotFound)?;
            let socket = first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))?;
            socket.set_nodelay(true)?;
            control::notice_silence(&socket, patience)?;
            socket.into()
        }
    };
    sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(ANSWER_WITHIN))?;
    sockopt::set_socket_timeout(&socket, Timeout::Send, Some(ANSWER_WITHIN))?;
    Ok(socket)
}

fn send(socket: &Line, request: &Request, mut files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut rest = &control::encode(request)?[..];
    while !rest.is_empty() {
        (rest, files) = (&rest[socket.send(rest, files)?..], &[]);
    }
    socket.flush()
}

fn exchange(
    socket: &Line,
    address: &str,
    request: &Request,
    files: &[BorrowedFd<'_>],
) -> Result<(Reply, Vec<OwnedFd>)> {
    match send(socket, request, files).and_then(|()| Inbox::new(MAX_REPLY_BYTES).read(socket)) {
        Ok((Reply::Refused(error), _)) => {
            Err(error.within(format_args!("the agent at {address} refused")))
        }
        Ok(reply) => Ok(reply),
        Err(cause) => {
            // A reply that came late would be taken for the next one's, so the session ends here.
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Write);
            let cause = if cause.kind() == io::ErrorKind::WouldBlock {
                "it is silent".into()
            } else {
                cause.to_string()
            };
            Err(error!(AgentUnavailable, "no answer from the agent at {address}: {cause}"))
        }
    }
}

impl Connection {
    pub fn open(address: &str, settings: &HostSettings) -> Result<Self> {
        let parsed = address.parse()?;
        let hint = "start dpucoll-agent there, or use `dpucoll run`, which starts one";
        let socket = dial(&parsed, settings.rdma.patience()).map(Line::from).map_err(|cause| {
            error!(AgentUnavailable, "cannot reach an agent at {address}: {cause}; {hint}")
        })?;
        let hello = Request::Hello {
            versions: Versions::HOST,
            nonce: Key::random()?,
            job: *crate::connecting::job::KEY,
        };
        let (Reply::Welcome(welcome), _) = exchange(&socket, address, &hello, &[])? else {
            return Err(error!(Protocol, "what listens at {address} is not a dpucoll agent"));
        };
        let is_remote = matches!(parsed, HostAddress::Remote(_));
        let connection = Self {
            _uninherited: Uninherited::new(socket.as_fd()),
            socket,
            turn: Mutex::new(()),
            owner: Owner::this_process(),
            address: address.into(),
            is_remote,
            welcome,
        };
        let encrypt = || connection.socket.encrypt(Side::Client);
        let session = connection.welcome.requires_tls.then(encrypt).transpose();
        let session =
            session.or_fail(ErrorKind::AgentUnavailable, format_args!("no TLS with {address}"))?;
        let introduction = Introduction {
            job_name: crate::connecting::job::name(),
            agent: address.into(),
            machine: rustix::system::uname().nodename().to_string_lossy().into(),
            user: rustix::process::geteuid().as_raw(),
            process: std::process::id(),
        };
        connection.tell(&Request::Introduce(introduction.clone()));
        if is_remote {
            let missing = "set secret in host.toml, or DPUCOLL_HOST__SECRET";
            let secret = settings.secret.as_ref().ok_or(missing);
            let secret = secret.or_fail(
                ErrorKind::Denied,
                format_args!("the agent at {address} needs a secret"),
            )?;
            let terms = (&hello, &connection.welcome, &introduction);
            let handshake =
                Handshake::new(&terms, session.as_slice().as_flattened(), secret.0.as_bytes());
            let reply = connection.ask(&Request::Prove(handshake.prove(Role::Host)), &[])?.0;
            let is_genuine = matches!(reply, Reply::Proved(proof) if handshake.accepts(Role::HostsAgent, &proof));
            ensure!(
                is_genuine,
                Denied,
                "the agent at {address} did not prove that it holds the secret"
            );
        }
        Ok(connection)
    }

    pub fn ask(
        &self,
        request: &Request,
        files: &[BorrowedFd<'_>],
    ) -> Result<(Reply, Vec<OwnedFd>)> {
        self.owner.check()?;
        let _turn = lock(&self.turn);
        exchange(&self.socket, &self.address, request, files)
    }

    pub(crate) fn new_team_id(&self) -> Result<TeamId> {
        Ok(TeamId { token: Key::random()?, agent: self.welcome.fabric_address.clone() })
    }

    /// Sends a request that has no reply, and that does not matter if the agent has gone.
    pub(crate) fn tell(&self, request: &Request) {
        if self.owner.is_this_process() {
            let _turn = lock(&self.turn);
            let _ = send(&self.socket, request, &[]);
        }
    }

    /// Why the agent has closed the connection, if it said.
    #[cfg(feature = "verbs")]
    pub(crate) fn last_words(&self) -> Option<Error> {
        rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Read).ok()?;
        match Inbox::new(MAX_REPLY_BYTES).read(&self.socket) {
            Ok((Reply::Refused(cause), _)) => Some(cause),
            _ => None,
        }
    }

    pub(crate) fn unexpected(&self) -> Error {
        error!(
            Protocol,
            "the agent at {} gave an answer that this library does not expect", self.address
        )
    }
}
