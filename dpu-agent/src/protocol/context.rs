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
    pub fn emit(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    pub fn reply(&mut self, request: RequestId, reply: Reply) {
        self.emit(Effect::Reply(request, reply));
    }

    pub fn connect(&mut self, peer: &Peer, team: TeamKey, wish: (&Credential, Expectation)) {
        if *peer != self.config.address {
            let (peer, credential, expectation) = (peer.clone(), wish.0.clone(), wish.1);
            self.emit(Effect::Connect { peer, team, credential, expectation });
        }
    }

    pub fn notify(&mut self, peer: &Peer, team: TeamKey, notice: &Notice) {
        self.notify_all([peer], team, notice);
    }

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
