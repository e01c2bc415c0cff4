//! One rank's way through the rounds of one collective, a step at a time.
//!
//! In turn t it stages piece t, awaits round t − 1, reduces its share of piece t − 1 if it has one, raises its flag
//! for round t, and fetches piece t − 1, or t − 2 where that has been reduced meanwhile. So a flag for round t says
//! that its rank is done with all pieces before t − 2, which is when their room is used again.

use super::flags::{PULL_FAILED, PULLS, Round, Terms, Wish};
use super::layout::{INLINE_BYTES, LINE, PIECE_BYTES, PIECES};
use super::machine::{Machine, Words};
use super::plan::Plan;
use super::tree::Tree;
use dpucoll_reduce::FloatModes;

/// A team's ranks in the segment, as one of them sees them.
pub struct Seating {
    pub rank: usize,
    /// By rank.
    pub areas: Vec<usize>,
    pub tree: Tree,
}

/// The flags that an operation uses.
#[derive(Clone, Copy)]
pub struct Track {
    /// Within each area.
    pub offset: usize,
    /// How many there are, less one.
    pub mask: u64,
    /// That of its first round.
    pub stamp: u64,
}

impl Track {
    #[inline]
    fn round(self, turn: u64) -> Round {
        let stamp = self.stamp.wrapping_add(turn);
        Round { offset: self.offset + LINE * (stamp & self.mask) as usize, stamp }
    }
}

/// Staging within this rank's area.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub start: usize,
    /// Which of its pieces is used next.
    pub next: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Moved,
    /// It has raised a flag, for which others may be asleep.
    Raised,
    Waiting,
    Ended(End),
}

/// The same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Finished,
    /// Nothing has been done but, perhaps, a rank's copy to itself.
    Elsewhere(Wish),
    Disagreed,
    /// The inputs are as they were, so it can be done again without pulling.
    PullFailed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Stage,
    Await,
    Raise,
    Fetch,
}

pub struct Exchange {
    pub plan: Plan,
    track: Track,
    pub room: Room,
    /// Where its latest piece is.
    piece: usize,
    /// A rank that wants the work done elsewhere touches none of its buffers.
    is_idle: bool,
    own: Terms,
    /// Those of all ranks, from the first round on.
    all: Terms,
    turn: u64,
    phase: Phase,
}

impl Exchange {
    #[inline]
    pub fn new(plan: Plan, track: Track, room: Room, wish: Wish, modes: FloatModes) -> Self {
        let marks = wish as u16 | u16::from(modes.bits()) | plan.marks();
        let own = Terms { check: plan.check(), pieces: plan.pieces(), marks };
        let is_idle = matches!(wish, Wish::Agent | Wish::Caller);
        Self { plan, track, room, piece: 0, is_idle, own, all: own, turn: 0, phase: Phase::Stage }
    }

    /// One round in which the ranks only compare their calls and their wishes.
    pub fn poll_of_wishes(plan: Plan, track: Track, wish: Wish) -> Self {
        let own = Terms { check: plan.check(), pieces: 0, marks: wish as u16 };
        let (room, phase) = (Room::default(), Phase::Stage);
        Self { plan, track, room, piece: 0, is_idle: true, own, all: own, turn: 0, phase }
    }

    /// How many it has raised its flag for, once it has ended.
    pub fn rounds_used(&self) -> u64 {
        self.turn
    }

    pub fn has_pulled(&self) -> bool {
        self.all.marks & PULLS != 0
    }

    pub fn wants_it_elsewhere(&self) -> bool {
        self.own.wish() != Wish::Here
    }

    /// Whether its next step would not be to wait.
    pub fn can_go_on(&self, words: &impl Words, seating: &Seating) -> bool {
        self.phase != Phase::Await
            || self.track.round(self.turn - 1).poll(words, &seating.tree, self.own).is_some()
    }

    /// The ranks whose flags it waits for.
    pub fn missing(&self, words: &impl Words, seating: &Seating) -> Vec<u32> {
        let round = self.track.round(self.turn.saturating_sub(1));
        let areas = seating.areas.iter().zip(0..);
        areas.filter(|(area, _)| !round.is_up(words, **area)).map(|(_, rank)| rank).collect()
    }

    /// Pieces are fetched this many turns after they are staged.
    #[inline]
    fn lag(&self) -> u64 {
        1 + u64::from(self.plan.takes_two_rounds())
    }

    /// A rank's memory may be pulled from until the others say, two rounds on, that they have fetched.
    #[inline]
    fn rounds(&self) -> u64 {
        match self.all.pieces {
            0 => 1,
            pieces => pieces + self.lag() - 1 + if self.has_pulled() { 2 } else { 0 },
        }
    }

    #[inline(always)]
    pub fn step(&mut self, machine: &impl Machine, seating: &Seating) -> Step {
        let (turn, track, area) = (self.turn, self.track, seating.areas[seating.rank]);
        let room_of = |piece| {
            move |rank: u32| track.round(piece).piece(machine, seating.areas[rank as usize])
        };
        let modes = |all: Terms| FloatModes::of_bits(all.marks as u8);
        match self.phase {
            Phase::Stage => {
                if !self.is_idle && turn < self.own.pieces && self.plan.staged_bytes() > 0 {
                    self.piece = self.next_piece();
                    self.plan.stage(machine, turn, area + self.piece);
                }
                self.phase = if turn == 0 { Phase::Raise } else { Phase::Await };
            }
            Phase::Await => {
                let Some(all) = track.round(turn - 1).poll(machine, &seating.tree, self.own) else {
                    return Step::Waiting;
                };
                if turn == 1 {
                    if let Some(end) = objection(all) {
                        return Step::Ended(end);
                    }
                    self.all = all;
                }
                self.all.marks |= all.marks & PULL_FAILED;
                if self.plan.takes_two_rounds() && turn <= self.all.pieces {
                    self.plan.reduce_share(machine, turn - 1, room_of(turn - 1), modes(self.all));
                }
                self.phase = if turn < self.rounds() { Phase::Raise } else { Phase::Fetch };
            }
            Phase::Raise => {
                let when_last = |all: Terms| {
                    if !self.is_idle && objection(all).is_none() {
                        self.plan.reduce_for_all(machine, room_of(0), modes(all));
                    }
                };
                self.phase = Phase::Fetch;
                if track.round(turn).raise(
                    machine,
                    &seating.tree,
                    area,
                    self.piece,
                    self.own,
                    when_last,
                ) {
                    return Step::Raised;
                }
            }
            Phase::Fetch => {
                if !self.is_idle && turn < self.own.pieces {
                    self.plan.keep_own(machine, turn);
                }
                if let Some(piece) = turn.checked_sub(self.lag())
                    && piece < self.all.pieces
                    && !self.plan.fetch(machine, piece, room_of(piece), modes(self.all))
                {
                    self.own.marks |= PULL_FAILED;
                }
                if turn == self.rounds() {
                    let has_failed = self.all.marks & PULL_FAILED != 0;
                    return Step::Ended(if has_failed { End::PullFailed } else { End::Finished });
                }
                (self.turn, self.phase) = (turn + 1, Phase::Stage);
            }
        }
        Step::Moved
    }

    #[inline]
    fn next_piece(&mut self) -> usize {
        if self.plan.staged_bytes() <= INLINE_BYTES {
            return self.track.round(0).inline_piece();
        }
        let Room { start, next } = self.room;
        self.room.next = if next + 1 == PIECES { 0 } else { next + 1 };
        start + next * PIECE_BYTES
    }
}

#[inline]
fn objection(all: Terms) -> Option<End> {
    match all.wish() {
        Wish::Caller => Some(End::Elsewhere(Wish::Caller)),
        _ if all.check != 0 => Some(End::Disagreed),
        Wish::Here => None,
        elsewhere => Some(End::Elsewhere(elsewhere)),
    }
}
