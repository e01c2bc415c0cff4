//! A small posted allreduce across nodes, for which a node's ranks make one post between them.
//!
//! Each rank leaves its input in a slot. The last to arrive adds them up in rank order and posts the sum. The agent
//! writes one result to the segment and then a *signal*, so no rank needs another to run again.
#![allow(unsafe_code)]

use super::layout::{self, POOLED_BYTES, SLOT_PIECE, pooled};
use super::local_team::{LocalTeam, Ticket};
use super::machine::Words;
use super::mover::Buffers;
use super::watch::Watch;
use crate::posting::operation::Operation;
use dpucoll_common::call::{Call, Extent};
use dpucoll_common::signature::Signature;
use dpucoll_common::types::{Rank, Wire};
use dpucoll_common::{Result, error};
use dpucoll_reduce::{FloatModes, Form, Operands, Reducer, Stage};
use rustix::thread::futex;
use smallvec::SmallVec;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A rank's piece of the slot: its stamp, its float modes, its signature and its input.
const MODES: usize = 8;
const SIGNATURE: usize = 16;
const INPUT: usize = SIGNATURE + size_of::<Signature>();

/// Waiting yields for this long, and then sleeps.
const YIELD: Duration = Duration::from_micros(200);

/// One rank's part in such a call.
pub struct Pool {
    team: Arc<LocalTeam>,
    ticket: Ticket,
    /// It is even. The signal is this once the result is there, and one more if the agent has failed.
    stamp: u64,
    call: Call,
    buffers: Buffers,
    since: Option<Instant>,
    watch: Option<Box<Watch>>,
}

impl Pool {
    /// The most that a call may have.
    pub const MOST_BYTES: usize = POOLED_BYTES;

    /// `call` is an allreduce whose partial sums have the type of its elements.
    pub fn new(team: Arc<LocalTeam>, ticket: Ticket, call: Call, buffers: Buffers) -> Self {
        let stamp = team.posted_track(&ticket).stamp << 1;
        Self { team, ticket, stamp, call, buffers, since: None, watch: None }
    }

    fn bytes(&self) -> usize {
        self.buffers.bytes().min(POOLED_BYTES)
    }

    fn piece(&self, rank: u32) -> usize {
        layout::area(self.team.places[rank as usize])
            + layout::slot(self.ticket.held.slot)
            + SLOT_PIECE
    }

    fn common(&self, part: usize) -> usize {
        layout::pooled(self.ticket.held.slot) + part
    }

    fn address(&self, at: usize) -> Result<*mut u8> {
        let address = self.team.segment.address(at, size_of::<Signature>().max(self.bytes()));
        address.ok_or_else(|| error!(Protocol, "a slot lies outside the segment"))
    }

    /// Leaves this rank's input. The last rank gets the operation to post, and the float modes to post it in.
    /// `rank` is this one's in the whole team.
    pub fn deposit(&self, rank: u32) -> Result<Option<(Operation, FloatModes)>> {
        let (segment, own) = (&*self.team.segment, self.piece(self.team.rank));
        let (signature, [input, _]) =
            (Signature::new(Rank(rank), &self.call), self.buffers.ranges());
        // SAFETY: `buffers` vouches for the input, and nobody reads this rank's piece until all have arrived.
        unsafe {
            self.address(own + SIGNATURE)?.cast::<Signature>().write(signature);
            self.address(own + INPUT)?
                .copy_from(with_exposed_provenance_mut(input.0), self.bytes());
        }
        segment.store(own + MODES, FloatModes::current().bits().into());
        segment.store(own, self.stamp);
        let size = u64::from(self.team.size());
        let arrive = |count| Some((count + 1) % size);
        match segment.update(layout::slot_arrivals(self.ticket.held.slot), arrive) {
            Ok(before) if before + 1 == size => self.add_up(&signature).map(Some),
            _ => Ok(None),
        }
    }

    fn add_up(&self, signature: &Signature) -> Result<(Operation, FloatModes)> {
        let (Call { dtype, op, count, .. }, ranks) = (self.call.clone(), self.team.size());
        let (mut inputs, mut modes) = (SmallVec::<[*const u8; 16]>::new(), 0);
        for piece in (0..ranks).map(|rank| self.piece(rank)) {
            // SAFETY: every rank has written its piece, and any bits are a signature.
            let theirs = unsafe { self.address(piece + SIGNATURE)?.cast::<Signature>().read() };
            signature.compare(&theirs)?;
            inputs.push(self.address(piece + INPUT)?);
            modes |= self.team.segment.load(piece + MODES) as u8;
        }
        let reducer = Reducer { dtype, op, ranks, wide: false, wire: Wire::Exact };
        let kernel = reducer.kernel(Stage { from: Form::Element, to: Form::Element });
        let kernel =
            kernel.ok_or_else(|| error!(InvalidArgument, "{op} is not defined on {dtype}"))?;
        let [sum, result, signal] = [pooled::SUM, pooled::RESULT, pooled::SIGNAL]
            .map(|part| self.address(self.common(part)));
        let (sum, modes) = (sum?, FloatModes::of_bits(modes));
        let count = (count as usize).min(self.bytes() / dtype.size());
        let operands = Operands { inputs: &inputs, outputs: &[sum], streamed: 0, count };
        // SAFETY: each holds this many elements, and only the last rank writes the sum.
        modes.apply_to(|| unsafe { kernel.run(&operands) });

        let addresses = [sum, result?].map(<*mut u8>::expose_provenance);
        let extent = Extent { input: self.bytes() as u64, output: self.bytes() as u64 };
        // SAFETY: the slot is held until the agent has given its signal.
        let buffers = unsafe { Buffers::new(addresses, extent, false) };
        let call = Call { in_place: false, ..self.call.clone() };
        let signal = Some((signal?.expose_provenance(), self.stamp));
        Ok((Operation { signal, ..Operation::of_call(&call, buffers) }, modes))
    }

    /// Once the agent has given its signal, fills the output and says whether the call has succeeded.
    /// After that, or an error, it may not be called again.
    pub fn wait(&mut self, patience: Duration) -> Result<Option<bool>> {
        let mut deadline = None;
        loop {
            let signal = self.team.segment.load(self.common(pooled::SIGNAL));
            if signal & !1 == self.stamp {
                return self.collect(signal == self.stamp).map(Some);
            }
            let now = Instant::now();
            let waited = now - *self.since.get_or_insert(now);
            self.check(waited)?;
            let left = deadline.get_or_insert(now + patience).saturating_duration_since(now);
            if left.is_zero() {
                return Ok(None);
            } else if waited < YIELD {
                std::thread::yield_now();
            } else {
                // An agent on a card can wake nobody.
                let is_remote = self.team.witness.queue.connection.is_remote;
                let time = if is_remote { left.min(waited / 8) } else { left };
                let word = self.team.segment.half_word(self.common(pooled::SIGNAL));
                let _ = futex::wait(
                    word,
                    futex::Flags::empty(),
                    signal as u32,
                    time.try_into().ok().as_ref(),
                );
            }
        }
    }

    fn collect(&self, has_succeeded: bool) -> Result<bool> {
        if has_succeeded {
            let [_, output] = self.buffers.ranges();
            // SAFETY: `buffers` vouches for the output, and the agent is done with the result.
            unsafe {
                self.address(self.common(pooled::RESULT))?
                    .copy_to(with_exposed_provenance_mut(output.0), self.bytes())
            };
            self.buffers.mark_output_defined();
            self.team.witness.queue.link.board().note_finished(self.call.kind);
            if let Some((watch, since)) = self.watch.as_ref().zip(self.since) {
                watch.end(since.elapsed());
            }
        }
        self.team.leave(self.ticket.held);
        Ok(has_succeeded)
    }

    /// Fails if a rank here that has yet to arrive never will.
    fn check(&mut self, waited: Duration) -> Result<()> {
        if self.team.failed_rank().is_some() {
            return Err(self.team.abandoned());
        } else if !Watch::is_due(waited) {
            return Ok(());
        }
        let mut watch =
            self.watch.take().unwrap_or_else(|| Box::new(Watch::new(self.team.witness.clone())));
        let is_missing = |rank: &u32| self.team.segment.load(self.piece(*rank)) != self.stamp;
        let stall = || {
            let missing = (0..self.team.size()).filter(is_missing);
            self.team.stall(self.ticket.number, self.call.kind, self.bytes(), waited, missing)
        };
        let answer = watch.poll(waited, stall);
        self.watch = Some(watch);
        answer.unwrap_or(Ok(()))
    }
}
