//! Makes a new team of a failed one's survivors, on whom an `election` agrees. A rank that dies after
//! its node has voted is a member of the new team, which then fails and can shrink in its turn.

use super::election::{Election, Turn};
use super::group::Group;
use super::session::{Debt, Membership};
use super::team::{Member, Phase, Presence, Team};
use super::{Engine, SessionId};
use crate::fabric::{Ballot, Notice, Roster, Survivors};
use crate::schedule::{NodeId, Tuning};
use dpucoll_common::auth::Key;
use dpucoll_common::descriptor::SURVIVORS_PER_ANSWER;
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, Result, error};
use std::collections::BTreeSet;
use std::rc::Rc;

#[derive(Default)]
pub struct Shrinking {
    election: Election,
    /// Local ranks that have asked.
    willing: BTreeSet<Rank>,
    /// Each with the first rank that its answer covers.
    waiters: Vec<(Rank, Debt, u64)>,
    /// With the new team's key.
    decision: Option<(Survivors, Key)>,
    has_finished: bool,
}

impl Engine {
    pub(super) fn shrink(
        &mut self,
        Membership { team: key, rank }: Membership,
        debt: Debt,
        first: u64,
    ) {
        let Some(team) = self.teams.get_mut(&key).filter(|team| team.group().is_some()) else {
            return self.complete(
                debt,
                Err(&error!(InvalidArgument, "a team that has not formed cannot shrink")),
            );
        };
        let shrinking = team.shrinking.get_or_insert_default();
        shrinking.willing.insert(rank);
        shrinking.waiters.push((rank, debt, first));
        let cause = team.hindrance(&[]).cloned();
        self.fail_team(
            key,
            cause.unwrap_or(error!(Aborted, "{rank} is shrinking the team").blaming(rank.0)),
        );
        self.advance_shrink(key);
    }

    pub(super) fn hear_ballot(&mut self, key: Key, from: NodeId, ballot: Ballot) {
        // A node that was given up for lost stays so, or it could undo what was decided without it.
        if let Some(team) = self.teams.get_mut(&key).filter(|team| !team.silent.contains_key(&from))
        {
            team.shrinking.get_or_insert_default().election.hear(from, ballot);
            self.advance_shrink(key);
        }
    }

    pub(super) fn advance_shrinks(&mut self) {
        let is_under_way =
            |team: &Team| team.shrinking.as_ref().is_some_and(|shrinking| !shrinking.has_finished);
        let keys: Vec<_> =
            self.teams.iter().filter(|(_, team)| is_under_way(team)).map(|(key, _)| *key).collect();
        keys.into_iter().for_each(|key| self.advance_shrink(key));
    }

    pub(super) fn advance_shrink(&mut self, key: Key) {
        while self.take_turn(key).is_some() {}
        let Some(Team { shrinking: Some(shrinking), members, .. }) = self.teams.get_mut(&key)
        else {
            return;
        };
        let is_due = |(rank, ..): &mut (Rank, _, _)| {
            shrinking.has_finished || members[rank].session().is_none()
        };
        let answer = |first| {
            shrinking
                .decision
                .as_ref()
                .map(|(survivors, _)| answer(survivors, first))
                .unwrap_or_default()
        };
        let answers: Vec<_> = shrinking
            .waiters
            .extract_if(.., is_due)
            .map(|(_, debt, first)| (debt, answer(first)))
            .collect();
        answers.into_iter().for_each(|(debt, answer)| self.complete(debt, Ok(&answer)));
    }

    /// `None` if there is nothing to do yet.
    fn take_turn(&mut self, key: Key) -> Option<()> {
        let team = self.teams.get(&key)?;
        let (shrinking, group) = (
            team.shrinking.as_ref().filter(|shrinking| !shrinking.has_finished)?,
            team.group()?.clone(),
        );
        let (ballot, decision) =
            match shrinking
                .election
                .turn(&group.topology, group.node, |node| team.silent.contains_key(&node))
            {
                Turn::Wait => return None,
                Turn::Vote => (
                    Ballot::Vote(
                        own_survivors(team, &shrinking.willing)?,
                        team.silent.keys().copied().collect(),
                    ),
                    None,
                ),
                Turn::Propose(survivors) => (Ballot::Proposal(survivors), None),
                Turn::Decide(survivors) => {
                    (Ballot::Ready, Some((self.form_survivors(key, &survivors), survivors)))
                }
                Turn::Finish => return self.finish_shrink(key),
            };
        let team = self.teams.get_mut(&key)?;
        let listeners = group.other_nodes().filter(|node| !team.silent.contains_key(node));
        group.notify(&mut self.io.fabric, listeners, &Notice::Shrink(ballot.clone()));
        let shrinking = team.shrinking.as_mut()?;
        shrinking.election.hear(group.node, ballot);
        shrinking.decision =
            shrinking.decision.take().or(decision.map(|(child, survivors)| (survivors, child)));
        Some(())
    }

    /// Its key depends on its members, so that nodes which a partition left disagreeing cannot mix their data.
    fn form_survivors(&mut self, key: Key, Survivors { ranks, .. }: &Survivors) -> Key {
        let parent = &self.teams[&key];
        let token = parent.token.derive("survivors", bytemuck::cast_slice(ranks));
        let child = token.derive("name", &[]);
        let Some(old) = parent.group().filter(|_| ranks.iter().all(|rank| rank.0 < parent.size))
        else {
            return child;
        };
        let roster = Roster {
            agents: old.topology.nodes().map(|node| old.peer(node).clone()).collect(),
            agent_of: ranks.iter().map(|rank| old.topology.node_of(*rank).0).collect(),
            tuning: Tuning { aggregator: None, ..old.tuning.clone() },
        };
        if let Ok(group) =
            Group::of_team(child, parent.credential.clone(), roster, Some(&self.io.fabric.address))
        {
            let member = |(old, new)| {
                Some((Rank(new), Member::new(parent.members.get(old)?.presence.clone())))
            };
            let mut team = Team::new(
                &parent.name,
                ranks.len() as u32,
                (token, parent.credential.clone()),
                Phase::Formed(Rc::new(group)),
            );
            team.members = ranks.iter().zip(0..).filter_map(member).collect();
            self.teams.insert(child, team);
        }
        child
    }

    /// Fails the new team at once if it has lost anyone already.
    fn finish_shrink(&mut self, key: Key) -> Option<()> {
        let parent = self.teams.get_mut(&key)?;
        let (old, shrinking) = (parent.group()?.clone(), parent.shrinking.as_mut()?);
        shrinking.has_finished = true;
        let child = shrinking.decision.as_ref()?.1;
        let lost: Vec<_> =
            old.topology.nodes().filter(|node| !shrinking.election.is_ready(*node)).collect();
        let team = self.teams.get_mut(&child)?;
        let group = team.group()?.clone();
        let went =
            |rank: Rank| error!(RankLost, "{rank} was lost as the team shrank").blaming(rank.0);
        for node in lost.into_iter().filter_map(|node| group.node_at(old.peer(node))) {
            team.silent.insert(node, went(group.ranks_on(node).next()?));
        }
        let dead = team
            .members
            .iter()
            .find(|(_, member)| member.session().is_none())
            .map(|(rank, _)| went(*rank));
        let fault: Error = dead.or(team.silent.values().next().cloned())?;
        self.fail_team(child, fault);
        None
    }

    pub(super) fn join_survivors(
        &mut self,
        id: SessionId,
        parent: Membership,
    ) -> Result<Membership> {
        let find = || {
            let (survivors, team) =
                self.teams.get(&parent.team)?.shrinking.as_ref()?.decision.as_ref()?;
            let rank = Rank(survivors.ranks.binary_search(&parent.rank).ok()? as u32);
            let is_present = matches!(self.teams.get(team)?.members.get(&rank)?.presence, Presence::Present(session) if session == id);
            let is_taken = self.io.sessions[id.0]
                .teams
                .values()
                .flatten()
                .any(|held| held.team == *team && held.rank == rank);
            (is_present && !is_taken).then_some(Membership { team: *team, rank })
        };
        find()
            .ok_or_else(|| error!(InvalidArgument, "{} has shrunk this team already", parent.rank))
    }
}

/// `None` until every local rank has asked or gone, and their operations have drained.
fn own_survivors(team: &Team, willing: &BTreeSet<Rank>) -> Option<Survivors> {
    let mut survivors = Survivors { ranks: Vec::new(), completed: u64::MAX };
    for (rank, member) in team.members.iter().filter(|(_, member)| member.session().is_some()) {
        (willing.contains(rank) && member.pending == 0).then_some(())?;
        survivors.ranks.push(*rank);
        survivors.completed =
            survivors.completed.min(member.first_failure.unwrap_or(member.posted));
    }
    (!survivors.ranks.is_empty()).then_some(survivors)
}

fn answer(survivors: &Survivors, first: u64) -> Vec<u8> {
    let mut bits = [0u8; SURVIVORS_PER_ANSWER / 8];
    let places = survivors.ranks.iter().filter_map(|rank| u64::from(rank.0).checked_sub(first));
    places
        .take_while(|place| *place < SURVIVORS_PER_ANSWER as u64)
        .for_each(|place| bits[place as usize / 8] |= 1 << (place % 8));
    [&survivors.completed.to_le_bytes(), &bits[..]].concat()
}
