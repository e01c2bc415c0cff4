//! What one rank copies and reduces for each piece of a collective. What the collective means is not here: that is
//! `Call`'s senders, receivers and blocks, to which the checker holds the agent too.

use super::flags::{PULLS, Terms};
use super::layout::{INLINE_BYTES, LINE};
use super::machine::Location::{self, Input, Output, Segment};
use super::machine::Machine;
use super::tree::GROUP_SIZE;
use dpucoll_common::auth::Key;
use dpucoll_common::call::{Block, Call};
use dpucoll_common::signature::Signature;
use dpucoll_common::types::{Kind, Rank};
use dpucoll_reduce::{FloatModes, Form, Kernel, Reducer, Stage};
use smallvec::SmallVec;
use std::ops::Range;

const WORD: usize = 8;
/// A message is cut in this many pieces, so that writing one overlaps reading another, unless they would be smaller.
const OVERLAPPING_PIECES: usize = 4;
const SMALLEST_ONE_WAY_PIECE: usize = 8 << 10;
/// Where every rank both writes and reads, none is idle, and a round only costs.
const SMALLEST_PIECE: usize = 64 << 10;
/// Up to this many bytes of other ranks' operands, reading them all beats a second round.
const FEW_OPERAND_BYTES: usize = 4 << 10;
/// Asking for more ahead would take lines from a rank that is still writing them.
const EXPECTED_BYTES: usize = 768;

/// The same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub piece_bytes: usize,
    /// A block this large is not copied through the segment: its receiver pulls it, with one copy by the kernel.
    pub pull_from: usize,
    /// For a call that is posted, which must fit in one piece.
    pub is_one_round: bool,
}

/// How a rank's input lies in its pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    /// Its blocks follow each other, from the next rank's round to the one before, and are cut into pieces. Where
    /// only it knows their sizes, a table of their starts comes first. A block that is pulled is just its address.
    Stream,
    /// Each piece has a run of this many bytes of every block, so that operands arrive together, and so that in place
    /// nothing is overwritten before it has been sent.
    Stripes(usize),
    /// A stream, and each rank reduces its share of every piece for all. The result replaces an operand.
    Shares,
    /// One piece, which the last rank to arrive reduces for all.
    ByLast,
}

/// The part of a block that one piece holds.
#[derive(Clone, Copy)]
struct Part {
    in_block: usize,
    in_piece: usize,
    bytes: usize,
}

/// It holds no address, so it serves every call with the same arguments.
#[derive(Clone)]
pub struct Plan {
    call: Call,
    rank: u32,
    size: u32,
    width: usize,
    senders: Range<u32>,
    limits: Limits,
    shape: Shape,
    piece_bytes: usize,
    pull_from: usize,
    /// Of its own stream or stripes.
    staged_bytes: usize,
    /// Of each sender's piece, for a call that is small enough to ask for them ahead.
    expected_bytes: usize,
    terms: Terms,
    pub(super) kernel: Option<Kernel>,
}

/// By sender, where a rank's block starts, for a stream that has a table.
pub type Starts = SmallVec<[usize; 2]>;

#[inline]
fn scramble(word: u64) -> u64 {
    let wide = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
    wide as u64 ^ (wide >> 64) as u64
}

#[inline]
fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    scramble(words.into_iter().fold(0x243f_6a88_85a3_08d3, |digest, word| scramble(digest ^ word)))
}

impl Plan {
    /// `call` has been checked, and is a collective of two or more ranks.
    pub(super) fn new(call: Call, rank: u32, size: u32, limits: Limits) -> Self {
        let (kind, width, others) = (call.kind, call.dtype.size(), size as usize - 1);
        let block_bytes = match (&call.input_blocks, &call.output_blocks) {
            _ if kind.has_private_counts() => usize::MAX,
            (Some(blocks), _) | (_, Some(blocks)) => {
                blocks.iter().map(|block| block.count as usize).max().unwrap_or(0) * width
            }
            _ => call.count as usize * width,
        };
        let stream_bytes =
            block_bytes.saturating_mul(if call.divides_input() { others } else { 1 });
        let piece_bytes = match limits.is_one_round || size as usize > GROUP_SIZE {
            true => limits.piece_bytes,
            false => (stream_bytes / OVERLAPPING_PIECES)
                .next_multiple_of(4096)
                .max(if kind.has_root() { SMALLEST_ONE_WAY_PIECE } else { SMALLEST_PIECE })
                .min(limits.piece_bytes),
        };
        let swaps = call.in_place && matches!(kind, Kind::Alltoall | Kind::Alltoallv);
        let shape = if swaps || (kind.reduces() && call.divides_input()) {
            let fits = stream_bytes <= piece_bytes;
            Shape::Stripes(if fits {
                block_bytes.max(1)
            } else {
                piece_bytes / others / LINE * LINE
            })
        } else if kind.reduces() {
            Self::of_reduction(&call, size, block_bytes, limits)
        } else {
            Shape::Stream
        };
        // Many readers of one buffer would queue in the kernel, and a broadcast's root has nothing else to do.
        let may_pull = shape == Shape::Stream
            && match kind {
                Kind::Allgather | Kind::Allgatherv => size as usize <= GROUP_SIZE,
                _ => !kind.reduces() && kind != Kind::Broadcast,
            };
        let pull_from = if may_pull { limits.pull_from } else { usize::MAX };
        let (senders, stage) =
            (call.senders(Rank(rank), size), Stage { from: Form::Element, to: Form::Element });
        let kernel = kind.reduces().then(|| reducer(&call, size).kernel(stage)).flatten();
        let is_whole = matches!(shape, Shape::Stream | Shape::Stripes(_))
            && (others == 1 || !call.divides_input());
        let is_expected = is_whole
            && stream_bytes > INLINE_BYTES
            && stream_bytes.saturating_mul(senders.len().min(others)) <= EXPECTED_BYTES;
        let expected_bytes = if is_expected { stream_bytes } else { 0 };
        let (staged_bytes, terms) = Default::default();
        let mut plan = Self {
            call,
            rank,
            size,
            width,
            senders,
            limits,
            shape,
            piece_bytes,
            pull_from,
            staged_bytes,
            expected_bytes,
            terms,
            kernel,
        };
        plan.measure();
        plan
    }

    #[inline]
    fn of_reduction(call: &Call, size: u32, bytes: usize, limits: Limits) -> Shape {
        let is_few =
            limits.is_one_round || bytes * (size as usize - 1).min(GROUP_SIZE) <= FEW_OPERAND_BYTES;
        // A scan's results are each other's operands, unless they have been rounded.
        let is_sharable = match call.kind {
            Kind::Allreduce => true,
            Kind::Reduce => size > 2 && !is_few,
            _ => size > 2 && !widens(call, size),
        };
        if !is_sharable || (is_few && size as usize <= GROUP_SIZE) {
            Shape::Stream
        } else if is_few {
            Shape::ByLast
        } else {
            Shape::Shares
        }
    }

    #[inline]
    fn measure(&mut self) {
        let (mut total, mut longest) = (0, 0);
        for receiver in self.distinct_receivers() {
            let bytes = self.sent(receiver).len();
            (total, longest) = (total + self.carried(bytes), longest.max(bytes));
        }
        self.staged_bytes = match self.shape {
            Shape::Stream if total == 0 => 0,
            Shape::Stream => self.table_bytes() + total,
            Shape::Stripes(run) if longest <= run => run * (self.size as usize - 1),
            Shape::Stripes(run) => longest.div_ceil(run) * self.piece_bytes,
            Shape::Shares | Shape::ByLast => self.call.count as usize * self.width,
        };
        let pieces = if self.staged_bytes <= self.piece_bytes {
            1
        } else {
            self.staged_bytes.div_ceil(self.piece_bytes)
        };
        let marks = if longest >= self.pull_from { PULLS } else { 0 };
        self.terms = Terms { check: self.check(), pieces: pieces as u64, marks };
    }

    #[inline]
    pub fn call(&self) -> &Call {
        &self.call
    }

    #[inline]
    pub(super) fn limits(&self) -> Limits {
        self.limits
    }

    /// What it takes in the segment, over all its pieces.
    #[inline]
    pub(super) fn staged_bytes(&self) -> usize {
        self.staged_bytes
    }

    /// What this rank's first flag says, as far as the call decides that.
    #[inline]
    pub(super) fn terms(&self) -> Terms {
        self.terms
    }

    /// Asks for the lines that a small call is about to read, so that they come with the flags and not after them.
    #[inline(always)]
    pub(super) fn expect(&self, machine: &impl Machine, room_of: impl Fn(u32) -> usize) {
        if self.expected_bytes > 0 {
            others_in_turn(self.senders(), self.rank)
                .for_each(|sender| machine.prefetch(room_of(sender), self.expected_bytes));
        }
    }

    /// Whether a piece is reduced in one round, and its results fetched in the next.
    #[inline]
    pub(super) fn takes_two_rounds(&self) -> bool {
        self.shape == Shape::Shares
    }

    /// This rank's part of a sum that is zero if all calls agree, and else zero only by a chance of about 2⁻⁵⁵.
    #[inline]
    fn check(&self) -> u64 {
        let counts = |blocks: &[Block]| {
            Key(u128::from(digest(blocks.iter().map(|block| block.count))).to_le_bytes())
        };
        let signature = digest(Signature::with_digest(Rank(0), &self.call, counts).common_words());
        let weight = if self.rank == 0 { 1u64.wrapping_sub(self.size.into()) } else { 1 };
        let mut check = signature.wrapping_mul(weight);
        if self.call.kind.has_private_counts() {
            let of = |from: u32, to: u32, bytes: Range<usize>| {
                digest([u64::from(from) << 32 | u64::from(to), bytes.len() as u64])
            };
            for to in self.call.receivers(Rank(self.rank), self.size) {
                check = check.wrapping_add(of(self.rank, to, self.sent(to)));
            }
            for from in self.senders() {
                check = check.wrapping_sub(of(from, self.rank, self.received(from)));
            }
        }
        check
    }

    #[inline]
    fn senders(&self) -> Range<u32> {
        self.senders.clone()
    }

    /// The other ranks that get a block of their own, in the stream's order; or one of those that all get the same.
    #[inline]
    fn distinct_receivers(&self) -> impl Iterator<Item = u32> + use<> {
        let (all, own) = (self.call.receivers(Rank(self.rank), self.size), self.rank);
        let most = if self.call.divides_input() { usize::MAX } else { 1 };
        others_in_turn(all, own).take(most)
    }

    #[inline]
    fn bytes_of(&self, block: Block) -> Range<usize> {
        let start = if block.count == 0 { 0 } else { block.offset as usize * self.width };
        start..start + block.count as usize * self.width
    }

    #[inline]
    fn sent(&self, receiver: u32) -> Range<usize> {
        self.bytes_of(self.call.sent_block(Rank(self.rank), Rank(receiver)))
    }

    #[inline]
    fn received(&self, sender: u32) -> Range<usize> {
        self.bytes_of(self.call.received_block(Rank(sender)))
    }

    /// Which of `sender`'s blocks is `receiver`'s.
    #[inline]
    fn turn(&self, sender: u32, receiver: u32) -> usize {
        (if receiver > sender { receiver } else { receiver + self.size } - sender - 1) as usize
    }

    /// What a block takes in a stream.
    #[inline]
    fn carried(&self, bytes: usize) -> usize {
        if bytes >= self.pull_from { WORD } else { bytes.next_multiple_of(WORD) }
    }

    #[inline]
    fn table_bytes(&self) -> usize {
        let has_table = matches!(self.call.kind, Kind::Alltoallv | Kind::Scatterv);
        if has_table { WORD * (self.size as usize - 1) } else { 0 }
    }

    /// Of a block that is at `start` in a stream, or is the stripes' `turn`th.
    #[inline(always)]
    fn part(&self, piece: u64, start: usize, turn: usize, bytes: usize) -> Part {
        if let Shape::Stripes(run) = self.shape {
            let in_block = piece as usize * run;
            return Part {
                in_block,
                in_piece: turn * run,
                bytes: bytes.saturating_sub(in_block).min(run),
            };
        }
        let (first, bytes) =
            (piece as usize * self.piece_bytes, if bytes >= self.pull_from { WORD } else { bytes });
        let (from, to) = (start.max(first), (start + bytes).min(first + self.piece_bytes));
        Part { in_block: from - start, in_piece: from - first, bytes: to.saturating_sub(from) }
    }

    /// The bytes of a piece that `rank` reduces for all.
    #[inline]
    fn share(&self, whole: Part, rank: u32) -> Part {
        let each = whole.bytes.div_ceil(self.size as usize).next_multiple_of(LINE);
        let in_piece = (rank as usize * each).min(whole.bytes);
        Part {
            in_block: whole.in_block + in_piece,
            in_piece,
            bytes: each.min(whole.bytes - in_piece),
        }
    }

    #[inline]
    fn whole(&self, piece: u64) -> Part {
        self.part(piece, 0, 0, self.staged_bytes)
    }

    /// Whose operand a share's result replaces. Those lines have just been read, and so cross between cores only twice.
    #[inline]
    fn holder(&self, rank: u32) -> u32 {
        if rank + 1 == self.size { 0 } else { rank + 1 }
    }

    /// Copies what the others need of a piece to `room`, in the segment.
    #[inline]
    pub(super) fn stage(&self, machine: &impl Machine, piece: u64, room: usize) {
        let put = |from: usize, part: Part| {
            machine.copy(Input(from + part.in_block), Segment(room + part.in_piece), part.bytes)
        };
        match self.shape {
            Shape::Shares if !self.call.kind.scans() => {
                let (whole, own) = (self.whole(piece), self.share(self.whole(piece), self.rank));
                let after = own.in_piece + own.bytes;
                put(0, Part { bytes: own.in_piece, ..whole });
                put(after, Part { in_piece: after, bytes: whole.bytes - after, ..whole });
            }
            Shape::Shares | Shape::ByLast => put(0, self.whole(piece)),
            Shape::Stream | Shape::Stripes(_) => {
                let mut start = self.table_bytes();
                let writes_table = piece == 0 && start > 0 && self.shape == Shape::Stream;
                for (turn, receiver) in self.distinct_receivers().enumerate() {
                    let block = self.sent(receiver);
                    if writes_table {
                        machine.store(room + WORD * turn, start as u64);
                    }
                    match self.part(piece, start, turn, block.len()) {
                        Part { bytes: 0, .. } => {}
                        part if block.len() < self.pull_from => put(block.start, part),
                        part => machine
                            .store(room + part.in_piece, machine.address_of_input(block.start)),
                    }
                    start += self.carried(block.len());
                }
            }
        }
    }

    /// Copies a part of what this rank sends to itself, while it would otherwise wait.
    #[inline]
    pub(super) fn keep_own(&self, machine: &impl Machine, piece: u64) {
        if self.call.kind.reduces() || self.call.in_place || !self.senders().contains(&self.rank) {
            return;
        }
        let (from, to) = (self.sent(self.rank), self.received(self.rank));
        let bytes = from.len().min(to.len());
        let each = match self.terms.pieces {
            1 => bytes,
            pieces => bytes.div_ceil(pieces as usize).next_multiple_of(4096),
        };
        let done = (piece as usize * each).min(bytes);
        machine.copy(Input(from.start + done), Output(to.start + done), each.min(bytes - done));
    }

    /// Reduces this rank's share of a piece. `room_of` says where a rank has that piece.
    #[inline]
    pub(super) fn reduce_share(
        &self,
        machine: &impl Machine,
        piece: u64,
        room_of: impl Fn(u32) -> usize,
        modes: FloatModes,
    ) {
        let own = self.share(self.whole(piece), self.rank);
        if own.bytes == 0 {
            return;
        }
        let staged = |rank| Segment(room_of(rank) + own.in_piece);
        if self.call.kind.scans() {
            return self.scan_in_place(machine, staged, own.bytes, modes);
        }
        let operand = |rank| if rank == self.rank { Input(own.in_block) } else { staged(rank) };
        let results = [staged(self.holder(self.rank)), Output(own.in_block)];
        let results = &results[..if self.senders().is_empty() { 1 } else { 2 }];
        machine.reduce((0..self.size).map(operand), results, own.bytes, modes);
    }

    /// For the last rank to arrive.
    pub(super) fn reduce_for_all(
        &self,
        machine: &impl Machine,
        room_of: impl Fn(u32) -> usize,
        modes: FloatModes,
    ) {
        let staged = |rank| Segment(room_of(rank));
        match self.shape {
            Shape::ByLast if self.staged_bytes == 0 => {}
            Shape::ByLast if self.call.kind.scans() => {
                self.scan_in_place(machine, staged, self.staged_bytes, modes)
            }
            Shape::ByLast => {
                machine.reduce((0..self.size).map(staged), &[staged(0)], self.staged_bytes, modes)
            }
            _ => {}
        }
    }

    /// Replaces each rank's operand by its result.
    fn scan_in_place(
        &self,
        machine: &impl Machine,
        staged: impl Fn(u32) -> Location,
        bytes: usize,
        modes: FloatModes,
    ) {
        for rank in 1..self.size {
            machine.reduce(
                [staged(rank - 1), staged(rank)].into_iter(),
                &[staged(rank)],
                bytes,
                modes,
            );
        }
    }

    /// Fills the output from the others' piece. Returns false if a block could not be pulled.
    #[inline]
    pub(super) fn fetch(
        &self,
        machine: &impl Machine,
        piece: u64,
        room_of: impl Fn(u32) -> usize,
        modes: FloatModes,
        starts: &mut Starts,
    ) -> bool {
        let get = |rank: u32, part: Part| {
            if part.bytes > 0 {
                machine.copy(
                    Segment(room_of(rank) + part.in_piece),
                    Output(part.in_block),
                    part.bytes,
                );
            }
        };
        let Some(last) = self.senders().next_back() else { return true };
        match self.shape {
            Shape::Shares | Shape::ByLast if self.call.kind.scans() => get(last, self.whole(piece)),
            Shape::ByLast => get(0, self.whole(piece)),
            Shape::Shares => {
                for rank in others_in_turn(0..self.size, self.rank) {
                    get(self.holder(rank), self.share(self.whole(piece), rank));
                }
            }
            _ if self.call.kind.reduces() => self.reduce_own(machine, piece, room_of, modes),
            _ => return self.fetch_blocks(machine, piece, room_of, starts),
        }
        true
    }

    #[inline]
    fn reduce_own(
        &self,
        machine: &impl Machine,
        piece: u64,
        room_of: impl Fn(u32) -> usize,
        modes: FloatModes,
    ) {
        let (own, senders) = (self.sent(self.rank), self.senders());
        let part = |turn| self.part(piece, 0, turn, own.len());
        let Part { in_block, bytes, .. } = part(0);
        let operand = |rank| match rank == self.rank {
            true => Input(own.start + in_block),
            false => Segment(room_of(rank) + part(self.turn(rank, self.rank)).in_piece),
        };
        match senders.len() {
            _ if bytes == 0 => {}
            // A scan's first result is the input as it is, unless that must be widened, as the agent does.
            1 if !widens(&self.call, self.size) => {
                machine.copy(operand(senders.start), Output(in_block), bytes)
            }
            _ => machine.reduce(senders.map(operand), &[Output(in_block)], bytes, modes),
        }
    }

    #[inline]
    fn fetch_blocks(
        &self,
        machine: &impl Machine,
        piece: u64,
        room_of: impl Fn(u32) -> usize,
        starts: &mut Starts,
    ) -> bool {
        let has_table = self.table_bytes() > 0 && self.shape == Shape::Stream;
        if has_table && piece == 0 {
            starts.resize(self.size as usize, 0);
        }
        let mut has_pulled = true;
        for sender in others_in_turn(self.senders(), self.rank) {
            let (block, turn) = (self.received(sender), self.turn(sender, self.rank));
            if block.is_empty() {
                continue;
            }
            if has_table && piece == 0 {
                starts[sender as usize] = machine.load(room_of(sender) + WORD * turn) as usize;
            }
            let start = match self.call.divides_input() {
                true if has_table => starts[sender as usize],
                true => turn * self.carried(block.len()),
                false => 0,
            };
            let part = self.part(piece, start, turn, block.len());
            if part.bytes == 0 {
                continue;
            }
            let staged = room_of(sender) + part.in_piece;
            if block.len() < self.pull_from {
                machine.copy(Segment(staged), Output(block.start + part.in_block), part.bytes);
            } else {
                has_pulled &= machine.pull(sender, machine.load(staged), block.start, block.len());
            }
        }
        has_pulled
    }
}

/// Those after `own`, and then those before it, so that not all ranks start on the same one.
#[inline]
fn others_in_turn(ranks: Range<u32>, own: u32) -> impl Iterator<Item = u32> {
    (ranks.start.max(own + 1)..ranks.end).chain(ranks.start..ranks.end.min(own))
}

/// For operands and results that are all of the caller's type.
#[inline]
fn reducer(call: &Call, size: u32) -> Reducer {
    Reducer { dtype: call.dtype, op: call.op, ranks: size, wide: false, wire: Default::default() }
}

/// Whether a sum that is combined again needs a wider type.
fn widens(call: &Call, size: u32) -> bool {
    !Reducer { wide: true, ..reducer(call, size) }.input_is_partial()
}
