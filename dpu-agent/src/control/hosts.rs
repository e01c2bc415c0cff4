//! One host's control connection: who it is, opening its session, and its shared buffers.

use super::channel::Channel;
use super::keepers::Process;
use super::listeners::Caller;
use super::{Agent, HANDSHAKE_WITHIN, reports};
use crate::driver::Command;
use crate::host::{HostLink, LateLink, LocalLink};
use crate::protocol::SessionId;
use crate::telemetry::{Tenant, Viewer};
use crate::wire::Transport;
use dpucoll_common::auth::{Handshake, Key, Role};
use dpucoll_common::board::Geometry;
use dpucoll_common::control::{Introduction, Reply, Request, Topic, Versions, Welcome};
use dpucoll_common::error::Context;
use dpucoll_common::limits::MAX_NAME_BYTES;
use dpucoll_common::memory::{Mapping, ProcessMemory, Window};
use dpucoll_common::tls::Side;
use dpucoll_common::{Error, ErrorKind, Result, ensure, error};
use rustix::process::Pid;
use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use tokio::net::unix::UCred;
use tokio::sync::oneshot;

/// Mappings are a resource of the whole agent, so one session may not take them all.
const MAX_SHARED_FILES: usize = 4096;

/// A session that the driver has taken.
struct Opened {
    id: SessionId,
    ended: oneshot::Receiver<()>,
    process: Option<Process>,
    _quota: Option<Arc<()>>,
    /// Of the device that its link is on.
    fault: Arc<OnceLock<Error>>,
}

enum Purpose {
    Session(Opened),
    Report(Viewer, Topic),
    Served,
}

struct Guest {
    tenant: Tenant,
    /// Its process and its machine, in words.
    host: String,
}

/// What the agent finds there if it can attach to the host's process.
#[derive(Clone, Copy)]
struct Probe {
    address: u64,
    value: Key,
}

pub async fn serve(agent: Arc<Agent>, channel: Channel, caller: Caller) {
    if let Ok(Ok(hello)) = tokio::time::timeout(HANDSHAKE_WITHIN, channel.receive()).await {
        greeted(agent, channel, caller, hello).await
    }
}

pub async fn greeted(agent: Arc<Agent>, channel: Channel, caller: Caller, hello: Request) {
    let user = if let Caller::Local(user) = caller { Some(user.uid()) } else { None };
    let key = if let Request::Hello { job, .. } = hello { job } else { None };
    let Ok(key) = key.map_or_else(Key::random, Ok) else { return };
    if agent.elders.pass_host((user, key), &channel, &hello).await {
        return;
    }
    let is_served_here = agent.tenants.note((user, key));
    let opened =
        tokio::time::timeout(HANDSHAKE_WITHIN, open(&agent, &channel, caller, hello, key)).await;
    match opened {
        Ok(Ok(Purpose::Session(session))) => attend(&agent, &channel, session).await,
        Ok(Ok(Purpose::Report(viewer, topic))) => {
            drop(is_served_here);
            let reply = reports::report(&agent, viewer, topic)
                .await
                .map_or_else(Reply::Refused, Reply::Report);
            let _ = tokio::time::timeout(HANDSHAKE_WITHIN, channel.send(&reply, &[])).await;
        }
        Ok(Err(error)) if error.kind() != ErrorKind::NodeLost => {
            tracing::warn!(error = ?error.to_string(), "host refused");
            agent.metrics.count_error(error.kind());
            let _ =
                tokio::time::timeout(HANDSHAKE_WITHIN, channel.send(&Reply::Refused(error), &[]))
                    .await;
        }
        _ => {}
    }
}

async fn greet(
    agent: &Agent,
    channel: &Channel,
    caller: Caller,
    hello: Request,
) -> Result<Introduction> {
    let Request::Hello { versions, .. } = hello else {
        return Err(error!(Protocol, "expected a greeting"));
    };
    let (settings, limits, nonce) = (&agent.settings.host, &agent.settings.limits, Key::random()?);
    if let Caller::Local(user) = caller {
        // An abstract socket has no permissions of its own.
        let is_allowed = !settings.listen.starts_with('@')
            || [0, rustix::process::geteuid().as_raw()].contains(&user.uid());
        ensure!(is_allowed, Denied, "this agent belongs to another user's job");
    } else {
        channel.notice_silence(agent.settings.rdma.patience())?;
    }
    let (version, requires_tls) =
        (Versions::HOST.agree(versions)?, agent.settings.tls && matches!(caller, Caller::Remote));
    let welcome = Welcome {
        version,
        requires_tls,
        user_key: if let Caller::Local(user) = caller {
            Some(agent.tenants.key_of(user.uid()))
        } else {
            None
        },
        release: env!("CARGO_PKG_VERSION").into(),
        nonce,
        fabric_address: agent.address.to_string(),
        ring_entries: settings.ring_entries,
        threads: agent.settings.engine.threads,
        shards: agent.settings.shards(),
        is_on_card: matches!(caller, Caller::Remote) || settings.emulate_dpu_seed.is_some(),
        has_rdma_fabric: agent.settings.fabric.transport == Transport::Verbs,
        gids: agent.gids(),
        rdma_paths: agent.rdma_paths(),
        limits: (limits.teams_per_session, limits.operations_per_session),
    };
    channel.send(&Reply::Welcome(welcome.clone()), &[]).await?;
    let session = channel.encrypt(requires_tls.then_some(Side::Server)).await?;
    let Request::Introduce(introduction) = channel.receive().await? else {
        return Err(error!(Protocol, "expected an introduction"));
    };
    if let (Caller::Remote, Some(secret)) = (caller, &settings.secret) {
        let handshake =
            Handshake::new(&(&hello, &welcome, &introduction), &session, secret.0.as_bytes());
        let is_proved = matches!(channel.receive().await?, Request::Prove(proof) if handshake.accepts(Role::Host, &proof));
        ensure!(
            is_proved,
            Denied,
            "the host's secret is not the agent's host.secret, or its greeting was changed on its way"
        );
        channel.send(&Reply::Proved(handshake.prove(Role::HostsAgent)), &[]).await?;
    }
    Ok(match caller {
        Caller::Local(user) => Introduction {
            user: user.uid(),
            process: user.pid().unwrap_or(0) as u32,
            ..introduction
        },
        Caller::Remote => introduction,
    })
}

async fn open(
    agent: &Agent,
    channel: &Channel,
    caller: Caller,
    hello: Request,
    key: Key,
) -> Result<Purpose> {
    let Introduction { job_name, machine, user, process, .. } =
        greet(agent, channel, caller, hello).await?;
    let tenant =
        Tenant { user, key, name: job_name[..job_name.floor_char_boundary(MAX_NAME_BYTES)].into() };
    let host = format!(
        "process {process} on {}",
        machine[..machine.floor_char_boundary(64)].escape_debug()
    );
    match (channel.receive().await?, caller) {
        (Request::OpenLocal { probe_address, probe }, Caller::Local(user)) => {
            let probe = Probe { address: probe_address, value: probe };
            open_local(agent, channel, user, Guest { tenant, host }, probe)
                .await
                .map(Purpose::Session)
        }
        #[cfg(feature = "verbs")]
        (Request::OpenRemote(ends), Caller::Remote) => {
            let (link, fault) = super::rdma::host_link(agent, channel, *ends).await?;
            let (id, ended) = hand_over(agent, link, Guest { tenant, host }).await?;
            Ok(Purpose::Session(Opened { id, ended, process: None, _quota: None, fault }))
        }
        (Request::Keep, Caller::Local(user)) => {
            let pid = user.pid().unwrap_or(0);
            agent.keepers.add(pid).or_fail(ErrorKind::System, "cannot watch the process")?;
            agent
                .cores
                .iter()
                .zip(Pid::from_raw(pid))
                .for_each(|(cores, rank)| cores.make_way_for(rank));
            channel.send(&Reply::Done, &[]).await.map(|()| Purpose::Served)
        }
        (Request::Report(topic), _) => {
            let viewer = Viewer::of(Some(user), agent.settings.show_all_jobs);
            Ok(Purpose::Report(viewer, topic))
        }
        _ => Err(error!(Protocol, "this agent cannot serve that request on this socket")),
    }
}

async fn open_local(
    agent: &Agent,
    channel: &Channel,
    user: UCred,
    guest: Guest,
    probe: Probe,
) -> Result<Opened> {
    let (settings, pid) = (&agent.settings.host, user.pid().unwrap_or(0));
    let quota = agent.tenants.admit(user.uid(), agent.settings.limits.sessions_per_user)?;
    let (mut link, files) = LocalLink::new(Geometry::new(settings.ring_entries))?;
    // Attaching goes by process id, which survives an exec. A privileged agent must not follow
    // another user's process into a set-user-id program; an open memory file cannot.
    let may_attach = settings.cross_memory_attach
        && pid > 0
        && user.uid() == rustix::process::geteuid().as_raw();
    let can_attach = may_attach && can_attach(pid, probe, quota.clone()).await;
    let attached = can_attach.then_some(ProcessMemory::Attached(pid));
    channel.send(&Reply::OpenedLocal { can_attach }, &files.each_ref().map(AsFd::as_fd)).await?;
    drop(files);

    let (Request::Ready, lent) = channel.receive_with_files().await? else {
        return Err(error!(Protocol, "expected the host's memory"));
    };
    let (memory, others): (Vec<_>, Vec<_>) = lent.into_iter().partition(is_memory_file);
    link.process = attached.or(memory.into_iter().next().map(ProcessMemory::File)).map(Arc::new);
    let process = Process::watch(pid).ok().or_else(|| others.into_iter().find_map(Process::lent));
    let link: Box<dyn HostLink + Send> = match settings.emulate_dpu_seed {
        Some(seed) => Box::new(LateLink::new(link, seed)),
        None => Box::new(link),
    };
    let (id, ended) = hand_over(agent, link, guest).await?;
    Ok(Opened { id, ended, process, _quota: Some(quota), fault: Arc::default() })
}

async fn hand_over(
    agent: &Agent,
    link: Box<dyn HostLink + Send>,
    Guest { tenant, host }: Guest,
) -> Result<(SessionId, oneshot::Receiver<()>)> {
    let (ended, has_ended) = oneshot::channel();
    let throttle = agent
        .settings
        .limits
        .fabric_rate_per_user
        .map(|rate| agent.tenants.throttle(tenant.user, rate));
    Ok((
        agent
            .driver
            .ask(|opened| Command::Open { link, host, tenant, throttle, opened, ended })
            .await??,
        has_ended,
    ))
}

/// The page may never arrive, so this has a thread of its own, which counts among its user's sessions.
async fn can_attach(pid: i32, probe: Probe, quota: Arc<()>) -> bool {
    let read = move || {
        let (window, mut seen) =
            (Window::from(Mapping::anonymous(size_of::<Key>()).ok()?), Key::default());
        ProcessMemory::Attached(pid).read(probe.address, &window).ok()?;
        window.read(&mut seen.0);
        Some(seen)
    };
    let (report, seen) = oneshot::channel();
    let _ = std::thread::Builder::new().spawn(move || (report.send(read()), quota));
    seen.await == Ok(Some(probe.value))
}

/// Any other file could block the driver, or be written with the agent's rights.
fn is_memory_file(file: &OwnedFd) -> bool {
    let is_in_proc =
        rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type == rustix::fs::PROC_SUPER_MAGIC);
    is_in_proc
        && std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))
            .is_ok_and(|path| path.ends_with("mem"))
}

async fn attend(
    agent: &Agent,
    channel: &Channel,
    Opened { id, mut ended, process, _quota, fault }: Opened,
) {
    let mut shared = HashMap::new();
    let death = async {
        match &process {
            Some(process) => process.ended().await,
            // It is on another computer, so only its socket shows its end.
            None => std::future::pending().await,
        }
    };
    let has_ended = tokio::select! {
        _ = answer_requests(agent, channel, id, &mut shared) => false,
        () = death => false,
        _ = &mut ended => true,
    };
    agent.driver.tell(Command::Close(id));
    // The host takes the closing of this socket to mean that its buffers are its own again.
    if !has_ended {
        let _ = ended.await;
    }
    if let Some(fault) = fault.get() {
        let _ = channel.send(&Reply::Refused(fault.clone()), &[]).await;
    }
    agent.metrics.registered_bytes.sub(shared.values().sum::<usize>() as i64);
}

async fn answer_requests(
    agent: &Agent,
    channel: &Channel,
    session: SessionId,
    shared: &mut HashMap<u32, usize>,
) -> Result<()> {
    channel.send(&Reply::Done, &[]).await?;
    loop {
        let (key, window) = match channel.receive_with_files().await? {
            (Request::Unshare { key }, _) => (key, None),
            (Request::Share { key }, files) => match map(agent, files.first(), shared) {
                Ok(window) => (key, Some(window)),
                Err(error) => {
                    agent.metrics.count_error(error.kind());
                    channel.send(&Reply::Refused(error), &[]).await?;
                    continue;
                }
            },
            _ => return Err(error!(Protocol, "unexpected request")),
        };
        let (len, was) = (window.as_ref().map(Window::len), shared.remove(&key));
        shared.extend(len.map(|len| (key, len)));
        agent.metrics.registered_bytes.add(len.unwrap_or(0) as i64 - was.unwrap_or(0) as i64);
        agent
            .driver
            .ask(|done| Command::Share { session, key, window, total: shared.values().sum(), done })
            .await?;
        if len.is_some() {
            channel.send(&Reply::Done, &[]).await?;
        }
    }
}

fn map(agent: &Agent, file: Option<&OwnedFd>, shared: &HashMap<u32, usize>) -> Result<Window> {
    ensure!(
        shared.len() < MAX_SHARED_FILES,
        LimitReached,
        "a session may hold {MAX_SHARED_FILES} large buffers at once"
    );
    let mapping = Mapping::open_shared(
        file.ok_or_else(|| error!(LimitReached, "the agent has run out of file descriptors"))?,
    )?;
    let (total, most) = (
        shared.values().sum::<usize>() + mapping.len(),
        agent.settings.limits.registered_per_session,
    );
    ensure!(
        total <= most,
        LimitReached,
        "{total} registered bytes are over the limit of {most} (limits.registered_per_session)"
    );
    Ok(mapping.into())
}
