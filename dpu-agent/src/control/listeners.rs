//! The sockets that the agent listens on.

use super::Agent;
use super::channel::Channel;
use crate::settings::{self, Settings};
use crate::wire::Peer;
use anyhow::{Context, Result, ensure};
use dpucoll_common::control::HostAddress;
use dpucoll_common::launcher::variable;
use if_addrs::Interface;
use std::fs::{self, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::unix::UCred;
use tokio::net::{TcpListener, UnixListener};

/// Who has connected, as the kernel tells it.
#[derive(Clone, Copy)]
pub enum Caller {
    Local(UCred),
    Remote,
}

impl Caller {
    pub fn of(socket: OwnedFd) -> io::Result<(Channel, Self)> {
        if SocketAddr::try_from(rustix::net::getsockname(&socket)?).is_ok() {
            return Ok((Channel::new(socket)?, Self::Remote));
        }
        let stream = tokio::net::UnixStream::from_std(socket.into())?;
        let caller = Self::Local(stream.peer_cred()?);
        Ok((Channel::new(stream.into_std()?)?, caller))
    }
}

pub struct Sockets {
    pub hosts: HostListener,
    pub peers: TcpListener,
    pub http: Option<TcpListener>,
}

impl Sockets {
    pub async fn bind(settings: &Settings) -> Result<Self> {
        let bind = async |address: &str, key| {
            TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot listen at {address} ({key})"))
        };
        let hosts = HostListener::bind(&settings.host)
            .await
            .with_context(|| format!("cannot listen for hosts at {}", settings.host.listen))?;
        let (peers, http) =
            (bind(&settings.fabric.listen, "fabric.listen").await?, &settings.http.listen);
        let http = if http == "off" { None } else { Some(bind(http, "http.listen").await?) };
        Ok(Self { hosts, peers, http })
    }

    /// From a predecessor's `files`. The socket's file stays the predecessor's to remove, until `own_file`.
    pub fn inherit(files: Vec<OwnedFd>, settings: &Settings) -> Result<Self> {
        let (mut files, tcp) =
            (files.into_iter(), |file: OwnedFd| TcpListener::from_std(file.into()));
        let (hosts, peers) = files.next().zip(files.next()).context("no sockets were passed")?;
        let hosts = match settings.host.listen.parse()? {
            HostAddress::Remote(_) => HostListener::Remote(tcp(hosts)?),
            HostAddress::Local(_) => {
                HostListener::Local(UnixListener::from_std(hosts.into())?, None)
            }
        };
        Ok(Self { hosts, peers: tcp(peers)?, http: files.next().map(tcp).transpose()? })
    }

    /// Whether the socket's file is to be removed with it.
    pub fn own_file(&mut self, is_owned: bool) {
        if let HostListener::Local(listener, path) = &mut self.hosts {
            let address = listener.local_addr().ok().filter(|_| is_owned);
            *path = address.and_then(|address| address.as_pathname().map(PathBuf::from));
        }
    }

    pub fn files(&self) -> Vec<BorrowedFd<'_>> {
        let hosts = match &self.hosts {
            HostListener::Local(listener, _) => listener.as_fd(),
            HostListener::Remote(listener) => listener.as_fd(),
        };
        [hosts, self.peers.as_fd()].into_iter().chain(self.http.as_ref().map(AsFd::as_fd)).collect()
    }
}

pub trait Listener {
    fn next(&self) -> impl Future<Output = io::Result<(Channel, Caller)>> + Send;
}

impl Listener for TcpListener {
    async fn next(&self) -> io::Result<(Channel, Caller)> {
        let (stream, _) = self.accept().await?;
        stream.set_nodelay(true)?;
        Ok((Channel::new(stream.into_std()?)?, Caller::Remote))
    }
}

pub enum HostListener {
    /// With the file to remove at the end.
    Local(UnixListener, Option<PathBuf>),
    Remote(TcpListener),
}

impl HostListener {
    async fn bind(settings: &settings::Host) -> Result<Self> {
        let address = match settings.listen.parse()? {
            HostAddress::Remote(address) => {
                return Ok(Self::Remote(TcpListener::bind(address).await?));
            }
            HostAddress::Local(address) => address,
        };
        let path = address.as_pathname().map(PathBuf::from);
        if let Some(path) = &path {
            ensure!(UnixStream::connect(path).is_err(), "another agent listens there");
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            // An agent that crashed leaves its socket behind.
            if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
                fs::remove_file(path)?;
            }
        }
        let listener = std::os::unix::net::UnixListener::bind_addr(&address)?;
        listener.set_nonblocking(true)?;
        path.iter().try_for_each(|path| {
            fs::set_permissions(path, Permissions::from_mode(settings.socket_mode))
        })?;
        Ok(Self::Local(UnixListener::from_std(listener)?, path))
    }

    pub fn address(&self) -> io::Result<String> {
        Ok(match self {
            Self::Local(_, Some(path)) => path.display().to_string(),
            Self::Local(_, None) => "an abstract socket".into(),
            Self::Remote(listener) => listener.local_addr()?.to_string(),
        })
    }
}

impl Listener for HostListener {
    async fn next(&self) -> io::Result<(Channel, Caller)> {
        match self {
            Self::Remote(listener) => listener.next().await,
            Self::Local(listener, _) => Caller::of(listener.accept().await?.0.into_std()?.into()),
        }
    }
}

impl Drop for HostListener {
    fn drop(&mut self) {
        if let Self::Local(_, Some(path)) = self {
            let _ = fs::remove_file(path);
        }
    }
}

/// Gives each connection a task of its own, so that a slow one stalls nobody.
pub async fn accept_each<F>(
    agent: Arc<Agent>,
    listener: &impl Listener,
    serve: fn(Arc<Agent>, Channel, Caller) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    loop {
        match listener.next().await {
            Ok((channel, caller)) => drop(tokio::spawn(serve(agent.clone(), channel, caller))),
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// The address at which other agents reach this one. Port 0 stands for the port that was bound.
pub fn advertised(settings: &settings::Fabric, mut bound: SocketAddr) -> Result<Peer> {
    if let Some(address) = &settings.advertise {
        return Ok(address
            .strip_suffix(":0")
            .map_or(address.clone(), |host| format!("{host}:{}", bound.port()))
            .into());
    }
    if bound.ip().is_unspecified() {
        let is_usable = |i: &Interface| !i.is_link_local() && i.ip().is_ipv4() == bound.is_ipv4();
        let interface =
            choose_interface(if_addrs::get_if_addrs()?.into_iter().filter(is_usable).collect())?;
        bound.set_ip(interface.ip());
    }
    Ok(bound.to_string().into())
}

/// The one that the job has named for Gloo or NCCL, or else the first.
fn choose_interface(all: Vec<Interface>) -> Result<Interface> {
    let named = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]
        .into_iter()
        .find_map(|key| Some((key, variable(key)?)));
    let mut external =
        all.iter().filter(|interface| interface.is_oper_up() && !interface.is_loopback());
    let Some((key, list)) = named else {
        return external
            .next()
            .cloned()
            .context("no network interface is up; set fabric.advertise");
    };
    // NCCL's are prefixes unless they follow `=`, and after `^` are those not to use.
    let is_exact = key.starts_with("GLOO") || list.trim_start_matches('^').starts_with('=');
    let mut names = list.trim_start_matches(['^', '=']).split(',').map(str::trim);
    let fits =
        |name: &str, own: &Interface| own.name == name || (!is_exact && own.name.starts_with(name));
    let chosen = match list.starts_with('^') {
        true => external.find(|own| !names.clone().any(|name| fits(name, own))),
        false => names.find_map(|name| all.iter().find(|own| fits(name, own))),
    };
    chosen
        .cloned()
        .with_context(|| format!("{key} is {list:?}, and no such interface has an address"))
}
