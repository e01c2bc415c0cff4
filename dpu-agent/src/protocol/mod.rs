//! The protocol: forming teams, matching operations, agreeing on them, flow control, failure and shrink.
//!
//! It has no socket, clock, thread or random source. [`Protocol::handle`] takes the time and an event, and
//! gives effects for a driver to carry out, in order. `docs/protocol.md` describes what it says to its peers.

mod accounts;
mod context;
#[cfg(test)]
mod examples;
mod failing;
mod forming;
mod group;
mod interface;
mod membership;
mod running;
mod session_id;
mod status;

pub use failing::causes::agent_lost;
pub use group::Group;
pub use interface::*;
pub use status::{JobStatus, MemberStatus, OperationStatus, Record, Status, TeamStatus};

use crate::wire::{FrameKind, Notice, Offer, Peer, Roster, TeamKey};
use accounts::{MeetingPoint, Membership};
use context::Context;
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, ErrorKind, error};
use forming::joining::{Joining, give_up};
use forming::meetings::Meetings;
use forming::uplink::Uplink;
use membership::team::{Identity, Input, Team};
use membership::teams::Teams;
use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

/// A rank may join a team and end before it has formed. This many such teams of one session go on forming.
const ORPHANS_PER_SESSION: usize = 64;
/// Of all sessions. The oldest is given up first.
const ORPHANS: usize = 4096;

pub struct Protocol {
    cx: Context,
    teams: Teams,
    meetings: Meetings,
    uplink: Uplink,
    /// Meetings that have yet to answer, and that no session is charged for.
    orphans: VecDeque<MeetingPoint>,
    is_draining: bool,
}

/// How much the protocol holds.
pub struct Usage {
    pub teams: usize,
    /// Those of them that have no rank here.
    pub helped_teams: usize,
    pub meetings: usize,
    /// Of the session that is in the most.
    pub most_teams: usize,
    pub oldest_arrival: Option<Instant>,
    /// In chunks that came before their operations were posted here.
    pub buffered_bytes: usize,
}

impl Protocol {
    /// An agent with no sessions and no teams.
    pub fn new(config: Config, now: Instant) -> Self {
        let (accounts, effects, latencies, own_notices) = Default::default();
        let cx = Context { now, config, accounts, effects, latencies, own_notices };
        let (teams, meetings, uplink, orphans) = Default::default();
        Self { cx, teams, meetings, uplink, orphans, is_draining: false }
    }

    /// Takes one event, and appends all that follows from it to `effects`.
    pub fn handle(&mut self, now: Instant, event: Event, effects: &mut Effects) {
        self.cx.now = now;
        std::mem::swap(&mut self.cx.effects, effects);
        self.route(event);
        while let Some((team, notice)) = self.cx.own_notices.pop_front() {
            self.hear(self.cx.config.address.clone(), team, notice);
        }
        std::mem::swap(&mut self.cx.effects, effects);
    }

    fn route(&mut self, event: Event) {
        let Self { cx, teams, uplink, .. } = self;
        match event {
            Event::Opened { session, host } => cx.accounts.open(session, host),
            Event::Join { session, handle, request } => {
                let joining = Joining { session, is_draining: self.is_draining, teams, uplink, cx };
                let membership = request.and_then(|request| joining.join(request.0, request.1));
                cx.accounts.of(session).handles.insert(handle, membership);
            }
            Event::Leave { session, handle } => {
                if let Some(Ok(Membership { team, rank })) =
                    cx.accounts.of(session).handles.remove(&handle)
                {
                    teams.handle(team, Input::Leave(rank), cx);
                }
            }
            Event::Ask { request, handle, question } => {
                self.for_member(request, handle, |rank| Input::Ask(rank, request, question))
            }
            Event::Post { handle, post } => {
                self.for_member(post.request, handle, |rank| Input::Post(rank, post))
            }
            Event::Held { request, handle, id } => {
                let account = cx.accounts.of(request.session);
                let membership = account.membership(handle);
                account.held.insert(request.slot, membership.clone());
                match membership {
                    Ok(Membership { team, rank }) => {
                        teams.handle(team, Input::Hold(rank, request, id), cx)
                    }
                    Err(_) => cx.emit(Effect::Release(request)),
                }
            }
            Event::Released(post, awaited) => match cx.accounts.take_held(post.request) {
                Ok(Membership { team, rank }) => {
                    teams.handle(team, Input::Release(rank, post, awaited), cx)
                }
                Err(error) => cx.reply(post.request, Reply::Failed(error)),
            },
            Event::Closed { session, how } => self.close(session, &how),
            Event::Frame(frame) if frame.kind != FrameKind::Notice => {
                teams.handle(frame.header.team, Input::Frame(frame), cx)
            }
            Event::Frame(frame) => match Notice::decode(&frame.body) {
                Some(notice) => self.hear(frame.peer, frame.header.team, notice),
                None => cx.emit(Effect::News(News::UnknownNotice(frame.peer))),
            },
            Event::Connected(peer, latency) => {
                cx.latencies.insert(peer.clone(), latency);
                self.note_uplink(&peer, None)
            }
            Event::LinkLost(peer, cause) => self.lose(&peer, &cause, None),
            Event::Unreachable(peer, teams, cause) => self.lose(&peer, &cause, Some(teams)),
            Event::Progress((team, id), progress) => {
                teams.handle(team, Input::Progress(id, progress), cx)
            }
            Event::Tell(team, peer, notice) => {
                if let Some(known) = teams.get(team) {
                    cx.connect(&peer, team, &known.identity().credential, Expectation::Member);
                    cx.notify(&peer, team, &notice);
                }
            }
            Event::Draining => self.is_draining = true,
            Event::Tick => {
                self.meetings.expire(cx);
                teams.tick(cx);
            }
        }
    }

    fn for_member(
        &mut self,
        request: RequestId,
        handle: TeamHandle,
        input: impl FnOnce(Rank) -> Input,
    ) {
        match self.cx.accounts.of(request.session).membership(handle) {
            Ok(Membership { team, rank }) => self.teams.handle(team, input(rank), &mut self.cx),
            Err(error) => self.cx.reply(request, Reply::Failed(error)),
        }
    }

    fn hear(&mut self, peer: Peer, team: TeamKey, notice: Notice) {
        let Self { cx, teams, meetings, .. } = self;
        match notice {
            Notice::Enrol(enrolment) => meetings.enrol(team, &peer, enrolment, cx),
            Notice::Abandon(cause) => meetings.fail(team, cause, cx),
            Notice::AskParent => {
                let parent = cx.config.offer.clone().and_then(Offer::into_aggregator);
                cx.notify(&peer, team, &Notice::Parent(parent))
            }
            Notice::Parent(parent) => {
                meetings.with_reservation(team, cx, |own, cx| own.hear_parent(&peer, parent, cx))
            }
            Notice::Inquiry(number, subject) => {
                let formed = teams.get(team).and_then(Team::formed);
                if formed.is_some_and(|formed| formed.peers.group.node_at(&peer).is_some()) {
                    cx.emit(Effect::News(News::Inquiry { team, from: peer, number, subject }));
                }
            }
            Notice::Answer(number, answer) => {
                cx.emit(Effect::News(News::Answer { from: peer, number, answer }))
            }
            Notice::Reserve(roster) => self.help(team, &peer, *roster),
            Notice::Reserved(is_served) => {
                meetings.with_reservation(team, cx, |own, cx| own.hear_answer(&peer, is_served, cx))
            }
            notice => teams.handle(team, Input::Notice(peer, notice), cx),
        }
    }

    /// At a helper: takes a team on, if there is room.
    fn help(&mut self, key: TeamKey, meeting: &Peer, roster: Roster) {
        let Self { cx, teams, .. } = self;
        let has_room = cx.config.is_helper && teams.helped() < cx.config.aggregated_teams;
        // Only its nodes call a lone offer, so they may know it by any name.
        let own = if let [only] = &roster.helpers[..] { only } else { &cx.config.address }.clone();
        let is_free = |group: &Group| has_room && group.is_helper() && teams.get(key).is_none();
        let group = Group::of_team(key, roster, &own).ok().filter(is_free);
        cx.notify(meeting, key, &Notice::Reserved(group.is_some()));
        if let Some(group) = group {
            let (name, size) = (format!("met at {meeting}").into(), group.topology.size());
            let (token, credential) = Default::default();
            let identity = Identity { name, size, token, key, credential };
            teams.insert(Team::with_group(identity, group, cx));
        } else if !has_room {
            cx.emit(Effect::News(News::Refused(ErrorKind::LimitReached)));
        }
    }

    fn note_uplink(&mut self, peer: &Peer, failure: Option<&Error>) {
        let (waiting, offer) = self.uplink.note(peer, failure, &mut self.cx);
        for team in waiting {
            self.teams.handle(team, Input::SendEnrolments(offer.clone()), &mut self.cx);
        }
    }

    /// A failed dial concerns only the teams that asked for it. A lost link concerns all.
    fn lose(&mut self, peer: &Peer, cause: &Error, diallers: Option<Vec<TeamKey>>) {
        self.cx.latencies.remove(peer);
        self.note_uplink(peer, Some(cause));
        let was_connected = diallers.is_none();
        self.meetings.lose(peer, cause, diallers.as_deref(), &mut self.cx);
        for key in diallers.unwrap_or_else(|| self.teams.keys(|_| true)) {
            let meets_there = |team: &Team| team.forming().is_some_and(|own| own.meeting == *peer);
            let will_redial = was_connected && self.teams.get(key).is_some_and(meets_there);
            self.teams.handle(
                key,
                Input::PeerLost(peer.clone(), cause.clone(), was_connected),
                &mut self.cx,
            );
            if will_redial {
                self.add_orphan((key, peer.clone()));
            }
        }
    }

    fn close(&mut self, session: SessionId, how: &str) {
        let account = self.cx.accounts.of(session);
        let (host, (memberships, mut unanswered)) = (account.host.clone(), account.close());
        for Membership { team: key, rank } in memberships {
            if self.teams.get(key).is_some_and(|team| team.members().session(rank) == Some(session))
            {
                let cause = error!(RankLost, "{rank} ({host} at {}) {how}", self.cx.config.address);
                self.teams.handle(key, Input::Die(rank, cause.blaming(rank.0)), &mut self.cx);
            }
            let forming = self.teams.get(key).and_then(Team::forming);
            unanswered.extend(forming.map(|forming| (key, forming.meeting.clone())));
        }
        for (index, meeting) in unanswered.into_iter().enumerate() {
            match index < ORPHANS_PER_SESSION {
                true => self.add_orphan(meeting),
                false => give_up(meeting, &mut self.teams, &mut self.uplink, &mut self.cx),
            }
        }
    }

    fn add_orphan(&mut self, meeting: MeetingPoint) {
        self.orphans.push_back(meeting);
        if self.orphans.len() > ORPHANS
            && let Some(oldest) = self.orphans.pop_front()
        {
            give_up(oldest, &mut self.teams, &mut self.uplink, &mut self.cx);
        }
    }

    /// Every team here, by name.
    pub fn status(&self) -> Vec<TeamStatus> {
        self.teams.status(&self.cx)
    }

    /// One of the team's ranks here.
    pub fn session_of(&self, team: TeamKey) -> Option<SessionId> {
        self.teams.get(team)?.members().sessions().next()
    }

    /// The agents with ranks in any team that these sessions are in, each with one such team.
    pub fn agents_of(&self, is_wanted: impl Fn(SessionId) -> bool) -> BTreeMap<Peer, TeamKey> {
        let teams = self.teams.keys(|team| team.members().sessions().any(&is_wanted));
        let mut groups: Vec<_> = teams
            .into_iter()
            .filter_map(|key| Some(&self.teams.get(key)?.formed()?.peers.group))
            .collect();
        // The largest comes last, and is the most likely to be there still.
        groups.sort_by_key(|group| group.topology.size());
        groups
            .into_iter()
            .flat_map(|group| {
                group.topology.nodes().map(|node| (group.peer(node).clone(), group.team))
            })
            .collect()
    }

    /// For the metrics, and for the simulator's bounds.
    pub fn usage(&self) -> Usage {
        let formed = || self.teams.iter().filter_map(Team::formed);
        let arrivals = formed().flat_map(|formed| {
            [formed.operations.oldest_arrival(), formed.stalls.oldest_arrival()]
        });
        Usage {
            teams: self.teams.len(),
            helped_teams: self.teams.helped(),
            meetings: self.meetings.len(),
            most_teams: self.cx.accounts.most_teams(),
            oldest_arrival: arrivals.flatten().min(),
            buffered_bytes: formed().map(|formed| formed.operations.buffered_bytes()).sum(),
        }
    }
}
