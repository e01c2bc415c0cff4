//! A rank's program. It joins, takes seeded steps and checks each result; after an error it shrinks and goes on.

use super::agenda::{MILLISECOND, NEVER};
use super::history::{History, Shrunk};
use super::host::Host;
use super::scenario::Scenario;
use super::workload::Operation;
use dpucoll_common::Result;
use dpucoll_common::auth::Key;
use dpucoll_common::descriptor::{Area, Descriptor, Lane, OperationId, SURVIVORS_PER_ANSWER, Verb};
use dpucoll_common::team::{JoinRequest, Origin, TeamId};
use dpucoll_common::types::{Kind, Rank};
use fastrand::Rng;
use std::cell::RefCell;
use std::hash::BuildHasher;
use std::rc::Rc;

/// How often a rank shrinks before it gives up.
const GENERATIONS: u32 = 5;
const FLOOD: u64 = 24;

struct Team {
    handle: u32,
    rank: usize,
    /// Their ranks in the first team.
    members: Rc<[u32]>,
    /// The same on every member, and on no other team.
    name: u64,
    posted: u64,
    /// Ordinary operations, up to the first that failed.
    completed: u64,
}

/// An operation in flight.
struct Posted {
    slot: u32,
    operation: Operation,
    id: OperationId,
    trigger: Option<Area>,
}

pub struct Program {
    pub host: Rc<Host>,
    pub scenario: Rc<Scenario>,
    pub history: Rc<RefCell<History>>,
    /// Where the first team meets.
    pub meeting: String,
    pub last_handle: u32,
}

fn name_of(parts: impl std::hash::Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(parts)
}

impl Program {
    pub async fn run(mut self, everyone: Rc<[u32]>) {
        let origin = Origin::Id(TeamId { token: Key::default(), agent: self.meeting.clone() });
        let mut team = self.join(origin, self.host.rank, everyone, self.scenario.seed).await;
        for generation in 0..GENERATIONS {
            let Err(error) = self.take_steps(&mut team, generation).await else {
                // Once its team has formed, a program may also end without freeing it.
                if !self.host.agenda.one_in(4)
                    || self.ask(Descriptor::new(Verb::AwaitTeam, team.handle)).await.is_err()
                {
                    self.leave(&team);
                } else {
                    self.history.borrow_mut().ended.push(self.host.rank);
                }
                return;
            };
            if generation == 0 {
                self.history.borrow_mut().errors.push((self.host.rank, error));
            }
            let Some(survivors) = self.shrink(&team).await else { break };
            self.leave(&std::mem::replace(&mut team, survivors));
        }
        let _ = self.ask(Descriptor::new(Verb::Abort, team.handle)).await;
        self.leave(&team);
    }

    async fn ask(&self, descriptor: Descriptor) -> Result<Vec<u8>> {
        Ok(self.host.wait(self.host.post(descriptor)).await?.0)
    }

    async fn join(&mut self, origin: Origin, rank: usize, members: Rc<[u32]>, name: u64) -> Team {
        let (own, size) = (Rank(rank as u32), members.len() as u32);
        let request = JoinRequest {
            is_lazy: matches!(origin, Origin::Child { .. }) && self.host.agenda.one_in(2),
            job_rank: Rank(0),
            origin,
            rank: own,
            size,
            name: "simulated".into(),
            algorithms: self.scenario.algorithms.into(),
        };
        let side = self.host.buffer(&serde_json::to_vec(&request).unwrap_or_default());
        self.last_handle += 1;
        let _ =
            self.ask(Descriptor { side, ..Descriptor::new(Verb::Join, self.last_handle) }).await;
        Team { handle: self.last_handle, rank, members, name, posted: 0, completed: 0 }
    }

    fn leave(&self, team: &Team) {
        self.host.post(Descriptor::new(Verb::Leave, team.handle));
    }

    async fn take_steps(&mut self, team: &mut Team, generation: u32) -> Result<()> {
        for step in 0..if generation == 0 { self.scenario.steps } else { 1 } {
            let rng = &mut Rng::with_seed(name_of((team.name, step)));
            let mismatch = self.scenario.mismatch.filter(|(_, at)| (*at, generation) == (step, 0));
            if self.scenario.is_plain || mismatch.is_some() {
                let extra = usize::from(mismatch.is_some_and(|(rank, _)| rank == team.rank));
                let posted = self.post(
                    team,
                    Operation::new(Kind::Allreduce, 3 + extra, rng.u32(..)).in_integers(),
                    None,
                    None,
                );
                self.finish(team, vec![posted]).await?;
                self.host
                    .agenda
                    .check(mismatch.is_none(), || "calls that disagree succeeded".into());
                self.host.pause(20 * MILLISECOND).await;
                continue;
            }
            match rng.u8(..16) {
                0..2 => self.use_child(team, rng).await?,
                2 => self.flood(team, step, rng).await?,
                3..6 => self.exchange(team, step, rng).await?,
                _ => self.collectives(team, rng).await?,
            }
        }
        Ok(())
    }

    /// With no id, it is the team's next ordinary operation.
    fn post(
        &self,
        team: &mut Team,
        operation: Operation,
        id: Option<OperationId>,
        after: Option<u32>,
    ) -> Posted {
        let (host, call) = (&self.host, operation.call(team.rank, team.members.len()));
        let mut descriptor = Descriptor::operate(team.handle, &call);
        descriptor.id = id.unwrap_or(OperationId { lane: Lane::ORDINARY, sequence: team.posted });
        team.posted += u64::from(id.is_none());
        let input = host.buffer(&operation.input(team.rank, &team.members));
        let extent = call.check(Rank(team.rank as u32), team.members.len() as u32);
        (descriptor.input, descriptor.output) = match operation.in_place {
            true => (Area::default(), input),
            false => {
                (input, host.buffer(&vec![0; extent.map_or(0, |extent| extent.output as usize)]))
            }
        };
        let lists = [&call.input_blocks, &call.output_blocks]
            .map(|list| list.as_deref().unwrap_or_default());
        descriptor.side = host.buffer(bytemuck::cast_slice(&lists.concat()));
        let trigger =
            (!self.scenario.is_plain && host.agenda.one_in(12)).then(|| host.buffer(&[0; 8]));
        (descriptor.trigger, descriptor.trigger_value) = (trigger.unwrap_or_default(), 1);
        descriptor.flags |= after.map_or(0, |_| Descriptor::CHAINED);
        (descriptor.after, descriptor.timeout_ms) = (after.unwrap_or(0), self.scenario.timeout_ms);
        Posted { slot: host.post(descriptor), operation, id: descriptor.id, trigger }
    }

    async fn fire(&self, all: &mut [Posted]) {
        for trigger in all.iter_mut().filter_map(|posted| posted.trigger.take()) {
            self.host.pause(self.host.agenda.soon() - self.host.agenda.now()).await;
            self.host.store(&trigger, &1u64.to_le_bytes());
        }
    }

    /// Fires their triggers, waits for them all, and returns the first error.
    async fn finish(&self, team: &mut Team, mut all: Vec<Posted>) -> Result<()> {
        self.fire(&mut all).await;
        let mut first = Ok(());
        for Posted { slot, operation, id, .. } in all {
            let outcome = self.host.wait(slot).await.map(|(_, output)| {
                let is_right = operation.is_right(team.rank, &team.members, &output);
                let wrong = || format!("rank {} got a wrong {}", self.host.rank, operation.kind);
                self.host.agenda.check(is_right, wrong);
                self.history.borrow_mut().operations += 1;
                team.completed +=
                    u64::from((id.lane, id.sequence) == (Lane::ORDINARY, team.completed));
            });
            first = first.and(outcome);
        }
        first
    }

    /// Several at once: in order, some of them chained, or each on a lane of its own and in any order.
    async fn collectives(&self, team: &mut Team, rng: &mut Rng) -> Result<()> {
        let (count, are_persistent) = (rng.usize(1..4), rng.u8(..4) == 0);
        let mut operations: Vec<_> =
            (0..count).map(|_| Operation::random(team.members.len(), rng)).collect();
        // Only large ones go through cards or shards.
        if (self.scenario.has_cards || self.scenario.shards > 0) && rng.u8(..3) == 0 {
            let kind = [Kind::Allreduce, Kind::Reduce, Kind::ReduceScatter][rng.usize(..3)];
            let parts = if kind == Kind::ReduceScatter { team.members.len() } else { 1 };
            let large = Operation::new(kind, 17_000 / parts, rng.u32(..));
            operations[0] = Operation { in_place: kind != Kind::Reduce && rng.bool(), ..large };
        }
        if are_persistent {
            self.host.agenda.rng().shuffle(&mut operations);
        }
        let mut all = Vec::<Posted>::new();
        for operation in operations {
            let lane = Lane::collective(u64::from(operation.seed) + 1);
            let after = all.last().filter(|_| !are_persistent && self.host.agenda.one_in(4));
            let id = are_persistent.then_some(OperationId { lane, sequence: 0 });
            all.push(self.post(team, operation, id, after.map(|last| last.slot)));
        }
        self.finish(team, all).await
    }

    fn transfer(
        &self,
        team: &mut Team,
        shared: Operation,
        [from, to]: [usize; 2],
        tag: u64,
        sequence: u64,
    ) -> Posted {
        let lane = Lane { tag, sender: Rank(from as u32), receiver: Rank(to as u32) };
        let (kind, root) = if team.rank == from { (Kind::Send, to) } else { (Kind::Receive, from) };
        self.post(
            team,
            Operation { kind, root, ..shared },
            Some(OperationId { lane, sequence }),
            None,
        )
    }

    /// Each rank sends to one that is some way on.
    async fn exchange(&self, team: &mut Team, step: u64, rng: &mut Rng) -> Result<()> {
        let (size, own) = (team.members.len(), team.rank);
        let count = if rng.u8(..12) == 0 { 17_000 } else { rng.usize(..300) };
        let (shared, distance) =
            (Operation::new(Kind::Send, count, rng.u32(..)), rng.usize(1..size.max(2)));
        let (target, source) = ((own + distance) % size, (own + size - distance) % size);
        if size == 1 {
            return Ok(());
        }
        let mut all = vec![self.transfer(team, shared, [own, target], step, 0)];
        if self.host.agenda.one_in(3) {
            self.fire(&mut all).await;
            self.probe(team, step, source).await;
        }
        all.push(self.transfer(team, shared, [source, own], step, 0));
        self.finish(team, all).await
    }

    /// A probe waits for any sender, so where that may have gone, the rank stops waiting.
    async fn probe(&self, team: &Team, tag: u64, sender: usize) {
        let (host, mut descriptor) = (&self.host, Descriptor::new(Verb::Probe, team.handle));
        descriptor.id.lane.tag = tag;
        let is_sure = self.scenario.faults.is_empty() && self.scenario.mismatch.is_none();
        let until = if is_sure { NEVER } else { host.agenda.now() + 20 * MILLISECOND };
        if let Some(Ok((answer, _))) = host.wait_until(Some(host.post(descriptor)), until).await {
            let wrong = || format!("rank {}'s probe named the wrong sender", host.rank);
            host.agenda.check(answer == (sender as u64).to_le_bytes(), wrong);
        }
    }

    /// The last rank sends the first many small messages, and one of the two is late.
    async fn flood(&self, team: &mut Team, step: u64, rng: &mut Rng) -> Result<()> {
        let ends = [team.members.len() - 1, 0];
        if ends[0] == 0 || !ends.contains(&team.rank) {
            return Ok(());
        } else if ends[rng.usize(..2)] == team.rank {
            self.host.pause(5 * MILLISECOND).await;
        }
        let send = |sequence| {
            self.transfer(
                team,
                Operation::new(Kind::Send, 300, sequence as u32),
                ends,
                step,
                sequence,
            )
        };
        let all = (0..FLOOD).map(send).collect();
        self.finish(team, all).await
    }

    async fn use_child(&mut self, team: &Team, rng: &mut Rng) -> Result<()> {
        self.ask(Descriptor::new(Verb::AwaitTeam, team.handle)).await?;
        let (leader, name) = (Rank(rng.u32(..team.members.len() as u32)), rng.u64(..));
        let salt = Key(u128::from(name).to_le_bytes());
        let origin = Origin::Child { parent: team.handle, leader, salt, members: Vec::new() };
        let mut child = self.join(origin, team.rank, team.members.clone(), name).await;
        let outcome = self.collectives(&mut child, rng).await;
        self.history.borrow_mut().has_child_failed |= outcome.is_err();
        self.leave(&child);
        outcome
    }

    /// `None` if this rank does not go on.
    async fn shrink(&mut self, team: &Team) -> Option<Team> {
        let (host, agenda) = (self.host.clone(), &self.host.agenda);
        let until =
            if self.scenario.has_quitters && agenda.one_in(3) { agenda.soon() } else { NEVER };
        let (mut ranks, mut completed) = (Vec::new(), 0);
        for first in (0..team.members.len()).step_by(SURVIVORS_PER_ANSWER) {
            let slot = host.post(Descriptor {
                count: first as u64,
                ..Descriptor::new(Verb::Shrink, team.handle)
            });
            let (answer, _) = host.wait_until(Some(slot), until).await?.ok()?;
            let (count, bits) = answer.split_first_chunk()?;
            completed = u64::from_le_bytes(*count);
            ranks.extend(
                (0..8 * bits.len())
                    .filter(|bit| bits[bit / 8] >> (bit % 8) & 1 == 1)
                    .map(|bit| first + bit),
            );
        }
        let Ok(rank) = ranks.binary_search(&team.rank) else {
            self.history.borrow_mut().excluded.push(host.rank);
            return None;
        };
        let overstated = || format!("rank {} did not complete {completed} operations", host.rank);
        agenda.check(completed <= team.completed, overstated);
        let members: Rc<[u32]> = ranks.iter().map(|old| team.members[*old]).collect();
        let outcome = name_of((team.name, &members, completed));
        self.history.borrow_mut().shrinks.push(Shrunk {
            rank: host.rank,
            team: team.name,
            outcome,
            size: ranks.len(),
        });
        Some(self.join(Origin::Survivors { parent: team.handle }, rank, members, outcome).await)
    }
}
