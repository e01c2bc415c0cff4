//! What each session has caused the protocol to keep. Its limits bound all of it.

use super::interface::{RequestId, SessionId, TeamHandle};
use crate::wire::{Peer, TeamKey};
use dpucoll_common::types::Rank;
use dpucoll_common::{Result, error};
use foldhash::HashMap;
use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

/// Of one session's refused joins, the other ranks hear of this many in a second.
const REFUSALS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Membership {
    pub team: TeamKey,
    pub rank: Rank,
}

/// A team, and the agent where it meets.
pub type MeetingPoint = (TeamKey, Peer);

#[derive(Default)]
pub struct Account {
    pub host: String,
    pub job_rank: Rank,
    /// The rank that it has lately waited for, and until when that explains its own lateness.
    excuse: Option<(Rank, Instant)>,
    /// A join that was refused leaves its error.
    pub handles: HashMap<TeamHandle, Result<Membership>>,
    /// With those that it has freed, until their operations have finished and they have formed.
    pub memberships: BTreeSet<Membership>,
    /// By slot: whose operation waits for its trigger or its chain.
    pub held: HashMap<u32, Result<Membership>>,
    refusals: VecDeque<(Instant, MeetingPoint)>,
    early_bytes: u64,
}

impl Account {
    /// The team behind one of its handles, or why its join was refused.
    pub fn membership(&self, handle: TeamHandle) -> Result<Membership> {
        let unknown = || Err(error!(InvalidArgument, "this session is in no team {handle}"));
        self.handles.get(&handle).cloned().unwrap_or_else(unknown)
    }

    /// It is taken to need as long again to catch up.
    pub fn note_wait(&mut self, culprit: Rank, waited: Duration, now: Instant) {
        let until = now + waited;
        if culprit != self.job_rank && self.excuse.is_none_or(|(_, earlier)| earlier < until) {
            self.excuse = Some((culprit, until));
        }
    }

    /// The job's rank to blame if others must wait for this one now.
    pub fn culprit(&self, now: Instant) -> Rank {
        self.excuse.filter(|(_, until)| now < *until).map_or(self.job_rank, |(rank, _)| rank)
    }

    /// `None` if it is refused too often for the meeting to be told. Otherwise, an old refusal to give up.
    pub fn note_refusal(
        &mut self,
        now: Instant,
        meeting: MeetingPoint,
    ) -> Option<Option<MeetingPoint>> {
        let mut oldest = None;
        if self.refusals.len() == REFUSALS {
            oldest = self.refusals.pop_front_if(|(at, _)| now - *at > Duration::from_secs(1));
            oldest.as_ref()?;
        }
        self.refusals.push_back((now, meeting));
        Some(oldest.map(|(_, meeting)| meeting))
    }

    /// Returns its memberships, and the meetings that may have yet to hear of its refusals.
    pub fn close(&mut self) -> (BTreeSet<Membership>, Vec<MeetingPoint>) {
        self.handles = HashMap::default();
        let refusals = self.refusals.drain(..).map(|(_, meeting)| meeting).collect();
        (std::mem::take(&mut self.memberships), refusals)
    }
}

/// Who is charged for an early operation: a session or, at a helper, nobody in particular.
pub type Payer = Option<SessionId>;

#[derive(Default)]
pub struct Accounts {
    sessions: Vec<Account>,
    aggregated: Account,
}

impl Accounts {
    /// Starts afresh, since a session's number is used again.
    pub fn open(&mut self, session: SessionId, host: String) {
        *self.of(session) = Account { host, ..Account::default() };
    }

    /// An empty one if the session has none yet.
    pub fn of(&mut self, session: SessionId) -> &mut Account {
        if self.sessions.len() <= session.0 {
            self.sessions.resize_with(session.0 + 1, Account::default);
        }
        &mut self.sessions[session.0]
    }

    /// Like `of`, without making one.
    pub fn get(&self, session: SessionId) -> Option<&Account> {
        self.sessions.get(session.0)
    }

    /// Of the session that is in the most.
    pub fn most_teams(&self) -> usize {
        self.sessions.iter().map(|account| account.handles.len()).max().unwrap_or(0)
    }

    /// The team of an operation that no longer waits for its trigger or its chain.
    pub fn take_held(&mut self, request: RequestId) -> Result<Membership> {
        let held = self.of(request.session).held.remove(&request.slot);
        held.unwrap_or_else(|| Err(error!(Protocol, "an operation was released twice")))
    }

    fn early_bytes(&mut self, payer: Payer) -> &mut u64 {
        match payer {
            Some(session) => &mut self.of(session).early_bytes,
            None => &mut self.aggregated.early_bytes,
        }
    }

    /// Returns false, and charges nothing, if the payer would then have more than `most`.
    pub fn charge_early(&mut self, payer: Payer, bytes: u64, most: u64) -> bool {
        let used = self.early_bytes(payer);
        let fits = *used + bytes <= most;
        *used += if fits { bytes } else { 0 };
        fits
    }

    /// Undoes `charge_early`, once the operation has ended.
    pub fn refund_early(&mut self, payer: Payer, bytes: u64) {
        *self.early_bytes(payer) -= bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_sessions_early_operations_do_not_use_up_anothers_allowance() {
        let (mut accounts, [first, second]) =
            (Accounts::default(), [0, 1].map(|own| Some(SessionId(own))));
        assert!(accounts.charge_early(first, 60, 100) && !accounts.charge_early(first, 60, 100));
        assert!(accounts.charge_early(second, 60, 100));
        accounts.refund_early(first, 60);
        assert!(accounts.charge_early(first, 100, 100));
    }
}
