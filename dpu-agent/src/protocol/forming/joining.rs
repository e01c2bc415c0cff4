//! From a host's request to its place in a team.

use super::unformed::Forming;
use super::uplink::Uplink;
use crate::protocol::accounts::{MeetingPoint, Membership};
use crate::protocol::context::Context;
use crate::protocol::interface::{Effect, Expectation, SessionId, TeamHandle};
use crate::protocol::membership::members::Presence;
use crate::protocol::membership::team::{Identity, Input, Phase, Team};
use crate::protocol::membership::teams::Teams;
use crate::wire::{Credential, Enrolment, Notice, Peer, TeamKey, Tuning};
use dpucoll_common::auth::Key;
use dpucoll_common::team::{JoinRequest, Origin};
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, Result, ensure, error};

pub struct Joining<'a> {
    pub session: SessionId,
    pub is_draining: bool,
    pub teams: &'a mut Teams,
    pub uplink: &'a mut Uplink,
    pub cx: &'a mut Context,
}

/// Where a new team comes from.
struct Source {
    token: Key,
    credential: Credential,
    meeting: Peer,
    expectation: Expectation,
    /// With the ranks that the team is drawn from.
    parent: Option<(TeamKey, Vec<Rank>)>,
}

/// Stops telling a meeting about a team that no rank here is in.
pub fn give_up(
    (key, meeting): MeetingPoint,
    teams: &mut Teams,
    uplink: &mut Uplink,
    cx: &mut Context,
) {
    match teams.get(key) {
        None => cx.emit(Effect::Withdraw(meeting, key)),
        Some(team) if team.members().have_all_gone() => {
            let address = &cx.config.address;
            let cause =
                error!(RankLost, "the ranks behind the agent at {address} left before it formed");
            teams.handle(key, Input::GiveUp(cause), cx);
            uplink.forget(key);
        }
        Some(_) => {}
    }
}

impl Joining<'_> {
    /// Enrols the rank, and starts its team here if it is the first. If it is refused, the team's other ranks hear why.
    pub fn join(mut self, request: JoinRequest, credential: Credential) -> Result<Membership> {
        let JoinRequest { origin, rank, size, name, algorithms, is_lazy, job_rank } = request;
        self.cx.accounts.of(self.session).job_rank = job_rank;
        let expectation = if let Origin::Launcher(_) = origin {
            Expectation::Starting
        } else {
            Expectation::Running
        };
        let source = match origin {
            Origin::Survivors { parent } => return self.claim(parent, rank, size),
            Origin::Child { parent, leader, salt, members, .. } => {
                self.child(parent, leader, members, salt)?
            }
            Origin::Id(id) | Origin::Launcher(id) => Source {
                token: id.token,
                credential,
                meeting: id.agent.into(),
                expectation,
                parent: None,
            },
        };
        let overrides =
            algorithms.parse().map_err(|error: Error| error.within("DPUCOLL_ALGORITHM"))?;
        let tuning = Tuning {
            chunk_bytes: self.cx.config.chunk_bytes,
            overrides,
            shards: self.cx.config.shards,
            latency: Default::default(),
        };
        let key = TeamKey::of(&source.token);
        let refusal = self.refusal(key, rank, size)?.map(|refusal| refusal.blaming(rank.0));
        let (offer, rack) = (None, self.cx.config.rack.clone());
        let enrolment = Enrolment { rank, size, tuning, offer, rack, refusal, is_lazy };
        if let Some(refusal) = enrolment.refusal.clone() {
            self.refuse(key, &source, enrolment);
            return Err(refusal);
        }

        let Self { session, teams, uplink, cx, .. } = self;
        let Source { token, credential, meeting, expectation, parent } = source;
        if teams.get(key).is_none() {
            cx.connect(&meeting, key, &credential, expectation);
            let forming =
                Forming::new(meeting, parent.as_ref().map(|parent| parent.0), enrolment.clone());
            let identity = Identity { name: name.into(), size, token, key, credential };
            teams.insert(Team::new(identity, Phase::Forming(Box::new(forming))));
            if let Some((parent, members)) = parent {
                teams.handle(parent, Input::AddChild(key, members), cx);
            }
        }
        teams.handle(key, Input::Enrol(session, enrolment), cx);
        if let Some(offer) = uplink.offer(key, cx) {
            teams.handle(key, Input::SendEnrolments(offer), cx);
        }
        Ok(Membership { team: key, rank })
    }

    fn parent(&mut self, handle: TeamHandle) -> Result<(&Team, Rank)> {
        let Membership { team, rank } = self.cx.accounts.of(self.session).membership(handle)?;
        Ok((
            self.teams
                .get(team)
                .ok_or_else(|| error!(InvalidArgument, "the parent team has gone"))?,
            rank,
        ))
    }

    fn child(
        &mut self,
        parent: TeamHandle,
        leader: Rank,
        members: Vec<Rank>,
        salt: Key,
    ) -> Result<Source> {
        let (parent, _) = self.parent(parent)?;
        let Identity { size, token, key, credential, .. } = parent.identity();
        ensure!(leader.0 < *size, InvalidArgument, "there is no {leader} in a team of {size}");
        ensure!(
            members.len() <= *size as usize,
            InvalidArgument,
            "a team of {size} has too few ranks"
        );
        parent.hindrance(&members).cloned().map_or(Ok(()), Err)?;
        let unformed = || error!(InvalidArgument, "the parent team has not formed yet");
        let group = &parent.formed().ok_or_else(unformed)?.peers.group;
        Ok(Source {
            token: token.derive("child", &salt.0),
            credential: credential.clone(),
            meeting: group.peer(group.topology.node_of(leader)).clone(),
            expectation: Expectation::Member,
            parent: Some((*key, members)),
        })
    }

    /// The inner error is one that the team's other ranks must hear of.
    fn refusal(&mut self, key: TeamKey, rank: Rank, size: u32) -> Result<Option<Error>> {
        let (most, account) = (self.cx.config.teams_per_session, self.cx.accounts.of(self.session));
        Ok(Some(match self.teams.get(key) {
            Some(team) if team.forming().is_none() => {
                let used = || error!(InvalidArgument, "this team id has been used; make a new one");
                return Err(team.fault().cloned().unwrap_or_else(used));
            }
            Some(team) if team.members().presence(rank).is_some() => {
                error!(Mismatch, "two processes joined as {rank}")
            }
            Some(team) if team.identity().size != size => {
                error!(
                    Mismatch,
                    "{rank} joined a team of {size}, others a team of {}",
                    team.identity().size
                )
            }
            _ if self.is_draining => error!(AgentUnavailable, "{rank}'s agent is shutting down"),
            _ if account.handles.len() >= most => {
                error!(LimitReached, "{rank} is in {most} teams already (limits.teams_per_session)")
            }
            _ if account.memberships.len() >= 2 * most.max(64) => error!(
                LimitReached,
                "{rank} has freed too many teams that have yet to form or finish (limits.teams_per_session)"
            ),
            _ => return Ok(None),
        }))
    }

    fn refuse(&mut self, key: TeamKey, source: &Source, enrolment: Enrolment) {
        let Self { session, teams, uplink, cx, .. } = self;
        let now = cx.now;
        let Some(oldest) =
            cx.accounts.of(*session).note_refusal(now, (key, source.meeting.clone()))
        else {
            return;
        };
        oldest.into_iter().for_each(|oldest| give_up(oldest, teams, uplink, cx));
        cx.connect(&source.meeting, key, &source.credential, source.expectation);
        cx.notify(&source.meeting, key, &Notice::Enrol(enrolment));
    }

    /// A survivor's place in the team that its old one has shrunk to.
    fn claim(&mut self, parent: TeamHandle, rank: Rank, size: u32) -> Result<Membership> {
        let (parent, old) = self.parent(parent)?;
        let shrinking = parent.formed().and_then(|formed| formed.shrinking.as_ref());
        let place =
            shrinking.filter(|own| own.election.is_decided()).and_then(|own| own.place_of(old));
        let wanted = (rank, size);
        let is_open = |(team, rank): &(TeamKey, Rank)| {
            self.teams.get(*team).is_some_and(|team| {
                (*rank, team.identity().size) == wanted
                    && team.members().presence(*rank) == Some(&Presence::Expected)
            })
        };
        let taken = || error!(InvalidArgument, "{old} has shrunk this team already");
        let (team, rank) = place.filter(is_open).ok_or_else(taken)?;
        self.teams.handle(team, Input::Claim(rank), self.cx);
        Ok(Membership { team, rank })
    }
}
