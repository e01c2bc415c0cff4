//! A small posted allreduce across nodes, which only the last of a node's ranks to arrive posts.
#![allow(unsafe_code)]

use super::flight::{Flight, Posting};
use crate::job::Agent;
use crate::job::communicators::{Communicator, Tier};
use dpucoll::Result;
use dpucoll::node::{Buffers, LocalTeam, Pool, Ticket};
use dpucoll::raw::Operation;
use dpucoll_common::error;
use std::sync::Arc;
use std::time::Duration;

pub struct Pooled {
    /// `None` once its result has been taken.
    pool: Option<Pool>,
    /// Every rank has one, to keep its place in the team's order.
    flight: Arc<Flight>,
}

impl Pooled {
    /// The caller keeps the operation's buffers until `wait` has given the outcome.
    pub fn start(
        agent: &'static Agent,
        communicator: &Arc<Communicator>,
        local: &Arc<LocalTeam>,
        ticket: Ticket,
        operation: &Operation,
    ) -> Result<Self> {
        let team = communicator.team(agent, Tier::All)?.clone();
        let (call, extent, addresses) =
            operation.interpret(communicator.rank, communicator.size())?;
        // SAFETY: MPI has the program leave its buffers alone until the call completes, and stand-ins last as long.
        let buffers = unsafe { Buffers::new(addresses, extent, call.in_place) };
        let pool = Pool::new(local.clone(), ticket, call, buffers);
        let (sum, modes) = pool.deposit(communicator.rank)?.unzip();
        let posting = sum.map_or(Posting::Skipped, Posting::Once);
        let flight = Flight::of(agent, communicator.clone(), team, vec![posting]);
        match modes {
            Some(modes) => modes.apply_to(|| flight.start()),
            None => flight.start(),
        }
        Ok(Self { pool: Some(pool), flight })
    }

    /// The outcome, if it has finished within `patience`.
    pub fn wait(&mut self, agent: &Agent, patience: Duration) -> Option<Result<Duration>> {
        let Some(pool) = &mut self.pool else { return self.flight.wait(patience) };
        let fault = match pool.wait(patience) {
            // If this rank's post has been refused, no signal will come.
            Ok(None) => return self.flight.wait(Duration::ZERO).filter(Result::is_err),
            Ok(Some(true)) => {
                self.pool = None;
                return self.flight.wait(patience);
            }
            Ok(Some(false)) => {
                let team = self.flight.communicator.team(agent, Tier::All);
                let fault = team.and_then(|team| team.last_algorithm()).err();
                fault.unwrap_or_else(|| error!(Aborted, "the call has failed on another rank"))
            }
            Err(fault) => fault,
        };
        Some(Err(fault))
    }
}
