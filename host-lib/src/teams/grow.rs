//! Taking in newcomers.

use crate::{Collective, JoinOptions, Result, Team, TeamId};
use dpucoll_common::limits::MAX_ADDRESS_BYTES;
use dpucoll_common::team::Origin;

/// A team that waits for its newcomers.
#[derive(Debug)]
#[non_exhaustive]
pub struct Grown {
    /// The old ranks keep their numbers, and the newcomers have those that follow.
    pub team: Team,
    /// Each newcomer [joins](crate::Session::join) with this, its own rank and the new size.
    pub id: TeamId,
}

impl Team {
    /// Makes a team of these ranks and `newcomers` more. Every rank must call it, in order with its collectives.
    /// It does not wait for the newcomers, so a rank may start them afterwards; operations queue until all have
    /// joined, however late. The new team has this one's timeout and wire, which newcomers set for themselves.
    pub fn grow(&self, newcomers: u32) -> Result<Grown> {
        let mut text = self.queue().connection.new_team_id()?.to_string().into_bytes();
        text.resize(33 + MAX_ADDRESS_BYTES, b' ');
        self.run(Collective::broadcast(0), &mut text)?;
        let id: TeamId = String::from_utf8_lossy(&text).parse()?;
        let options = JoinOptions::new(self.rank(), self.size().saturating_add(newcomers));
        let options = options.name(self.name()).algorithms(self.algorithms()).however_late();
        let team = Team::found(self.queue().clone(), Origin::Id(id.clone()), id.token, options)?;
        team.set_timeout(self.timeout());
        team.set_wire(self.wire());
        Ok(Grown { team, id })
    }
}
