//! One team on this agent. All that changes it comes through [`Team::handle`], and any error fails it there.
//!
//! | Phase | It waits for | It leaves it |
//! |---|---|---|
//! | `Forming` | Its meeting's answer. Posts, questions and frames are kept. | With a roster, for `Formed`; otherwise for `Refused` |
//! | `Formed` | Nothing | Never |
//! | `Refused` | Its ranks to leave | Never |
//!
//! A fault can come in any phase. The first one stays, and every later request gets it. Each request is answered once, and
//! the team is forgotten only when every local rank has gone and has no request left.

use super::formed::{Core, Formed};
use super::members::{Members, Presence};
use super::peers::Peers;
use crate::protocol::accounts::Membership;
use crate::protocol::context::Context;
use crate::protocol::failing::causes::rank_left;
use crate::protocol::failing::disowning::{disown_frame, disown_notice};
use crate::protocol::failing::roll_call::Overdue;
use crate::protocol::forming::unformed::{Deferred, Forming};
use crate::protocol::group::Group;
use crate::protocol::interface::{
    Effect, News, Post, Progress, Question, Reply, RequestId, SessionId,
};
use crate::protocol::status::TeamStatus;
use crate::wire::{Credential, Enrolment, Message, Notice, Offer, Peer, Roster, TeamKey};
use dpucoll_common::auth::Key;
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, Result, ensure, error};
use std::collections::BTreeMap;
use std::sync::Arc;

pub enum Input {
    Enrol(SessionId, Enrolment),
    /// The enrolments may go, with this helper on offer.
    SendEnrolments(Option<Offer>),
    /// A survivor's host takes up its place.
    Claim(Rank),
    /// A survivor will never take up its place, which fails the team.
    Forgo(Rank, Error),
    Hold(Rank, RequestId, OperationId),
    Post(Rank, Post),
    Release(Rank, Post, Result<()>),
    Ask(Rank, RequestId, Question),
    Leave(Rank),
    Die(Rank, Error),
    Frame(Message),
    Notice(Peer, Notice),
    /// With whether there had been a connection.
    PeerLost(Peer, Error, bool),
    Progress(OperationId, Progress),
    /// A team that is drawn from these of its ranks, or with none listed from all, is forming here.
    AddChild(TeamKey, Vec<Rank>),
    RemoveChild(TeamKey),
    Fail(Error),
    /// It stops waiting for its meeting.
    GiveUp(Error),
    Tick,
}

/// What follows for other teams.
pub enum Consequence {
    Tell(TeamKey, Input),
    Adopt(Box<Team>),
}

pub type Consequences = std::collections::VecDeque<Consequence>;

pub enum Phase {
    Forming(Box<Forming>),
    Formed(Box<Formed>),
    Refused,
}

#[derive(Clone)]
pub struct Identity {
    pub name: Arc<str>,
    pub size: u32,
    pub token: Key,
    pub key: TeamKey,
    pub credential: Credential,
}

pub struct Team {
    identity: Identity,
    core: Core,
    phase: Phase,
    forming_children: BTreeMap<TeamKey, Vec<Rank>>,
}

impl Team {
    /// A team with no members yet.
    pub fn new(identity: Identity, phase: Phase) -> Box<Self> {
        let core = Core { name: identity.name.clone(), members: Members::default(), fault: None };
        Box::new(Self { identity, core, phase, forming_children: BTreeMap::new() })
    }

    /// One that needs no meeting: a helper's, or that of survivors.
    pub fn with_group(identity: Identity, group: Group, cx: &mut Context) -> Box<Self> {
        let peers = Peers::new(group, identity.credential.clone(), cx);
        Self::new(identity, Phase::Formed(Box::new(Formed::new(peers))))
    }

    /// What does not change as it forms and fails.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Its ranks on this node.
    pub fn members(&self) -> &Members {
        &self.core.members
    }

    /// Its first error.
    pub fn fault(&self) -> Option<&Error> {
        self.core.fault.as_ref()
    }

    /// `None` once its meeting has answered.
    pub fn forming(&self) -> Option<&Forming> {
        if let Phase::Forming(forming) = &self.phase { Some(forming) } else { None }
    }

    /// `None` unless it has its roster.
    pub fn formed(&self) -> Option<&Formed> {
        if let Phase::Formed(formed) = &self.phase { Some(formed) } else { None }
    }

    /// Whether this agent is its helper.
    pub fn is_only_helped(&self) -> bool {
        self.formed().is_some_and(|formed| formed.peers.group.is_helper())
    }

    /// Why a child of these ranks, or with none listed of all, can never form.
    pub fn hindrance(&self, members: &[Rank]) -> Option<&Error> {
        self.fault().or_else(|| self.formed()?.deaths.among(members))
    }

    /// Takes one input. What that means for other teams goes into `then`.
    pub fn handle(&mut self, input: Input, cx: &mut Context, then: &mut Consequences) {
        let deaths = |team: &Self| team.formed().map_or(0, |formed| formed.deaths.count());
        let before = (deaths(self), self.fault().is_some());
        let mut outcome = self.apply(input, cx, then);
        loop {
            outcome.unwrap_or_else(|fault| self.fail(fault, cx));
            let departures = self.core.members.take_departures();
            if departures.is_empty() {
                break;
            }
            outcome = self.note_departures(departures, cx, then);
        }
        self.advance_shrink(cx, then);
        if before != (deaths(self), self.fault().is_some()) {
            for (child, members) in &self.forming_children {
                let fail = |cause: &Error| Consequence::Tell(*child, Input::Fail(cause.clone()));
                then.extend(self.hindrance(members).map(fail));
            }
        }
    }

    fn apply(&mut self, input: Input, cx: &mut Context, then: &mut Consequences) -> Result<()> {
        let (core, key) = (&mut self.core, self.identity.key);
        match (input, &mut self.phase) {
            (Input::Enrol(session, enrolment), Phase::Forming(forming)) => {
                let rank = enrolment.rank;
                core.members.add(rank, session, Presence::Present, cx);
                cx.accounts.of(session).memberships.insert(Membership { team: key, rank });
                forming.add(enrolment);
            }
            (Input::SendEnrolments(offer), Phase::Forming(forming)) => {
                forming.send_enrolments(key, core.fault.as_ref(), offer, cx)
            }
            (Input::Claim(rank), _) => core.members.set_presence(rank, Presence::Present),
            (Input::Forgo(rank, cause), _)
                if core.members.presence(rank) == Some(&Presence::Expected) =>
            {
                core.members.set_presence(rank, Presence::Gone(cause.clone()));
                return Err(cause);
            }
            (Input::Hold(rank, request, id), _) => {
                core.members.count_post(rank, id, Some(request));
                core.fault.iter().for_each(|_| core.members.release_held(cx));
            }
            (Input::Post(rank, post), _) => {
                core.members.count_post(rank, post.id, None);
                return self.take(Deferred::Post(rank, post), cx, then);
            }
            (Input::Release(rank, post, awaited), _) => {
                core.members.count_release(rank, post.request);
                awaited.unwrap_or_else(|fault| self.fail(fault, cx));
                return self.take(Deferred::Post(rank, post), cx, then);
            }
            (Input::Ask(rank, request, question), _) => {
                return self.take(Deferred::Ask(rank, request, question), cx, then);
            }
            (Input::Frame(frame), _) => return self.take(Deferred::Frame(frame), cx, then),
            (Input::Notice(peer, notice), _) => {
                return self.take(Deferred::Notice(peer, notice), cx, then);
            }
            (Input::Leave(rank), _) => core.members.set_presence(rank, Presence::Leaving),
            (Input::Die(rank, cause), phase) => {
                let was_there = core.members.presence(rank) != Some(&Presence::Expected);
                let finished = core.members.finished(rank).filter(|_| was_there);
                core.members.set_presence(rank, Presence::Gone(cause.clone()));
                let (Phase::Formed(formed), Some(sequence)) = (phase, finished) else {
                    return Err(cause);
                };
                return formed.note_death(sequence, cause, core, cx);
            }
            (Input::PeerLost(peer, cause, was_connected), Phase::Forming(forming))
                if forming.meeting == peer =>
            {
                if was_connected {
                    let ranks = core.members.ranks().collect();
                    forming.report_loss(key, &self.identity.credential, ranks, &cause, cx);
                }
                let fault = cause
                    .within(format_args!("cannot reach the agent at {peer}, where the team meets"));
                // The meeting may never hear of this, and a child can have no time limit.
                then.extend(
                    forming
                        .parent
                        .map(|parent| Consequence::Tell(parent, Input::Fail(fault.clone()))),
                );
                return self.form(Err(fault), cx, then);
            }
            (Input::PeerLost(peer, cause, _), Phase::Formed(formed)) => {
                return formed.peers.lose(&peer, &cause).map_or(Ok(()), Err);
            }
            (Input::Progress(id, progress), Phase::Formed(formed)) => {
                return formed.note_progress(id, progress, core, cx);
            }
            (Input::AddChild(child, members), _) => {
                _ = self.forming_children.insert(child, members)
            }
            (Input::RemoveChild(child), _) => _ = self.forming_children.remove(&child),
            (Input::Fail(fault), _) => return Err(fault),
            (Input::GiveUp(cause), Phase::Forming(forming)) => {
                cx.notify(&forming.meeting, key, &Notice::Abandon(cause.clone()));
                cx.emit(Effect::Withdraw(forming.meeting.clone(), key));
                // Nobody here is left to be told, so it counts as no failure.
                core.fault.get_or_insert(cause.clone());
                return self.form(Err(cause), cx, then);
            }
            (Input::Tick, Phase::Forming(forming)) => return forming.check_times(cx.now),
            (Input::Tick, Phase::Formed(formed)) => {
                formed.stalls.expire(cx.now);
                if core.fault.is_none() {
                    return formed.tick(core, cx);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes what a team that is forming must keep for later.
    fn take(&mut self, input: Deferred, cx: &mut Context, then: &mut Consequences) -> Result<()> {
        let (fault, key) = (self.core.fault.clone(), self.identity.key);
        match (input, &mut self.phase, fault) {
            (Deferred::Ask(rank, request, Question::Abort), ..) => {
                cx.reply(request, Reply::Bytes(Vec::new()));
                return Err(error!(Aborted, "{rank} aborted the team").blaming(rank.0));
            }
            (Deferred::Ask(_, request, Question::Rename(name)), ..) => {
                (self.identity.name, self.core.name) = (name.clone(), name);
                cx.reply(request, Reply::Done);
            }
            (Deferred::Ask(rank, request, Question::Invalid(cause)), ..) => {
                let fault = cause.within(rank).blaming(rank.0);
                cx.reply(request, Reply::Failed(fault.clone()));
                return Err(fault);
            }
            (
                Deferred::Ask(rank, request, Question::Shrink(first, own)),
                Phase::Formed(formed),
                _,
            ) => {
                self.core.members.note_own_count(rank, own);
                formed.shrinking.get_or_insert_default().ask(rank, request, first);
                self.core.members.set_presence(rank, Presence::Shrinking);
                let wish = || error!(Aborted, "{rank} is shrinking the team").blaming(rank.0);
                return Err(self.hindrance(&[]).cloned().unwrap_or_else(wish));
            }
            (Deferred::Ask(_, request, Question::Shrink(..)), ..) => {
                let error = error!(InvalidArgument, "a team that has not formed cannot shrink");
                cx.reply(request, Reply::Failed(error));
            }
            (Deferred::Ask(_, request, _), _, Some(fault)) => {
                cx.reply(request, Reply::Failed(fault))
            }
            (Deferred::Post(rank, post), _, Some(fault)) => {
                self.core.members.complete(rank, &post, Reply::Failed(fault), cx)
            }
            (Deferred::Notice(peer, Notice::Formed(roster)), Phase::Forming(forming), _)
                if forming.meeting == peer =>
            {
                return self.form(Ok(*roster), cx, then);
            }
            (Deferred::Notice(peer, Notice::Refused(cause)), Phase::Forming(forming), _)
                if forming.meeting == peer =>
            {
                return self.form(Err(cause), cx, then);
            }
            (input, Phase::Forming(forming), _) => forming.deferred.push(input),
            (Deferred::Post(rank, post), Phase::Formed(formed), _) => {
                return formed.post(rank, post, &mut self.core, cx);
            }
            (Deferred::Ask(rank, request, Question::Probe(tag)), Phase::Formed(formed), _) => {
                formed.probe(rank, tag, request, &self.core, cx)
            }
            (Deferred::Ask(rank, request, Question::Stalled(stall)), Phase::Formed(formed), _) => {
                let hope = stall.check(&self.core.members);
                cx.reply(request, hope.map_or_else(Reply::Failed, |()| formed.deaths.list()));
                formed.stalls.note(rank, stall, cx.now);
            }
            (Deferred::Ask(rank, request, Question::Resumed(stall)), Phase::Formed(formed), _) => {
                cx.reply(request, Reply::Done);
                formed.stalls.forget(rank);
                if let Some(record) =
                    stall.record(rank, &self.core.name, &self.core.members, key, cx)
                {
                    cx.emit(Effect::News(News::Waited(record)));
                }
            }
            (Deferred::Ask(rank, request, Question::GiveUp(stall, timeout)), ..) => {
                let (members, overdue) =
                    (&self.core.members, Overdue(rank, timeout.unwrap_or_default()));
                let fault =
                    stall.check(members).err().unwrap_or_else(|| stall.timed_out(overdue, members));
                cx.reply(request, Reply::Failed(fault.clone()));
                return Err(fault);
            }
            (Deferred::Ask(rank, request, _), Phase::Formed(formed), _) => {
                cx.reply(request, formed.describe(rank))
            }
            (Deferred::Frame(frame), Phase::Formed(formed), _) => {
                return formed.hear_frame(frame, &mut self.core, cx);
            }
            (Deferred::Notice(peer, notice), Phase::Formed(formed), _) => {
                return formed.hear_notice(&peer, notice, &mut self.core, cx);
            }
            (Deferred::Frame(frame), Phase::Refused, Some(fault)) => {
                disown_frame(&frame, fault, cx)
            }
            (Deferred::Notice(peer, notice), Phase::Refused, Some(fault)) => {
                disown_notice(&peer, key, &notice, fault, cx)
            }
            (_, Phase::Refused, None) => {}
        }
        Ok(())
    }

    fn take_all(&mut self, deferred: Vec<Deferred>, cx: &mut Context, then: &mut Consequences) {
        for input in deferred {
            self.take(input, cx, then).unwrap_or_else(|fault| self.fail(fault, cx));
        }
    }

    /// Ends its forming, one way or the other.
    fn form(
        &mut self,
        roster: Result<Roster>,
        cx: &mut Context,
        then: &mut Consequences,
    ) -> Result<()> {
        let Phase::Forming(forming) = std::mem::replace(&mut self.phase, Phase::Refused) else {
            return Ok(());
        };
        let Identity { key, size, .. } = self.identity;
        let members = &self.core.members;
        let group = roster.and_then(|roster| Group::of_team(key, roster, &cx.config.address));
        let group = group.and_then(|group| {
            let is_ours =
                group.topology.size() == size && group.ranks_on(group.node).eq(members.ranks());
            ensure!(is_ours, Mismatch, "more ranks joined than the team has room for");
            Ok(group)
        });
        match group {
            Ok(group) => {
                let mut formed =
                    Formed::new(Peers::new(group, self.identity.credential.clone(), cx));
                self.core.fault.clone().inspect(|fault| formed.fail(fault, &mut self.core, cx));
                self.phase = Phase::Formed(Box::new(formed));
                cx.emit(Effect::News(News::Formed(self.core.members.sessions().collect())));
            }
            Err(cause) => self.fail(cause, cx),
        }
        then.extend(
            forming.parent.map(|parent| Consequence::Tell(parent, Input::RemoveChild(key))),
        );
        self.take_all(forming.deferred, cx, then);
        self.note_departures(forming.departed, cx, then)
    }

    fn fail(&mut self, fault: Error, cx: &mut Context) {
        if self.core.fault.is_some() {
            return;
        }
        self.core.fault = Some(fault.clone());
        cx.emit(Effect::News(News::TeamFailed(self.identity.name.clone(), fault.clone())));
        self.core.members.release_held(cx);
        match &mut self.phase {
            Phase::Forming(forming) => {
                cx.notify(&forming.meeting, self.identity.key, &Notice::Abandon(fault));
                let deferred = std::mem::take(&mut forming.deferred);
                self.take_all(deferred, cx, &mut Consequences::new());
            }
            Phase::Formed(formed) => formed.fail(&fault, &mut self.core, cx),
            Phase::Refused => {}
        }
    }

    fn note_departures(
        &mut self,
        departures: Vec<(Rank, SessionId)>,
        cx: &mut Context,
        then: &mut Consequences,
    ) -> Result<()> {
        if let Phase::Forming(forming) = &mut self.phase {
            for (rank, _) in &departures {
                forming.dismiss(*rank, cx);
            }
            forming.departed.extend(departures);
            return Ok(());
        }
        for (rank, session) in departures {
            cx.accounts
                .of(session)
                .memberships
                .remove(&Membership { team: self.identity.key, rank });
            let Phase::Formed(formed) = &mut self.phase else { continue };
            formed.operations.probes.fail(Some(rank), &rank_left(rank), cx);
            let place = formed.shrinking.as_ref().and_then(|shrinking| shrinking.place_of(rank));
            then.extend(
                place.map(|(team, new)| Consequence::Tell(team, Input::Forgo(new, rank_left(new)))),
            );
        }
        match &mut self.phase {
            Phase::Formed(formed) => formed.check_all_can_finish(&mut self.core, cx),
            _ => Ok(()),
        }
    }

    fn advance_shrink(&mut self, cx: &mut Context, then: &mut Consequences) {
        let (Phase::Formed(formed), members) = (&mut self.phase, &self.core.members) else {
            return;
        };
        let Formed { shrinking: Some(shrinking), peers, .. } = &mut **formed else { return };
        shrinking.election.advance(members, peers, cx);
        let renewal = shrinking.renew(&self.identity.token, peers.group.serial, members);
        if let Some((token, replaced)) = renewal {
            let forgo = |key, rank| Consequence::Tell(key, Input::Forgo(rank, rank_left(rank)));
            if let Some(old) = replaced {
                then.extend(old.ranks.iter().map(|(_, rank)| forgo(old.key, *rank)));
            }
            if let Some((group, ranks)) = shrinking.new_group(&peers.group) {
                let (key, size) = (group.team, group.topology.size());
                let identity = Identity { size, token, key, ..self.identity.clone() };
                let mut team = Self::with_group(identity, group, cx);
                for &(old, rank) in ranks {
                    let session = members.session(old);
                    team.core.members.add(
                        rank,
                        session.unwrap_or_default(),
                        Presence::Expected,
                        cx,
                    );
                    let membership = Membership { team: key, rank };
                    session.map(|session| cx.accounts.of(session).memberships.insert(membership));
                }
                then.push_back(Consequence::Adopt(team));
                let absent = ranks.iter().filter(|(old, _)| members.session(*old).is_none());
                then.extend(absent.map(|(_, rank)| forgo(key, *rank)));
            }
        }
        shrinking.answer(members, cx);
    }

    /// Whether nothing on this node uses it any more.
    pub fn is_deserted(&self) -> bool {
        let is_needed = match &self.phase {
            Phase::Forming(_) => true,
            Phase::Formed(formed) => formed.is_needed(&self.core),
            Phase::Refused => false,
        };
        self.core.members.have_all_gone() && !is_needed && self.core.members.are_idle()
    }

    /// Tells its contacts, so that they do not miss this agent if it ends. Returns why it failed, if it did.
    pub fn retire(mut self, cx: &mut Context) -> Option<Error> {
        if let Phase::Formed(formed) = &mut self.phase {
            let Core { members, fault, .. } = &self.core;
            let departure = || members.ranks().find_map(|rank| members.departure(rank));
            if let Some(cause) = fault.as_ref().or_else(departure).or(formed.peers.dismissal()) {
                formed.peers.notify_contacts(&Notice::Retired(cause.clone()), cx);
            }
        }
        self.core.fault
    }

    /// For `dpucoll status`.
    pub fn status(&self, cx: &Context) -> TeamStatus {
        let state = match (self.fault(), self.forming()) {
            (Some(_), _) => "failed",
            (_, Some(_)) => "forming",
            _ => "ready",
        };
        let formed = self.formed();
        TeamStatus {
            id: self.identity.key.public_id(),
            job: None,
            name: self.identity.name.to_string(),
            size: self.identity.size,
            nodes: formed.map(|formed| formed.peers.group.topology.node_count()),
            state: state.into(),
            error: self.fault().map(Error::to_string),
            members: self.core.members.status(cx),
            operations: formed.map_or(Vec::new(), |formed| {
                let mut all = formed.operations.status(&formed.peers, cx.now);
                all.extend(formed.stalls.status(&self.core.members));
                all
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::protocol::Question;
    use crate::protocol::examples::Cluster;

    #[test]
    fn what_is_posted_while_it_forms_runs_once_it_has() {
        let mut cluster = Cluster::of_nodes(2);
        cluster.join(0, 0, 2);
        let early = cluster.allreduce(0, 0, 8);
        cluster.join(1, 1, 2);
        cluster.allreduce(1, 0, 8);
        cluster.finish_transfers();
        assert_eq!(cluster.outcome(early), "done");
    }

    #[test]
    fn its_first_fault_reaches_every_node_and_stays() {
        let mut cluster = Cluster::with_team(&[0, 1, 2]);
        let pending = cluster.allreduce(0, 0, 8);
        [2, 1].into_iter().for_each(|rank| _ = cluster.ask(rank, Question::Abort));
        let later = cluster.allreduce(1, 0, 8);
        assert_eq!(
            [pending, later].map(|request| cluster.outcome(request)),
            ["rank 2 aborted the team"; 2]
        );
    }
}
