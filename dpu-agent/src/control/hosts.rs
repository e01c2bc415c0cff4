//! One host's control connection: who it is, opening its session, and its shared buffers.

use super::channel::Channel;
use super::keepers::Process;
use super::listeners::Caller;
use super::{Agent, HANDSHAKE_WITHIN};
use crate::driver::Command;
use crate::host::{HostLink, LateLink, LocalLink};
use crate::protocol::SessionId;
use crate::telemetry::{Tenant, Viewer, timeline};
use crate::wire::Transport;
use dpucoll_common::auth::{Challenge, Key, Role};
use dpucoll_common::board::Geometry;
use dpucoll_common::control::{Reply, Request, Versions, Welcome};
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
    let (_is_served_here, tenant) =
        (agent.tenants.note((user, key)), Tenant { job: (user, key), name: String::new() });
    let opened =
        tokio::time::timeout(HANDSHAKE_WITHIN, open(&agent, &channel, (caller, hello), tenant))
            .await;
    match opened {
        Ok(Ok(Some(session))) => attend(&agent, &channel, session).await,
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

async fn greet(agent: &Agent, channel: &Channel, caller: Caller, hello: Request) -> Result<()> {
    let Request::Hello { versions, nonce: theirs, .. } = hello else {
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
    let (version, requires_tls) = (
        Versions::HOST.agree(versions)?,
        agent.settings.tls && matches!(caller, Caller::Remote(_)),
    );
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
        has_rdma_fabric: agent.settings.fabric.transport == Transport::Verbs,
        gids: agent.gids(),
        limits: (limits.teams_per_session, limits.operations_per_session),
    };
    channel.send(&Reply::Welcome(welcome), &[]).await?;
    if let (Caller::Remote(_), Some(secret)) = (caller, &settings.secret) {
        let session = channel.encrypt(requires_tls.then_some(Side::Server)).await?;
        let secret = [&session, secret.0.as_bytes()].concat();
        let challenge = Challenge { secret: &secret, nonces: [theirs, nonce] };
        let is_proved = matches!(channel.receive().await?, Request::Prove(proof) if challenge.accepts(Role::Host, &proof));
        ensure!(is_proved, Denied, "the host's secret is not the agent's host.secret");
        channel.send(&Reply::Proved(challenge.prove(Role::HostsAgent)), &[]).await?;
    }
    Ok(())
}

/// `None` for a connection that only asks something.
async fn open(
    agent: &Agent,
    channel: &Channel,
    (caller, hello): (Caller, Request),
    mut tenant: Tenant,
) -> Result<Option<Opened>> {
    greet(agent, channel, caller, hello).await?;
    let mut request = channel.receive().await?;
    if let Request::Introduce { job_name, user } = request {
        tenant.name = job_name[..job_name.floor_char_boundary(MAX_NAME_BYTES)].into();
        tenant.job.0.get_or_insert(user);
        request = channel.receive().await?;
    }
    let viewer = Viewer::of(tenant.job.0, agent.settings.show_all_jobs);
    let reply = match (request, caller) {
        (Request::OpenLocal { probe_address, probe }, Caller::Local(user)) => {
            return open_local(agent, channel, (user, tenant), (probe_address, probe))
                .await
                .map(Some);
        }
        #[cfg(feature = "verbs")]
        (Request::OpenRemote { endpoint }, Caller::Remote(address)) => {
            let (link, fault) = super::rdma::host_link(agent, channel, endpoint).await?;
            let (id, ended) =
                hand_over(agent, link, tenant, format!("a process on {}", address.ip())).await?;
            return Ok(Some(Opened { id, ended, process: None, _quota: None, fault }));
        }
        (Request::Keep, Caller::Local(user)) => {
            let pid = user.pid().unwrap_or(0);
            agent.keepers.add(pid).or_fail(ErrorKind::System, "cannot watch the process")?;
            agent
                .cores
                .iter()
                .zip(Pid::from_raw(pid))
                .for_each(|(cores, rank)| cores.make_way_for(rank));
            Reply::Done
        }
        (Request::Status, _) => {
            let status = serde_json::to_value(
                agent.driver.ask(|reply| Command::Status(viewer, reply)).await?,
            );
            Reply::Report(status.or_fail(ErrorKind::System, "cannot describe the agent")?)
        }
        (Request::Trace, _) => Reply::Report(timeline(
            &agent.driver.ask(|reply| Command::Records(viewer, reply)).await?,
        )),
        _ => return Err(error!(Protocol, "this agent cannot serve that request on this socket")),
    };
    channel.send(&reply, &[]).await.map(|()| None)
}

async fn open_local(
    agent: &Agent,
    channel: &Channel,
    (user, tenant): (UCred, Tenant),
    probe: (u64, Key),
) -> Result<Opened> {
    let (settings, pid) = (&agent.settings.host, user.pid().unwrap_or(0));
    let quota = agent.tenants.admit(user.uid(), agent.settings.limits.sessions_per_user)?;
    let (mut link, files) = LocalLink::new(Geometry::new(settings.ring_entries))?;
    // Attaching goes by process id, which survives an exec. A privileged agent must not follow
    // another user's process into a set-user-id program; an open memory file cannot.
    let may_attach = settings.cross_memory_attach
        && pid > 0
        && user.uid() == rustix::process::geteuid().as_raw();
    let attached =
        Some(ProcessMemory::Attached(pid)).filter(|memory| may_attach && reads_back(memory, probe));
    channel
        .send(
            &Reply::OpenedLocal { can_attach: attached.is_some() },
            &files.each_ref().map(AsFd::as_fd),
        )
        .await?;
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
    let (id, ended) = hand_over(agent, link, tenant, format!("process {pid}")).await?;
    Ok(Opened { id, ended, process, _quota: Some(quota), fault: Arc::default() })
}

async fn hand_over(
    agent: &Agent,
    link: Box<dyn HostLink + Send>,
    tenant: Tenant,
    host: String,
) -> Result<(SessionId, oneshot::Receiver<()>)> {
    let (ended, has_ended) = oneshot::channel();
    let throttle = agent
        .settings
        .limits
        .fabric_rate_per_user
        .map(|rate| agent.tenants.throttle(tenant.job.0, rate));
    Ok((
        agent
            .driver
            .ask(|opened| Command::Open { link, host, tenant, throttle, opened, ended })
            .await??,
        has_ended,
    ))
}

fn reads_back(memory: &ProcessMemory, (address, probe): (u64, Key)) -> bool {
    let mut seen = Key::default();
    if let Ok(window) = Mapping::anonymous(size_of::<Key>()).map(Window::from)
        && memory.read(address, &window).is_ok()
    {
        window.read(&mut seen.0);
        return seen == probe;
    }
    false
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
