//! One rank's place among a team's ranks in a segment.

use super::distance::Distance;
use super::exchange::{Seating, Track};
use super::gate::{Bid, Gates, Held};
use super::layout::{self, FLAGS, POSTED_BYTES, ROW_FINISHED, entry, header};
use super::machine::Words;
use super::plan::{Limits, Plan};
use super::rooms::Tenant;
use super::segment::Segment;
use super::tree::{GROUP_SIZE, Tree};
use super::watch::{Stall, Witness};
use dpucoll_common::auth::Key;
use dpucoll_common::call::Call;
use dpucoll_common::types::Kind;
use dpucoll_common::{Error, error};
use rustix::thread::futex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// Two or more ranks of one segment.
pub struct LocalTeam {
    pub(super) segment: Arc<Segment>,
    pub(super) witness: Witness,
    /// In the segment's table.
    index: usize,
    /// It is random, and its stamps count from it.
    name: u64,
    pub(super) rank: u32,
    /// By rank.
    pub(super) places: Vec<u32>,
    seating: OnceLock<Arc<Seating>>,
    /// Of its blocking calls, which run one at a time.
    rounds: AtomicU64,
    may_pull: AtomicBool,
    limits: Limits,
    distance: Distance,
}

/// What the first rank to post a call has decided.
pub enum Entrance {
    Slot(Ticket),
    Agent,
    /// Every rank leaves it to its caller's own means.
    Caller,
}

/// This rank's use of a slot, which must go to a [`Work`](super::Work).
pub struct Ticket {
    pub(super) held: Held,
    pub(super) number: u64,
}

impl LocalTeam {
    /// `name` and `places` are the same on every rank. This one has sent `posted` calls to the agent so far.
    /// `None` if the segment has no room for another team.
    pub fn join(
        segment: Arc<Segment>,
        witness: Witness,
        name: Key,
        places: Vec<u32>,
        posted: u64,
    ) -> Option<Self> {
        let rank = places.iter().position(|place| *place == segment.place)? as u32;
        let name = u128::from_le_bytes(name.derive("local team", &[]).0) as u64;
        let index = segment.hold_team(name)?;
        let (seating, rounds, may_pull) =
            (OnceLock::new(), AtomicU64::new(0), AtomicBool::new(true));
        let size = |word| segment.load(word) as usize;
        // With a tree, a round costs more than a piece that leaves the cache does.
        let piece_bytes =
            if places.len() > GROUP_SIZE { layout::PIECE_BYTES } else { size(header::PIECE_BYTES) };
        let limits =
            Limits { piece_bytes, pull_from: size(header::PULL_FROM), is_one_round: false };
        let distance = Distance::default();
        let team = Self {
            segment,
            witness,
            index,
            name,
            rank,
            places,
            seating,
            rounds,
            may_pull,
            limits,
            distance,
        };
        team.note_finished(0);
        team.gates().attend(&*team.segment, posted);
        Some(team)
    }

    /// Among the team's ranks on this node.
    #[inline]
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks the team has on this node.
    #[inline]
    pub fn size(&self) -> u32 {
        self.places.len() as u32
    }

    /// Every rank calls it for each call that it posts, with its `number`. It is the first rank's `wish` that counts.
    #[inline]
    pub fn enter(&self, number: u64, wish: super::Wish) -> Entrance {
        let bid = match wish {
            super::Wish::Here | super::Wish::Anywhere => Bid::Slot,
            super::Wish::Caller => Bid::Caller,
            super::Wish::Agent => Bid::Nothing,
        };
        match self.gates().enter(&*self.segment, number, bid) {
            None => Entrance::Agent,
            Some(held) if held.is_for_caller => {
                self.leave(held);
                Entrance::Caller
            }
            Some(held) => Entrance::Slot(Ticket { held, number }),
        }
    }

    /// Ends what the ranks wait for here, with an error, and all later calls.
    pub fn fail(&self) {
        if self.segment.owner.is_this_process() {
            let first = |failed| (failed == 0).then_some(u64::from(self.rank) + 1);
            let _ = self.segment.update(self.at(entry::FAILED), first);
            self.wake_sleepers();
        }
    }

    /// The first rank that has called [`fail`](Self::fail).
    #[inline]
    pub fn failed_rank(&self) -> Option<u32> {
        (self.segment.load(self.at(entry::FAILED)) as u32).checked_sub(1)
    }

    #[inline]
    fn at(&self, word: usize) -> usize {
        layout::entry(self.index) + word
    }

    #[inline]
    fn gates(&self) -> Gates {
        Gates { team: self.index, size: self.size() }
    }

    #[inline]
    pub(super) fn leave(&self, held: Held) {
        self.gates().leave(&*self.segment, held);
    }

    /// Every rank must have opened the segment.
    #[inline]
    pub(super) fn seating(&self) -> &Arc<Seating> {
        self.seating.get_or_init(|| {
            let areas: Vec<_> = self.places.iter().map(|place| layout::area(*place)).collect();
            let members: Vec<_> =
                areas.iter().map(|area| (*area, self.segment.locality(*area))).collect();
            let rank = self.rank as usize;
            Arc::new(Seating { rank, tree: Tree::new(&members, rank), areas })
        })
    }

    #[inline]
    pub(super) fn blocking_limits(&self) -> Limits {
        if self.may_pull.load(Relaxed) {
            self.limits
        } else {
            Limits { pull_from: usize::MAX, ..self.limits }
        }
    }

    /// For [`Work::blocking`](super::Work::blocking). The call has been checked, and its ranks are this team's.
    pub fn plan_blocking(&self, call: Call) -> Plan {
        Plan::new(call, self.rank, self.size(), self.blocking_limits())
    }

    /// For [`Work::posted`](super::Work::posted).
    pub fn plan_posted(&self, call: Call) -> Plan {
        let limits =
            Limits { piece_bytes: POSTED_BYTES, pull_from: usize::MAX, is_one_round: true };
        Plan::new(call, self.rank, self.size(), limits)
    }

    /// Whether this rank is to write a blocking call's pieces past the cache.
    #[inline]
    pub(super) fn should_stream(&self, staged_bytes: usize) -> bool {
        // Each rank writes that line at the end of every call, and otherwise nobody reads it.
        let load = |turn: u32, is_real: bool| {
            let other = (self.rank + 1 + turn % (self.size() - 1)) % self.size();
            let row = layout::area(self.places[other as usize]) + layout::row(self.index);
            self.segment.load(row + if is_real { ROW_FINISHED } else { layout::TO_GROUP })
        };
        self.distance.should_stream(staged_bytes, load)
    }

    pub(super) fn stop_pulling(&self) {
        self.may_pull.store(false, Relaxed);
    }

    #[inline]
    pub(super) fn rounds(&self) -> u64 {
        self.rounds.load(Acquire)
    }

    #[inline]
    pub(super) fn blocking_track(&self) -> Track {
        let stamp = self.name.wrapping_add(self.rounds());
        Track { offset: layout::row(self.index), mask: FLAGS as u64 - 1, stamp }
    }

    #[inline]
    pub(super) fn posted_track(&self, ticket: &Ticket) -> Track {
        let stamp = (!self.name).wrapping_add(ticket.number);
        Track { offset: layout::slot(ticket.held.slot), mask: 0, stamp }
    }

    /// This rank reads and writes nothing more of its first `rounds` blocking rounds.
    #[inline]
    pub(super) fn note_finished(&self, rounds: u64) {
        self.rounds.store(rounds, Release);
        self.segment.store(
            layout::area(self.segment.place) + layout::row(self.index) + ROW_FINISHED,
            rounds,
        );
    }

    #[inline]
    pub(super) fn take_room(&self) -> Option<usize> {
        let segment = &*self.segment;
        let has_left = |tenant: &Tenant| {
            let finished = layout::row(tenant.team) + ROW_FINISHED;
            tenant.seating.areas.iter().all(|area| segment.load(area + finished) >= tenant.rounds)
                || !segment.is_held_as(tenant.team, tenant.name)
        };
        let tenant = || Tenant {
            team: self.index,
            name: self.name,
            seating: self.seating().clone(),
            rounds: 0,
        };
        segment.rooms.take(self.name, has_left, tenant)
    }

    /// What to tell the agent of a wait for the `missing` ranks.
    pub(super) fn stall(
        &self,
        number: u64,
        kind: Kind,
        bytes: usize,
        waited: Duration,
        missing: impl IntoIterator<Item = u32>,
    ) -> Stall {
        let mut stall = Stall { number, kind, bytes: bytes as u64, waited, missing: [0; 64] };
        for rank in missing {
            let index = if self.witness.is_same_team { rank } else { self.places[rank as usize] };
            stall.missing[index as usize / 8] |= 1 << (index % 8);
        }
        stall
    }

    /// The error of a team in which some rank has called [`fail`](Self::fail).
    pub(super) fn abandoned(&self) -> Error {
        let rank = self.failed_rank().unwrap_or(0);
        let named =
            if self.witness.is_same_team { format!("rank {rank}") } else { "another rank".into() };
        error!(Aborted, "a call has failed on {named}").blaming(rank)
    }

    fn bell(&self) -> &AtomicU32 {
        self.segment.half_word(self.at(entry::BELL))
    }

    /// It takes no fence, so a rank that is just falling asleep may be missed. Sleeps are short for that.
    #[inline]
    pub(super) fn wake_sleepers(&self) {
        if self.segment.load(self.at(entry::SLEEPERS)) != 0 {
            self.bell().fetch_add(1, AcqRel);
            let _ = futex::wake(self.bell(), futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Sleeps until a flag is raised or the time is up, unless `has_moved` once the others know of it.
    pub(super) fn sleep(&self, time: Duration, has_moved: impl FnOnce() -> bool) {
        let sleepers = self.segment.word(self.at(entry::SLEEPERS));
        sleepers.fetch_add(1, SeqCst);
        let rung = self.bell().load(SeqCst);
        if !has_moved() {
            let _ = futex::wait(
                self.bell(),
                futex::Flags::empty(),
                rung,
                time.try_into().ok().as_ref(),
            );
        }
        sleepers.fetch_sub(1, SeqCst);
    }
}

impl Drop for LocalTeam {
    fn drop(&mut self) {
        if self.segment.owner.is_this_process() {
            self.note_finished(u64::MAX);
            self.segment.release_team(self.index);
        }
    }
}
