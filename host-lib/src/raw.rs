//! Operations on memory that Rust does not own, for bindings to other languages and for devices.

#![allow(unsafe_code)]

use crate::memory::vouched::{Lent, Vouched};
use crate::node::Buffers;
pub use crate::posting::operation::Operation;
use crate::posting::prepare::{Prepared, Timing};
use crate::posting::queue::Queue;
use crate::waiting::pending::{Label, Pending};
use crate::{Collective, Request, Result, Session, Team};
use dpucoll_common::call::{Call, Extent};
use dpucoll_common::descriptor::Descriptor;
use dpucoll_common::ensure;
use dpucoll_common::types::Rank;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

impl Operation {
    /// Posts the operation.
    ///
    /// # Safety
    /// Its buffers and trigger must stay valid, its input unchanged from when it starts and its output
    /// untouched, until [`Request::wait`] has returned. If the request is dropped, that is for ever.
    pub unsafe fn post(&self, team: &Team) -> Result<Request<()>> {
        // SAFETY: by this function's contract.
        team.submit(unsafe { self.vouch() })
    }

    /// For the MPI layer: the checked call that `rank` of `size` makes, and the addresses of its input and output.
    #[doc(hidden)]
    pub fn interpret(&self, rank: u32, size: u32) -> Result<(Call, Extent, [usize; 2])> {
        let (call, extent, slices) = crate::posting::prepare::interpret(self, Rank(rank), size)?;
        Ok((call, extent, slices.map(|slice| slice.address)))
    }

    /// The operation that [`interpret`](Self::interpret) makes this call of, for the agent to take over.
    #[doc(hidden)]
    pub fn of_call(call: &Call, buffers: Buffers) -> Self {
        let blocks = [call.input_blocks.as_deref(), call.output_blocks.as_deref()];
        let collective =
            Collective::from_parts(call.kind, call.op, call.root.0, 0, blocks).wire(call.wire);
        let [input, output] = buffers
            .ranges()
            .map(|(start, bytes)| (with_exposed_provenance_mut(start), bytes / call.dtype.size()));
        match call.in_place {
            true => Self::new(collective, call.dtype).in_place(output.0, output.1),
            false => {
                Self::new(collective, call.dtype).input(input.0, input.1).output(output.0, output.1)
            }
        }
    }

    /// Sets the operation up to be started many times. All ranks must set up a team's persistent
    /// collectives in the same order, and may then start them in any order.
    ///
    /// # Safety
    /// Its buffers and trigger must stay valid for as long as the result or its requests live.
    pub unsafe fn persistent(&self, team: &Team) -> Result<Persistent> {
        // SAFETY: by this function's contract.
        Persistent::new(team, unsafe { self.vouch() })
    }
}

/// Posts operations so that each starts when the one before has finished, with no step by the host.
/// Their teams must share a session. If one fails, the teams of all later ones fail too.
///
/// # Safety
/// As for [`Operation::post`], except that the operations may share buffers.
pub unsafe fn post_chain(operations: &[(&Team, Operation)]) -> Result<Request<()>> {
    // SAFETY: by this function's contract.
    unsafe { submit_all(operations, true) }
}

/// Posts all of them, or none.
///
/// # Safety
/// As for [`post_chain`].
pub(crate) unsafe fn submit_all(
    operations: &[(&Team, Operation)],
    is_chain: bool,
) -> Result<Request<()>> {
    let Some((last, _)) = operations.last() else {
        return Err(dpucoll_common::error!(InvalidArgument, "the chain is empty"));
    };
    let queue = last.queue();
    ensure!(
        operations.iter().all(|(team, _)| Arc::ptr_eq(team.queue(), queue)),
        InvalidArgument,
        "a chain's teams must share a session"
    );
    let links = operations
        .iter()
        .map(|(team, operation)| {
            // SAFETY: by this function's contract.
            Prepared::new(&team.target(), unsafe { operation.vouch() }, Timing::Later)
        })
        .collect::<Result<Vec<_>>>()?;
    let receipts = queue.reserve(links.len())?;
    let mut labels = Vec::new();
    for (index, ((team, _), link)) in operations.iter().zip(&links).enumerate() {
        let mut descriptor = Descriptor { receipt: receipts[index], ..link.snapshot() };
        descriptor.id.sequence = team.next_sequence(link);
        if let Some(previous) = index.checked_sub(1).filter(|_| is_chain) {
            descriptor.flags |= Descriptor::CHAINED;
            descriptor.after = receipts[previous].slot;
        }
        queue.push(&descriptor);
        labels.push(Label::new(link, team.standing(), descriptor.id.sequence));
    }
    Ok(Request::on_agent(Pending::new(queue.clone(), receipts, labels.into())))
}

/// An operation that has been set up once.
pub struct Persistent {
    team: Team,
    prepared: Prepared,
    starts: u64,
}

impl Persistent {
    pub(crate) fn new(team: &Team, operation: Vouched<'_>) -> Result<Self> {
        let mut prepared = Prepared::new(&team.target(), operation, Timing::AtEachStart)?;
        if prepared.descriptor.id.lane == team.ordinary_lane() {
            prepared.descriptor.id.lane = team.new_lane();
        }
        Ok(Self { team: team.clone(), prepared, starts: 0 })
    }

    /// Starts the operation again. Each start waits for a trigger value one higher than the last.
    ///
    /// # Safety
    /// As for [`Operation::post`].
    pub unsafe fn start(&mut self) -> Result<Request<()>> {
        self.submit()
    }

    pub(crate) fn submit(&mut self) -> Result<Request<()>> {
        let (lane, starts) = (self.prepared.descriptor.id.lane, self.starts);
        let sequence =
            || if lane.is_collective() { starts } else { self.team.next_sequence(&self.prepared) };
        let request = self.team.submit_prepared(&self.prepared, sequence).map(Request::on_agent)?;
        self.starts += 1;
        self.prepared.descriptor.trigger_value =
            self.prepared.descriptor.trigger_value.saturating_add(1);
        Ok(request)
    }
}

/// Ordinary memory that stays registered until this is dropped.
pub struct Registration {
    queue: Arc<Queue>,
    start: usize,
}

impl Registration {
    /// Registers writable memory, so that operations on it need not each do so. That saves time over
    /// RDMA, and changes nothing with a local agent.
    ///
    /// # Safety
    /// The memory must stay mapped, and no operation on it may be pending, when this is dropped.
    pub unsafe fn new(session: &Session, start: *mut u8, bytes: usize) -> Result<Self> {
        let (queue, start) = (session.queue().clone(), start.expose_provenance());
        // SAFETY: by this function's contract.
        let memory = unsafe { Lent::new(start, bytes) };
        queue.allocator.register(&*queue.link, memory).map(|()| Self { queue, start })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.queue.allocator.forget(self.start);
    }
}
