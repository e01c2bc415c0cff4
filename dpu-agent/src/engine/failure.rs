//! Turns deaths, departures and broken links into errors on exactly the operations that need them.
//!
//! A rank or node that has done its part of an operation may go without harming it. Anything else
//! that goes wrong fails the whole team, and each node tells its neighbours.

use super::aggregation::aggregator_lost;
use super::group::name_ranks;
use super::session::{Membership, SessionState};
use super::team::{Phase, Presence};
use super::{Engine, SessionId};
use crate::fabric::{Enrolment, Expectation, Notice, Peer};
use crate::schedule::NodeId;
use dpucoll_common::auth::Key;
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, error};

pub fn node_lost(peer: &Peer, ranks: Vec<Rank>, cause: &Error) -> Error {
    let first = ranks.first().map_or(0, |rank| rank.0);
    error!(NodeLost, "lost the agent of {} at {peer}: {cause}", name_ranks(ranks)).blaming(first)
}

impl Engine {
    pub(super) fn fail_team(&mut self, key: Key, fault: Error) {
        let Some(team) = self.teams.get_mut(&key).filter(|team| team.fault.is_none()) else {
            return;
        };
        tracing::warn!(team = ?team.name, error = ?fault.to_string(), "team failed");
        self.metrics.count_error(fault.kind());
        team.fault = Some(fault.clone());
        let mut waiters = Vec::new();
        let mut posts = Vec::new();
        match &mut team.phase {
            Phase::Forming(forming) => {
                self.io.fabric.notify(&forming.meeting, key, &Notice::Abandon(fault.clone()));
                (waiters, posts) =
                    (std::mem::take(&mut forming.waiters), std::mem::take(&mut forming.posts));
            }
            Phase::Formed(group) => group.notify(
                &mut self.io.fabric,
                group.neighbours(),
                &Notice::Failed(fault.clone()),
            ),
            Phase::Refused => {}
        }
        for operation in team.operations.values() {
            self.operations[operation.0].stir(*operation, &mut self.runnable);
        }
        for session in team.members.values().filter_map(|member| member.session()) {
            let triggered = &mut self.io.sessions[session.0].triggered;
            let is_idle = |post: &super::Post| {
                post.trigger.as_ref().is_none_or(|trigger| !trigger.is_polling)
            };
            posts.extend(
                triggered
                    .extract_if(.., |_, post| post.team == key && is_idle(post))
                    .map(|(_, post)| post),
            );
        }
        self.released.extend(posts.into_iter().map(|post| (post, Ok(()))));
        waiters.into_iter().for_each(|debt| self.complete(debt, Err(&fault)));
        self.answer_probes(key);
        self.fail_forming_children(key);
        self.reap_team(key);
    }

    /// A team cannot form if one of the ranks that it is drawn from may never come.
    fn fail_forming_children(&mut self, parent: Key) {
        let Some(parent) = self.teams.get(&parent) else { return };
        let hindered = |(child, members): (&Key, &Vec<Rank>)| {
            Some((*child, parent.hindrance(members)?.clone()))
        };
        let children: Vec<_> = parent.forming_children.iter().filter_map(hindered).collect();
        children.into_iter().for_each(|(child, fault)| self.fail_team(child, fault));
    }

    /// Fails the team now if an operation in flight can no longer finish.
    pub(super) fn fail_if_hopeless(&mut self, key: Key) {
        let Some(team) = self.teams.get(&key).filter(|team| team.fault.is_none()) else { return };
        if let Some(cause) = team
            .operations
            .values()
            .find_map(|operation| self.operations[operation.0].obstacle(team))
        {
            self.fail_team(key, cause.clone());
        }
    }

    pub(super) fn depart(&mut self, key: Key, rank: Rank, cause: Error) {
        if let Some(member) = self.member(key, rank) {
            member.presence = Presence::Gone(cause);
            self.answer_probes(key);
            self.advance_shrink(key);
            self.fail_if_hopeless(key);
            self.reap_team(key);
        }
    }

    /// Spreads the news of a death at once, so that nobody learns of it only through a slow rank.
    pub(super) fn doom(&mut self, key: Key, sequence: u64, cause: Error) {
        let Some(team) = self.teams.get_mut(&key) else { return };
        let rank = Rank(cause.rank().unwrap_or(0));
        if team.fault.is_some()
            || rank.0 >= team.size
            || team.dead.insert(rank, cause.clone()).is_some()
        {
            return;
        }
        if let Some(group) = team.group() {
            group.notify(
                &mut self.io.fabric,
                group.neighbours(),
                &Notice::Doomed { sequence, cause: cause.clone() },
            );
        }
        team.doom =
            team.doom.take().into_iter().chain([(sequence, cause)]).min_by_key(|doom| doom.0);
        self.fail_forming_children(key);
        self.fail_if_hopeless(key);
    }

    /// Handles a notice from another node of a team that has formed.
    pub(super) fn hear_member(&mut self, key: Key, node: NodeId, notice: Notice) {
        match notice {
            Notice::Failed(fault) => {
                // A node that has forgotten the team no longer knows why, but said so when it left.
                let parting = self.teams.get(&key).and_then(|team| team.silent.get(&node).cloned());
                self.fail_team(key, parting.unwrap_or(fault));
            }
            Notice::Shrink(ballot) => self.hear_ballot(key, node, ballot),
            Notice::Doomed { sequence, cause } => self.doom(key, sequence, cause),
            Notice::Retired(cause) => {
                if let Some(team) = self.teams.get_mut(&key) {
                    team.silent.entry(node).or_insert(cause);
                }
                self.fail_if_hopeless(key);
                self.advance_shrink(key);
                self.reap_team(key);
            }
            Notice::RollCall(id) => self.answer_roll_call(key, node, id),
            Notice::Absent(id, ranks) => self.hear_absentees(key, node, id, ranks),
            _ => {}
        }
    }

    pub(super) fn lose_peer(&mut self, peer: &Peer, cause: &Error) {
        tracing::debug!(%peer, cause = ?cause.to_string(), "connection ended");
        self.note_uplink(peer, Some(cause));
        self.rendezvous.lose(peer, cause, &mut self.io.fabric);
        for key in self.teams.keys().copied().collect::<Vec<_>>() {
            let Some(team) = self.teams.get_mut(&key) else { continue };
            match &team.phase {
                Phase::Forming(forming) if forming.meeting == *peer => {
                    let fault = cause.clone().within(format_args!(
                        "cannot reach the agent at {peer}, where the team meets"
                    ));
                    // The enrolment may have been lost with the link, and the others would wait for it.
                    self.io.fabric.connect(peer, &team.credential, Expectation::Running);

                    let lost = node_lost(
                        &self.io.fabric.address,
                        team.members.keys().copied().collect(),
                        cause,
                    );
                    self.io.fabric.notify(
                        peer,
                        key,
                        &Notice::Enrol(Enrolment { refusal: Some(lost), ..forming.first.clone() }),
                    );
                    self.form(key, Err(fault));
                }
                Phase::Formed(group) => {
                    if let Some(node) =
                        group.node_at(peer).filter(|node| !team.silent.contains_key(node))
                    {
                        let fault = match group.aggregator() == Some(node) {
                            true => aggregator_lost(peer, cause),
                            false => node_lost(peer, group.ranks_on(node).collect(), cause),
                        };
                        team.silent.insert(node, fault.clone());
                        self.fail_team(key, fault);
                    }
                }
                _ => {}
            }
        }
    }

    pub(super) fn host_has_gone(&mut self, id: SessionId) {
        self.read_last_requests(id);
        self.close_session(id, "has ended");
    }

    /// The control plane has seen the host go, and will not name this session again.
    pub(super) fn release_session(&mut self, id: SessionId) {
        self.host_has_gone(id);
        self.io.sessions[id.0].is_held = false;
        self.reap_session(id);
    }

    pub(super) fn expel(&mut self, id: SessionId, cause: &Error) {
        tracing::warn!(host = %self.io.sessions[id.0].host, cause = ?cause.to_string(), "host expelled");
        self.close_session(id, &format!("was cut off: {cause}"));
    }

    pub(super) fn close_all_sessions(&mut self) {
        for id in self.io.sessions.iter().map(|(index, _)| SessionId(index)).collect::<Vec<_>>() {
            self.read_last_requests(id);
            self.close_session(id, "lost its agent, which was stopped");
        }
    }

    fn close_session(&mut self, id: SessionId, how: &str) {
        let Some(session) =
            self.io.sessions.get_mut(id.0).filter(|session| session.state == SessionState::Open)
        else {
            return;
        };
        session.state = SessionState::Closed;
        session.teams.clear();
        self.poller.forget(session.link.bell());
        session.link.close(&error!(RankLost, "it {how}"));
        let host = session.host.clone();
        let members = self
            .teams
            .iter()
            .flat_map(|(key, team)| team.members.iter().map(move |member| (*key, member)));
        let own = members.filter(|(_, (_, member))| member.session() == Some(id));
        for Membership { team, rank } in
            own.map(|(team, (rank, _))| Membership { team, rank: *rank }).collect::<Vec<_>>()
        {
            let cause = error!(RankLost, "{rank} ({host} at {}) {how}", self.io.fabric.address)
                .blaming(rank.0);
            let is_forming = self.teams.get(&team).is_some_and(|team| team.group().is_none());
            match self.member(team, rank).map(|member| (member.pending, member.posted)) {
                Some((0, posted)) if !is_forming => self.doom(team, posted, cause.clone()),
                _ => self.fail_team(team, cause.clone()),
            }
            self.depart(team, rank, cause);
        }
        self.reap_session(id);
    }

    pub(super) fn reap_session(&mut self, id: SessionId) {
        let is_drained = |session: &&mut super::Session| {
            session.state == SessionState::Closed && session.pending == 0
        };
        if let Some(session) = self.io.sessions.get_mut(id.0).filter(is_drained) {
            session.ended = None;
            if !session.is_held {
                self.io.sessions.remove(id.0);
            }
        }
    }
}
