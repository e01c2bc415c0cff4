//! The earlier agents that still serve their jobs. The newest agent has the listening sockets, and passes each of
//! them the connections that are theirs: those of its jobs' processes, and those of peers that name it.
//!
//! Agents that share an address need names of their own. An agent's *generation* is the number of zeros before its
//! port, so every program that knows addresses can dial it. Settings name generation 0.

use super::channel::Channel;
use crate::telemetry::JobKey;
use crate::wire::{Hello, Peer};
use dpucoll_common::auth::Key;
use dpucoll_common::control::Request;
use dpucoll_common::limits::MAX_REPLY_BYTES;
use dpucoll_common::lock;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

/// A connection's first message, which comes with its socket.
#[derive(Serialize, Deserialize)]
pub enum Passed {
    Host(serde_json::Value),
    Peer(serde_json::Value),
}

/// A peer's greeting, as it is passed on.
#[derive(Serialize, Deserialize)]
pub struct Introduced {
    #[serde(flatten)]
    pub hello: Hello,
    /// The token that the caller will prove, if a rank has brought it to the newest agent. Settings name the elder
    /// as the place to meet, so it must admit the agents of a job that it has no rank of.
    pub token: Option<Key>,
}

pub struct Elder {
    pub generation: usize,
    pub jobs: HashSet<JobKey>,
    /// It closes when that agent exits.
    pub channel: Channel,
    /// Held for a whole message.
    pub turn: tokio::sync::Mutex<()>,
}

pub enum Addressee {
    Own,
    Elder,
    /// Generation 0, which has ended and is about to start again.
    Coming,
}

#[derive(Default)]
pub struct Elders(Mutex<Vec<Arc<Elder>>>);

pub fn name(address: &str, generation: usize) -> Peer {
    let (host, port) = address.rsplit_once(':').unwrap_or_default();
    format!("{host}:{}{}", "0".repeat(generation), port.trim_start_matches('0')).into()
}

pub fn generation_of(address: &str) -> usize {
    address
        .rsplit(':')
        .next()
        .unwrap_or_default()
        .bytes()
        .take_while(|digit| *digit == b'0')
        .count()
}

impl Elder {
    async fn pass(&self, first: &Passed, connection: &Channel) -> bool {
        let _turn = self.turn.lock().await;
        self.channel.send(first, &[connection.line().as_fd()]).await.is_ok()
    }

    /// It comes as a host's connection does, on a socket of its own.
    pub async fn ask<T: DeserializeOwned>(&self, query: &impl Serialize) -> Option<T> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (own, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
        let first = Passed::Host(serde_json::to_value(query).ok()?);
        if !self.pass(&first, &Channel::new(theirs).ok()?).await {
            return None;
        }
        Some(Channel::new(own).ok()?.receive_up_to(MAX_REPLY_BYTES).await.ok()?.0)
    }
}

impl Elders {
    pub fn add(&self, elder: Elder) {
        lock(&self.0).push(Arc::new(elder));
    }

    pub fn living(&self) -> Vec<Arc<Elder>> {
        let mut all = lock(&self.0);
        // An elder says nothing, so there is something to read only at its end.
        all.retain(|elder| elder.channel.line().read(&mut [0]).is_err());
        all.clone()
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }

    /// Returns whether an elder has taken the connection.
    pub async fn pass_host(&self, job: JobKey, connection: &Channel, hello: &Request) -> bool {
        match self.living().into_iter().find(|elder| elder.jobs.contains(&job)) {
            Some(elder) => {
                elder
                    .pass(
                        &Passed::Host(serde_json::to_value(hello).unwrap_or_default()),
                        connection,
                    )
                    .await
            }
            None => false,
        }
    }

    pub async fn pass_peer(
        &self,
        own: &Peer,
        connection: &Channel,
        caller: &Introduced,
    ) -> Addressee {
        let hello = &caller.hello;
        let wanted = generation_of(&hello.to);
        let is_ours = hello.is_to_aggregator || name(&hello.to, 0) == name(own, 0);
        if !is_ours || wanted == generation_of(own) {
            return Addressee::Own;
        }
        let first = Passed::Peer(serde_json::to_value(caller).unwrap_or_default());
        match self.living().into_iter().find(|elder| elder.generation == wanted) {
            Some(elder) if elder.pass(&first, connection).await => Addressee::Elder,
            _ if wanted == 0 => Addressee::Coming,
            _ => Addressee::Own,
        }
    }
}
