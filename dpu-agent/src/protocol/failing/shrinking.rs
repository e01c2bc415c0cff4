//! A failed team's way to a new one: the ranks that wait for the `election`, and the team that it may become.
//!
//! A node makes the new team as soon as it accepts a proposal, so that no frame can come before it. A rank
//! that goes after that is a member, and the new team then fails and can shrink in its turn.

use super::election::Election;
use crate::protocol::context::Context;
use crate::protocol::group::Group;
use crate::protocol::interface::{Reply, RequestId};
use crate::protocol::membership::members::Members;
use crate::wire::{Survivors, TeamKey};
use dpucoll_common::auth::Key;
use dpucoll_common::descriptor::SURVIVORS_PER_ANSWER;
use dpucoll_common::types::Rank;

/// The team of a proposal that this node has accepted.
pub struct Successor {
    pub key: TeamKey,
    digest: Key,
    /// Each local rank in it: its old number, and its new one.
    pub ranks: Vec<(Rank, Rank)>,
}

#[derive(Default)]
pub struct Shrinking {
    pub election: Election,
    pub successor: Option<Successor>,
    /// Each with the first rank that its answer covers.
    waiters: Vec<(Rank, RequestId, u64)>,
}

impl Shrinking {
    /// Keeps a rank's question until the survivors have been decided.
    pub fn ask(&mut self, rank: Rank, request: RequestId, first: u64) {
        self.waiters.push((rank, request, first));
    }

    /// If another proposal has been accepted: its team's token, and the team that it replaces.
    ///
    /// The token depends on the members, so that nodes which a partition left disagreeing cannot mix their
    /// data, and on the old team's serial, since a host may use one id twice.
    pub fn renew(
        &mut self,
        token: &Key,
        serial: u64,
        members: &Members,
    ) -> Option<(Key, Option<Successor>)> {
        let (survivors, digest) = self.election.accepted()?;
        if self.successor.as_ref().is_some_and(|successor| successor.digest == *digest) {
            return None;
        }
        let token = token.derive("survivors", &[&serial.to_le_bytes()[..], &digest.0].concat());
        let renumber = |old| Some((old, Rank(survivors.ranks.binary_search(&old).ok()? as u32)));
        let ranks = members.ranks().filter_map(renumber).collect();
        let successor = Successor { key: TeamKey::of(&token), digest: *digest, ranks };
        Some((token, self.successor.replace(successor)))
    }

    /// The accepted proposal's group, and its local ranks' old and new numbers. `None` if this node is left out.
    pub fn new_group(&self, old: &Group) -> Option<(Group, &[(Rank, Rank)])> {
        let ((survivors, _), successor) = self.election.accepted().zip(self.successor.as_ref())?;
        Some((old.of_survivors(successor.key, &survivors.ranks).ok()?, &successor.ranks))
    }

    /// The new team, and a rank's number in it.
    pub fn place_of(&self, rank: Rank) -> Option<(TeamKey, Rank)> {
        let successor = self.successor.as_ref()?;
        successor.ranks.iter().find(|(old, _)| *old == rank).map(|(_, new)| (successor.key, *new))
    }

    /// Answers the ranks that have gone and, once the election is decided, the rest.
    pub fn answer(&mut self, members: &Members, cx: &mut Context) {
        let decision = self.election.accepted().filter(|_| self.election.is_decided());
        self.waiters.retain(|(rank, request, first)| {
            let reply = match (members.departure(*rank), decision) {
                (Some(cause), _) => Reply::Failed(cause.clone()),
                (None, Some((survivors, _))) => Reply::Bytes(encode(survivors, *first)),
                (None, None) => return true,
            };
            cx.reply(*request, reply);
            false
        });
    }
}

fn encode(survivors: &Survivors, first: u64) -> Vec<u8> {
    let mut bits = [0u8; SURVIVORS_PER_ANSWER / 8];
    let places = survivors.ranks.iter().filter_map(|rank| u64::from(rank.0).checked_sub(first));
    places
        .take_while(|place| *place < SURVIVORS_PER_ANSWER as u64)
        .for_each(|place| bits[place as usize / 8] |= 1 << (place % 8));
    [&survivors.completed.to_le_bytes(), &bits[..]].concat()
}
