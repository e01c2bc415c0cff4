//! A formed team's operations: it matches the ranks' posts and the other nodes' frames, and sees each through.
//!
//! A rank or node that has done its part of an operation may go without harming it. An error from here
//! fails the whole team.

use super::admission::{Admission, priority};
use super::operation::{Operation, Surroundings};
use super::probes::Probes;
use super::programs::Programs;
use crate::protocol::context::Context;
use crate::protocol::interface::{Effect, News, Post, Progress, Reply};
use crate::protocol::membership::members::Members;
use crate::protocol::membership::peers::Peers;
use crate::protocol::status::OperationStatus;
use crate::wire::{Message, NodeId};
use dpucoll_common::descriptor::{Lane, OperationId};
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, Result};
use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;
use std::time::Instant;

/// Listed in a team's status.
const SHOWN: usize = 16;

#[derive(Default)]
pub struct Operations {
    /// Each is pending in some rank's session, here or on the node that announced it, which bounds them.
    all: BTreeMap<OperationId, Operation>,
    admission: Admission,
    programs: Programs,
    pub probes: Probes,
    /// A rank has died, so ordinary operations from this one on cannot finish.
    unfinishable: Option<(u64, Error)>,
    /// When a collective last finished here.
    last_progress: Option<Instant>,
    pub last_algorithm: &'static str,
}

/// The rest of the team.
pub struct Scope<'a> {
    pub name: &'a Arc<str>,
    pub members: &'a mut Members,
    pub peers: &'a mut Peers,
    pub cx: &'a mut Context,
}

fn find_or_add<'a>(
    all: &'a mut BTreeMap<OperationId, Operation>,
    id: OperationId,
    Scope { peers, cx, .. }: &Scope<'_>,
) -> Result<&'a mut Operation> {
    Ok(match all.entry(id) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) if id.lane.is_collective() => {
            new.insert(Operation::new(id, peers.group.clone(), cx.now))
        }
        Entry::Vacant(new) => {
            new.insert(Operation::new(id, Arc::new(peers.group.of_pair(id.lane)?), cx.now))
        }
    })
}

/// Fails if the operation can never finish.
fn check_can_finish(
    id: OperationId,
    operation: &Operation,
    unfinishable: &Option<(u64, Error)>,
    Scope { members, peers, .. }: &Scope<'_>,
) -> Result<()> {
    let is_beyond = |(first, _): &&(u64, _)| id.lane == Lane::ORDINARY && id.sequence >= *first;
    let death = unfinishable.as_ref().filter(is_beyond).map(|(_, cause)| cause);
    let departure = || {
        members
            .has_departures()
            .then(|| operation.absentees().find_map(|rank| members.departure(rank)))?
    };
    let silence = || {
        peers
            .has_silent()
            .then(|| operation.awaited_nodes().find_map(|node| peers.silence(node)))?
    };
    death.or_else(departure).or_else(silence).cloned().map_or(Ok(()), Err)
}

impl Operations {
    /// Whether none is in flight, or announced by another node.
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// The one that every node favours first.
    fn ids(&self) -> Vec<OperationId> {
        let mut ids: Vec<_> = self.all.keys().copied().collect();
        ids.sort_unstable_by_key(|id| priority(*id));
        ids
    }

    /// Takes a local rank's operation. It fails if that disagrees with another's, or can never finish.
    pub fn post(&mut self, rank: Rank, post: Post, scope: &mut Scope<'_>) -> Result<()> {
        let id = post.id;
        let found = find_or_add(&mut self.all, id, scope);
        let (place, operation) = match found.and_then(|own| Ok((own.place_of(rank, &post)?, own))) {
            Ok(placed) => placed,
            Err(fault) => {
                scope.members.complete(rank, &post, Reply::Failed(fault.clone()), scope.cx);
                return Err(fault);
            }
        };
        let mut team =
            Surroundings { peers: scope.peers, programs: &mut self.programs, cx: scope.cx };
        operation.add(place, (rank, post), &mut team)?;
        self.follow_up(id, scope)
    }

    /// Takes another node's frame for an operation, which it may be the first to mention.
    pub fn hear(&mut self, frame: Message, scope: &mut Scope<'_>) -> Result<()> {
        let id = frame.header.operation;
        let operation = find_or_add(&mut self.all, id, scope)?;
        let mut team =
            Surroundings { peers: scope.peers, programs: &mut self.programs, cx: scope.cx };
        operation.hear(frame, &mut team)?;
        self.follow_up(id, scope)
    }

    fn follow_up(&mut self, id: OperationId, scope: &mut Scope<'_>) -> Result<()> {
        let Some(operation) = self.all.get_mut(&id) else { return Ok(()) };
        if operation.note_agreement(scope.cx) {
            self.admission.insert(scope.peers.group.team, id, scope.cx);
        }
        if !id.lane.is_collective() {
            match operation.absentees().any(|rank| rank == id.lane.receiver) {
                true => self.probes.note_unmatched(id, scope.cx),
                false => self.probes.note_matched(id),
            }
        }
        check_can_finish(id, operation, &self.unfinishable, scope)
    }

    /// Returns whether it stops more operations than earlier deaths did.
    pub fn note_death(&mut self, sequence: u64, cause: &Error) -> bool {
        let is_earliest = self.unfinishable.as_ref().is_none_or(|(first, _)| sequence < *first);
        if is_earliest {
            self.unfinishable = Some((sequence, cause.clone()));
        }
        is_earliest
    }

    /// To be called when a rank or a node has gone.
    pub fn check_all_can_finish(&self, scope: &Scope<'_>) -> Result<()> {
        let hopeless = self.all.iter().filter_map(|(id, operation)| {
            Some((
                priority(*id),
                check_can_finish(*id, operation, &self.unfinishable, scope).err()?,
            ))
        });
        hopeless.min_by_key(|(priority, _)| *priority).map_or(Ok(()), |(_, cause)| Err(cause))
    }

    /// `fault` is the team's, if it has failed.
    pub fn note_progress(
        &mut self,
        id: OperationId,
        progress: Progress,
        fault: Option<&Error>,
        scope: &mut Scope<'_>,
    ) -> Result<()> {
        match progress {
            Progress::Broke(cause) => return Err(cause),
            Progress::Finished => self.finish(id, Ok(()), scope),
            Progress::Drained => {
                fault.into_iter().for_each(|fault| self.finish(id, Err(fault), scope))
            }
        }
        Ok(())
    }

    fn finish(&mut self, id: OperationId, outcome: Result<(), &Error>, scope: &mut Scope<'_>) {
        let Some(operation) = self.all.remove(&id) else { return };
        let Scope { name, members, peers, cx } = scope;
        for (rank, post) in operation.posts() {
            let reply = match outcome {
                Ok(()) => Reply::Done,
                Err(fault) => Reply::Failed(fault.clone()),
            };
            members.complete(*rank, post, reply, cx);
        }
        operation.refund(cx);
        self.admission.remove(peers.group.team, id, cx);
        if id.lane.is_collective() {
            self.last_progress = Some(cx.now);
        }
        if let Some(record) = operation.record(name, outcome.err(), cx) {
            self.last_algorithm = record.algorithm;
            cx.emit(Effect::News(News::Finished(record)));
        }
    }

    /// An operation that has started keeps its buffers until the data path has drained it.
    pub fn fail(&mut self, fault: &Error, scope: &mut Scope<'_>) {
        self.admission.clear();
        self.probes.fail(None, fault, scope.cx);
        for id in self.ids() {
            match self.all.get(&id).is_some_and(Operation::has_started) {
                true => scope.cx.emit(Effect::Cancel((scope.peers.group.team, id))),
                false => self.finish(id, Err(fault), scope),
            }
        }
    }

    /// Holds a roll call for an operation that is out of time, and fails once that has ended.
    pub fn check_times(&mut self, scope: &mut Scope<'_>) -> Result<()> {
        let has_deadline = |(id, operation): (&OperationId, &Operation)| {
            let deadline =
                |(_, post): &(Rank, Post)| post.timeout.map(|timeout| post.arrived + timeout);
            operation
                .posts()
                .filter_map(deadline)
                .any(|deadline| deadline <= scope.cx.now)
                .then_some(*id)
        };
        // One roll call is enough, since it ends by failing the team.
        let mut late: Vec<_> = self.all.iter().filter_map(has_deadline).collect();
        late.sort_unstable_by_key(|id| priority(*id));
        for id in late {
            let Some(operation) = self.all.get_mut(&id) else { continue };
            if operation.check_time(self.last_progress, scope.peers, scope.cx)? {
                break;
            }
        }
        Ok(())
    }

    /// The local ranks that have not posted an operation.
    pub fn absentees(&self, id: OperationId, members: &Members) -> Vec<Rank> {
        if let Some(operation) = self.all.get(&id) {
            return operation.absentees().collect();
        }
        // Nobody here has started it, unless it has finished here.
        let takes_part = |rank: &Rank| {
            id.lane.is_collective() || [id.lane.sender, id.lane.receiver].contains(rank)
        };
        let has_finished =
            |rank| id.lane == Lane::ORDINARY && members.finished(rank) > Some(id.sequence);
        members.ranks().filter(|rank| takes_part(rank) && !has_finished(*rank)).collect()
    }

    /// Takes a node's answer to a roll call.
    pub fn hear_absentees(&mut self, id: OperationId, from: NodeId, ranks: Vec<Rank>) {
        if let Some(operation) = self.all.get_mut(&id) {
            operation.hear_absentees(from, ranks);
        }
    }

    /// When the oldest post came.
    pub fn oldest_arrival(&self) -> Option<Instant> {
        self.all.values().flat_map(Operation::posts).map(|(_, post)| post.arrived).min()
    }

    /// Of chunks that came before their operations were posted here.
    pub fn buffered_bytes(&self) -> usize {
        self.all.values().map(Operation::buffered_bytes).sum()
    }

    /// The first few, for `dpucoll status`.
    pub fn status(&self, peers: &Peers, now: Instant) -> Vec<OperationStatus> {
        self.ids().iter().take(SHOWN).map(|id| self.all[id].status(peers, now)).collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::protocol::examples::Cluster;

    #[test]
    fn operations_match_by_their_numbers_in_any_order() {
        let mut cluster = Cluster::with_team(&[0, 1]);
        let [first, second] = [0, 1].map(|sequence| cluster.allreduce(0, sequence, 8 + sequence));
        cluster.allreduce(1, 1, 9);
        cluster.finish_transfers();
        assert_eq!([cluster.outcome(first), cluster.outcome(second)], ["waiting", "done"]);
    }

    #[test]
    fn a_rank_that_has_done_its_part_may_die_and_only_later_operations_fail() {
        let mut cluster = Cluster::with_team(&[0, 1]);
        let [first, _] = [0, 1].map(|rank| cluster.allreduce(rank, 0, 8));
        cluster.finish_transfers();
        cluster.kill_rank(1);
        assert_eq!(cluster.agent(0).status()[0].state, "ready");
        let later = cluster.allreduce(0, 1, 8);
        assert_eq!(
            [cluster.outcome(first), cluster.outcome(later)],
            ["done", "rank 1 (a host at node1:7460) has ended"]
        );
    }
}
