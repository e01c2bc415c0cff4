//! The control plane's side of each session: it learns when the host's memory is free, and says when the
//! session's id is.

use crate::protocol::SessionId;
use crate::sessions::Sessions;
use std::collections::BTreeMap;
use tokio::sync::oneshot;

struct Host {
    /// Dropped once nothing touches the host's memory any more.
    ended: Option<oneshot::Sender<()>>,
    /// The control plane will not name the session again.
    is_released: bool,
    registered_bytes: usize,
}

#[derive(Default)]
pub struct Hosts(BTreeMap<SessionId, Host>);

impl Hosts {
    pub fn insert(&mut self, session: SessionId, ended: oneshot::Sender<()>) {
        self.0
            .insert(session, Host { ended: Some(ended), is_released: false, registered_bytes: 0 });
    }

    pub fn set_registered(&mut self, session: SessionId, bytes: usize) {
        self.0.entry(session).and_modify(|host| host.registered_bytes = bytes);
    }

    pub fn most_registered(&self) -> usize {
        self.0.values().map(|host| host.registered_bytes).max().unwrap_or(0)
    }

    pub fn release(&mut self, session: SessionId) {
        self.0.entry(session).and_modify(|host| host.is_released = true);
    }

    /// The node must have settled. Returns the sessions that are over, for the caller to remove.
    pub fn reap(&mut self, sessions: &Sessions) -> Vec<SessionId> {
        let mut over = Vec::new();
        self.0.retain(|session, host| {
            let is_drained = sessions.is_drained(*session);
            host.ended.take_if(|_| is_drained);
            let is_over = is_drained && host.is_released;
            if is_over {
                over.push(*session);
            }
            !is_over
        });
        over
    }
}
