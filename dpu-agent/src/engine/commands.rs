//! What the control plane asks of the engine, from another thread.

use super::poller::Alarm;
use super::{Engine, Host, Life, SessionId};
use crate::fabric::{Claim, Linked, Peer, Wish};
use crate::host::HostLink;
use crate::telemetry::{Record, Status};
use dpucoll_common::error::Context;
use dpucoll_common::memory::Window;
use dpucoll_common::{Error, ErrorKind, Result};
use std::sync::{Arc, mpsc};
use tokio::sync::oneshot;

pub enum Command {
    /// `ended` is dropped once the engine is done with the host's memory. The id stays reserved
    /// until `Close`.
    Open {
        link: Box<dyn HostLink>,
        host: Host,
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
    Linked(Claim, Linked),
    Unreachable(Peer, Vec<Wish>, Error),
    /// Answers whether the workers are making progress too.
    Ping(oneshot::Sender<bool>),
    Status(oneshot::Sender<Status>),
    Records(oneshot::Sender<Vec<Record>>),
    /// Answers once no operation is in flight. No team forms from then on.
    Drain(oneshot::Sender<()>),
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
        self.alarm.ring();
    }

    pub async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(command(reply));
        answer.await.or_fail(ErrorKind::AgentUnavailable, "the agent is stopping")
    }
}

impl Engine {
    pub(super) fn obey_commands(&mut self) -> bool {
        let mut worked = false;
        while let Ok(command) = self.commands.try_recv() {
            self.obey(command);
            worked = true;
        }
        worked
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Open { link, host, opened, ended } => {
                drop(opened.send(self.open_session(link, host, ended)))
            }
            Command::Share { session, key, window, total, done } => {
                self.io.sessions[session.0].registered_bytes = total;
                self.io.sessions[session.0].link.share(key, window);
                let _ = done.send(());
            }
            Command::Close(session) => self.release_session(session),
            Command::Linked(claim, linked) => {
                let peer = claim.peer().clone();
                self.io.fabric.adopt(claim, linked, &self.poller);
                self.note_uplink(&peer, None);
            }
            Command::Unreachable(peer, denied, cause) => {
                self.io.fabric.end_dial(&peer, &denied, cause)
            }
            Command::Ping(reply) => _ = reply.send(!self.io.workers.is_stuck()),
            Command::Status(reply) => drop(reply.send(self.status())),
            Command::Records(reply) => drop(reply.send(self.recorder.records())),
            Command::Drain(drained) => self.life = Life::Draining(Some(drained)),
            Command::Stop(stopped) => {
                self.close_all_sessions();
                self.life = Life::Stopping { _stopped: stopped, since: self.now };
            }
        }
    }
}
