//! One rank's way through the rounds of one collective, a step at a time.
//!
//! In turn t it stages piece t, awaits round t − 1, reduces its share of piece t − 1 if it has one, raises its flag
//! for round t, and fetches piece t − 1, or t − 2 where that has been reduced meanwhile. So a flag for round t says
//! that its rank is done with all pieces before t − 2, which is when their room is used again.

use super::flags::{PULL_FAILED, PULLS, Round, Terms, Wish};
use super::layout::{INLINE_BYTES, LINE, PIECE_BYTES, PIECES};
use super::machine::{Machine, Words};
use super::plan::{Plan, Starts};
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

/// Staging within a rank's area.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub start: usize,
    /// The team's rounds so far. They choose the piece, so that the others can guess where it will be.
    pub rounds: u64,
}

impl Room {
    #[inline(always)]
    fn piece(self, turn: u64) -> usize {
        self.start + ((self.rounds + turn) % PIECES as u64) as usize * PIECE_BYTES
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Moved,
    /// It has raised a flag, for which others may be asleep.
    Raised,
    /// It has found the others' flags up.
    Passed,
    Waiting,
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
    track: Track,
    room: Room,
    /// Where its latest piece is.
    piece: usize,
    /// A rank that wants the work done elsewhere touches none of its buffers.
    is_idle: bool,
    own: Terms,
    /// Those of all ranks, from the first round on.
    all: Terms,
    starts: Starts,
    turn: u64,
    phase: Phase,
}

impl Exchange {
    #[inline(always)]
    pub fn new(plan: &Plan, track: Track, room: Room, wish: Wish, modes: FloatModes) -> Self {
        let own = Terms {
            marks: plan.terms().marks | wish as u16 | u16::from(modes.bits()),
            ..plan.terms()
        };
        let (is_idle, starts) = (matches!(wish, Wish::Agent | Wish::Caller), Starts::new());
        Self { track, room, piece: 0, is_idle, own, all: own, starts, turn: 0, phase: Phase::Stage }
    }

    /// One round in which the ranks only compare their calls and their wishes.
    pub fn poll_of_wishes(plan: &Plan, track: Track, wish: Wish) -> Self {
        let own = Terms { pieces: 0, marks: wish as u16, ..plan.terms() };
        Self {
            is_idle: true,
            own,
            all: own,
            ..Self::new(plan, track, Room::default(), wish, FloatModes::default())
        }
    }

    /// How many it has raised its flag for, once it has ended.
    pub fn rounds_used(&self) -> u64 {
        self.turn
    }

    #[inline(always)]
    pub fn own_modes(&self) -> FloatModes {
        self.own.float_modes()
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

    /// A rank's memory may be pulled from until the others say, two rounds on, that they have fetched.
    #[inline(always)]
    fn rounds(&self, plan: &Plan) -> u64 {
        match self.all.pieces {
            0 => 1,
            pieces => {
                pieces + u64::from(plan.takes_two_rounds()) + if self.has_pulled() { 2 } else { 0 }
            }
        }
    }

    /// Takes steps until it has ended, or `goes_on` says after one that it is to pause.
    #[inline(always)]
    pub fn advance(
        &mut self,
        plan: &Plan,
        machine: &impl Machine,
        seating: &Seating,
        mut goes_on: impl FnMut(Step) -> bool,
    ) -> Option<End> {
        let (track, area) = (self.track, seating.areas[seating.rank]);
        let room_of = |piece| {
            move |rank: u32| track.round(piece).piece(machine, seating.areas[rank as usize])
        };
        let mut after = |step| goes_on(step).then_some(());
        loop {
            let turn = self.turn;
            let has_piece = !self.is_idle && turn < self.own.pieces;
            if self.phase == Phase::Stage {
                if has_piece && plan.staged_bytes() > 0 {
                    let is_inline = plan.staged_bytes() <= INLINE_BYTES;
                    self.piece = if is_inline {
                        track.round(0).inline_piece()
                    } else {
                        self.room.piece(turn)
                    };
                    plan.stage(machine, turn, area + self.piece);
                }
                self.phase = if turn == 0 { Phase::Raise } else { Phase::Await };
                after(Step::Moved)?;
            }
            if self.phase == Phase::Await {
                let all = loop {
                    plan.expect(machine, |rank| seating.areas[rank as usize] + self.room.piece(0));
                    match track.round(turn - 1).poll(machine, &seating.tree, self.own) {
                        Some(all) => break all,
                        None => after(Step::Waiting)?,
                    }
                };
                if turn == 1 {
                    if let Some(end) = objection(all) {
                        return Some(end);
                    }
                    self.all = all;
                }
                self.all.marks |= all.marks & PULL_FAILED;
                if plan.takes_two_rounds() && turn <= self.all.pieces {
                    plan.reduce_share(machine, turn - 1, room_of(turn - 1), self.all.float_modes());
                }
                self.phase = if turn < self.rounds(plan) { Phase::Raise } else { Phase::Fetch };
                after(Step::Passed)?;
            }
            if self.phase == Phase::Raise {
                let when_last = |all: Terms| {
                    if has_piece && objection(all).is_none() {
                        plan.reduce_for_all(machine, room_of(0), all.float_modes());
                    }
                };
                let is_up = track.round(turn).raise(
                    machine,
                    &seating.tree,
                    area,
                    self.piece,
                    self.own,
                    when_last,
                );
                self.phase = Phase::Fetch;
                after(if is_up { Step::Raised } else { Step::Moved })?;
            }
            if has_piece {
                plan.keep_own(machine, turn);
            }
            if let Some(piece) = turn.checked_sub(1 + u64::from(plan.takes_two_rounds()))
                && piece < self.all.pieces
                && !plan.fetch(
                    machine,
                    piece,
                    room_of(piece),
                    self.all.float_modes(),
                    &mut self.starts,
                )
            {
                self.own.marks |= PULL_FAILED;
            }
            if turn == self.rounds(plan) {
                return Some(if self.all.marks & PULL_FAILED != 0 {
                    End::PullFailed
                } else {
                    End::Finished
                });
            }
            (self.turn, self.phase) = (turn + 1, Phase::Stage);
            after(Step::Moved)?;
        }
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
