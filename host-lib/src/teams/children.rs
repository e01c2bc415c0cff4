//! Teams that are drawn from another's ranks.

use crate::{Collective, JoinOptions, Result, Team};
use dpucoll_common::auth::Key;
use dpucoll_common::limits::MAX_NAME_BYTES;
use dpucoll_common::team::Origin;
use dpucoll_common::types::Rank;
use dpucoll_common::{ensure, error, lock};
use foldhash::HashSet;

impl Team {
    /// A new team of the same ranks. Every rank must call it; it does not wait for them.
    pub fn duplicate(&self) -> Result<Team> {
        self.child(Key::default(), &[], self.rank())
    }

    /// Makes a team for each colour, ordered by key and then by rank. Every rank must call it, in
    /// order with its collectives. A rank with no colour gets no team.
    pub fn split(&self, colour: Option<u32>, key: i64) -> Result<Option<Team>> {
        let mut all = vec![0; 2 * self.size() as usize];
        let colour = colour.map_or(-1, i64::from);
        self.run(Collective::allgather(), (&[colour, key], &mut all))?;
        let mut ranks: Vec<u32> =
            (0..self.size()).filter(|rank| all[2 * *rank as usize] == colour).collect();
        ranks.sort_by_key(|rank| all[2 * *rank as usize + 1]);
        (colour >= 0).then(|| self.listed("split", &ranks)).transpose()
    }

    /// A team of the listed ranks, in that order. Only they call it; it does not wait for them.
    pub fn subset(&self, ranks: &[u32]) -> Result<Team> {
        let mut seen = HashSet::default();
        if let Some(rank) = ranks.iter().find(|rank| **rank >= self.size() || !seen.insert(**rank))
        {
            return Err(error!(
                InvalidArgument,
                "rank {rank} is listed twice, or is not in a team of {}",
                self.size()
            ));
        }
        self.listed("subset", ranks)
    }

    /// For the MPI layer: like [`subset`](Self::subset), but told from others of the same ranks by `salt`
    /// and not by the order of the calls.
    #[doc(hidden)]
    pub fn named_subset(&self, ranks: Vec<u32>, rank: u32, salt: Key) -> Result<Team> {
        let options = JoinOptions::new(rank, ranks.len() as u32).name(self.name());
        let members: Vec<_> = ranks.into_iter().map(Rank).collect();
        let leader = members.first().copied().unwrap_or_default();
        self.join_from(
            Origin::Child { parent: self.handle(), leader, members, salt },
            options.however_late(),
        )
    }

    fn listed(&self, how: &str, ranks: &[u32]) -> Result<Team> {
        let own = ranks.iter().position(|rank| *rank == self.rank());
        ensure!(
            own.is_some(),
            InvalidArgument,
            "rank {} is not among the ranks that it listed",
            self.rank()
        );
        let family = Key::default().derive(how, bytemuck::cast_slice(ranks));
        self.child(family, ranks, own.unwrap_or(0) as u32)
    }

    /// `members` is empty for all.
    fn child(&self, family: Key, members: &[u32], rank: u32) -> Result<Team> {
        let (leader, size) = members
            .first()
            .map_or((Rank(0), self.size()), |first| (Rank(*first), members.len() as u32));
        self.ready()?;
        let mut children = lock(self.children());
        let serial = children.entry(family).or_default();
        let suffix = format!("/{serial}");
        let name = self.name()[..self.name().floor_char_boundary(MAX_NAME_BYTES - suffix.len())]
            .to_owned()
            + &suffix;
        let origin = Origin::Child {
            parent: self.handle(),
            leader,
            members: members.iter().copied().map(Rank).collect(),
            salt: family.derive("serial", &serial.to_le_bytes()),
        };
        self.join_from(origin, JoinOptions::new(rank, size).name(name)).inspect(|_| *serial += 1)
    }
}
