//! A blocking allreduce, broadcast or barrier across nodes. Each node's ranks combine in their segment, its leader
//! carries one copy to the other leaders, and the ranks take the result from their leader.
//!
//! Between leaders it goes through the agents or, for a small one, over the host MPI in the agents' order of combining.
#![allow(unsafe_code)]

use super::by_ranks;
use super::flight::Flight;
use super::valid_call::Call;
use super::{operations, waiting};
use crate::call::Runner;
use crate::host::{ABI, SUCCESS, Word, array, out};
use crate::job::communicators::{Communicator, Tier};
use crate::job::{Agent, Job};
use dpucoll::raw::Operation;
use dpucoll::{Collective, Result};
use dpucoll_common::call;
use dpucoll_common::doubling::Doubling;
use dpucoll_common::signature::Signature;
use dpucoll_common::types::{Kind, Rank};
use dpucoll_common::{ensure, error};
use dpucoll_reduce::{Form, Operands, Reducer, Stage};
use std::cell::RefCell;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::time::{Duration, Instant};

/// As far as the agents combine in the same order.
pub const SMALL_BYTES: u64 = 64 << 10;
/// A message is its sender's signature and one that differs from it, if it has heard of any, and then its sum.
const HEADER_BYTES: usize = 2 * size_of::<Signature>();
const ASK_FOR_DEATHS_EVERY: Duration = Duration::from_millis(200);

pub fn run(job: &Job, agent: &'static Agent, call: &Call<'_>, runner: Runner) -> Result<()> {
    let (communicator, members) = (&call.communicator, &call.communicator.members);
    let leads = members.local[0] == communicator.rank;
    if leads && runner == Runner::LeadersOverAgent {
        // Joined first, so that if this node's part fails, the others hear of it.
        communicator.team(agent, Tier::Leaders)?;
    }
    let (operations, mut stand_ins) = operations::of(agent, call, 0)?;
    let operation =
        operations.first().ok_or_else(|| error!(InvalidArgument, "the call has no buffer"))?;
    let (own, _, [input, output]) = operation.interpret(communicator.rank, communicator.size())?;
    stand_ins.pack()?;

    let on = |collective| Operation::new(collective, own.dtype);
    let in_place = |collective| on(collective).in_place(pointer(output), own.count as usize);
    let on_node = |operation| by_ranks::on_node(agent, communicator, operation);
    let between_nodes = |operation, sum| match runner {
        _ if !leads => Ok(()),
        Runner::LeadersOverHost => {
            Exchange { job, agent, communicator, call: &own }.run(sum, output)
        }
        _ => Flight::run(agent, communicator, Tier::Leaders, operation),
    };
    match own.kind {
        Kind::Allreduce => {
            let apart = |collective| match own.in_place {
                true => in_place(collective),
                false => on(collective)
                    .input(pointer(input), own.count as usize)
                    .output(pointer(output), own.count as usize),
            };
            if communicator.local().is_none() {
                between_nodes(apart(Collective::allreduce(own.op)), input)?;
            } else {
                on_node(apart(Collective::reduce(own.op, 0)))?;
                between_nodes(in_place(Collective::allreduce(own.op)), output)?;
                on_node(in_place(Collective::broadcast(0)))?;
            }
        }
        Kind::Broadcast => {
            let source = members.local.binary_search(&own.root.0).ok();
            source.map(|root| on_node(in_place(Collective::broadcast(root as u32)))).transpose()?;
            between_nodes(
                in_place(Collective::broadcast(members.nodes[own.root.index()])),
                output,
            )?;
            // Also at the root's node, whose ranks must hear of a failure.
            on_node(if source.is_some() {
                on(Collective::barrier())
            } else {
                in_place(Collective::broadcast(0))
            })?;
        }
        _ => {
            on_node(on(Collective::barrier()))?;
            between_nodes(on(Collective::barrier()), output)?;
            on_node(on(Collective::barrier()))?;
        }
    }
    stand_ins.unpack()
}

/// A leader's part in recursive doubling over the host MPI.
struct Exchange<'a> {
    job: &'a Job,
    agent: &'static Agent,
    communicator: &'a Communicator,
    call: &'a call::Call,
}

impl Exchange<'_> {
    /// From this node's `sum` to the result in `output`.
    fn run(&self, sum: Word, output: Word) -> Result<()> {
        thread_local!(static MESSAGES: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        let (room, bytes) = (
            HEADER_BYTES + SMALL_BYTES as usize,
            self.call.count as usize * self.call.dtype.size(),
        );
        let mut messages = MESSAGES.take();
        messages.resize(2 * room, 0);
        let (own, theirs) = messages.split_at_mut(room);
        let own = &mut own[..HEADER_BYTES + bytes];
        let signature = Signature::new(Rank(self.communicator.rank), self.call);
        own[..HEADER_BYTES].copy_from_slice(bytemuck::bytes_of(&[signature; 2]));
        // SAFETY: the call's buffers hold this much.
        unsafe { own[HEADER_BYTES..].as_mut_ptr().copy_from(pointer(sum), bytes) };
        let outcome = self.double(own, theirs).and_then(|()| {
            let [first, second]: [Signature; 2] =
                bytemuck::pod_read_unaligned(&own[..HEADER_BYTES]);
            // SAFETY: as above.
            first
                .compare(&second)
                .map(|()| unsafe { own[HEADER_BYTES..].as_ptr().copy_to(pointer(output), bytes) })
        });
        // After an error, MPI may still be using them.
        if outcome.is_ok() {
            MESSAGES.set(messages)
        } else {
            std::mem::forget(messages)
        }
        outcome
    }

    fn double(&self, own: &mut [u8], theirs: &mut [u8]) -> Result<()> {
        let members = &self.communicator.members;
        let (node, doubling) = (
            members.nodes[self.communicator.rank as usize],
            Doubling::new(members.leaders.len() as u32),
        );
        let twin = doubling.twin(node);
        if let Some(twin) = twin {
            self.swap(twin, (twin < node).then_some(&*own), Some(theirs))?;
            if twin < node {
                own.copy_from_slice(&theirs[..own.len()]);
                return Ok(());
            }
            self.combine(own, theirs, true);
        }
        for partner in (0..doubling.rounds).map(|round| doubling.partner(node, round)) {
            self.swap(partner, Some(own), Some(theirs))?;
            self.combine(own, theirs, node < partner);
        }
        twin.map_or(Ok(()), |twin| self.swap(twin, Some(own), None))
    }

    /// Calls that disagree go on to the end, so that every leader hears of it.
    fn combine(&self, own: &mut [u8], theirs: &[u8], is_first: bool) {
        let ((header, sum), (their_header, their_sum)) =
            (own.split_at_mut(HEADER_BYTES), theirs.split_at(HEADER_BYTES));
        let [[mine, known], [other, rumoured]]: [[Signature; 2]; 2] =
            [&*header, their_header].map(bytemuck::pod_read_unaligned);
        if let Some(odd) =
            [known, other, rumoured].into_iter().find(|it| it.common_words() != mine.common_words())
        {
            return header.copy_from_slice(bytemuck::bytes_of(&[mine, odd]));
        }
        let call::Call { dtype, op, count, .. } = *self.call;
        let reducer = Reducer {
            dtype,
            op,
            ranks: self.communicator.size(),
            wide: false,
            wire: Default::default(),
        };
        let (output, mut inputs) = (sum.as_mut_ptr(), [std::ptr::null(), their_sum.as_ptr()]);
        inputs[0] = output.cast_const();
        inputs.rotate_left((!is_first).into());
        if let Some(kernel) = reducer.kernel(Stage { from: Form::Element, to: Form::Element }) {
            // SAFETY: both messages have room for the call's elements.
            unsafe {
                kernel.run(&Operands {
                    inputs: &inputs,
                    outputs: &[output],
                    streamed: 0,
                    count: count as usize,
                })
            };
        }
    }

    /// Sends to a node's leader, receives from it, or both.
    fn swap(&self, node: u32, sent: Option<&[u8]>, received: Option<&mut [u8]>) -> Result<()> {
        let (members, tags) = (
            &self.communicator.members,
            self.communicator.tiers.as_ref().map_or(&[][..], |own| &own.tags),
        );
        let (peer, bridge) =
            (members.ranks[members.leaders[node as usize] as usize], self.job.bridge);
        let tag = |node: u32| tags.get(node as usize).copied().unwrap_or(0);
        let mut requests: [Option<Word>; 2] = [None; 2];
        let mut has_failed = false;
        if let Some(sent) = sent {
            let (start, request) = (sent.as_ptr().expose_provenance(), out(requests[0].insert(0)));
            has_failed |=
                host!("Isend", start, sent.len(), ABI.byte, peer, tag(node), bridge, request)
                    != SUCCESS;
        }
        if let Some(room) = received {
            let (own, request) =
                (tag(members.nodes[self.communicator.rank as usize]), out(requests[1].insert(0)));
            has_failed |=
                host!("Irecv", array(room), room.len(), ABI.byte, peer, own, bridge, request)
                    != SUCCESS;
        }
        let (mut since, mut asked) = (None, Duration::ZERO);
        let mut check_lives = || {
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            if waited < asked + ASK_FOR_DEATHS_EVERY {
                return Ok(());
            }
            asked = waited;
            self.communicator.check_lives(self.agent, self.call.kind, waited)
        };
        for request in requests.iter_mut().flatten() {
            has_failed = has_failed || !waiting::for_host(request, &mut check_lives)?;
        }
        ensure!(!has_failed, RankLost, "MPI cannot reach rank {peer} of MPI_COMM_WORLD");
        Ok(())
    }
}
