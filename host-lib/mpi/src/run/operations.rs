//! From a call to dpucoll's operations, and the copies that stand in for buffers which cannot be used where they lie.

use super::packing::Packed;
use super::transfer::View;
use super::valid_call::ValidCall;
use crate::call::arguments::{Pieces, Shape, Sides};
use crate::call::elements::Reduction;
use crate::job::Agent;
use dpucoll::raw::Operation;
use dpucoll::{Block, Collective, Result};
use dpucoll_common::types::{Kind, Rank};
use smallvec::SmallVec;
use std::ptr::with_exposed_provenance_mut as pointer;

struct StandIn {
    packed: Box<Packed>,
    is_read: bool,
    is_written: bool,
}

#[derive(Default)]
pub struct StandIns(Vec<StandIn>);

impl StandIns {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn are_for_a_device(&self) -> bool {
        self.0.iter().any(|own| !own.packed.is_host_memory)
    }

    /// Before the operations start.
    pub fn pack(&mut self) -> Result<()> {
        self.0.iter_mut().filter(|own| own.is_read).try_for_each(|own| own.packed.pack())
    }

    /// Once they have finished.
    pub fn unpack(&mut self) -> Result<()> {
        self.0.iter_mut().filter(|own| own.is_written).try_for_each(|own| own.packed.unpack())
    }
}

pub type Operations = SmallVec<[Operation; 1]>;

/// One operation for a collective, and one for each edge among neighbours, whose tags count from `first_tag`.
pub fn of(
    agent: &'static Agent,
    call: &ValidCall<'_>,
    first_tag: u64,
) -> Result<(Operations, StandIns)> {
    let mut builder =
        Builder { agent, call, operations: Operations::new(), stand_ins: StandIns::default() };
    match call.arguments.name.kind() {
        Some(kind) => builder.collective(kind)?,
        None => builder.among_neighbours(first_tag)?,
    }
    Ok((builder.operations, builder.stand_ins))
}

struct Builder<'a> {
    agent: &'static Agent,
    call: &'a ValidCall<'a>,
    operations: Operations,
    stand_ins: StandIns,
}

impl Builder<'_> {
    fn operation(&self, collective: Collective) -> Operation {
        Operation::new(collective.timed(self.agent.is_timed), self.call.reduction.dtype)
    }

    fn keep(&mut self, view: View, is_read: bool, is_written: bool) {
        self.stand_ins.0.extend(view.packed.map(|packed| StandIn { packed, is_read, is_written }));
    }

    fn collective(&mut self, kind: Kind) -> Result<()> {
        let ValidCall { arguments, communicator, sides, pieces, reduction, .. } = self.call;
        let view =
            |pieces: &Pieces, taken| View::new(&self.agent.session, pieces, *reduction, taken);
        let call = arguments.call(kind);
        let (lists_input, lists_output) = call.lists(Rank(communicator.rank));
        let collective = |[input, output]: [Option<&View>; 2]| {
            let input = input.filter(|_| lists_input).map(|view| &view.blocks[..]);
            let packed = input.filter(|_| kind == Kind::ReduceScatterv);
            let packed = packed.map(|blocks| Block::packed(blocks.iter().map(|block| block.count)));
            let output = output.filter(|_| lists_output).map(|view| &view.blocks[..]);
            Collective::from_parts(
                kind,
                reduction.op,
                call.root.0,
                0,
                [packed.as_deref().or(input), output],
            )
        };
        match (sides, pieces.first(), pieces.last()) {
            (Sides::InPlace(_), Some(pieces), _) => {
                let both = view(pieces, 0..0)?;
                self.operations.push(
                    self.operation(collective([Some(&both); 2]))
                        .in_place(pointer(both.start), both.len),
                );
                self.keep(
                    both,
                    true,
                    !matches!(kind, Kind::Broadcast | Kind::Scatter | Kind::Scatterv),
                );
            }
            (Sides::Apart { input, output }, first, last) => {
                // The output comes first, so that an input which lies among its blocks can be set aside.
                let output = output.and(last).map(|pieces| view(pieces, 0..0)).transpose()?;
                let taken = output.as_ref().map_or(0..0, View::bytes);
                let input = input.and(first).map(|pieces| view(pieces, taken)).transpose()?;
                let [from, to] = [&input, &output]
                    .map(|view| view.as_ref().map_or((0, 0), |view| (view.start, view.len)));
                let operation = self.operation(collective([input.as_ref(), output.as_ref()]));
                self.operations
                    .push(operation.input(pointer(from.0), from.1).output(pointer(to.0), to.1));
                input.into_iter().for_each(|view| self.keep(view, true, false));
                output.into_iter().for_each(|view| self.keep(view, false, true));
            }
            (Sides::InPlace(_), None, _) => {}
        }
        Ok(())
    }

    /// A send or a receive for each edge, so that a rank waits only for its neighbours.
    fn among_neighbours(&mut self, first_tag: u64) -> Result<()> {
        let ValidCall { communicator, sides, pieces, .. } = self.call;
        let edges = communicator.neighbours().into_iter().flatten();
        for (((edges, pieces), side), is_sent) in
            edges.zip(pieces).zip(sides.all()).zip([true, false])
        {
            for (index, edge) in edges.iter().enumerate() {
                let piece = pieces[if let Shape::One(_) = side.1 { 0 } else { index }];
                let Some(peer) = edge.peer.filter(|_| piece.bytes > 0) else { continue };
                let view = View::new(&self.agent.session, &[piece], Reduction::NONE, 0..0)?;
                let tag = first_tag.wrapping_add(edge.tag);
                self.operations.push(match is_sent {
                    true => self
                        .operation(Collective::send(peer, tag))
                        .input(pointer(view.start), view.len),
                    false => self
                        .operation(Collective::receive(peer, tag))
                        .output(pointer(view.start), view.len),
                });
                self.keep(view, is_sent, !is_sent);
            }
        }
        Ok(())
    }
}
