//! What every part of the protocol is given: the time, the settings, the accounts and a place for effects.

use super::accounts::Accounts;
use super::interface::{Body, Config, Effect, Effects, Expectation, Reply, RequestId};
use crate::wire::{Credential, FrameKind, Header, Notice, Peer, TeamKey};
use dpucoll_common::rounds::Latency;
use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

pub struct Context {
    pub now: Instant,
    pub config: Config,
    pub accounts: Accounts,
    pub effects: Effects,
    /// Of the agents that this one is connected to.
    pub latencies: BTreeMap<Peer, Latency>,
    /// From this agent to itself, as when a team meets here.
    pub own_notices: VecDeque<(TeamKey, Notice)>,
}

impl Context {
    /// Queues an effect for the driver.
    pub fn emit(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    /// Answers a host's request.
    pub fn reply(&mut self, request: RequestId, reply: Reply) {
        self.emit(Effect::Reply(request, reply));
    }

    /// Asks for a connection for the team, unless the peer is this agent.
    pub fn connect(
        &mut self,
        peer: &Peer,
        team: TeamKey,
        credential: &Credential,
        expectation: Expectation,
    ) {
        if *peer != self.config.address {
            let (peer, credential) = (peer.clone(), credential.clone());
            self.emit(Effect::Connect { peer, team, credential, expectation });
        }
    }

    /// Sends a notice about a team. The peer may be this agent.
    pub fn notify(&mut self, peer: &Peer, team: TeamKey, notice: &Notice) {
        self.notify_all([peer], team, notice);
    }

    /// Like `notify`, and encodes it once.
    pub fn notify_all<'a>(
        &mut self,
        peers: impl IntoIterator<Item = &'a Peer>,
        team: TeamKey,
        notice: &Notice,
    ) {
        let mut body = None;
        for peer in peers {
            if *peer == self.config.address {
                self.own_notices.push_back((team, notice.clone()));
            } else {
                let body = Body::from_slice(body.get_or_insert_with(|| notice.encode()));
                self.emit(Effect::Send(peer.clone(), Header::new(FrameKind::Notice, team), body));
            }
        }
    }
}
