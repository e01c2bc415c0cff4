//! Collectives that the waiting ranks of one node do themselves, since below a few MiB waking the agent
//! costs more than the work. They use the agent's kernels in the agent's order, so the bits are the same.
//!
//! Each rank puts an `offer` of its buffers in its `mailbox`. Once all have, one of them settles the call's
//! *decision*, and any that is running takes chunks of the `work` until none is left. So a rank that is stopped
//! holds the others up only in the middle of a chunk.
//!
//! A non-blocking call is posted to the agent as any other, and a rank offers its buffers only in `MPI_Wait`.
//! The agent and the ranks then contest the decision, and whoever loses does nothing.
//!
//! A decision is twice the call's number, plus one if the ranks do the work.

mod mailbox;
mod offer;
mod peers;
mod work;

pub use mailbox::Worst;
pub use offer::{Offer, is_shareable};

use super::waiting;
use crate::job::communicators::Communicator;
use crate::job::node::{CONTESTED_ROUND, Meetings};
use dpucoll::Result;
use dpucoll::raw::Operation;
use dpucoll_common::lock;
use mailbox::Round;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use work::Work;

/// From this size on, the agent is as fast as a few ranks, and leaves them their cores.
pub const AGENT_FROM_BYTES: u64 = 8 << 20;
/// As many as an agent has threads, by default.
pub const FEW_RANKS: u32 = 4;
/// How long a rank in `MPI_Wait` looks for the others before it sleeps on the agent.
const CONTEST: Duration = Duration::from_micros(200);

/// A blocking call at which every rank has arrived.
pub struct Meeting<'a> {
    round: Round<'a>,
    offer: Option<Offer>,
}

impl<'a> Meeting<'a> {
    /// Waits for the other ranks.
    pub fn new(meetings: &'a Meetings, rank: u32, own: Worst, mut offer: Option<Offer>) -> Self {
        let number = meetings.last_blocking.fetch_add(1, Relaxed) + 1;
        let round = Round::new(&meetings.slot, (number % 2) as usize, number, rank);
        offer.take_if(|offer| !offer.bounce_in(&round));
        offer.iter().for_each(|offer| offer.store_edges(&round));
        round.arrive(own, offer.as_ref().map(|offer| offer.terms(round.rank)));
        waiting::busily(|| round.have_all_arrived());
        Self { round, offer }
    }

    pub fn worst(&self) -> Worst {
        self.round.worst()
    }

    /// `None`, on every rank alike, if the ranks cannot do the call.
    pub fn run(self) -> Option<Result<()>> {
        let Self { round, offer } = self;
        let offer = offer.filter(|_| round.do_all_offer_the_same())?;
        let work = Work::new(&round, &offer);
        round.propose(work.is_some()).then(|| finish(&round, &offer, work))
    }
}

/// For a call that the ranks have won. One that could not map the buffers leaves the work to the others.
fn finish(round: &Round<'_>, offer: &Offer, work: Option<Work<'_>>) -> Result<()> {
    let agreement = work.map_or(Ok(()), Work::run);
    waiting::busily(|| round.is_finished());
    offer.deliver(round);
    agreement
}

/// A non-blocking call that the ranks may take from the agent.
pub struct Contest {
    communicator: Arc<Communicator>,
    number: u64,
    offer: Option<Offer>,
    has_arrived: bool,
}

impl Contest {
    /// Every rank must make one for the same calls.
    pub fn new(communicator: &Arc<Communicator>, offer: Option<Offer>) -> Option<Self> {
        let (last, unfinished) = &mut *lock(&communicator.meetings.as_ref()?.contests);
        *last += 1;
        unfinished.insert(*last);
        offer
            .as_ref()
            .zip(Self::round(communicator, *last))
            .inspect(|(offer, round)| offer.store_edges(round));
        Some(Self { communicator: communicator.clone(), number: *last, offer, has_arrived: false })
    }

    fn round(communicator: &Communicator, number: u64) -> Option<Round<'_>> {
        let slot = &communicator.meetings.as_ref()?.slot;
        Some(Round::new(slot, CONTESTED_ROUND, number, communicator.rank))
    }

    pub fn enter(&self, operation: Operation) -> Operation {
        let Some(Meetings { slot, .. }) = &self.communicator.meetings else { return operation };
        let place = slot.decision(CONTESTED_ROUND).1;
        operation.contested(&slot.node.for_agent, place, 2 * self.number)
    }

    /// For a rank that will wait until the call has finished. Returns its outcome if the ranks did it.
    pub fn try_to_win(&mut self) -> Option<Result<()>> {
        let (meetings, number) = (self.communicator.meetings.as_ref()?, self.number);
        // The decision only grows, so the agent must have seen or lost every earlier call.
        let is_next = !self.has_arrived && lock(&meetings.contests).1.first() == Some(&number);
        let round = Self::round(&self.communicator, number).filter(|_| is_next)?;
        let offer = self.offer.as_mut().filter(|_| !round.is_settled())?;
        self.has_arrived = true;
        offer
            .bounce_in(&round)
            .then(|| round.arrive(Worst::default(), Some(offer.terms(round.rank))))?;
        let since = Instant::now();
        waiting::busily(|| {
            round.have_all_arrived() || round.is_settled() || since.elapsed() > CONTEST
        });
        (round.have_all_arrived() && round.do_all_offer_the_same()).then_some(())?;
        let work = Work::new(&round, offer)?;
        round.propose(true).then(|| finish(&round, offer, Some(work)))
    }

    /// For a rank that hears from the agent that the ranks have won.
    pub fn join_winners(&self) -> Result<()> {
        let Some((round, offer)) =
            Self::round(&self.communicator, self.number).zip(self.offer.as_ref())
        else {
            return Ok(());
        };
        finish(&round, offer, Work::new(&round, offer))
    }
}

impl Drop for Contest {
    fn drop(&mut self) {
        self.communicator.meetings.iter().for_each(|meetings| {
            lock(&meetings.contests).1.remove(&self.number);
        });
    }
}
