//! Joining teams, their forming, and leaving them in good order.

use super::group::Group;
use super::session::{Debt, Membership, Post};
use super::team::{Forming, Member, Phase, Presence, Team};
use super::{Engine, Life, SessionId};
use crate::fabric::{Enrolment, Expectation, Message, Notice, Peer, Roster};
use crate::schedule::Tuning;
use dpucoll_common::auth::Key;
use dpucoll_common::descriptor::Lane;
use dpucoll_common::error::Context;
use dpucoll_common::team::{JoinRequest, Origin};
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, ErrorKind, Result, ensure, error};
use std::rc::Rc;
use std::sync::Arc;

/// A new team's token and credential, where it meets, and its parent.
type Location = ((Key, Arc<Key>), Peer, Option<(Key, Vec<Rank>)>);

impl Engine {
    pub(super) fn join(&mut self, id: SessionId, handle: u32, request: Result<&[u8]>) {
        let (session, most) = (&self.io.sessions[id.0], self.settings.limits.teams_per_session);
        if session.teams.contains_key(&handle) || session.teams.len() >= 2 * most {
            return self.expel(
                id,
                &error!(Protocol, "it reused a team handle, or keeps joining past its limit"),
            );
        }
        let membership = request.and_then(|request| self.enrol(id, request));
        self.io.sessions[id.0].teams.insert(handle, membership);
    }

    fn enrol(&mut self, id: SessionId, request: &[u8]) -> Result<Membership> {
        let request: JoinRequest =
            serde_json::from_slice(request).or_fail(ErrorKind::Protocol, "bad request to join")?;
        request.check()?;
        let JoinRequest { rank, size, .. } = request;
        if let Origin::Survivors { parent } = request.origin {
            return self.join_survivors(id, self.io.sessions[id.0].membership(parent)?);
        }
        let tuning = Tuning {
            chunk_bytes: self.settings.engine.chunk_size,
            aggregator: None,
            overrides: request
                .algorithms
                .parse()
                .map_err(|error: Error| error.within("DPUCOLL_ALGORITHM"))?,
        };
        let (keys, meeting, parent) = self.locate(id, &request.origin)?;
        let key = keys.0.derive("name", &[]);
        let expectation = match request.origin {
            Origin::Launcher(_) => Expectation::Starting,
            Origin::Id(_) => Expectation::Running,
            _ => Expectation::Member,
        };
        self.io.fabric.connect(&meeting, &keys.1, expectation);

        let most = self.settings.limits.teams_per_session;
        let refusal = match self.teams.get(&key) {
            Some(team) if !matches!(team.phase, Phase::Forming(_)) => {
                return Err(team.fault.clone().unwrap_or(error!(
                    InvalidArgument,
                    "this team id has been used; make a new one"
                )));
            }
            Some(team) if team.members.contains_key(&rank) => {
                Some(error!(Mismatch, "two processes joined as {rank}"))
            }
            Some(team) if team.size != size => Some(error!(
                Mismatch,
                "{rank} joined a team of {size}, others a team of {}", team.size
            )),
            _ if !matches!(self.life, Life::Serving) => {
                Some(error!(AgentUnavailable, "{rank}'s agent is shutting down"))
            }
            _ if self.io.sessions[id.0].teams.len() >= most => Some(error!(
                LimitReached,
                "{rank} is in {most} teams already (limits.teams_per_session)"
            )),
            _ => None,
        };
        let enrolment = Enrolment {
            rank,
            size,
            tuning,
            refusal: refusal.map(|refusal| refusal.blaming(rank.0)),
            is_lazy: matches!(request.origin, Origin::Child { is_lazy: true, .. }),
        };
        if let Some(refusal) = enrolment.refusal.clone() {
            self.io.fabric.notify(&meeting, key, &Notice::Enrol(enrolment));

            return Err(refusal);
        }
        let parent = parent.and_then(|(parent, members)| {
            self.teams.get_mut(&parent)?.forming_children.insert(key, members);
            Some(parent)
        });
        let forming = Forming {
            meeting,
            first: enrolment.clone(),
            parent,
            messages: Vec::new(),
            posts: Vec::new(),
            waiters: Vec::new(),
        };
        let team = self.teams.entry(key).or_insert_with(|| {
            Team::new(&request.name, size, keys, Phase::Forming(Box::new(forming)))
        });
        team.members.insert(rank, Member::new(Presence::Present(id)));
        self.send_enrolment(key, enrolment);
        Ok(Membership { team: key, rank })
    }

    fn locate(&self, id: SessionId, origin: &Origin) -> Result<Location> {
        match origin {
            Origin::Id(id) | Origin::Launcher(id) => {
                Ok(((id.token, self.directory.admit(id.token)), id.agent.as_str().into(), None))
            }
            Origin::Survivors { .. } => Err(error!(Protocol, "survivors do not meet")),
            Origin::Child { parent, leader, salt, members, .. } => {
                let key = self.io.sessions[id.0].membership(*parent)?.team;
                let parent = &self.teams[&key];
                parent.hindrance(members).cloned().map_or(Ok(()), Err)?;
                let group = parent
                    .group()
                    .ok_or_else(|| error!(InvalidArgument, "the parent team has not formed yet"))?;
                ensure!(
                    leader.0 < parent.size,
                    InvalidArgument,
                    "there is no {leader} in a team of {}",
                    parent.size
                );
                let meeting = group.peer(group.topology.node_of(*leader)).clone();
                Ok((
                    (parent.token.derive("child", &salt.0), parent.credential.clone()),
                    meeting,
                    Some((key, members.clone())),
                ))
            }
        }
    }

    pub(super) fn await_team(&mut self, key: Key, debt: Debt) {
        let Some(team) = self.teams.get_mut(&key) else { return };
        match (&mut team.phase, team.fault.clone()) {
            (_, Some(fault)) => self.complete(debt, Err(&fault)),
            (Phase::Forming(forming), _) => forming.waiters.push(debt),
            _ => {
                let nodes = team.group().map_or(0, |group| group.topology.node_count());
                let answer = [&nodes.to_le_bytes(), team.last_algorithm.as_bytes()].concat();
                self.complete(debt, Ok(&answer));
            }
        }
    }

    pub(super) fn hear_notice(&mut self, notice: Notice, message: Message) {
        let (key, peer) = (message.header.team, &message.peer);
        let phase = self.teams.get_mut(&key).map(|team| &mut team.phase);
        match (notice, phase) {
            (Notice::Enrol(enrolment), _) => {
                self.rendezvous.enrol(key, peer, enrolment, &mut self.io.fabric)
            }
            (Notice::Abandon(cause), _) => self.rendezvous.abandon(key, cause, &mut self.io.fabric),
            (Notice::Reserve(roster), _) => self.reserve(key, peer, roster),
            (Notice::Reserved(is_served), _) => {
                self.rendezvous.conclude(key, is_served.then_some(peer), &mut self.io.fabric)
            }
            (Notice::Failed(fault), Some(Phase::Formed(group))) if group.is_aggregator() => {
                self.fail_team(key, fault)
            }
            (Notice::Formed(roster), Some(Phase::Forming(forming))) if forming.meeting == *peer => {
                self.form(key, Ok(roster))
            }
            (Notice::Refused(cause), Some(Phase::Forming(forming))) if forming.meeting == *peer => {
                self.form(key, Err(cause))
            }
            (_, Some(Phase::Forming(forming))) => forming.messages.push(message),
            (notice, Some(Phase::Formed(group))) => {
                if let Some(node) = group.node_at(peer) {
                    self.hear_member(key, node, notice);
                }
            }
            (Notice::RollCall(_) | Notice::Shrink(_), None | Some(Phase::Refused)) => {
                self.disown(peer, key, Notice::Retired)
            }
            _ => {}
        }
    }

    /// Ends a team's forming, one way or the other.
    pub(super) fn form(&mut self, key: Key, roster: Result<Roster>) {
        let Some(team) = self.teams.get_mut(&key) else { return };
        let Phase::Forming(forming) = std::mem::replace(&mut team.phase, Phase::Refused) else {
            return;
        };
        let fabric = &mut self.io.fabric;
        let group = roster.and_then(|roster| {
            Group::of_team(key, team.credential.clone(), roster, Some(&fabric.address))
        });
        let earlier_fault = team.fault.take();
        let fault = match group {
            Ok(group) => {
                // Watching its neighbours from the start lets the team notice any agent's death.
                group.neighbours().for_each(|node| _ = group.reach(fabric, node));
                let is_ours = group.topology.size() == team.size
                    && group.ranks_on(group.node).eq(team.members.keys().copied());
                team.phase = Phase::Formed(Rc::new(group));
                earlier_fault.or((!is_ours)
                    .then(|| error!(Mismatch, "more ranks joined than the team has room for")))
            }
            Err(cause) => Some(earlier_fault.unwrap_or(cause)),
        };
        if let Some(parent) = forming.parent.and_then(|parent| self.teams.get_mut(&parent)) {
            parent.forming_children.remove(&key);
        }
        fault.into_iter().for_each(|fault| self.fail_team(key, fault));

        forming.waiters.into_iter().for_each(|debt| self.await_team(key, debt));
        forming.posts.into_iter().for_each(|post| self.arrive(post));
        forming.messages.into_iter().for_each(|message| self.hear(message));
        self.reap_team(key);
    }

    pub(super) fn leave(&mut self, Membership { team, rank }: Membership) {
        if let Some(member) = self.member(team, rank)
            && let Presence::Present(session) = member.presence
        {
            member.presence = Presence::Leaving(session);
            self.finish_leaving(team, rank);
        }
    }

    pub(super) fn note_completion(&mut self, post: &Post, succeeded: bool) {
        if let Some(member) = self.member(post.team, post.seat.rank) {
            if !succeeded && post.id.lane == Lane::ORDINARY {
                member.first_failure =
                    Some(member.first_failure.unwrap_or(u64::MAX).min(post.id.sequence));
            }
            member.pending -= 1;
            self.finish_leaving(post.team, post.seat.rank);
        }
    }

    fn finish_leaving(&mut self, key: Key, rank: Rank) {
        match self.member(key, rank) {
            Some(Member { presence: Presence::Leaving(_), pending: 0, .. }) => {
                self.depart(
                    key,
                    rank,
                    error!(RankLost, "{rank} has left the team").blaming(rank.0),
                );
            }
            Some(Member { presence: Presence::Gone(_), .. }) => self.reap_team(key),
            _ => {}
        }
    }

    pub(super) fn member(&mut self, team: Key, rank: Rank) -> Option<&mut Member> {
        self.teams.get_mut(&team)?.members.get_mut(&rank)
    }

    /// Forgets a team that nothing on this node uses any more, and tells the agents that may care.
    pub(super) fn reap_team(&mut self, key: Key) {
        let Some(team) = self.teams.get(&key) else { return };
        let is_done = |member: &Member| member.session().is_none() && member.pending == 0;
        let is_still_served = |group: &Rc<Group>| {
            group.is_aggregator()
                && team.fault.is_none()
                && team.silent.len() < group.topology.node_count() as usize
        };
        if team.group().is_some_and(is_still_served)
            || !team.operations.is_empty()
            || matches!(team.phase, Phase::Forming(_))
            || !team.members.values().all(is_done)
        {
            return;
        }
        if let (Some(group), Some(Member { presence: Presence::Gone(cause), .. })) =
            (team.group(), team.members.values().next())
        {
            let notice = Notice::Retired(team.fault.as_ref().unwrap_or(cause).clone());
            group
                .other_nodes()
                .chain(group.aggregator())
                .for_each(|node| self.io.fabric.notify(group.peer(node), key, &notice));
        }
        self.teams.remove(&key);
    }

    /// Answers a peer that asks about a team which this agent has forgotten.
    pub(super) fn disown(&mut self, peer: &Peer, team: Key, notice: fn(Error) -> Notice) {
        let cause = error!(
            RankLost,
            "the ranks behind the agent at {} have left the team", self.io.fabric.address
        );
        self.io.fabric.notify(peer, team, &notice(cause));
    }
}
