//! One rank's buffers, made reachable by the others: in the heap layer's files, or else as a copy.
#![allow(unsafe_code)]

use super::mailbox::{Place, Round, Terms};
use super::peers;
use crate::call::Name;
use crate::call::arguments::{Shape, Sides};
use crate::job::node::{BOUNCE_BYTES, Node, Slot};
use crate::run::transfer;
use crate::run::valid_call::Call;
use dpucoll::Block;
use dpucoll_common::heap::{self, Heap, Loan, Reach, SMALLEST_BLOCK_BYTES, Use};
use dpucoll_common::memory::Window;
use dpucoll_common::types::Kind;
use dpucoll_reduce::{Form, Kernel, Reducer, Stage};
use smallvec::SmallVec;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

pub const CHUNK_BYTES: usize = 64 << 10;
pub const INPUT: usize = 0;
pub const OUTPUT: usize = 1;
/// A rank's slice of a reduction is a multiple of this, and so of every element's size.
const SLICE_UNIT: usize = 256;

struct Buffer {
    /// In this process.
    bytes: Range<usize>,
    loan: Option<(Loan, Window)>,
    is_read: bool,
    is_written: bool,
}

pub struct Offer {
    /// One, if the call is in place or uses only one here.
    buffers: SmallVec<[Buffer; 2]>,
    /// By peer: the part of the input that goes to it, and of the output that comes from it. In a reduction,
    /// the parts that are that peer's to compute.
    pub blocks: SmallVec<[[Range<usize>; 2]; 4]>,
    /// `None` where data is only moved.
    pub kernel: Option<Kernel>,
    /// Of the arguments that must be alike on every rank.
    signature: u64,
    bouncing: Option<&'static Node>,
}

pub fn is_shareable(name: Name) -> bool {
    name.kind().is_some_and(|kind| kind != Kind::Barrier && !kind.scans())
}

/// `range` lies in a buffer of the call, which the program leaves to us until that has completed.
fn bytes<'a>(range: Range<usize>) -> &'a mut [u8] {
    let start = std::ptr::with_exposed_provenance_mut(range.start.max(1));
    // SAFETY: the callers keep to the line above, and drop the slice before they return.
    unsafe { std::slice::from_raw_parts_mut(start, range.len()) }
}

impl Buffer {
    fn lend(&mut self, slot: &Slot, rank: usize, counts: bool) {
        let (address, len) = (self.bytes.start, self.bytes.len());
        let wanted = Use { address, len, reach: Reach::File as u32, counts, stores_edges: false };
        let mut loan = Loan::default();
        let lend =
            |heap: &&Heap| len >= SMALLEST_BLOCK_BYTES / 2 && (heap.lend)(&wanted, &mut loan);
        let Some(heap) = heap::find().filter(lend) else { return };
        match peers::map(slot, rank, place_of(&loan, len)) {
            Some((window, _)) => self.loan = Some((loan, window)),
            None => (heap.end_loan)(loan.block, loan.id),
        }
    }

    /// Where the other ranks see it, and its parts of which that is only a copy.
    fn copies(
        &self,
        round: &Round<'_>,
        index: usize,
    ) -> impl Iterator<Item = (Window, Range<usize>)> {
        let Range { start, end } = self.bytes;
        let (window, [first, last]) = match &self.loan {
            Some((loan, window)) => (window.clone(), loan.edges.map(|len| len as usize)),
            None => {
                (round.slot.node.bounce(round.slot.places[round.rank], index), [end - start, 0])
            }
        };
        let part = move |part: Range<usize>| (window.part(part.start - start, part.len()), part);
        [start..start + first, end - last..end]
            .into_iter()
            .filter(|part| !part.is_empty())
            .map(part)
    }
}

fn place_of(loan: &Loan, len: usize) -> Place {
    Place { id: loan.id, file: loan.file as u64, offset: loan.offset as u64, len: len as u64 }
}

impl Offer {
    /// `None` if this rank's buffers do not allow it. They must be the host's memory.
    pub fn new(call: &Call<'_>, is_only_loan: bool) -> Option<Self> {
        let Call { arguments, communicator, sides, pieces, reduction } = call;
        let kind = arguments.name.kind().filter(|_| is_shareable(arguments.name))?;
        let (rank, size) = (communicator.rank as usize, communicator.size() as usize);
        let (is_in_place, root) =
            (matches!(sides, Sides::InPlace(_)), arguments.root as u32 as usize);
        let (is_fanned_in, is_fanned_out, is_scattered) = (
            matches!(kind, Kind::Gather | Kind::Gatherv),
            matches!(kind, Kind::Broadcast | Kind::Scatter | Kind::Scatterv),
            matches!(kind, Kind::ReduceScatter | Kind::ReduceScatterv),
        );
        // In place, these overwrite what another chunk has yet to read.
        let has_hazard =
            is_in_place && (is_scattered || matches!(kind, Kind::Alltoall | Kind::Alltoallv));
        (!has_hazard && reduction.pair.is_none()).then_some(())?;
        let (reads, writes) = match sides {
            Sides::Apart { input, output } => (input.is_some(), output.is_some()),
            Sides::InPlace(_) => (!is_fanned_in, !is_fanned_out),
        };

        let (mut buffers, mut divisions) = (SmallVec::<[_; 2]>::new(), SmallVec::<[_; 2]>::new());
        for (side, pieces) in sides.all().zip(pieces) {
            let (span, mut parts) = transfer::within_one_run(pieces)?;
            let as_blocks = parts
                .iter()
                .map(|part| Block { offset: part.start as u64, count: part.len() as u64 });
            Block::cover(&as_blocks.collect::<SmallVec<[_; 4]>>(), span.len() as u64)
                .then_some(())?;
            let len = span.len();
            let cut = |each: usize| {
                (0..size).map(|peer| len.min(peer * each)..len.min((peer + 1) * each)).collect()
            };
            match side.1 {
                _ if kind.reduces() && !is_scattered => {
                    parts = cut(len.div_ceil(size).next_multiple_of(SLICE_UNIT))
                }
                Shape::Each(_) => parts = cut(len / size),
                Shape::One(_) | Shape::Own(_) => parts = (0..size).map(|_| 0..len).collect(),
                _ => {}
            }
            let is_first = buffers.is_empty();
            let is_written = writes && (is_in_place || !reads || !is_first);
            let mut buffer =
                Buffer { bytes: span, loan: None, is_read: is_in_place || !is_written, is_written };
            buffer.lend(&communicator.meetings.as_ref()?.slot, rank, is_only_loan);
            let is_reachable = buffer.loan.is_some() || len <= BOUNCE_BYTES;
            buffers.push(buffer);
            divisions.push(parts);
            is_reachable.then_some(())?;
        }

        let (sent, received) = (divisions.first()?, divisions.last()?);
        let block = |peer: usize| {
            let is_idle = is_in_place && peer == rank && !kind.reduces();
            let sends = reads && !is_idle && (!is_fanned_in || peer == root);
            let receives = writes
                && !is_idle
                && (!is_fanned_out || peer == root)
                && (!is_scattered || peer == rank);
            let source = if is_in_place && !kind.reduces() && !is_fanned_out { rank } else { peer };
            [(sends, &sent[source]), (receives, &received[peer])]
                .map(|(is_used, part)| if is_used { part.clone() } else { 0..0 })
        };
        let reducer = Reducer {
            dtype: reduction.dtype,
            op: reduction.op,
            ranks: size as u32,
            wide: true,
            wire: Default::default(),
        };
        let whole = Stage { from: Form::Element, to: Form::Element };
        let kernel = if kind.reduces() { Some(reducer.kernel(whole)?) } else { None };
        let slices = kernel.map(|_| sent.iter().map(Range::len).collect::<SmallVec<[_; 4]>>());
        let alike = (kind as u8, reducer.dtype as u8, reducer.op as u8, root, slices);
        Some(Self {
            blocks: (0..size).map(block).collect(),
            buffers,
            kernel,
            signature: foldhash::quality::FixedState::default().hash_one(alike) | 1,
            bouncing: None,
        })
    }

    pub fn terms(&self, rank: usize) -> Terms<'_> {
        Terms {
            signature: self.signature,
            chunks: self.chunks(rank),
            places: self.places(),
            blocks: &self.blocks,
        }
    }

    /// How many make up this rank's part of the work: its slice of a reduction, or else its own output.
    fn chunks(&self, rank: usize) -> u64 {
        let chunks = |block: &Range<usize>| block.len().div_ceil(CHUNK_BYTES) as u64;
        match self.kernel {
            Some(_) => chunks(&self.blocks[rank][INPUT]),
            None => self.blocks.iter().map(|blocks| chunks(&blocks[OUTPUT])).sum(),
        }
    }

    /// Of the input, and of the output.
    fn places(&self) -> [Place; 2] {
        [0, self.buffers.len() - 1].map(|index| {
            let Buffer { bytes, loan, .. } = &self.buffers[index];
            let copy = Place { file: index as u64, len: bytes.len() as u64, ..Place::default() };
            loan.as_ref().map_or(copy, |(loan, _)| place_of(loan, bytes.len()))
        })
    }

    fn copy_in(&self, round: &Round<'_>, are_lent: bool) {
        for (index, buffer) in self.buffers.iter().enumerate() {
            if buffer.is_read && buffer.loan.is_some() == are_lent {
                buffer.copies(round, index).for_each(|(copy, own)| copy.write(bytes(own)));
            }
        }
    }

    /// Copies the ends that share their pages with other data. The agent must not have started.
    pub fn store_edges(&self, round: &Round<'_>) {
        self.copy_in(round, true);
    }

    /// Copies the buffers that are in no file. Returns false if another call has the room for that.
    pub fn bounce_in(&mut self, round: &Round<'_>) -> bool {
        let node = round.slot.node;
        if self.buffers.iter().all(|buffer| buffer.loan.is_some()) {
            return true;
        } else if node.is_bouncing.swap(true, Acquire) {
            return false;
        }
        self.bouncing = Some(node);
        self.copy_in(round, false);
        true
    }

    /// Once every chunk has finished.
    pub fn deliver(&self, round: &Round<'_>) {
        for (index, buffer) in
            self.buffers.iter().enumerate().filter(|(_, buffer)| buffer.is_written)
        {
            buffer.copies(round, index).for_each(|(copy, own)| copy.read(bytes(own)));
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some((heap, (loan, _))) = heap::find().zip(self.loan.as_ref()) {
            (heap.end_loan)(loan.block, loan.id);
        }
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.bouncing.inspect(|node| node.is_bouncing.store(false, Release));
    }
}
