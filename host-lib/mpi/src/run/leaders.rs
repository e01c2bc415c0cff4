//! A blocking allreduce, broadcast or barrier across nodes. Each node's ranks combine in their segment, its leader
//! carries one copy to the other leaders, and the ranks take the result from their leader.
//!
//! Between leaders it goes through the agents or, for a small one, over the host MPI in the agents' order of combining.

use super::exchange::Exchange;
use super::flight::Flight;
use super::valid_call::ValidCall;
use super::{by_ranks, operations};
use crate::call::Runner;
use crate::host::Word;
use crate::job::communicators::{Communicator, Tier};
use crate::job::{Agent, Job};
use dpucoll::node::is_host_memory;
use dpucoll::raw::Operation;
use dpucoll::{Collective, Result};
use dpucoll_common::types::Kind;
use dpucoll_common::{call, error};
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
}
