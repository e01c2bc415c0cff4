//! A call that runs while the program goes on: on the agent or, if it is small, in the node engine or over the host MPI.

use super::by_ranks::Routine;
use super::flight::Flight;
use super::gathered::Gathered;
use super::operations::{self, StandIns};
use super::over_host::OverHost;
use super::pooled::Pooled;
use super::valid_call::ValidCall;
use super::waiting::LONGEST_SLEEP;
use crate::call::{Form, Runner};
use crate::job::Agent;
use crate::job::communicators::{Communicator, Tier};
use crate::job::lives::Lives;
use dpucoll::Result;
use dpucoll::node::{Entrance, LocalTeam, Outcome, Task, Ticket, Wish, Work};
use dpucoll::raw::Operation;
use dpucoll_common::error;
use dpucoll_common::types::Kind;
use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// More than any agent moves.
const BYTES_PER_NANOSECOND: u64 = 16;

enum Stage {
    OnAgent(Arc<Flight>),
    /// With its number.
    InEngine(Box<Work<'static, Arc<LocalTeam>>>, u64),
    OverHost(OverHost),
    Pooled(Box<Pooled>),
    /// With how long the agent had it.
    Ended(Result<Duration>),
}

pub struct Offload {
    agent: &'static Agent,
    pub communicator: Arc<Communicator>,
    stage: Stage,
    stand_ins: StandIns,
    /// Set if it is an allreduce that travels as an allgather.
    gathered: Option<Box<Gathered>>,
    /// It cannot finish sooner, so a rank that waits need not wake for MPI's sake before then.
    least_time: Duration,
    started: Option<Instant>,
    lives: Lives,
}

impl Offload {
    /// `None` if every rank is to leave the call to the host MPI, since the first to make it has a device's memory.
    /// `remember` is told of a small call that is run in the program's own buffers.
    pub fn new(
        agent: &'static Agent,
        call: &ValidCall<'_>,
        form: Form,
        runner: Runner,
        remember: impl FnOnce(Routine, [usize; 2]),
    ) -> Result<Option<Self>> {
        let communicator = call.communicator.clone();
        if communicator.tiers.is_none() {
            // Joined first, so that if this rank's call fails, the others hear of it.
            communicator.team(agent, Tier::All)?;
        }
        // Persistent calls may start in any order.
        let (is_persistent, is_halo) =
            (matches!(form, Form::Persistent(_)), call.arguments.name.kind().is_none());
        let first_tag = if is_persistent && is_halo { communicator.next_name() } else { 0 };
        let (mut operations, mut stand_ins) = operations::of(agent, call, first_tag)?;
        let mut gathered = None;
        if let Some(allreduce) =
            operations.first_mut().filter(|_| call.has_user_op || runner == Runner::GatherOverHost)
        {
            let blocks = gathered.insert(Box::new(Gathered::new(agent, call, allreduce)?));
            *allreduce = blocks.allgather(agent.is_timed);
        }
        let is_in_order = matches!(form, Form::Immediate(_)) && !is_halo;
        let has_gate = is_in_order && !call.has_user_op && communicator.layout().nodes == 1;
        let stage = match communicator.local().filter(|_| has_gate).zip(operations.first()) {
            Some((local, operation)) => {
                let wish = if runner == Runner::Ranks { Wish::Here } else { Wish::Agent };
                let (routine, addresses) = Routine::new(local, operation, form)?;
                let bid = if stand_ins.are_for_a_device() { Wish::Caller } else { wish };
                let ticket = match enter(&communicator, local, bid) {
                    (Entrance::Caller, _) => return Ok(None),
                    (Entrance::Agent, _) => None,
                    (Entrance::Slot(ticket), number) => {
                        stand_ins.pack().map(|()| Some((ticket, number)))?
                    }
                };
                let stage = ticket.map(|(ticket, number)| {
                    deposit(local, ticket, number, &routine, addresses, wish)
                });
                if stand_ins.is_empty() && wish == Wish::Here {
                    remember(routine, addresses);
                }
                stage
            }
            None if runner == Runner::GatherOverHost => {
                Some(Stage::OverHost(OverHost::new(&communicator, form)?))
            }
            None if is_in_order && communicator.layout().nodes > 1 => {
                pool(agent, &communicator, runner, &operations, &mut stand_ins)?
            }
            None => None,
        };
        let on_agent = || {
            let team = communicator.team(agent, Tier::All)?.clone();
            let operations = operations.into_iter().map(|own| own.awaited(form == Form::Blocking));
            Flight::new(agent, communicator.clone(), team, operations, is_persistent)
                .map(Stage::OnAgent)
        };
        let stage = stage.map_or_else(on_agent, Ok)?;
        let bytes = call.pieces.iter().flatten().map(|piece| piece.bytes).max().unwrap_or(0);
        let least_time = Duration::from_nanos(bytes / BYTES_PER_NANOSECOND).min(LONGEST_SLEEP);
        Ok(Some(Self {
            agent,
            communicator,
            stage,
            stand_ins,
            gathered,
            least_time,
            started: None,
            lives: Lives::default(),
        }))
    }

    /// Like `new`, for a small call that has been made before.
    #[inline]
    pub fn again(
        agent: &'static Agent,
        communicator: &Arc<Communicator>,
        routine: &Routine,
        addresses: [usize; 2],
    ) -> Result<Option<Self>> {
        let Some(local) = communicator.local() else { return Ok(None) };
        let stage = match enter(communicator, local, Wish::Here) {
            (Entrance::Caller, _) => return Ok(None),
            (Entrance::Slot(ticket), number) => {
                deposit(local, ticket, number, routine, addresses, Wish::Here)
            }
            (Entrance::Agent, _) => {
                let team = communicator.team(agent, Tier::All)?.clone();
                let operation = Operation::of_call(routine.plan.call(), routine.buffers(addresses));
                Stage::OnAgent(Flight::new(agent, communicator.clone(), team, [operation], false)?)
            }
        };
        let (stand_ins, gathered, least_time, started, lives) = Default::default();
        Ok(Some(Self {
            agent,
            communicator: communicator.clone(),
            stage,
            stand_ins,
            gathered,
            least_time,
            started,
            lives,
        }))
    }

    pub fn runner(&self) -> Runner {
        match self.stage {
            Stage::OnAgent(_) => Runner::Agent,
            Stage::Pooled(_) => Runner::Pooled,
            Stage::OverHost(_) => Runner::GatherOverHost,
            Stage::InEngine(..) | Stage::Ended(_) => Runner::Ranks,
        }
    }

    /// The caller keeps `self` until `wait` has given the outcome.
    pub fn start(&mut self) -> Result<()> {
        if let Stage::InEngine(..) | Stage::Pooled(_) | Stage::Ended(_) = self.stage {
            return Ok(());
        }
        self.stand_ins.pack()?;
        self.gathered.iter_mut().for_each(|gathered| gathered.take_input(self.communicator.rank));
        match (&mut self.stage, &mut self.gathered) {
            (Stage::OnAgent(flight), _) => flight.start(),
            (Stage::OverHost(over), Some(gathered)) => {
                let (start, bytes) = gathered.blocks();
                // SAFETY: the blocks are the gathered call's own, which outlives the exchange.
                #[allow(unsafe_code)]
                unsafe {
                    over.start(&self.communicator, start, bytes)
                }
            }
            _ => {}
        }
        self.started = Some(Instant::now());
        Ok(())
    }

    /// Whether it has finished within `patience`.
    pub fn wait(&mut self, patience: Duration) -> bool {
        if let Stage::InEngine(work, number) = &mut self.stage {
            let outcome = match patience.is_zero() {
                true => work.test(),
                false => work.spin().or_else(|| work.wait(Some(Instant::now() + patience))),
            };
            let Some(outcome) = outcome else { return false };
            let escalate = || {
                // Later calls may be on the agent already, so this one gets an order of its own.
                let team = self.communicator.team(self.agent, Tier::All)?.channel(!*number);
                let operation = Operation::of_call(work.call(), work.buffers());
                Flight::new(self.agent, self.communicator.clone(), team, [operation], false)
            };
            self.stage = match outcome
                .and_then(|outcome| (outcome != Outcome::Done).then(escalate).transpose())
            {
                Ok(Some(flight)) => {
                    flight.start();
                    Stage::OnAgent(flight)
                }
                outcome => Stage::Ended(outcome.map(|_| Duration::ZERO)),
            };
        }
        let least = || {
            self.least_time.saturating_sub(self.started.map_or(Duration::MAX, |at| at.elapsed()))
        };
        let outcome = match &mut self.stage {
            Stage::OnAgent(flight) => {
                let patience = if patience.is_zero() { patience } else { patience.max(least()) };
                return flight.wait(patience).is_some();
            }
            Stage::InEngine(..) | Stage::Ended(_) => return true,
            Stage::OverHost(over) => over.wait(patience).map(|end| end.map(|()| Duration::ZERO)),
            Stage::Pooled(pooled) => pooled.wait(self.agent, patience),
        };
        // A persistent call starts again, so it keeps its stage unless it has failed.
        match outcome.or_else(|| {
            self.lives.check(&self.communicator, self.agent, Kind::Allreduce).err().map(Err)
        }) {
            Some(Ok(_)) if matches!(self.stage, Stage::OverHost(_)) => {
                self.lives = Lives::default()
            }
            Some(outcome) => self.stage = Stage::Ended(outcome),
            None => return false,
        }
        true
    }

    /// Once it has finished: unpacks its results, and says how long the agent had it.
    pub fn deliver(&mut self) -> Result<Duration> {
        let time = match &mut self.stage {
            Stage::OnAgent(flight) => flight.wait(Duration::ZERO).transpose()?,
            Stage::Ended(outcome) => Some(outcome.clone()?),
            Stage::InEngine(..) | Stage::OverHost(_) | Stage::Pooled(_) => None,
        };
        self.gathered
            .iter_mut()
            .try_for_each(|gathered| gathered.give_result(&self.communicator))?;
        self.stand_ins.unpack().map(|()| time.unwrap_or_default())
    }
}

/// For any call that is posted across nodes, so that a node's ranks notice if only some of them would pool it.
fn pool(
    agent: &'static Agent,
    communicator: &Arc<Communicator>,
    runner: Runner,
    operations: &[Operation],
    stand_ins: &mut StandIns,
) -> Result<Option<Stage>> {
    let Some(local) = communicator.local() else { return Ok(None) };
    let operation = operations.first().filter(|_| runner == Runner::Pooled);
    let wish = if operation.is_some() { Wish::Here } else { Wish::Agent };
    let (Entrance::Slot(ticket), _) = enter(communicator, local, wish) else { return Ok(None) };
    let differs =
        || error!(Mismatch, "another rank of this node has posted a small allreduce instead");
    stand_ins.pack()?;
    let pooled = Pooled::start(agent, communicator, local, ticket, operation.ok_or_else(differs)?)?;
    Ok(Some(Stage::Pooled(Box::new(pooled))))
}

/// Also returns the call's number.
#[inline]
fn enter(communicator: &Communicator, local: &LocalTeam, wish: Wish) -> (Entrance, u64) {
    let number = communicator.numbers[1].fetch_add(1, Relaxed);
    (local.enter(number, wish), number)
}

#[inline]
fn deposit(
    local: &Arc<LocalTeam>,
    ticket: Ticket,
    number: u64,
    routine: &Routine,
    addresses: [usize; 2],
    wish: Wish,
) -> Stage {
    let task = Task {
        plan: Cow::Owned(routine.plan.clone()),
        buffers: routine.buffers(addresses),
        number,
        timeout: None,
    };
    let mut work = Box::new(Work::posted(local.clone(), ticket, task, wish));
    work.post();
    Stage::InEngine(work, number)
}
