//! A team's ranks on this node, and what each has in flight.
//!
//! A rank is `Present` from its join or, in a team of survivors, `Expected` until its host claims its place. It may go on
//! to `Shrinking` or `Leaving`, and from any state to `Gone`, which is final. `Leaving` becomes `Gone` with its last
//! operation. Each post is counted once and completed once.

use crate::protocol::context::Context;
use crate::protocol::failing::causes::rank_left;
use crate::protocol::interface::{Effect, OwnCount, Post, Reply, RequestId, SessionId};
use crate::protocol::status::MemberStatus;
use crate::wire::Survivors;
use dpucoll_common::Error;
use dpucoll_common::descriptor::{Lane, OperationId};
use dpucoll_common::types::Rank;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, PartialEq)]
pub enum Presence {
    /// A survivor whose host has yet to take up its place in the new team.
    Expected,
    Present,
    /// It has asked for the team to shrink.
    Shrinking,
    /// It has freed the team, and goes once its operations have finished.
    Leaving,
    /// With what to tell anyone who needs it.
    Gone(Error),
}

struct Member {
    session: SessionId,
    job_rank: Rank,
    presence: Presence,
    pending: usize,
    /// Those of them that wait for a trigger or a chain.
    held: BTreeSet<RequestId>,
    /// How many ordinary operations it is known to have made, and the first of those that failed.
    posted: u64,
    first_failure: Option<u64>,
}

#[derive(Default)]
pub struct Members {
    all: BTreeMap<Rank, Member>,
    gone: usize,
    /// Those that have gone since the team last looked.
    departures: Vec<(Rank, SessionId)>,
}

impl Members {
    /// Takes in a rank of this node.
    pub fn add(&mut self, rank: Rank, session: SessionId, presence: Presence, cx: &Context) {
        let job_rank = cx.accounts.get(session).map_or(rank, |account| account.job_rank);
        let (pending, held, posted, first_failure) = Default::default();
        self.all.insert(
            rank,
            Member { session, job_rank, presence, pending, held, posted, first_failure },
        );
    }

    /// In order, with those that have gone.
    pub fn ranks(&self) -> impl Iterator<Item = Rank> {
        self.all.keys().copied()
    }

    /// `None` for a rank of another node.
    pub fn presence(&self, rank: Rank) -> Option<&Presence> {
        self.all.get(&rank).map(|member| &member.presence)
    }

    /// `None` once it has gone.
    pub fn session(&self, rank: Rank) -> Option<SessionId> {
        self.all.get(&rank).filter(|_| self.departure(rank).is_none()).map(|member| member.session)
    }

    /// Why it has gone, if it has.
    pub fn departure(&self, rank: Rank) -> Option<&Error> {
        match self.presence(rank)? {
            Presence::Gone(cause) => Some(cause),
            _ => None,
        }
    }

    /// Whether any has gone.
    pub fn has_departures(&self) -> bool {
        self.gone > 0
    }

    /// True of none at all, as at a helper.
    pub fn have_all_gone(&self) -> bool {
        self.gone == self.all.len()
    }

    /// Whether none has an operation in flight.
    pub fn are_idle(&self) -> bool {
        self.all.values().all(|member| member.pending == 0)
    }

    /// Those that have gone since the last call.
    pub fn take_departures(&mut self) -> Vec<(Rank, SessionId)> {
        std::mem::take(&mut self.departures)
    }

    /// A rank that has gone stays so.
    pub fn set_presence(&mut self, rank: Rank, presence: Presence) {
        let is_here = |member: &&mut Member| !matches!(member.presence, Presence::Gone(_));
        let Some(member) = self.all.get_mut(&rank).filter(is_here) else { return };
        member.presence = match presence {
            Presence::Leaving if member.pending == 0 => Presence::Gone(rank_left(rank)),
            presence => presence,
        };
        if let Presence::Gone(_) = member.presence {
            self.gone += 1;
            self.departures.push((rank, member.session));
        }
    }

    /// Counts an operation as in flight. `held` is its request, if it waits for a trigger or a chain.
    pub fn count_post(&mut self, rank: Rank, id: OperationId, held: Option<RequestId>) {
        if let Some(member) = self.all.get_mut(&rank) {
            member.pending += 1;
            if id.lane == Lane::ORDINARY {
                member.posted = member.posted.max(id.sequence.saturating_add(1));
            }
            member.held.extend(held);
        }
    }

    /// Adds the operations that ran in the rank's node engine.
    pub fn note_own_count(&mut self, rank: Rank, own: OwnCount) {
        if let Some(member) = self.all.get_mut(&rank) {
            member.posted = member.posted.max(own.made);
            member.first_failure =
                member.first_failure.into_iter().chain(own.first_unfinished).min();
        }
    }

    /// An operation no longer waits for its trigger or its chain.
    pub fn count_release(&mut self, rank: Rank, request: RequestId) {
        self.all.get_mut(&rank).map(|member| member.held.remove(&request));
    }

    /// For a team that has failed.
    pub fn release_held(&mut self, cx: &mut Context) {
        let held = self.all.values_mut().flat_map(|member| std::mem::take(&mut member.held));
        held.for_each(|request| cx.emit(Effect::Release(request)));
    }

    /// Answers an operation. A rank that is leaving goes with its last.
    pub fn complete(&mut self, rank: Rank, post: &Post, reply: Reply, cx: &mut Context) {
        let has_failed = matches!(reply, Reply::Failed(_)) && post.id.lane == Lane::ORDINARY;
        cx.reply(post.request, reply);
        let Some(member) = self.all.get_mut(&rank) else { return };
        if has_failed {
            member.first_failure =
                Some(member.first_failure.unwrap_or(u64::MAX).min(post.id.sequence));
        }
        member.pending -= 1;
        if member.pending == 0 && member.presence == Presence::Leaving {
            self.set_presence(rank, Presence::Leaving);
        }
    }

    /// How many ordinary operations it has posted, if it has none in flight.
    pub fn finished(&self, rank: Rank) -> Option<u64> {
        self.all.get(&rank).filter(|member| member.pending == 0).map(|member| member.posted)
    }

    /// `None` until every rank has asked to shrink or gone, and their operations have drained.
    pub fn survivors(&self) -> Option<Survivors> {
        let mut survivors = Survivors { ranks: Vec::new(), completed: u64::MAX };
        for (rank, member) in self.all.iter().filter(|(rank, _)| self.session(**rank).is_some()) {
            if !(member.presence == Presence::Shrinking && member.pending == 0) {
                return None;
            }
            survivors.ranks.push(*rank);
            survivors.completed =
                survivors.completed.min(member.first_failure.unwrap_or(member.posted));
        }
        (!survivors.ranks.is_empty()).then_some(survivors)
    }

    /// Of those that have not gone.
    pub fn sessions(&self) -> impl Iterator<Item = SessionId> {
        self.all.keys().filter_map(|rank| self.session(*rank))
    }

    /// For `dpucoll status`.
    pub fn status(&self, cx: &Context) -> Vec<MemberStatus> {
        let status = |(rank, member): (&Rank, &Member)| MemberStatus {
            rank: *rank,
            job_rank: member.job_rank,
            host: self
                .session(*rank)
                .and_then(|session| Some(cx.accounts.get(session)?.host.clone())),
            session: self.session(*rank),
            in_flight: member.pending,
            posted: member.posted,
            last_finished: None,
        };
        self.all.iter().map(status).collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::protocol::examples::Cluster;

    #[test]
    fn a_rank_that_frees_its_team_goes_with_its_last_operation() {
        let mut cluster = Cluster::with_team(&[0, 1]);
        let last = cluster.allreduce(0, 0, 8);
        cluster.leave(0);
        assert_eq!(cluster.agent(0).usage().teams, 1);
        cluster.allreduce(1, 0, 8);
        cluster.finish_transfers();
        assert_eq!((cluster.outcome(last), cluster.agent(0).usage().teams), ("done".into(), 0));
        let later = cluster.allreduce(1, 1, 8);
        assert_eq!(cluster.outcome(later), "rank 0 has left the team");
    }
}
