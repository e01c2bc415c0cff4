//! Who uses an aggregator. A node offers it to a team only while connected to it; the meeting agent
//! reserves it if every node has offered; and the aggregator serves the team if it has room.

use super::Engine;
use super::group::Group;
use super::team::{Phase, Team};
use crate::fabric::{Enrolment, Expectation, Notice, Peer, Roster};
use crate::settings::Role;
use dpucoll_common::auth::Key;
use dpucoll_common::{Error, error};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// After the aggregator has been slow to fail, teams form without trying it for this long.
const SHUN_FOR: Duration = Duration::from_secs(30);

/// A node's dealings with its aggregator.
#[derive(Default)]
pub struct Uplink {
    /// Enrolments that wait for the connection, each with its team, and since when.
    held: Vec<(Key, Enrolment, Instant)>,
    shunned_until: Option<Instant>,
}

impl Engine {
    /// Enrols a rank at its team's meeting, once it is known whether the aggregator can be reached.
    pub(super) fn send_enrolment(&mut self, key: Key, enrolment: Enrolment) {
        self.uplink.held.push((key, enrolment, self.now));
        let is_shunned = self.uplink.shunned_until.is_some_and(|until| self.now < until);
        match self.settings.fabric.aggregator.as_deref().map(Peer::from) {
            Some(hub) if hub != self.io.fabric.address && !is_shunned => {
                self.io.fabric.connect(&hub, &Arc::default(), Expectation::Member);
                if self.io.fabric.is_connected_to(&hub) {
                    self.release_enrolments(Some(hub));
                }
            }
            _ => self.release_enrolments(None),
        }
    }

    /// A connection to `peer` has been made, or has failed.
    pub(super) fn note_uplink(&mut self, peer: &Peer, failure: Option<&Error>) {
        let Some((.., since)) = self
            .uplink
            .held
            .first()
            .filter(|_| self.settings.fabric.aggregator.as_deref() == Some(peer))
        else {
            return;
        };
        if let Some(cause) = failure {
            tracing::warn!(%peer, cause = ?cause.to_string(), "teams form without the aggregator");
            self.uplink.shunned_until =
                (self.now - *since > Duration::from_secs(1)).then(|| self.now + SHUN_FOR);
        }
        self.release_enrolments(failure.is_none().then(|| peer.clone()));
    }

    fn release_enrolments(&mut self, aggregator: Option<Peer>) {
        for (key, mut enrolment, _) in self.uplink.held.drain(..) {
            enrolment.tuning.aggregator = aggregator.clone();
            if let Some(Team { phase: Phase::Forming(forming), fault, .. }) = self.teams.get(&key) {
                enrolment.refusal = fault.clone();
                self.io.fabric.notify(&forming.meeting, key, &Notice::Enrol(enrolment));
            }
        }
    }

    /// At an aggregator: takes a team on, if there is room.
    pub(super) fn reserve(&mut self, key: Key, meeting: &Peer, roster: Roster) {
        let has_room = self.settings.role == Role::Aggregator
            && self.teams.len() < self.settings.limits.aggregated_teams;
        let is_reachable = roster.agents.iter().all(|agent| self.directory.knows(agent));
        let group = Group::of_team(key, Arc::default(), roster, None)
            .ok()
            .filter(|_| has_room && is_reachable && !self.teams.contains_key(&key));
        self.io.fabric.notify(meeting, key, &Notice::Reserved(group.is_some()));
        match group {
            Some(group) => {
                let (size, phase) = (group.topology.size(), Phase::Formed(Rc::new(group)));
                self.teams.insert(
                    key,
                    Team::new(&format!("met at {meeting}"), size, Default::default(), phase),
                );
            }
            None if !has_room => self.metrics.count_error(dpucoll_common::ErrorKind::LimitReached),
            None => {}
        }
    }
}

pub fn aggregator_lost(peer: &Peer, cause: &Error) -> Error {
    error!(NodeLost, "lost the aggregator at {peer}: {cause}")
}
