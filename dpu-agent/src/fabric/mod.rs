//! The fabric: one connection to each other agent, made on first use and shared by teams.

#[cfg(feature = "verbs")]
mod arrivals;
mod dialling;
mod directory;
mod link;
mod stream;
mod tcp;
#[cfg(feature = "verbs")]
mod verbs;

pub use dialling::{Dial, Wish};
pub use directory::{Claim, Directory};
pub use link::{Destination, Inbound, Link, SharedQueue};
pub use tcp::TcpLink;
#[cfg(feature = "verbs")]
pub use verbs::VerbsLink;

use crate::transfer::{Finished, Readiness, WorkId};
use crate::wire::{FrameKind, Header, Message, Peer, ShardId, TeamKey};
use dialling::{Dialling, Queued};
use dpucoll_common::memory::Window;
use dpucoll_common::rounds::Latency;
use dpucoll_common::{Error, error};
use foldhash::HashMap;
use slab::Slab;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The terms of a connection that is ready.
pub struct Linked {
    pub peer: Peer,
    /// How long the other end bears silence, which need not be as long as this agent does.
    pub timeout: Duration,
    pub version: u32,
    pub latency: Latency,
    /// Keeps other connections to the peer away until it is dropped.
    #[expect(dead_code, reason = "held only to be dropped later")]
    pub claim: Box<dyn Send>,
}

/// A connection that has ended, or a dial that has failed.
pub struct Loss {
    pub peer: Peer,
    pub cause: Error,
    /// For a dial: the teams that it was for.
    pub diallers: Option<Vec<TeamKey>>,
    /// To be reported after the peer's teams have failed, since only their errors name its ranks.
    pub unfinished: Vec<Finished>,
}

enum Contact {
    Dialling(Dialling),
    Connected(usize),
}

struct Connection {
    link: Box<dyn Link>,
    terms: Linked,
    heard: Instant,
    spoke: Instant,
    is_active: bool,
    queues: Vec<Arc<dyn SharedQueue>>,
}

/// What has happened on the fabric, for the driver to take.
#[derive(Default)]
pub struct Happenings {
    pub messages: Vec<Message>,
    pub finished: Vec<Finished>,
    pub losses: Vec<Loss>,
    pub dials: Vec<Dial>,
    pub sent_bytes: usize,
    pub received_bytes: usize,
}

pub struct Fabric {
    contacts: HashMap<Peer, Contact>,
    connections: Slab<Connection>,
    /// Those that are not idle, so that a turn costs nothing for the rest.
    active: Vec<usize>,
    /// With how many connections use each.
    queues: Vec<(Arc<dyn SharedQueue>, usize)>,
    pub shard: ShardId,
    timeout: Duration,
    pub new: Happenings,
}

fn unsent(peer: &Peer, cause: &Error, work: impl IntoIterator<Item = WorkId>) -> Vec<Finished> {
    let outcome = || Err(error!(NodeLost, "lost the agent at {peer}: {cause}"));
    work.into_iter().map(|work| Finished { work, outcome: outcome() }).collect()
}

impl Fabric {
    pub fn new(shard: ShardId, timeout: Duration) -> Self {
        Self {
            contacts: HashMap::default(),
            connections: Slab::new(),
            active: Vec::new(),
            queues: Vec::new(),
            shard,
            timeout,
            new: Happenings::default(),
        }
    }

    fn activate(&mut self, index: usize) -> &mut dyn Link {
        let Connection { link, is_active, .. } = &mut self.connections[index];
        if !std::mem::replace(is_active, true) {
            self.active.push(index);
        }
        &mut **link
    }

    pub fn connect(&mut self, peer: Peer, team: TeamKey, wish: Wish) {
        match self.contacts.get_mut(&peer) {
            Some(Contact::Connected(_)) => {}
            Some(Contact::Dialling(dialling)) => dialling.add(team, wish),
            None => {
                let mut dialling = Dialling::new(peer.clone(), self.shard);
                dialling.add(team, wish);
                self.new.dials.push(dialling.dial.clone());
                self.contacts.insert(peer, Contact::Dialling(dialling));
            }
        }
    }

    /// These teams no longer wait for the connection. Returns their work that will never be sent.
    fn stop_waiting(&mut self, peer: &Peer, teams: &[TeamKey]) -> Vec<WorkId> {
        let Some(Contact::Dialling(dialling)) = self.contacts.get_mut(peer) else {
            return Vec::new();
        };
        let work = teams.iter().flat_map(|team| dialling.remove(*team)).collect();
        if dialling.is_unwanted() {
            self.contacts.remove(peer);
        }
        work
    }

    pub fn withdraw(&mut self, peer: &Peer, team: TeamKey) {
        let work = self.stop_waiting(peer, &[team]);
        self.new.finished.extend(unsent(peer, &error!(NodeLost, "it was never reached"), work));
    }

    /// Sends to a peer that is connected, or being dialled for the frame's team. To any other, nothing is sent.
    pub fn send(&mut self, peer: &Peer, mut header: Header, body: &[u8]) {
        header.len = body.len() as u32;
        match self.contacts.get_mut(peer) {
            Some(&mut Contact::Connected(index)) => self.activate(index).send(&header, body),
            Some(Contact::Dialling(dialling)) => dialling
                .queue(header.team)
                .into_iter()
                .for_each(|queue| queue.push(Queued::Message(header, body.into()))),
            None => {}
        }
    }

    pub fn send_bulk(&mut self, peer: &Peer, mut header: Header, window: Window, work: WorkId) {
        header.len = window.len() as u32;
        let queue = match self.contacts.get_mut(peer) {
            Some(&mut Contact::Connected(index)) => {
                return self.activate(index).send_bulk(&header, window, work);
            }
            Some(Contact::Dialling(dialling)) => dialling.queue(header.team),
            None => None,
        };
        match queue {
            Some(queue) => queue.push(Queued::Bulk(header, window, work)),
            // The loss that explains it has yet to be handled.
            None => match self.new.losses.iter_mut().rfind(|loss| loss.peer == *peer) {
                Some(loss) => loss.unfinished.extend(unsent(peer, &loss.cause, [work])),
                None => {
                    self.new.finished.extend(unsent(peer, &error!(NodeLost, "it has gone"), [work]))
                }
            },
        }
    }

    /// The number that the next connection will have.
    pub fn next_index(&self) -> usize {
        self.connections.vacant_key()
    }

    pub fn adopt(&mut self, mut link: Box<dyn Link>, terms: Linked, now: Instant) {
        let contact = Contact::Connected(self.next_index());
        if let Some(Contact::Dialling(dialling)) = self.contacts.insert(terms.peer.clone(), contact)
        {
            dialling.send_all(&mut *link);
        }
        link.set_number(self.next_index());
        let queues = link.shared_queues();
        for queue in &queues {
            match self.queues.iter_mut().find(|(known, _)| Arc::ptr_eq(known, queue)) {
                Some((_, users)) => *users += 1,
                None => self.queues.push((queue.clone(), 1)),
            }
        }
        let connection =
            Connection { link, terms, heard: now, spoke: now, is_active: true, queues };
        self.active.push(self.connections.insert(connection));
    }

    /// A dial has failed for the teams `denied`. Any that have come since then get another.
    pub fn end_dial(&mut self, dial: Dial, denied: Vec<TeamKey>, cause: Error) {
        let is_current = |own: &Self| matches!(own.contacts.get(&dial.peer), Some(Contact::Dialling(now)) if Arc::ptr_eq(&now.dial.wishes, &dial.wishes));
        if is_current(self) {
            let unfinished = unsent(&dial.peer, &cause, self.stop_waiting(&dial.peer, &denied));
            self.new.losses.push(Loss {
                peer: dial.peer.clone(),
                cause,
                diallers: Some(denied),
                unfinished,
            });
            if is_current(self) {
                self.new.dials.push(dial.clone());
            }
        }
    }

    pub fn lose(&mut self, peer: &Peer, cause: Error) {
        match self.contacts.get(peer) {
            Some(Contact::Dialling(dialling)) => {
                self.end_dial(dialling.dial.clone(), dialling.teams(), cause)
            }
            Some(&Contact::Connected(index)) => {
                self.contacts.remove(peer);
                self.active.retain(|active| *active != index);
                self.release_unused_queues(index, &[]);
                let work = self.connections.remove(index).link.close(&cause.to_string());
                let unfinished = unsent(peer, &cause, work);
                self.new.losses.push(Loss {
                    peer: peer.clone(),
                    cause,
                    diallers: None,
                    unfinished,
                });
            }
            None => {}
        }
    }

    /// A device that has failed is not free until its queues have gone.
    fn release_unused_queues(&mut self, index: usize, in_use: &[Arc<dyn SharedQueue>]) {
        let is_in = |all: &[Arc<_>], queue| all.iter().any(|own| Arc::ptr_eq(own, &queue));
        let before = std::mem::replace(&mut self.connections[index].queues, in_use.into());
        self.queues.retain_mut(|(queue, users)| {
            *users -= usize::from(is_in(&before, queue.clone()) && !is_in(in_use, queue.clone()));
            *users > 0
        });
    }

    pub fn note_queues_wakeup(&self) {
        self.queues.iter().for_each(|(queue, _)| queue.note_wakeup());
    }

    /// Returns whether any link has news.
    fn poll_queues(&mut self) -> bool {
        let (Self { queues, connections, active, .. }, mut has_news) = (self, false);
        for (queue, _) in queues {
            queue.poll(&mut |index| {
                let Some(connection) = connections.get_mut(index) else { return };
                if !std::mem::replace(&mut connection.is_active, true) {
                    active.push(index);
                }
                has_news = true;
            });
        }
        has_news
    }

    pub fn note_wakeup(&mut self, index: usize) {
        if self.connections.contains(index) {
            self.activate(index).note_wakeup();
        }
    }

    pub fn index_of(&self, peer: &Peer) -> Option<usize> {
        if let Contact::Connected(index) = self.contacts.get(peer)? { Some(*index) } else { None }
    }

    /// Returns whether anything arrived.
    pub fn receive(
        &mut self,
        now: Instant,
        destination_of: &mut dyn FnMut(&Peer, &Header) -> Option<Destination>,
    ) -> bool {
        self.poll_queues();
        let (mut broken, mut total) = (Vec::new(), 0);
        let Happenings { messages, finished, .. } = &mut self.new;
        for index in &self.active {
            let Connection { link, terms: Linked { peer, .. }, heard, .. } =
                &mut self.connections[*index];
            match link.receive(&mut Inbound { peer, messages, finished, destination_of }) {
                Ok(0) => {}
                Ok(bytes) => (*heard, total) = (now, total + bytes),
                Err(cause) => broken.push((peer.clone(), cause)),
            }
        }
        self.new.received_bytes += total;
        broken.into_iter().for_each(|(peer, cause)| self.lose(&peer, cause));
        total > 0
    }

    /// Sends what has been queued since the last call, in as few writes as possible.
    pub fn flush(&mut self, now: Instant) {
        let mut broken = Vec::new();
        self.active.retain(|index| {
            let Connection { link, terms, spoke, is_active, .. } = &mut self.connections[*index];
            match link.flush(&mut self.new.finished) {
                Ok(0) => {}
                Ok(bytes) => (*spoke, self.new.sent_bytes) = (now, self.new.sent_bytes + bytes),
                Err(cause) => broken.push((terms.peer.clone(), cause)),
            }
            *is_active = !link.is_idle();
            *is_active
        });
        broken.into_iter().for_each(|(peer, cause)| self.lose(&peer, cause));
    }

    /// Sends heartbeats, and drops peers that have been silent for too long.
    pub fn tick(&mut self, now: Instant) {
        let (mut silent, mut quiet) = (Vec::new(), Vec::new());
        for (index, Connection { link, terms, heard, spoke, is_active, .. }) in
            &mut self.connections
        {
            if link.tick(now) && !std::mem::replace(is_active, true) {
                self.active.push(index);
            }
            if now - *heard > self.timeout {
                silent.push(terms.peer.clone());
            } else if now - *spoke > terms.timeout / 8 {
                quiet.push(index);
            }
        }
        let heartbeat = Header::new(FrameKind::Heartbeat, TeamKey::default());
        quiet.into_iter().for_each(|index| self.activate(index).send(&heartbeat, &[]));
        if self.queues.len() > 1 {
            let all = self.connections.iter().map(|(index, own)| (index, own.link.shared_queues()));
            for (index, in_use) in all.collect::<Vec<_>>() {
                self.release_unused_queues(index, &in_use);
            }
        }
        let timeout = humantime::format_duration(self.timeout);
        for peer in silent {
            self.lose(&peer, error!(NodeLost, "nothing heard for {timeout} (fabric.timeout)"));
        }
    }

    pub fn has_news(&self) -> bool {
        !(self.new.messages.is_empty()
            && self.new.finished.is_empty()
            && self.new.losses.is_empty())
    }

    /// Whether a turn would find nothing to do.
    pub fn is_idle(&self) -> bool {
        self.active.is_empty() && self.queues.is_empty() && !self.has_news()
    }

    pub fn arm(&mut self) -> Readiness {
        self.queues.iter().for_each(|(queue, _)| queue.arm());
        let is_busy = self.has_news()
            || self.poll_queues()
            || self
                .active
                .iter()
                .any(|index| self.connections[*index].link.arm() == Readiness::Busy);
        if is_busy { Readiness::Busy } else { Readiness::Armed }
    }

    pub fn is_streaming(&self) -> bool {
        self.active.iter().any(|index| self.connections[*index].link.is_streaming())
    }

    pub fn hang_up(&mut self) {
        let all: Vec<_> = self.connections.iter().map(|(index, _)| index).collect();
        all.into_iter().for_each(|index| self.activate(index).hang_up());
    }

    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    pub fn versions(&self) -> BTreeMap<String, u32> {
        self.connections
            .iter()
            .map(|(_, own)| (own.terms.peer.to_string(), own.terms.version))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Expectation;
    use dpucoll_common::auth::Key;
    use dpucoll_common::lock;

    #[test]
    fn a_dial_fails_only_the_teams_that_it_tried_and_ends_when_nobody_wants_it() {
        let (mut fabric, peer) =
            (Fabric::new(ShardId::MAIN, Duration::from_secs(1)), Peer::from("there:1"));
        let [old, new] = [(); 2].map(|()| TeamKey::of(&Key::random().unwrap()));
        for team in [old, new] {
            fabric.connect(peer.clone(), team, (Arc::default(), Expectation::Member));
        }
        let [dial] = std::mem::take(&mut fabric.new.dials).try_into().ok().unwrap();
        fabric.end_dial(dial, vec![old], error!(NodeLost, "no"));
        assert_eq!(fabric.new.losses[0].diallers, Some(vec![old]));

        let again = fabric.new.dials.pop().unwrap();
        assert!(lock(&again.wishes).keys().eq([&new]));
        fabric.withdraw(&peer, new);
        assert!(lock(&again.wishes).is_empty() && fabric.contacts.is_empty());
    }
}
