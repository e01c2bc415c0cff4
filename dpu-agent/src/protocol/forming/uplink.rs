//! A node's connection to its helper, which it offers to a team only while connected to it.
//!
//! It is `Idle` until a team needs it, `Dialling` while teams wait to enrol, and then `Connected`. A failure makes it
//! `Idle` again or, if it was slow in coming, `Shunned` for a while. Every team that waits gets one answer.

use crate::protocol::context::Context;
use crate::protocol::interface::{Effect, Expectation, News};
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
                    &Credential::default(),
                    Expectation::Member,
                );
                self.0 = State::Dialling(cx.now, [team].into());
            }
        }
        None
    }

    /// The team no longer waits for the dial.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Config;
    use crate::protocol::examples::{Cluster, address, config, context};

    #[test]
    fn a_team_waits_for_the_dial_and_forms_without_a_helper_that_cannot_be_reached() {
        let mut cluster = Cluster::with_aggregator(true);
        cluster.kill_agent(2);
        [0, 1].into_iter().for_each(|rank| cluster.join(rank as usize, rank, 2));
        assert_eq!(cluster.agent(1).status()[0].state, "ready");
    }

    #[test]
    fn a_helper_that_was_slow_to_fail_is_not_tried_for_a_while() {
        let cx = &mut context(Config { offer: Some(Offer::Aggregator(address(1))), ..config(0) });
        let (mut uplink, team) = (Uplink::default(), TeamKey::default());
        assert!(uplink.offer(team, cx).is_none());
        cx.now += Duration::from_secs(2);
        assert_eq!(
            uplink.note(&address(1), Some(&dpucoll_common::error!(TimedOut, "no answer")), cx).0,
            [team].into()
        );
        assert!(matches!(uplink.offer(team, cx), Some(None)));
        cx.now += SHUN_FOR;
        assert!(uplink.offer(team, cx).is_none());
    }
}
