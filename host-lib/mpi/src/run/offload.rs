//! A call that runs while the program goes on: on the agent or, if it is small and on one node, in the node engine.
#![allow(unsafe_code)]

use super::flight::Flight;
use super::operations::{self, StandIns};
use super::valid_call::Call;
use super::waiting::LONGEST_SLEEP;
use crate::call::{Form, Runner};
use crate::job::Agent;
use crate::job::communicators::{Communicator, Tier};
use dpucoll::Result;
use dpucoll::node::{Buffers, Entrance, LocalTeam, Outcome, Task, Ticket, Wish, Work};
use dpucoll::raw::Operation;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// More than any agent moves.
const BYTES_PER_NANOSECOND: u64 = 16;

#[expect(clippy::large_enum_variant, reason = "it is boxed with its request")]
enum Stage {
    OnAgent(Arc<Flight>),
    /// With what goes to the agent if the calls disagree, so that it says how.
    InEngine(Work<Arc<LocalTeam>>, Operation, u64),
    Ended(Result<()>),
}

pub struct Offload {
    agent: &'static Agent,
    pub communicator: Arc<Communicator>,
    stage: Stage,
    stand_ins: StandIns,
    /// It cannot finish sooner, so a rank that waits need not wake for MPI's sake before then.
    least_time: Duration,
    started: Option<Instant>,
}

impl Offload {
    /// `None` if every rank is to leave the call to the host MPI, since the first to make it has a device's memory.
    pub fn new(
        agent: &'static Agent,
        call: &Call<'_>,
        form: Form,
        runner: Runner,
    ) -> Result<Option<Self>> {
        let communicator = call.communicator.clone();
        let is_persistent = matches!(form, Form::Persistent(_));
        if runner == Runner::Agent && communicator.tiers.is_none() {
            // Joined first, so that if this rank's call fails, the others hear of it.
            communicator.team(agent, Tier::All)?;
        }
        // Persistent calls may start in any order.
        let is_halo = call.arguments.name.kind().is_none();
        let first_tag = if is_persistent && is_halo { communicator.next_name() } else { 0 };
        let (mut operations, mut stand_ins) = operations::of(agent, call, first_tag)?;

        let has_gate =
            matches!(form, Form::Immediate(_)) && !is_halo && communicator.layout().nodes == 1;
        let mut stage = None;
        if let Some(local) = communicator.local().filter(|_| has_gate) {
            let wish = if runner == Runner::Ranks { Wish::Here } else { Wish::Agent };
            let number = communicator.numbers[1].fetch_add(1, Relaxed);
            match local
                .enter(number, if stand_ins.are_for_a_device() { Wish::Caller } else { wish })
            {
                Entrance::Caller => return Ok(None),
                Entrance::Agent => {}
                Entrance::Slot(ticket) => {
                    stand_ins.pack()?;
                    stage = operations
                        .pop()
                        .map(|own| deposit(local, ticket, own, number, wish))
                        .transpose()?;
                }
            }
        }
        let stage = match stage {
            Some(stage) => stage,
            None => {
                let team = communicator.team(agent, Tier::All)?.clone();
                let operations =
                    operations.into_iter().map(|own| own.awaited(form == Form::Blocking));
                Stage::OnAgent(Flight::new(
                    agent,
                    communicator.clone(),
                    team,
                    operations,
                    is_persistent,
                )?)
            }
        };
        let bytes = call.pieces.iter().flatten().map(|piece| piece.bytes).max().unwrap_or(0);
        let least_time = Duration::from_nanos(bytes / BYTES_PER_NANOSECOND).min(LONGEST_SLEEP);
        Ok(Some(Self { agent, communicator, stage, stand_ins, least_time, started: None }))
    }

    pub fn runner(&self) -> Runner {
        if let Stage::OnAgent(_) = self.stage { Runner::Agent } else { Runner::Ranks }
    }

    /// The caller keeps `self` until `wait` has given the outcome.
    pub fn start(&mut self) -> Result<()> {
        if let Stage::OnAgent(flight) = &self.stage {
            self.stand_ins.pack()?;
            flight.start();
            self.started = Some(Instant::now());
        }
        Ok(())
    }

    /// Whether it has finished within `patience`.
    pub fn wait(&mut self, patience: Duration) -> bool {
        if let Stage::InEngine(work, operation, number) = &mut self.stage {
            let outcome = match patience.is_zero() {
                true => work.test(),
                false => work.spin().or_else(|| work.wait(Some(Instant::now() + patience))),
            };
            let Some(outcome) = outcome else { return false };
            let escalate = || {
                // Later calls may be on the agent already, so this one gets an order of its own.
                let team = self.communicator.team(self.agent, Tier::All)?.channel(!*number);
                Flight::new(self.agent, self.communicator.clone(), team, [operation.clone()], false)
            };
            self.stage = match outcome
                .and_then(|outcome| (outcome != Outcome::Done).then(escalate).transpose())
            {
                Ok(Some(flight)) => {
                    flight.start();
                    Stage::OnAgent(flight)
                }
                outcome => Stage::Ended(outcome.map(drop)),
            };
        }
        let Stage::OnAgent(flight) = &self.stage else { return true };
        let least = || {
            self.least_time.saturating_sub(self.started.map_or(Duration::MAX, |at| at.elapsed()))
        };
        flight.wait(if patience.is_zero() { patience } else { patience.max(least()) }).is_some()
    }

    /// Once it has finished: unpacks its results, and says how long the agent had it.
    pub fn deliver(&mut self) -> Result<Duration> {
        let time = match &self.stage {
            Stage::OnAgent(flight) => flight.wait(Duration::ZERO).transpose()?,
            Stage::Ended(outcome) => outcome.clone().map(|()| None)?,
            Stage::InEngine(..) => None,
        };
        self.stand_ins.unpack().map(|()| time.unwrap_or_default())
    }
}

fn deposit(
    local: &Arc<LocalTeam>,
    ticket: Ticket,
    operation: Operation,
    number: u64,
    wish: Wish,
) -> Result<Stage> {
    let (call, extent, [input, output]) = operation.interpret(local.rank(), local.size())?;
    // SAFETY: MPI has the program leave its buffers alone until the request completes, and stand-ins last as long.
    let buffers = unsafe { Buffers::new(input, output, extent) };
    let task = Task { call, buffers, number, timeout: None };
    Ok(Stage::InEngine(Work::posted(local.clone(), ticket, task, wish), operation, number))
}
