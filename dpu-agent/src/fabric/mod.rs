//! The fabric: one connection to each other agent, made on first use and shared by teams.

mod directory;
mod frame;
mod tcp;
#[cfg(feature = "verbs")]
mod verbs;

pub use directory::{Claim, Directory};
pub use frame::*;
pub use tcp::TcpLink;
#[cfg(feature = "verbs")]
pub use verbs::VerbsLink;

use crate::engine::{Finished, Poller, Source, Ticket};
use crate::host::Readiness;
use crate::telemetry::Metrics;
use dpucoll_common::auth::Key;
use dpucoll_common::memory::Window;
use dpucoll_common::{Error, Result, ensure, error, lock};
use foldhash::HashMap;
use slab::Slab;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::mpsc::UnboundedSender;

/// Where a bulk frame's body goes, and what to report once it is there.
pub type Landing = (Window, Ticket);

/// Takes what a link has received.
pub struct Inbound<'a> {
    pub peer: &'a Peer,
    pub messages: &'a mut Vec<Message>,
    pub finished: &'a mut Vec<Finished>,
    /// `None` discards the body.
    pub land: &'a mut dyn FnMut(&Peer, &Header) -> Option<Landing>,
}

/// One connection. Messages arrive in order and overtake bulk frames, so that a large operation
/// never starves a small one or a heartbeat.
pub trait Link: Send {
    fn bells(&self) -> Vec<BorrowedFd<'_>>;
    fn answer_bell(&mut self);
    fn arm(&mut self) -> Readiness;
    /// Whether it is waiting for the wire in the middle of bulk data, so that spinning would gain nothing.
    fn is_streaming(&self) -> bool {
        false
    }
    fn send(&mut self, header: &Header, body: &[u8]);
    /// The ticket is reported once the window may change.
    fn send_bulk(&mut self, header: &Header, window: Window, ticket: Ticket);
    /// Each returns how many bytes moved.
    fn flush(&mut self, finished: &mut Vec<Finished>) -> Result<usize>;
    fn receive(&mut self, inbound: &mut Inbound<'_>) -> Result<usize>;
    /// Ends the conversation once all that was sent has been delivered. `receive` then fails.
    fn hang_up(&mut self);
    /// Tells the other end why, if that takes no waiting. Returns the tickets that were never reported.
    fn close(self: Box<Self>, why: &str) -> Vec<Ticket>;
}

/// The error for a connection that the other end has closed, with or without saying why.
fn closed_by_peer(last_words: &[u8]) -> Error {
    match String::from_utf8_lossy(last_words).as_ref() {
        "" => error!(NodeLost, "it closed the connection"),
        why => error!(NodeLost, "it gave up on this agent: {why}"),
    }
}

fn check_backlog(bytes: usize) -> Result<()> {
    ensure!(bytes <= 1 << 30, LimitReached, "it has left 1 GiB of messages unread");
    Ok(())
}

/// Asks the control plane for a connection.
pub struct Dial {
    pub peer: Peer,
    pub wishes: Wishes,
}

/// The credentials of the teams that wait for a connection. Where there is no cluster secret, any one
/// that the peer knows will do, so a team that it has forgotten holds up no other.
pub type Wishes = Arc<Mutex<Vec<Wish>>>;
pub type Wish = (Arc<Key>, Expectation);

/// What a team knows of a peer that it dials.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Expectation {
    /// It has known the team.
    Member,
    /// It runs, but its ranks may not have joined yet.
    Running,
    /// It may not have started yet.
    Starting,
}

/// A connection that is ready, and how long its other end bears silence.
pub struct Linked {
    pub link: Box<dyn Link>,
    pub timeout: Duration,
}

/// A connection that has ended.
pub struct Loss {
    pub peer: Peer,
    pub cause: Error,
    /// To be redeemed after the peer's teams have failed, since only their errors name its ranks.
    pub unfinished: Vec<Finished>,
}

enum Queued {
    Message(Header, Vec<u8>),
    Bulk(Header, Window, Ticket),
}

enum Contact {
    Dialling(Vec<Queued>, Wishes),
    Connected(usize),
}

struct Connection {
    peer: Peer,
    link: Box<dyn Link>,
    _claim: Claim,
    /// An eighth of the peer's timeout, which need not be this agent's.
    heartbeat: Duration,
    heard: Instant,
    spoke: Instant,
}

pub struct Fabric {
    pub address: Peer,
    contacts: HashMap<Peer, Contact>,
    connections: Slab<Connection>,
    dials: UnboundedSender<Dial>,
    timeout: Duration,
    metrics: Arc<Metrics>,
    /// What the engine has still to handle.
    pub messages: Vec<Message>,
    pub finished: Vec<Finished>,
    pub lost: Vec<Loss>,
}

impl Fabric {
    pub fn new(
        address: Peer,
        dials: UnboundedSender<Dial>,
        timeout: Duration,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (contacts, connections) = Default::default();
        let (messages, finished, lost) = Default::default();
        Self { address, contacts, connections, dials, timeout, metrics, messages, finished, lost }
    }

    pub fn connect(&mut self, peer: &Peer, credential: &Arc<Key>, expectation: Expectation) {
        let wish = || (credential.clone(), expectation);
        match self.contacts.get(peer) {
            Some(Contact::Dialling(_, wishes)) if !lock(wishes).contains(&wish()) => {
                lock(wishes).push(wish())
            }
            None if *peer != self.address => {
                let wishes = Arc::new(Mutex::new(vec![wish()]));
                self.contacts.insert(peer.clone(), Contact::Dialling(Vec::new(), wishes.clone()));
                let _ = self.dials.send(Dial { peer: peer.clone(), wishes });
            }
            _ => {}
        }
    }

    pub fn is_connected_to(&self, peer: &Peer) -> bool {
        matches!(self.contacts.get(peer), Some(Contact::Connected(_)))
    }

    /// Sends to a peer that is connected, or being dialled. To any other, nothing is sent.
    pub fn send(&mut self, peer: &Peer, mut header: Header, body: &[u8]) {
        header.len = body.len() as u32;
        match self.contacts.get_mut(peer) {
            Some(Contact::Connected(index)) => self.connections[*index].link.send(&header, body),
            Some(Contact::Dialling(queue, _)) => queue.push(Queued::Message(header, body.into())),
            None => {}
        }
    }

    /// The caller connects to the peer first.
    pub fn send_bulk(&mut self, peer: &Peer, mut header: Header, window: Window, ticket: Ticket) {
        header.len = window.len() as u32;
        match self.contacts.get_mut(peer) {
            Some(Contact::Connected(index)) => {
                self.connections[*index].link.send_bulk(&header, window, ticket)
            }
            Some(Contact::Dialling(queue, _)) => queue.push(Queued::Bulk(header, window, ticket)),
            None => self.finished.push(Finished {
                ticket,
                outcome: Err(error!(NodeLost, "lost the agent at {peer}")),
            }),
        }
    }

    /// Like `send`, but this agent may be the receiver.
    pub fn notify(&mut self, peer: &Peer, team: Key, notice: &Notice) {
        let (kind, body) = (FrameKind::Notice, serde_json::to_vec(notice).unwrap_or_default());
        let header = Header::new(kind, team);
        match *peer == self.address {
            true => self.messages.push(Message { peer: peer.clone(), kind, header, body }),
            false => self.send(peer, header, &body),
        }
    }

    pub fn adopt(&mut self, claim: Claim, Linked { mut link, timeout }: Linked, poller: &Poller) {
        let (peer, now) = (claim.peer().clone(), Instant::now());
        let index = self.connections.vacant_key();
        if let Err(error) =
            link.bells().into_iter().try_for_each(|bell| poller.watch(bell, Source::Peer(index)))
        {
            return self.lose(&peer, error);
        }
        if let Some(Contact::Dialling(queue, _)) =
            self.contacts.insert(peer.clone(), Contact::Connected(index))
        {
            for queued in queue {
                match queued {
                    Queued::Message(header, body) => link.send(&header, &body),
                    Queued::Bulk(header, window, ticket) => link.send_bulk(&header, window, ticket),
                }
            }
        }
        self.connections.insert(Connection {
            peer,
            link,
            _claim: claim,
            heartbeat: timeout / 8,
            heard: now,
            spoke: now,
        });
        self.metrics.peers.inc();
    }

    /// A dial has failed for the wishes `denied`. A team that has come since then gets another.
    pub fn end_dial(&mut self, peer: &Peer, denied: &[Wish], cause: Error) {
        let Some(Contact::Dialling(_, wishes)) = self.contacts.get(peer) else { return };
        if lock(wishes).iter().all(|wish| denied.contains(wish)) {
            self.lose(peer, cause);
        } else {
            let _ = self.dials.send(Dial { peer: peer.clone(), wishes: wishes.clone() });
        }
    }

    pub fn lose(&mut self, peer: &Peer, cause: Error) {
        let tickets = match self.contacts.remove(peer) {
            Some(Contact::Connected(index)) => {
                self.metrics.peers.dec();
                self.connections.remove(index).link.close(&cause.to_string())
            }
            Some(Contact::Dialling(queue, _)) => queue.iter().filter_map(Queued::ticket).collect(),
            None => return,
        };
        let fail = |ticket| Finished {
            ticket,
            outcome: Err(error!(NodeLost, "lost the agent at {peer}: {cause}")),
        };
        let unfinished = tickets.into_iter().map(fail).collect();
        self.lost.push(Loss { peer: peer.clone(), cause, unfinished });
    }

    pub fn answer_bell(&mut self, index: usize) {
        if let Some(connection) = self.connections.get_mut(index) {
            connection.link.answer_bell();
        }
    }

    /// Returns whether anything arrived.
    pub fn receive(
        &mut self,
        now: Instant,
        land: &mut dyn FnMut(&Peer, &Header) -> Option<Landing>,
    ) -> bool {
        let (mut broken, mut total) = (Vec::new(), 0);
        for (_, Connection { peer, link, heard, .. }) in &mut self.connections {
            match link.receive(&mut Inbound {
                peer,
                messages: &mut self.messages,
                finished: &mut self.finished,
                land,
            }) {
                Ok(0) => {}
                Ok(bytes) => (*heard, total) = (now, total + bytes),
                Err(cause) => broken.push((peer.clone(), cause)),
            }
        }
        if total > 0 {
            self.metrics.fabric_received_bytes.inc_by(total as u64);
        }
        broken.into_iter().for_each(|(peer, cause)| self.lose(&peer, cause));
        total > 0
    }

    /// Sends what has been queued since the last call, in as few writes as possible.
    pub fn flush(&mut self, now: Instant) {
        let mut broken = Vec::new();
        for (_, Connection { peer, link, spoke, .. }) in &mut self.connections {
            match link.flush(&mut self.finished) {
                Ok(0) => {}
                Ok(bytes) => {
                    *spoke = now;
                    self.metrics.fabric_sent_bytes.inc_by(bytes as u64);
                }
                Err(cause) => broken.push((peer.clone(), cause)),
            }
        }
        broken.into_iter().for_each(|(peer, cause)| self.lose(&peer, cause));
    }

    /// Sends heartbeats, and drops peers that have been silent for too long.
    pub fn tick(&mut self, now: Instant) {
        let mut silent = Vec::new();
        for (_, connection) in &mut self.connections {
            if now - connection.heard > self.timeout {
                silent.push(connection.peer.clone());
            } else if now - connection.spoke > connection.heartbeat {
                connection.link.send(&Header::new(FrameKind::Heartbeat, Key::default()), &[]);
            }
        }
        let timeout = humantime::format_duration(self.timeout);
        silent.iter().for_each(|peer| {
            self.lose(peer, error!(NodeLost, "nothing heard for {timeout} (fabric.timeout)"))
        });
    }

    pub fn arm(&mut self) -> Readiness {
        let has_news =
            !(self.messages.is_empty() && self.finished.is_empty() && self.lost.is_empty());
        let is_busy =
            has_news || self.connections.iter_mut().any(|(_, c)| c.link.arm() == Readiness::Busy);
        if is_busy { Readiness::Busy } else { Readiness::Armed }
    }

    pub fn is_streaming(&self) -> bool {
        self.connections.iter().any(|(_, connection)| connection.link.is_streaming())
    }

    pub fn hang_up(&mut self) {
        self.connections.iter_mut().for_each(|(_, connection)| connection.link.hang_up());
    }

    pub fn is_connected(&self) -> bool {
        !self.connections.is_empty()
    }
}

impl Queued {
    fn ticket(&self) -> Option<Ticket> {
        match self {
            Self::Bulk(.., ticket) => Some(*ticket),
            Self::Message(..) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_team_that_comes_as_a_dial_fails_gets_a_dial_of_its_own() {
        let (dials, mut asked) = tokio::sync::mpsc::unbounded_channel();
        let metrics = Arc::new(Metrics::new().unwrap());
        let mut fabric = Fabric::new("here:1".into(), dials, Duration::from_secs(1), metrics);
        let (peer, cause): (Peer, _) = ("there:1".into(), error!(NodeLost, "no"));
        let [old, new] = [(); 2].map(|()| (Arc::new(Key::random().unwrap()), Expectation::Member));

        fabric.connect(&peer, &old.0, old.1);
        let denied = lock(&asked.try_recv().unwrap().wishes).clone();
        fabric.connect(&peer, &new.0, new.1);
        fabric.end_dial(&peer, &denied, cause.clone());
        assert!(fabric.lost.is_empty());

        let denied = lock(&asked.try_recv().unwrap().wishes).clone();
        assert!(denied == [old, new]);
        fabric.end_dial(&peer, &denied, cause);
        assert_eq!(fabric.lost.len(), 1);
        assert!(asked.is_empty());
    }
}
