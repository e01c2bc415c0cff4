//! A blocking allreduce, broadcast or barrier across nodes. Each node's ranks combine in their segment, its leader
//! carries one copy to the other leaders, and the ranks take the result from their leader.
//!
//! Between leaders it goes through the agents or, for a small one, over the host MPI in the agents' order of combining.

use super::exchange::Exchange;
use super::flight::{Flight, Underway};
use super::valid_call::ValidCall;
use super::{by_ranks, operations};
use crate::call::Runner;
use crate::host::Word;
use crate::job::communicators::{Communicator, Tier};
use crate::job::{Agent, Job};
use dpucoll::node::is_host_memory;
use dpucoll::node::route::overlapping_pieces;
use dpucoll::raw::Operation;
use dpucoll::{Collective, Result};
use dpucoll_common::types::Kind;
use dpucoll_common::{call, error};
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::Arc;

/// A call that has been read, and can be run again on other buffers.
pub struct Tiered {
    pub call: call::Call,
    pub runner: Runner,
}

/// `remember` is told of a call that is run in the program's own buffers.
pub fn run(
    job: &Job,
    agent: &'static Agent,
    call: &ValidCall<'_>,
    runner: Runner,
    remember: impl FnOnce(Tiered, [Word; 2]),
) -> Result<()> {
    let communicator = &call.communicator;
    if communicator.members.local[0] == communicator.rank && runner == Runner::LeadersOverAgent {
        // Joined first, so that if this node's part fails, the others hear of it.
        communicator.team(agent, Tier::Leaders)?;
    }
    let (operations, mut stand_ins) = operations::of(agent, call, 0)?;
    let operation =
        operations.first().ok_or_else(|| error!(InvalidArgument, "the call has no buffer"))?;
    let (own, _, addresses) = operation.interpret(communicator.rank, communicator.size())?;
    let tiered = Tiered { call: own, runner };
    stand_ins.pack()?;
    tiered.run(job, agent, communicator, addresses)?;
    if stand_ins.is_empty() && tiered.call.kind == Kind::Allreduce {
        remember(tiered, addresses);
    }
    stand_ins.unpack()
}

impl Tiered {
    /// Whether an allreduce can use these where they lie.
    pub fn suits(&self, [input, output]: [Word; 2]) -> bool {
        let bytes = self.call.count as usize * self.call.dtype.size();
        (self.call.in_place || input.abs_diff(output) >= bytes)
            && is_host_memory(input, bytes)
            && is_host_memory(output, bytes)
    }

    pub fn run(
        &self,
        job: &Job,
        agent: &'static Agent,
        communicator: &Arc<Communicator>,
        [input, output]: [Word; 2],
    ) -> Result<()> {
        let (own, runner, members) = (&self.call, self.runner, &communicator.members);
        let leads = members.local[0] == communicator.rank;
        let on = |collective| Operation::new(collective, own.dtype);
        let in_place = |collective| on(collective).in_place(pointer(output), own.count as usize);
        let on_node = |operation| by_ranks::on_node(agent, communicator, operation);
        let between_nodes = |operation, sum| match runner {
            _ if !leads => Ok(()),
            Runner::LeadersOverHost => {
                Exchange { job, agent, communicator, call: own }.run(sum, output)
            }
            _ => Flight::run(agent, communicator, Tier::Leaders, operation),
        };
        match own.kind {
            Kind::Allreduce if overlapping_pieces(own) > 1 => {
                // So that a rank whose count is that of one piece is still found to disagree.
                on_node(on(Collective::barrier()))?;
                between_nodes(on(Collective::barrier()), output)?;
                self.sum_in_pieces(agent, communicator, [input, output])?;
            }
            Kind::Allreduce => {
                let apart = |collective| self.part(collective, [input, output], 0..own.count);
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
                source
                    .map(|root| on_node(in_place(Collective::broadcast(root as u32))))
                    .transpose()?;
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
        Ok(())
    }

    /// An operation on some of the call's elements. It is in place if the call is, or if the addresses are equal.
    fn part(
        &self,
        collective: Collective,
        addresses: [Word; 2],
        elements: Range<u64>,
    ) -> Operation {
        let operation = Operation::new(collective, self.call.dtype);
        let count = (elements.end - elements.start) as usize;
        let [input, output] =
            addresses.map(|start| start + elements.start as usize * self.call.dtype.size());
        match self.call.in_place || input == output {
            true => operation.in_place(pointer(output), count),
            false => operation.input(pointer(input), count).output(pointer(output), count),
        }
    }

    /// While the agents carry one piece between the nodes, the ranks share out the one before and combine the next.
    fn sum_in_pieces(
        &self,
        agent: &'static Agent,
        communicator: &Arc<Communicator>,
        addresses @ [_, output]: [Word; 2],
    ) -> Result<()> {
        let (call, pieces) = (&self.call, overlapping_pieces(&self.call));
        let elements = |piece: u64| call.count * piece / pieces..call.count * (piece + 1) / pieces;
        let on_node = |operation| by_ranks::on_node(agent, communicator, operation);
        let begin = |piece| {
            on_node(self.part(Collective::reduce(call.op, 0), addresses, elements(piece)))?;
            let sum = if communicator.local().is_some() { [output; 2] } else { addresses };
            let operation = self.part(Collective::allreduce(call.op), sum, elements(piece));
            let leads = communicator.members.local[0] == communicator.rank;
            leads
                .then(|| Underway::start(agent, communicator, Tier::Leaders, operation))
                .transpose()
        };
        let mut underway = begin(0)?;
        for piece in 0..pieces {
            let next = if piece + 1 < pieces { begin(piece + 1)? } else { None };
            underway.iter().try_for_each(Underway::finish)?;
            underway = next;
            on_node(self.part(Collective::broadcast(0), [output; 2], elements(piece)))?;
        }
        Ok(())
    }
}
