//! From a host's descriptors to checked posts.

use super::job::Seat;
use super::session::{Debt, Host, Membership, Post, Session, SessionState, Slot, Trigger};
use super::staging::Need;
use super::{Engine, Life, SessionId, Source, Ticket};
use crate::host::{HostLink, Region};
use crate::settings::Role;
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::{Descriptor, Lane, Space, Verb};
use dpucoll_common::limits::{MAX_RING_ENTRIES, MAX_SIDE_BYTES};
use dpucoll_common::types::{Kind, Rank};
use dpucoll_common::{Error, Result, ensure, error};
use std::time::Duration;
use tokio::sync::oneshot;

/// One busy host does not keep the others waiting.
const REQUESTS_PER_TURN: u32 = 32;

impl Engine {
    pub(super) fn open_session(
        &mut self,
        link: Box<dyn HostLink>,
        host: Host,
        ended: oneshot::Sender<()>,
    ) -> Result<SessionId> {
        let most = self.settings.limits.sessions;
        ensure!(
            self.settings.role == Role::Node,
            AgentUnavailable,
            "it is an aggregator, which has no ranks"
        );
        ensure!(matches!(self.life, Life::Serving), AgentUnavailable, "the agent is shutting down");
        ensure!(
            self.io.sessions.len() < most,
            LimitReached,
            "the agent has {most} sessions (limits.sessions)"
        );
        self.poller.watch(link.bell(), Source::Session(self.io.sessions.vacant_key()))?;
        tracing::debug!(%host, "session opened");
        Ok(SessionId(self.io.sessions.insert(Session::new(link, host, ended)?)))
    }

    pub(super) fn read_sessions(&mut self) -> bool {
        let mut worked = false;
        for index in 0..self.io.sessions.capacity() {
            if let Some(session) = self.io.sessions.get_mut(index) {
                session.link.poll(&mut self.finished);
                worked |= self.poll_triggers(SessionId(index));
                worked |= self.read_requests(SessionId(index), REQUESTS_PER_TURN);
            }
        }
        worked
    }

    /// Reads what a host that has gone left behind: it may have left its teams in good order.
    pub(super) fn read_last_requests(&mut self, id: SessionId) {
        self.read_requests(id, MAX_RING_ENTRIES);
    }

    fn read_requests(&mut self, id: SessionId, most: u32) -> bool {
        for read in 0..most {
            let is_ready = |session: &&mut Session| {
                session.state == SessionState::Open && session.fetching.is_none()
            };
            let next = self
                .io
                .sessions
                .get_mut(id.0)
                .filter(is_ready)
                .and_then(|session| session.link.next_request().transpose());
            let Some(next) = next else { return read > 0 };
            if let Err(cause) = next.and_then(|descriptor| self.accept(id, descriptor)) {
                self.expel(id, &cause);
            }
        }
        true
    }

    fn accept(&mut self, id: SessionId, descriptor: Descriptor) -> Result<()> {
        let session = &mut self.io.sessions[id.0];
        if descriptor.verb == Verb::Leave as u8 {
            if let Some(Ok(membership)) = session.teams.remove(&descriptor.team) {
                self.leave(membership);
            }
            return Ok(());
        }
        session.accept(descriptor.receipt.slot)?;
        if descriptor.side.len == 0 {
            self.dispatch(id, &descriptor, Ok(&[]));
        } else if let Err(error) = self.fetch_side_area(id, &descriptor) {
            self.dispatch(id, &descriptor, Err(error));
        }
        Ok(())
    }

    fn fetch_side_area(&mut self, id: SessionId, descriptor: &Descriptor) -> Result<()> {
        let (session, len) = (&mut self.io.sessions[id.0], descriptor.side.len);
        ensure!(
            len <= MAX_SIDE_BYTES,
            LimitReached,
            "a side area of {len} bytes is over the limit of {MAX_SIDE_BYTES}"
        );
        let region = session.region("list of arguments", &descriptor.side, len)?;
        let lease = self
            .io
            .staging
            .lease(len as usize, Need::Eager)?
            .ok_or_else(|| error!(System, "out of staging memory"))?;
        let window = lease.window.part(0, len as usize);
        session.fetching = Some((*descriptor, lease));
        if let Some(outcome) = session.read(&region, window, Ticket::SideArea(id)) {
            self.redeem_side_area(id, outcome);
        }
        Ok(())
    }

    pub(super) fn redeem_side_area(&mut self, id: SessionId, outcome: Result<()>) {
        let Some((descriptor, lease)) = self.io.sessions[id.0].fetching.take() else { return };
        let mut side = Vec::new();
        lease.window.part(0, descriptor.side.len as usize).append_to(&mut side);
        self.io.staging.release(lease);
        self.dispatch(id, &descriptor, outcome.map(|()| &side[..]));
    }

    fn dispatch(&mut self, id: SessionId, descriptor: &Descriptor, side: Result<&[u8]>) {
        let debt = Debt { session: id, receipt: descriptor.receipt };
        let session = &self.io.sessions[id.0];
        let membership = session.membership(descriptor.team);
        match (Verb::from_repr(descriptor.verb), membership) {
            _ if session.state == SessionState::Closed => {
                self.complete(debt, Err(&error!(RankLost, "the session has ended")))
            }
            (Some(Verb::Join), _) => {
                self.join(id, descriptor.team, side);
                self.complete(debt, Ok(&[]));
            }
            (_, Err(error)) => self.complete(debt, Err(&error)),
            (Some(Verb::AwaitTeam), Ok(membership)) => self.await_team(membership.team, debt),
            (Some(Verb::Abort), Ok(Membership { team, rank })) => {
                self.fail_team(team, error!(Aborted, "{rank} aborted the team").blaming(rank.0));
                self.complete(debt, Ok(&[]));
            }
            (Some(Verb::Shrink), Ok(membership)) => self.shrink(membership, debt, descriptor.count),
            (Some(Verb::Probe), Ok(membership)) => {
                self.probe(membership, descriptor.id.lane.tag, debt)
            }
            (Some(Verb::Operate), Ok(membership)) => {
                match side.and_then(|side| self.check(debt, membership, descriptor, side)) {
                    Ok(post) => self.enter(post, descriptor),
                    Err(error) => {
                        // The other ranks would wait for this operation for ever.
                        let error = error.within(membership.rank).blaming(membership.rank.0);
                        self.fail_team(membership.team, error.clone());
                        self.complete(debt, Err(&error));
                    }
                }
            }
            _ => self.complete(
                debt,
                Err(&error!(
                    Protocol,
                    "this agent knows no request {}; upgrade it", descriptor.verb
                )),
            ),
        }
    }

    fn check(
        &self,
        debt: Debt,
        Membership { team, rank }: Membership,
        descriptor: &Descriptor,
        side: &[u8],
    ) -> Result<Post> {
        let (session, size) = (&self.io.sessions[debt.session.0], self.teams[&team].size);
        let most = self.settings.limits.operations_per_session;
        ensure!(
            session.pending <= most,
            LimitReached,
            "more than {most} operations are in flight (limits.operations_per_session)"
        );
        let call = descriptor.call(side, rank, size)?;
        let extent = call.check(rank, size)?;
        ensure!(
            is_on_its_lane(&call, rank, descriptor.id.lane),
            Protocol,
            "{} was posted on the wrong lane",
            call.kind
        );
        let input = session.buffer(descriptor, false, extent.input)?;
        let output = session.buffer(descriptor, true, extent.output)?;
        let inline_output = match &output {
            Region::Mapped(window) if descriptor.output.space()? == Space::Inline => {
                Some(window.clone())
            }
            _ => None,
        };
        let mut trigger = match descriptor.trigger.space()? {
            Space::Absent => None,
            _ => {
                ensure!(
                    descriptor.trigger.address.is_multiple_of(8),
                    InvalidArgument,
                    "the trigger is not aligned to 8 bytes"
                );
                let word = session.region("trigger", &descriptor.trigger, 8)?;
                Some(Trigger {
                    word,
                    value: descriptor.trigger_value,
                    is_polling: false,
                    next_poll: self.now,
                })
            }
        };
        let contest = trigger.take_if(|_| descriptor.flags & Descriptor::CONTESTED != 0);
        Ok(Post {
            debt,
            team,
            id: descriptor.id,
            call,
            edges: session.edges(&output, descriptor.edges)?,
            seat: Seat { rank, session: debt.session, input, output },
            inline_output,
            trigger,
            contest,
            is_declined: false,
            timeout: (descriptor.timeout_ms > 0)
                .then(|| Duration::from_millis(descriptor.timeout_ms.into())),
            is_timed: descriptor.hints & Descriptor::TIMED != 0,
            is_patient: descriptor.hints & Descriptor::PATIENT != 0,
            arrived: self.now,
            bytes: extent.input.max(extent.output),
        })
    }

    /// Puts a post behind its predecessor, if it has one that is still running.
    fn enter(&mut self, post: Post, descriptor: &Descriptor) {
        if let Some(team) = self.teams.get_mut(&post.team) {
            team.note_post(&post);
        }
        let session = &mut self.io.sessions[post.debt.session.0];
        let is_other = descriptor.after != descriptor.receipt.slot;
        let predecessor = match session.slots.get_mut(descriptor.after as usize) {
            _ if descriptor.flags & Descriptor::CHAINED == 0 => Ok(()),
            Some(Slot::Pending(follower @ None)) if is_other => {
                return *follower = Some(Box::new(post));
            }
            Some(Slot::Finished(None)) => Ok(()),
            Some(Slot::Finished(Some(error))) => Err(Error::clone(error)),
            _ => Err(error!(Protocol, "{} chained an operation to no other", post.seat.rank)),
        };
        self.release(post, predecessor);
    }

    /// Lets a post go on to its trigger or its team.
    pub(super) fn release(&mut self, post: Post, predecessor: Result<()>) {
        if let Err(error) = predecessor {
            self.fail_team(post.team, error);
        }
        let is_alive = self.teams.get(&post.team).is_some_and(|team| team.fault.is_none());
        match post.trigger.is_some() && is_alive {
            true => drop(
                self.io.sessions[post.debt.session.0]
                    .triggered
                    .insert(post.debt.receipt.slot, post),
            ),
            false => self.arrive(Post { arrived: self.now, ..post }),
        }
    }
}

fn is_on_its_lane(call: &Call, rank: Rank, lane: Lane) -> bool {
    match call.kind {
        Kind::Send => (lane.sender, lane.receiver) == (rank, call.root),
        Kind::Receive => (lane.sender, lane.receiver) == (call.root, rank),
        _ => lane.is_collective(),
    }
}
