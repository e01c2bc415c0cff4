//! Brings the ranks' posts and the other nodes' frames together in operations, and sees each through.

use super::execution::{Execution, Precedence};
use super::job::Binding;
use super::operation::{Operation, Progress, Running};
use super::session::Post;
use super::signature::Signature;
use super::team::Phase;
use super::verdict::Verdict;
use super::{Engine, Finished, OperationKey};
use crate::fabric::{FrameKind, Message};
use crate::host::Direction;
use dpucoll_common::auth::Key;
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::types::{Kind, Rank};
use dpucoll_common::{Error, Result, ensure, error};
use smallvec::SmallVec;
use std::rc::Rc;

/// How many of a team's large operations move data at once.
const CONCURRENT_OPERATIONS: usize = 8;
/// Operations of one team that other nodes may announce before they are posted here.
const MAX_OPERATIONS: usize = 1 << 20;
/// Results of at least this much on a node would only push other data out of the cache.
const STREAMING_BYTES: u64 = 8 << 20;

impl Engine {
    /// Takes a post that nothing on its host's side holds back.
    pub(super) fn arrive(&mut self, post: Post) {
        let Some(team) = self.teams.get_mut(&post.team) else { return };
        if let Some(fault) = team.fault.clone() {
            return self.complete_post(&post, Err(&fault));
        }
        if let Phase::Forming(forming) = &mut team.phase {
            return forming.posts.push(post);
        }
        let team = post.team;
        match self.operation(team, post.id).and_then(|key| Ok((key, self.seat(key, &post)?))) {
            Ok((key, seat)) => {
                let operation = &mut self.operations[key.0];
                operation.posts[seat] = Some(post);
                operation.missing -= 1;
                let is_due = operation.missing == 0 && operation.win_contest();
                let started = if is_due { self.start(key, None) } else { Ok(()) };
                self.carry_on(key, started);
                self.answer_probes(team);
            }
            Err(fault) => {
                self.fail_team(team, fault);
                self.arrive(post);
            }
        }
    }

    fn operation(&mut self, key: Key, id: OperationId) -> Result<OperationKey> {
        let unformed = || error!(Protocol, "an operation came for a team that has not formed");
        let team = self.teams.get_mut(&key).ok_or_else(unformed)?;
        if let Some(operation) = team.operations.get(&id) {
            return Ok(*operation);
        }
        ensure!(
            team.operations.len() < MAX_OPERATIONS,
            LimitReached,
            "the team has {MAX_OPERATIONS} operations in flight"
        );
        let group = team.group().ok_or_else(unformed)?;
        let group =
            if id.lane.is_collective() { group.clone() } else { Rc::new(group.of_pair(id.lane)?) };
        let operation = OperationKey(self.operations.insert(Operation::new(key, id, group)));
        team.operations.insert(id, operation);
        Ok(operation)
    }

    /// Where a post goes in its operation, once it is known to agree with those already there.
    fn seat(&self, key: OperationKey, post: &Post) -> Result<usize> {
        let (operation, rank) = (&self.operations[key.0], post.seat.rank);
        let seat = operation.group.topology.seat(match post.call.kind {
            Kind::Send => Rank(0),
            Kind::Receive => Rank(1),
            _ => rank,
        });
        ensure!(
            matches!(operation.posts.get(seat), Some(None)),
            Protocol,
            "{rank} posted one operation twice"
        );
        if let Some(other) = operation.posts.iter().flatten().next() {
            Signature::new(other.seat.rank, &other.call)
                .compare(&Signature::new(rank, &post.call))?;
        }
        Ok(seat)
    }

    /// Every local rank has posted or, at an aggregator, the first node has been `heard`.
    fn start(&mut self, key: OperationKey, heard: Option<Signature>) -> Result<()> {
        let operation = &mut self.operations[key.0];
        let Some(team) = self.teams.get_mut(&operation.team) else { return Ok(()) };
        let (id, group, posts) = (operation.id, &operation.group, operation.posts.iter().flatten());
        let mut calls: SmallVec<[Call; 4]> = posts.clone().map(|post| post.call.clone()).collect();
        calls.extend(heard.map(|heard| heard.call_at_aggregator(team.size)).transpose()?);
        let seats: SmallVec<[_; 4]> = posts.clone().map(|post| post.seat.clone()).collect();
        let streams = posts.map(|post| post.bytes).sum::<u64>() >= STREAMING_BYTES;
        let verdict = Verdict::start(
            id,
            heard.unwrap_or_else(|| Signature::new(seats[0].rank, &calls[0])),
            group,
            &calls,
            &mut self.io.fabric,
        )?;
        let binding = Binding { program: team.program(group, &calls, &seats), seats, streams };
        let mut execution = Execution::new(key, id, binding, group);
        let started = if execution.is_eager() {
            execution.advance(group, Precedence::First, &mut self.io)
        } else {
            Ok(())
        };

        let running = Progress::Running(Box::new(Running {
            calls,
            verdict,
            execution,
            matched: None,
            stray: None,
        }));
        let Progress::Gathering(early) = std::mem::replace(&mut operation.progress, running) else {
            return started;
        };
        started.and_then(|()| early.into_iter().try_for_each(|message| self.deliver(key, message)))
    }

    /// Takes a frame for a team that this agent knows.
    pub(super) fn hear_of_operation(&mut self, message: Message) {
        let (key, id) = (message.header.team, message.header.operation);
        let Some(team) = self.teams.get_mut(&key) else { return };
        match (&mut team.phase, &team.fault) {
            (Phase::Forming(forming), _) => return forming.messages.push(message),
            (_, Some(fault)) if message.kind == FrameKind::Signature => {
                return self.io.fabric.notify(
                    &message.peer,
                    key,
                    &crate::fabric::Notice::Failed(fault.clone()),
                );
            }
            (_, Some(_)) => return,
            // Credit may outlive the operation that it was for.
            _ if message.kind == FrameKind::Credit && !team.operations.contains_key(&id) => return,
            _ => {}
        }
        match self.operation(key, id) {
            Ok(operation) => {
                let delivered = self.deliver(operation, message);
                self.carry_on(operation, delivered);
                self.answer_probes(key);
            }
            Err(fault) => self.fail_team(key, fault),
        }
    }

    fn deliver(&mut self, key: OperationKey, message: Message) -> Result<()> {
        let Operation { group, progress, .. } = &mut self.operations[key.0];
        let Some(from) = group.node_at(&message.peer) else { return Ok(()) };
        let running = match progress {
            Progress::Running(running) => running,
            Progress::Gathering(early) => {
                let heard = (group.is_aggregator() && message.kind == FrameKind::Signature)
                    .then(|| Signature::parse(&message.body))
                    .transpose()?;
                let heard = heard.map(|(signature, _)| signature);
                early.push(message);
                return heard.map_or(Ok(()), |heard| self.start(key, Some(heard)));
            }
        };
        let (body, fabric) = (&message.body[..], &mut self.io.fabric);
        match message.kind {
            FrameKind::Signature => running.verdict.hear_round(group, from, body, fabric)?,
            FrameKind::Counts => {
                running.verdict.hear_counts(group, &running.calls, (from, body), fabric)?
            }
            FrameKind::Credit => running.execution.credit(from, message.header.position),
            _ => match running.execution.landing(from, &message.header) {
                Some((window, ticket)) => {
                    window.write(body);
                    self.finished.push(Finished { ticket, outcome: Ok(()) });
                }
                None => running.stray = Some(from),
            },
        }
        Ok(())
    }

    pub(super) fn redeem_instruction(
        &mut self,
        key: OperationKey,
        task: u64,
        instruction: u32,
        outcome: Result<()>,
    ) {
        if let Some(running) = self.operations[key.0].running() {
            let redeemed = running.execution.redeem(task, instruction, outcome);
            self.carry_on(key, redeemed);
        }
    }

    /// Queues an operation after something has happened to it.
    fn carry_on(&mut self, key: OperationKey, outcome: Result<()>) {
        let operation = &mut self.operations[key.0];
        operation.stir(key, &mut self.runnable);
        let team = operation.team;
        outcome.unwrap_or_else(|fault| self.fail_team(team, fault));
    }

    pub(super) fn advance(&mut self, key: OperationKey) {
        self.operations[key.0].is_queued = false;
        let outcome = self.run_operation(key);
        let operation = &mut self.operations[key.0];
        match outcome {
            Ok(false) => {}
            Ok(true) => self.finish(key, None),
            Err(fault) => {
                let (team, is_drained) = (
                    operation.team,
                    operation.running().is_none_or(|running| running.execution.outstanding == 0),
                );
                // Buffers go back to their hosts only when nothing touches them any more.
                operation.is_queued = true;
                self.fail_team(team, fault.clone());
                self.operations[key.0].is_queued = false;
                if is_drained {
                    self.finish(key, Some(&fault));
                }
            }
        }
    }

    /// Returns whether the operation has finished.
    fn run_operation(&mut self, key: OperationKey) -> Result<bool> {
        let operation = &mut self.operations[key.0];
        if operation.is_declined() {
            return Ok(true);
        }
        let Some(team) = self.teams.get_mut(&operation.team) else { return Ok(false) };
        team.fault.as_ref().or_else(|| operation.obstacle(team)).cloned().map_or(Ok(()), Err)?;
        let priority = operation.priority();
        let Progress::Running(running) = &mut operation.progress else { return Ok(false) };
        let Running { verdict, execution, matched, stray, .. } = &mut **running;
        if verdict.has_passed() {
            if let Some(node) = stray {
                return Err(error!(
                    Protocol,
                    "the agent at {} sent a chunk that fits no step",
                    operation.group.peer(*node)
                ));
            }
            if matched.is_none() && !execution.is_eager() {
                team.admitted.insert(priority, key);
            }
            matched.get_or_insert(self.now);
        } else if !execution.is_eager() {
            return Ok(false);
        }
        let precedence = match team
            .admitted
            .values()
            .take(CONCURRENT_OPERATIONS)
            .position(|admitted| *admitted == key)
        {
            Some(0) => Precedence::First,
            Some(_) => Precedence::Following,
            None => Precedence::Waiting,
        };
        execution.advance(&operation.group, precedence, &mut self.io)?;
        let is_finished = matched.is_some() && execution.is_finished();
        for post in operation.posts.iter().flatten().filter(|_| is_finished) {
            let rank = post.seat.rank;
            for (result, place) in &post.edges {
                let copied = place.copy(Direction::ToHost, 0, result);
                copied.map_err(|error| error.within(rank).blaming(rank.0))?;
            }
        }
        Ok(is_finished)
    }

    fn finish(&mut self, key: OperationKey, fault: Option<&Error>) {
        let mut operation = self.operations.remove(key.0);
        if let Some(running) = operation.running() {
            running.execution.abandon(&mut self.io);
        }
        if let Some(team) = self.teams.get_mut(&operation.team) {
            team.operations.remove(&operation.id);
            if operation.id.lane.is_collective() {
                team.last_progress = Some(self.now);
            }
            if team.admitted.remove(&operation.priority()).is_some() {
                for next in team.admitted.values().take(CONCURRENT_OPERATIONS) {
                    self.operations[next.0].stir(*next, &mut self.runnable);
                }
            }
        }
        self.record(&operation, fault);
        for post in operation.posts.iter().flatten() {
            self.complete_post(post, fault.map_or(Ok(()), Err));
        }
        self.reap_team(operation.team);
    }
}
