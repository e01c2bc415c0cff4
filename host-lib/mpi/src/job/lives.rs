//! A wait that the agent has no part in would not hear of a death, so once it has grown long it asks.

use super::Agent;
use super::communicators::Communicator;
use dpucoll::Result;
use dpucoll_common::types::Kind;
use std::time::{Duration, Instant};

const ASK_EVERY: Duration = Duration::from_millis(200);

/// One wait's.
#[derive(Default)]
pub struct Lives {
    since: Option<Instant>,
    asked: Duration,
}

impl Lives {
    /// To be called often.
    pub fn check(&mut self, communicator: &Communicator, agent: &Agent, kind: Kind) -> Result<()> {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited < self.asked + ASK_EVERY {
            return Ok(());
        }
        self.asked = waited;
        communicator.check_lives(agent, kind, waited)
    }
}
