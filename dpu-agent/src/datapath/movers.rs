//! A shard's own ways to hosts' memories. A transfer for which it has none goes to the main thread.

use crate::host::{Mover, Transfer};
use crate::protocol::SessionId;
use crate::transfer::Finished;

/// A mover on its way from the main thread to its shard.
pub struct Handover(pub Box<dyn Mover>);

#[derive(Default)]
pub struct Movers {
    all: Vec<(SessionId, Box<dyn Mover>)>,
    /// For the main thread.
    pub declined: Vec<(SessionId, Transfer)>,
}

impl Movers {
    pub fn adopt(&mut self, session: SessionId, Handover(mover): Handover) {
        self.all.push((session, mover));
    }

    pub fn start(&mut self, session: SessionId, transfer: Transfer) {
        // An earlier one may be left of a session that had the same number.
        match self.all.iter_mut().rfind(|(own, _)| *own == session) {
            Some((_, mover)) => mover.start(transfer),
            None => self.declined.push((session, transfer)),
        }
    }

    pub fn turn(&mut self, finished: &mut Vec<Finished>) {
        for (session, mover) in self.all.extract_if(.., |(_, mover)| !mover.turn(finished)) {
            self.declined.extend(mover.close().into_iter().map(|transfer| (session, transfer)));
        }
    }

    pub fn is_busy(&self) -> bool {
        self.all.iter().any(|(_, mover)| mover.is_busy())
    }
}
