//! A blocking call that a node's ranks do themselves, in the node engine.
#![allow(unsafe_code)]

use super::flight::Flight;
use super::valid_call::ValidCall;
use super::{operations, transfer, waiting};
use crate::call::arguments::Pieces;
use crate::call::{Form, Reason, Runner};
use crate::job::Agent;
use crate::job::communicators::{Communicator, Tier};
use dpucoll::node::{Buffers, LocalTeam, Outcome, Plan, Task, Wish, Work};
use dpucoll::raw::Operation;
use dpucoll::{DataType, Result};
use dpucoll_common::call::{self, Extent};
use dpucoll_common::types::Kind;
use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A buffer with gaps is packed whole, so a larger one is left to the host MPI, which packs as it goes.
const MOST_PACKED_BYTES: u64 = 1 << 20;

/// A call as the node engine takes it. It holds no address, so it serves every call with the same arguments.
pub struct Routine {
    pub plan: Plan,
    extent: Extent,
}

impl Routine {
    /// Also returns the addresses of the input and the output.
    pub fn new(local: &LocalTeam, operation: &Operation, form: Form) -> Result<(Self, [usize; 2])> {
        let (call, extent, addresses) = operation.interpret(local.rank(), local.size())?;
        let plan = if form == Form::Blocking {
            local.plan_blocking(call)
        } else {
            local.plan_posted(call)
        };
        Ok((Self { plan, extent }, addresses))
    }

    /// For a rank that only says that it wants the call left to the host MPI.
    fn nothing(local: &LocalTeam) -> Self {
        let plan = local.plan_blocking(call::Call::new(Kind::Barrier, DataType::U8, 0));
        Self { plan, extent: Extent { input: 0, output: 0 } }
    }

    /// The addresses must be those that the program has passed for this call, or their stand-ins'.
    #[inline(always)]
    pub fn buffers(&self, addresses: [usize; 2]) -> Buffers {
        // SAFETY: MPI has the program leave its buffers alone until the call completes, and stand-ins last as long.
        unsafe { Buffers::new(addresses, self.extent, self.plan.call().in_place) }
    }

    /// Whether it can run on other addresses than those that it was checked with.
    #[inline(always)]
    pub fn suits(&self, addresses @ [input, output]: [usize; 2]) -> bool {
        let (read, written) = (self.extent.input as usize, self.extent.output as usize);
        let are_apart = input.wrapping_sub(output) >= written && output.wrapping_sub(input) >= read;
        (are_apart || read == 0 || written == 0) && self.buffers(addresses).are_host_memory()
    }

    /// Runs a blocking call among the communicator's ranks on this node. It goes to the agent if some rank has no room
    /// in the engine, or if the calls disagree. `None` if the ranks leave it to the host MPI.
    #[inline(always)]
    pub fn run(
        &self,
        agent: &'static Agent,
        communicator: &Arc<Communicator>,
        addresses: [usize; 2],
        wish: Wish,
    ) -> Result<Option<Runner>> {
        let Some(local) = communicator.local() else { return Ok(None) };
        // MPI allows one blocking call at a time on a communicator.
        let (number, buffers) = (communicator.numbers[0].load(Relaxed), self.buffers(addresses));
        communicator.numbers[0].store(number + 1, Relaxed);
        let task = Task { plan: Cow::Borrowed(&self.plan), buffers, number, timeout: None };
        let mut work = Work::blocking(&**local, task, wish);
        let outcome = match work.hurry() {
            Some(Outcome::Done) => return Ok(Some(Runner::Ranks)),
            Some(outcome) => Ok(outcome),
            None => waiting::for_engine(&mut work),
        };
        match outcome {
            Ok(Outcome::Done) => Ok(Some(Runner::Ranks)),
            Ok(Outcome::ForCaller) => Ok(None),
            Ok(Outcome::ForAgent) => {
                let operation = Operation::of_call(self.plan.call(), buffers);
                Flight::run(agent, communicator, Tier::Local, operation)
                    .map(|()| Some(Runner::Agent))
            }
            Err(error) => Err(error.within(format_args!("{} {number}", self.plan.call().kind))),
        }
    }
}

/// Runs an operation whose ranks are the communicator's on this node, unless this one is alone there.
pub fn on_node(
    agent: &'static Agent,
    communicator: &Arc<Communicator>,
    operation: Operation,
) -> Result<()> {
    let Some(local) = communicator.local() else { return Ok(()) };
    let (routine, addresses) = Routine::new(local, &operation, Form::Blocking)?;
    routine.run(agent, communicator, addresses, Wish::Here).map(drop)
}

/// For a communicator on one node. `remember` is told of a call that is run in the program's own buffers.
pub fn run(
    agent: &'static Agent,
    call: &ValidCall<'_>,
    wish: Wish,
    remember: impl FnOnce(Routine, [usize; 2]),
) -> Result<Result<Runner, Reason>> {
    let communicator = &call.communicator;
    let Some(local) = communicator.local() else { return Ok(Err(Reason::NoGain)) };
    let is_usable = |pieces: &Pieces| {
        let is_small = || pieces.iter().map(|piece| piece.bytes).sum::<u64>() <= MOST_PACKED_BYTES;
        is_small() || (transfer::are_runs(pieces) && transfer::are_host_memory(pieces))
    };
    // What is refused here may be something that the host MPI tolerates.
    let prepare = || {
        let (operations, mut stand_ins) =
            operations::of(agent, call, 0).ok().filter(|(_, own)| !own.are_for_a_device())?;
        let planned = Routine::new(local, operations.first()?, Form::Blocking).ok()?;
        stand_ins.pack().ok().map(|()| (planned, stand_ins))
    };
    let is_wanted = wish != Wish::Caller && call.pieces.iter().all(is_usable);
    let Some(((routine, addresses), mut stand_ins)) = is_wanted.then(prepare).flatten() else {
        return Routine::nothing(local)
            .run(agent, communicator, [0; 2], Wish::Caller)
            .map(|_| Err(Reason::Memory));
    };
    let Some(runner) = routine.run(agent, communicator, addresses, wish)? else {
        return Ok(Err(if wish == Wish::Here { Reason::Memory } else { Reason::Small }));
    };
    if stand_ins.is_empty() {
        remember(routine, addresses);
    }
    stand_ins.unpack().map(|()| Ok(runner))
}
