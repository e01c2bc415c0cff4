//! What the control plane asks of the driver, from another thread.

use super::inquiries::Inquiry;
use super::poller::Alarm;
use crate::fabric::{Dial, Directory, Link, Linked};
use crate::host::HostLink;
use crate::protocol::{SessionId, Status};
use crate::settings::Settings;
use crate::telemetry::{Metrics, Slice, Tenant, Viewer};
use crate::transfer::Throttle;
use crate::wire::{Peer, ShardId, TeamKey};
use dpucoll_common::error::Context;
use dpucoll_common::memory::Window;
use dpucoll_common::{Error, ErrorKind, Result};
use std::sync::{Arc, mpsc};
use tokio::sync::{mpsc::UnboundedSender, oneshot};

/// What the driver shares with the control plane.
#[derive(Clone)]
pub struct Surroundings {
    pub address: Peer,
    pub settings: Arc<Settings>,
    pub metrics: Arc<Metrics>,
    pub directory: Arc<Directory>,
    pub dials: UnboundedSender<Dial>,
}

pub enum Command {
    /// `ended` is dropped once the driver is done with the host's memory. The id stays reserved
    /// until `Close`.
    Open {
        link: Box<dyn HostLink + Send>,
        host: String,
        tenant: Tenant,
        throttle: Option<Arc<Throttle>>,
        opened: oneshot::Sender<Result<SessionId>>,
        ended: oneshot::Sender<()>,
    },
    Share {
        session: SessionId,
        key: u32,
        window: Option<Window>,
        /// All that the session shares from now on.
        total: usize,
        done: oneshot::Sender<()>,
    },
    Close(SessionId),
    Linked(ShardId, Box<dyn Link + Send>, Linked),
    /// With the teams that the dial has failed for.
    Unreachable(Dial, Vec<TeamKey>, Error),
    /// Answers whether the shards are making progress too.
    Ping(oneshot::Sender<bool>),
    Status(Viewer, oneshot::Sender<Status>),
    Trace(Viewer, oneshot::Sender<Vec<Slice>>),
    /// By its id or its name. Answers with each of its agents and a team that is there, or with none.
    FindJob(Viewer, String, oneshot::Sender<Result<Vec<(Peer, TeamKey)>>>),
    Inquire(Inquiry),
    /// Answers whether it has no session, no team and none that meets here.
    IsIdle(oneshot::Sender<bool>),
    /// Answers once no operation is in flight. No team forms from then on.
    Drain(oneshot::Sender<()>),
    /// Answers when the process may exit.
    Stop(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Handle {
    pub(super) commands: mpsc::Sender<Command>,
    pub(super) alarm: Arc<Alarm>,
}

impl Handle {
    pub fn tell(&self, command: Command) {
        let _ = self.commands.send(command);
        self.alarm.ring_with_mail();
    }

    pub async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(command(reply));
        answer.await.or_fail(ErrorKind::AgentUnavailable, "the agent is stopping")
    }
}
