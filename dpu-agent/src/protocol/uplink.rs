//! A node's connection to its helper, which it offers to a team only while connected to it.

use super::context::Context;
use super::interface::{Effect, Expectation, News};
use crate::wire::{Credential, Offer, Peer, TeamKey};
use dpucoll_common::Error;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// After the helper has been slow to fail, teams form without trying it for this long.
const SHUN_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
enum State {
    #[default]
    Idle,
    /// Since when, and the teams whose enrolments wait for the outcome.
    Dialling(Instant, BTreeSet<TeamKey>),
    Connected,
    Shunned(Instant),
}

#[derive(Default)]
pub struct Uplink(State);

impl Uplink {
    /// The helper to offer to a team, if any. `None` while that is not known.
    pub fn offer(&mut self, team: TeamKey, cx: &mut Context) -> Option<Option<Offer>> {
        let Some(offer) = cx.config.offer.clone().filter(|own| *own.peer() != cx.config.address)
        else {
            return Some(None);
        };
        match &mut self.0 {
            State::Connected => return Some(Some(offer)),
            State::Shunned(until) if cx.now < *until => return Some(None),
            State::Dialling(_, waiting) => _ = waiting.insert(team),
            State::Idle | State::Shunned(_) => {
                cx.connect(
                    offer.peer(),
                    TeamKey::default(),
                    (&Credential::default(), Expectation::Member),
                );
                self.0 = State::Dialling(cx.now, [team].into());
            }
        }
        None
    }

    pub fn forget(&mut self, team: TeamKey) {
        if let State::Dialling(_, waiting) = &mut self.0 {
            waiting.remove(&team);
        }
    }

    /// A connection has been made, or has failed. Returns the teams that waited for it, and what to offer.
    pub fn note(
        &mut self,
        peer: &Peer,
        failure: Option<&Error>,
        cx: &mut Context,
    ) -> (BTreeSet<TeamKey>, Option<Offer>) {
        if cx.config.offer.as_ref().map(Offer::peer) != Some(peer) {
            return Default::default();
        }
        let next = if failure.is_none() { State::Connected } else { State::Idle };
        let State::Dialling(since, waiting) = std::mem::replace(&mut self.0, next) else {
            return Default::default();
        };
        if let Some(cause) = failure {
            cx.emit(Effect::News(News::NoHelper(peer.clone(), cause.clone())));
            if cx.now - since > Duration::from_secs(1) {
                self.0 = State::Shunned(cx.now + SHUN_FOR);
            }
        }
        (waiting, cx.config.offer.clone().filter(|_| failure.is_none()))
    }
}
