//! Going on after a rank has been lost.

use crate::{JoinOptions, Result, Team};
use dpucoll_common::descriptor::{Descriptor, SURVIVORS_PER_ANSWER, Verb};
use dpucoll_common::error;
use dpucoll_common::team::Origin;

/// What a team's survivors have agreed on. It is the same on all of them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shrunk {
    /// The survivors, in their old order. If one of them has died meanwhile it has failed already, and
    /// can shrink in its turn.
    pub team: Team,
    /// For each new rank, its old one.
    pub ranks: Vec<u32>,
    /// Every survivor completed the old team's first this many collectives. Sends, receives and
    /// persistent operations do not count.
    pub completed: u64,
}

impl Team {
    /// Fails this team, if nothing has, and forms a new one of the ranks that are left. Each of those
    /// must call it or drop the team. It waits for them, for up to the team's timeout; after that it may
    /// be called again.
    ///
    /// If the network is cut in two, each side goes on by itself. Where that matters, go on only with a
    /// majority.
    pub fn shrink(&self) -> Result<Shrunk> {
        let (mut ranks, mut completed) = (Vec::new(), 0);
        let mut question = Descriptor::new(Verb::Shrink, self.handle());
        let (made, unfinished) = self.order().progress();
        (question.id.sequence, question.trigger_value) =
            (made, unfinished.map_or(0, |first| first + 1));
        for first in (0..self.size()).step_by(SURVIVORS_PER_ANSWER) {
            let answer = self.ask(Descriptor { count: first.into(), ..question }, self.timeout());
            self.standing().note_failure();
            let answer = answer?;
            let (count, bits) = answer
                .outcome()?
                .split_first_chunk()
                .ok_or_else(|| self.queue().connection.unexpected())?;
            completed = u64::from_le_bytes(*count);
            ranks.extend(
                (0..8 * bits.len())
                    .filter(|place| bits[place / 8] >> (place % 8) & 1 == 1)
                    .map(|place| first + place as u32),
            );
        }
        let rank = ranks.binary_search(&self.rank());
        let rank = rank.map_err(|_| {
            error!(
                NodeLost,
                "the others could not reach rank {}'s agent, and went on without it",
                self.rank()
            )
        })?;
        let options = JoinOptions::new(rank as u32, ranks.len() as u32).name(self.name());
        Ok(Shrunk {
            team: self.join_from(Origin::Survivors { parent: self.handle() }, options)?,
            ranks,
            completed,
        })
    }
}
