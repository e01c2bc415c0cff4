//! Turns a call that every rank offloads into the agent's operations.

use super::direct::{Contest, Offer};
use super::flight::Flight;
use super::packing::Packed;
use super::transfer::{self, View};
use super::valid_call::Call;
use super::waiting::LONGEST_SLEEP;
use crate::call::Form;
use crate::call::arguments::{Pieces, Shape, Sides};
use crate::call::elements::Reduction;
use crate::job::Agent;
use crate::job::communicators::Communicator;
use dpucoll::raw::Operation;
use dpucoll::{Collective, Result};
use dpucoll_common::types::{Kind, Rank};
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// More than any agent moves.
const BYTES_PER_NANOSECOND: u64 = 16;

/// Operations, with the memory that they are packed in.
pub struct Offload {
    flight: Arc<Flight>,
    /// With whether the agent reads it, and whether it writes it.
    packed: Vec<(Packed, bool, bool)>,
    contest: Option<Contest>,
    /// Set once this rank has helped to do the work.
    won: Option<Result<()>>,
    /// It cannot finish sooner, so a rank that waits need not wake for MPI's sake before then.
    least_time: Duration,
    started: Option<Instant>,
}

struct Builder<'a> {
    agent: &'static Agent,
    call: &'a Call<'a>,
    operations: Vec<Operation>,
    packed: Vec<(Packed, bool, bool)>,
}

impl Builder<'_> {
    fn operation(&self, collective: Collective) -> Operation {
        Operation::new(collective.timed(self.agent.is_timed), self.call.reduction.dtype)
    }

    fn keep(&mut self, view: View, is_read: bool, is_written: bool) {
        self.packed.extend(view.packed.map(|packed| (packed, is_read, is_written)));
    }

    fn collective(&mut self, kind: Kind) -> Result<()> {
        let Call { arguments, communicator, sides, pieces, reduction } = self.call;
        let view =
            |pieces: &Pieces, taken| View::new(&self.agent.session, pieces, *reduction, taken);
        let call = arguments.call(kind);
        let (lists_input, lists_output) = call.lists(Rank(communicator.rank));
        let collective = |[input, output]: [Option<&View>; 2]| {
            let mut input = input.filter(|_| lists_input).map(|view| view.blocks.clone());
            if kind == Kind::ReduceScatterv {
                input = input
                    .map(|blocks| dpucoll::Block::packed(blocks.iter().map(|block| block.count)));
            }
            let output = output.filter(|_| lists_output).map(|view| &view.blocks[..]);
            Collective::from_parts(kind, reduction.op, (call.root.0, 0), [input.as_deref(), output])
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
        let Call { communicator, sides, pieces, .. } = self.call;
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

impl Offload {
    pub fn new(
        agent: &'static Agent,
        call: &Call<'_>,
        form: Form,
        is_contested: bool,
    ) -> Result<Self> {
        let is_host = || call.pieces.iter().all(|pieces| transfer::are_host_memory(pieces));
        let offer = || is_host().then(|| Offer::new(call, false)).flatten();
        let contest = is_contested.then(|| Contest::new(&call.communicator, offer())).flatten();
        // Joined first, so that if this rank's call fails, the others hear of it.
        call.communicator.team(agent)?;
        let is_persistent = matches!(form, Form::Persistent(_));
        let mut builder = Builder { agent, call, operations: Vec::new(), packed: Vec::new() };
        match call.arguments.name.kind() {
            Some(kind) => builder.collective(kind)?,
            // Persistent calls may start in any order.
            None => builder.among_neighbours(if is_persistent {
                call.communicator.next_name()
            } else {
                0
            })?,
        }
        let enter = |operation: Operation| {
            let operation = operation.awaited(form == Form::Blocking);
            contest.iter().fold(operation, |operation, contest| contest.enter(operation))
        };
        let operations = builder.operations.into_iter().map(enter).collect();
        let flight = Flight::new(agent, call.communicator.clone(), operations, is_persistent)?;
        let bytes = call.pieces.iter().flatten().map(|piece| piece.bytes).max().unwrap_or(0);
        let least_time = Duration::from_nanos(bytes / BYTES_PER_NANOSECOND).min(LONGEST_SLEEP);
        Ok(Self { flight, packed: builder.packed, contest, won: None, least_time, started: None })
    }

    pub fn communicator(&self) -> &Arc<Communicator> {
        &self.flight.communicator
    }

    /// The caller keeps `self` until `wait` has given the outcome.
    pub fn start(&mut self) -> Result<()> {
        self.packed
            .iter_mut()
            .filter(|(_, is_read, _)| *is_read)
            .try_for_each(|(packed, ..)| packed.pack())?;
        self.flight.start();
        self.started = Some(Instant::now());
        Ok(())
    }

    /// For a rank that will wait until it has finished, and so may as well do the work.
    pub fn help(&mut self) {
        if let Some(contest) = self.contest.as_mut().filter(|_| self.flight.is_posted()) {
            self.won = contest.try_to_win().inspect(|_| self.flight.forsake());
        }
    }

    /// Whether it has finished within `patience`.
    pub fn wait(&self, patience: Duration) -> bool {
        let least = || {
            self.least_time.saturating_sub(self.started.map_or(Duration::MAX, |at| at.elapsed()))
        };
        self.flight
            .wait(if patience.is_zero() { patience } else { patience.max(least()) })
            .is_some()
    }

    /// Once it has finished: unpacks its results, and says how long the agent had it.
    pub fn deliver(&mut self) -> Result<Duration> {
        let contest = self.contest.take();
        let Some(time) = self.flight.wait(Duration::ZERO).transpose()?.flatten() else {
            let late = || contest.map_or(Ok(()), |contest| contest.join_winners());
            return self.won.take().unwrap_or_else(late).map(|()| Duration::ZERO);
        };
        self.packed
            .iter_mut()
            .filter(|(.., is_written)| *is_written)
            .try_for_each(|(packed, ..)| packed.unpack())?;
        Ok(time)
    }
}
