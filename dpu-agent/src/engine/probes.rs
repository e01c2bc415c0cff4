//! Tells a rank who is sending to it, so that its host can receive from any source.

use super::Engine;
use super::operation::Operation;
use super::session::{Debt, Membership};
use super::team::{Presence, Team};
use dpucoll_common::auth::Key;
use dpucoll_common::types::Rank;
use dpucoll_common::{Result, error};
use slab::Slab;

pub struct Probe {
    receiver: Rank,
    tag: u64,
    debt: Debt,
}

impl Probe {
    /// Of the senders that wait, it names the one that has been served least.
    fn answer(&self, team: &Team, operations: &Slab<Operation>) -> Option<Result<Rank>> {
        let Self { receiver, tag, .. } = *self;
        let presence = team.members.get(&receiver).map(|member| &member.presence);
        if let Some(fault) = &team.fault {
            return Some(Err(fault.clone()));
        } else if !matches!(presence, Some(Presence::Present(_))) {
            return Some(Err(error!(RankLost, "{receiver} has left the team")));
        }
        let unmatched = team.operations.iter().filter(|(id, key)| {
            (id.lane.receiver, id.lane.tag) == (receiver, tag)
                && id.lane.sender != receiver
                && operations[key.0].absentees().any(|absent| absent == receiver)
        });
        unmatched.map(|(id, _)| (id.sequence, id.lane.sender)).min().map(|(_, sender)| Ok(sender))
    }
}

impl Engine {
    pub(super) fn probe(&mut self, Membership { team, rank }: Membership, tag: u64, debt: Debt) {
        if let Some(team) = self.teams.get_mut(&team) {
            team.probes.push(Probe { receiver: rank, tag, debt });
        }
        self.answer_probes(team);
    }

    /// To be called when a send may have come, a rank has gone or the team has failed.
    pub(super) fn answer_probes(&mut self, key: Key) {
        let Some(team) = self.teams.get_mut(&key).filter(|team| !team.probes.is_empty()) else {
            return;
        };
        let mut answers = Vec::new();
        for probe in std::mem::take(&mut team.probes) {
            match probe.answer(team, &self.operations) {
                Some(answer) => answers.push((probe.debt, answer)),
                None => team.probes.push(probe),
            }
        }
        for (debt, answer) in answers {
            let answer = answer.map(|sender| u64::from(sender.0).to_le_bytes());
            self.complete(debt, answer.as_ref().map(|sender| &sender[..]));
        }
    }
}
