//! A blocking call that a node's ranks do themselves, in the node engine.
#![allow(unsafe_code)]

use super::flight::Flight;
use super::valid_call::Call;
use super::{operations, transfer, waiting};
use crate::call::{Reason, Runner};
use crate::job::Agent;
use crate::job::communicators::{Communicator, Tier};
use dpucoll::node::{Buffers, Outcome, Task, Wish, Work};
use dpucoll::raw::Operation;
use dpucoll::{DataType, Result};
use dpucoll_common::call::{self, Extent};
use dpucoll_common::types::Kind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A buffer with gaps is packed whole, so a larger one is left to the host MPI, which packs as it goes.
const MOST_PACKED_BYTES: u64 = 1 << 20;

/// A call as the engine takes it.
#[derive(Clone)]
pub struct Checked {
    pub call: call::Call,
    pub extent: Extent,
    /// The input and the output.
    pub addresses: [usize; 2],
}

impl Checked {
    pub fn new(operation: &Operation, rank: u32, size: u32) -> Result<Self> {
        operation.interpret(rank, size).map(|(call, extent, addresses)| Self {
            call,
            extent,
            addresses,
        })
    }

    #[inline]
    pub fn buffers(&self) -> Buffers {
        // SAFETY: MPI has the program leave its buffers alone until the call returns, and stand-ins last as long.
        unsafe { Buffers::new(self.addresses[0], self.addresses[1], self.extent) }
    }

    /// For a call that was checked with other addresses: whether these are as good.
    #[inline]
    pub fn is_still_usable(&self) -> bool {
        let ([input, output], Extent { input: read, output: written }) =
            (self.addresses, self.extent);
        let are_apart = input.wrapping_sub(output) >= written as usize
            && output.wrapping_sub(input) >= read as usize;
        (are_apart || read == 0 || written == 0) && self.buffers().are_host_memory()
    }

    /// For a rank that only says that it wants the call left to the host MPI.
    fn nothing() -> Self {
        let extent = Extent { input: 0, output: 0 };
        Self { call: call::Call::new(Kind::Barrier, DataType::U8, 0), extent, addresses: [0; 2] }
    }
}

/// Runs it among the communicator's ranks on this node.
#[inline]
pub fn in_engine(communicator: &Communicator, checked: Checked, wish: Wish) -> Result<Outcome> {
    let Some(local) = communicator.local() else { return Ok(Outcome::ForCaller) };
    // MPI allows one blocking call at a time on a communicator.
    let number = communicator.numbers[0].load(Relaxed);
    communicator.numbers[0].store(number + 1, Relaxed);
    let (kind, buffers) = (checked.call.kind, checked.buffers());
    let mut work =
        Work::blocking(&**local, Task { call: checked.call, buffers, number, timeout: None }, wish);
    let outcome = work.spin().unwrap_or_else(|| waiting::for_engine(&mut work));
    outcome.map_err(|error| error.within(format_args!("{kind} {number}")))
}

/// Like `in_engine`, and on the agent if some rank has no room there or the calls disagree.
pub fn on_node(
    agent: &'static Agent,
    communicator: &Arc<Communicator>,
    operation: Operation,
) -> Result<()> {
    let Some(local) = communicator.local() else { return Ok(()) };
    match in_engine(
        communicator,
        Checked::new(&operation, local.rank(), local.size())?,
        Wish::Here,
    )? {
        Outcome::Done => Ok(()),
        _ => Flight::run(agent, communicator, Tier::Local, operation),
    }
}

/// For a communicator on one node. `remember` is told of a call that is run in the program's own buffers.
pub fn run(
    agent: &'static Agent,
    call: &Call<'_>,
    wish: Wish,
    remember: impl FnOnce(&Checked),
) -> Result<Result<Runner, Reason>> {
    let communicator = &call.communicator;
    let is_usable = |pieces: &[_]| {
        transfer::are_host_memory(pieces)
            && (transfer::are_runs(pieces)
                || pieces.iter().map(|piece| piece.bytes).sum::<u64>() <= MOST_PACKED_BYTES)
    };
    let is_wanted = wish != Wish::Caller && call.pieces.iter().all(|pieces| is_usable(pieces));
    // What is refused here may be something that the host MPI tolerates.
    let prepared = is_wanted.then(|| operations::of(agent, call, 0).ok()).flatten().and_then(
        |(mut all, mut stand_ins)| {
            let operation = all.pop()?;
            let checked = Checked::new(&operation, communicator.rank, communicator.size()).ok()?;
            stand_ins.pack().ok().map(|()| (operation, checked, stand_ins))
        },
    );
    let Some((operation, checked, mut stand_ins)) = prepared else {
        return in_engine(communicator, Checked::nothing(), Wish::Caller)
            .map(|_| Err(Reason::Memory));
    };
    if stand_ins.is_empty() {
        remember(&checked);
    }
    let runner = match in_engine(communicator, checked, wish)? {
        Outcome::ForCaller => {
            return Ok(Err(if wish == Wish::Here { Reason::Memory } else { Reason::Small }));
        }
        Outcome::Done => Runner::Ranks,
        Outcome::ForAgent => {
            Flight::run(agent, communicator, Tier::All, operation).map(|()| Runner::Agent)?
        }
    };
    stand_ins.unpack().map(|()| Ok(runner))
}

/// For a call that the engine has passed to the agent.
pub fn on_agent(agent: &'static Agent, call: &Call<'_>) -> Result<()> {
    let (operations, mut stand_ins) = operations::of(agent, call, 0)?;
    stand_ins.pack()?;
    operations
        .into_iter()
        .try_for_each(|operation| Flight::run(agent, &call.communicator, Tier::All, operation))?;
    stand_ins.unpack()
}
