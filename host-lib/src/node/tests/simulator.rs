//! Ranks that run the real exchange on plain memory, a step at a time, in the order that a seed gives.

use super::calls::{Part, combine};
use crate::node::exchange::{End, Exchange, Room, Seating, Track};
use crate::node::flags::Wish;
use crate::node::layout::{self, FLAGS, LINE};
use crate::node::machine::{Location, Machine, Words};
use crate::node::plan::{Limits, Plan};
use crate::node::tree::Tree;
use dpucoll_common::processor::Locality;
use dpucoll_reduce::FloatModes;
use fastrand::Rng;
use foldhash::{HashMap, HashSet};
use std::cell::{Cell, RefCell};

/// By cache line.
#[derive(Default)]
pub struct Segment(RefCell<HashMap<usize, [u32; LINE / 4]>>);

impl Segment {
    fn get(&self, at: usize) -> u32 {
        self.0.borrow().get(&(at / LINE)).map_or(0, |line| line[at % LINE / 4])
    }

    fn set(&self, at: usize, value: u32) {
        self.0.borrow_mut().entry(at / LINE).or_default()[at % LINE / 4] = value;
    }
}

impl Words for Segment {
    fn load(&self, at: usize) -> u64 {
        u64::from(self.get(at + 4)) << 32 | u64::from(self.get(at))
    }

    fn store(&self, at: usize, value: u64) {
        self.set(at, value as u32);
        self.set(at + 4, (value >> 32) as u32);
    }

    fn update(&self, at: usize, mut change: impl FnMut(u64) -> Option<u64>) -> Result<u64, u64> {
        let before = self.load(at);
        change(before).map(|after| self.store(at, after)).map(|()| before).ok_or(before)
    }

    fn fence(&self) {}
}

pub struct Rank {
    pub seating: Seating,
    /// Its calls, and which it is in.
    pub parts: RefCell<Vec<Part>>,
    pub ends: RefCell<Vec<End>>,
    running: RefCell<Option<(Plan, Exchange)>>,
    rounds: Cell<u64>,
    limits: Cell<Limits>,
    pub wish: Wish,
    /// It dies, in whatever step, when it has written the segment this often.
    pub writes_left: Cell<u64>,
    pub may_pull: bool,
    /// The segment's lines that it has touched, and the bytes of data that it has moved to or from there.
    pub lines: RefCell<HashSet<usize>>,
    pub bytes: Cell<usize>,
}

pub struct World {
    pub segment: Segment,
    pub ranks: Vec<Rank>,
}

/// One rank's view.
struct Hands<'a>(&'a World, &'a Rank);

impl Hands<'_> {
    fn touch(&self, at: usize) {
        self.1.lines.borrow_mut().insert(at / LINE);
    }

    fn may_write(&self, at: usize) -> bool {
        self.touch(at);
        self.1.writes_left.replace(self.1.writes_left.get().saturating_sub(1)) > 0
    }

    fn read(&self, rank: &Rank, place: Location, index: usize) -> u32 {
        let part = &rank.parts.borrow()[rank.ends.borrow().len()];
        match place {
            Location::Input(at) if !part.call.in_place => part.input[at / 4 + index],
            Location::Input(at) | Location::Output(at) => part.output[at / 4 + index],
            Location::Segment(at) => {
                self.touch(at + 4 * index);
                self.1.bytes.set(self.1.bytes.get() + 4);
                self.0.segment.get(at + 4 * index)
            }
        }
    }

    fn write(&self, place: Location, index: usize, value: u32) {
        match place {
            Location::Input(_) => panic!("an input was written"),
            Location::Output(at) => {
                self.1.parts.borrow_mut()[self.1.ends.borrow().len()].output[at / 4 + index] = value
            }
            Location::Segment(at) if self.may_write(at + 4 * index) => {
                self.1.bytes.set(self.1.bytes.get() + 4);
                self.0.segment.set(at + 4 * index, value);
            }
            Location::Segment(_) => {}
        }
    }
}

impl Words for Hands<'_> {
    fn load(&self, at: usize) -> u64 {
        self.touch(at);
        self.0.segment.load(at)
    }

    fn store(&self, at: usize, value: u64) {
        if self.may_write(at) {
            self.0.segment.store(at, value);
        }
    }

    fn update(&self, at: usize, change: impl FnMut(u64) -> Option<u64>) -> Result<u64, u64> {
        if self.may_write(at) { self.0.segment.update(at, change) } else { Err(0) }
    }

    fn fence(&self) {}
}

impl Machine for Hands<'_> {
    fn copy(&self, from: Location, to: Location, bytes: usize) {
        (0..bytes / 4).for_each(|index| self.write(to, index, self.read(self.1, from, index)));
    }

    fn reduce(
        &self,
        from: impl Iterator<Item = Location>,
        to: &[Location],
        bytes: usize,
        _: FloatModes,
    ) {
        let from: Vec<_> = from.collect();
        for index in 0..bytes / 4 {
            let total =
                from.iter().map(|place| self.read(self.1, *place, index)).reduce(combine).unwrap();
            to.iter().for_each(|place| self.write(*place, index, total));
        }
    }

    /// With the call, so that a pull from a rank that has gone on is caught.
    fn address_of_input(&self, offset: usize) -> u64 {
        (self.1.ends.borrow().len() as u64) << 32 | offset as u64
    }

    fn pull(&self, rank: u32, address: u64, offset: usize, bytes: usize) -> bool {
        let owner = &self.0.ranks[rank as usize];
        if !self.1.may_pull || owner.is_dead() || self.1.is_dead() {
            return false;
        }
        assert_eq!(address >> 32, owner.ends.borrow().len() as u64, "its owner has its input back");
        for index in 0..bytes / 4 {
            self.write(
                Location::Output(offset),
                index,
                self.read(owner, Location::Input(address as u32 as usize), index),
            );
        }
        true
    }
}

impl Rank {
    pub fn is_dead(&self) -> bool {
        self.writes_left.get() == 0
    }

    fn is_done(&self) -> bool {
        self.is_dead() || self.ends.borrow().len() == self.parts.borrow().len()
    }
}

impl World {
    /// `calls` has each call's parts by rank.
    pub fn new(
        calls: &[Vec<Part>],
        limits: Limits,
        locality: impl FnMut(usize) -> Locality,
    ) -> Self {
        let size = calls[0].len();
        let areas: Vec<_> = (0..size as u32).map(layout::area).collect();
        let members: Vec<_> = areas.iter().copied().zip((0..size).map(locality)).collect();
        let rank = |rank: usize| Rank {
            seating: Seating { rank, areas: areas.clone(), tree: Tree::new(&members, rank) },
            parts: RefCell::new(calls.iter().map(|parts| parts[rank].clone()).collect()),
            ends: RefCell::default(),
            running: RefCell::default(),
            rounds: Cell::new(0),
            limits: Cell::new(limits),
            wish: Wish::Here,
            writes_left: Cell::new(u64::MAX),
            may_pull: true,
            lines: RefCell::default(),
            bytes: Cell::new(0),
        };
        Self { segment: Segment::default(), ranks: (0..size).map(rank).collect() }
    }

    fn can_step(&self, rank: &Rank) -> bool {
        let can_go_on =
            |(_, exchange): &(Plan, Exchange)| exchange.can_go_on(&self.segment, &rank.seating);
        !rank.is_done() && rank.running.borrow().as_ref().is_none_or(can_go_on)
    }

    fn step(&self, rank: &Rank) {
        let mut running = rank.running.borrow_mut();
        let (plan, exchange) = running.get_or_insert_with(|| {
            let (call, rounds) =
                (rank.parts.borrow()[rank.ends.borrow().len()].call.clone(), rank.rounds.get());
            let plan = Plan::new(
                call,
                rank.seating.rank as u32,
                self.ranks.len() as u32,
                rank.limits.get(),
            );
            let track =
                Track { offset: layout::row(0), mask: FLAGS as u64 - 1, stamp: 77 + rounds };
            let room = Room { start: layout::room(0), rounds };
            let exchange = Exchange::new(&plan, track, room, rank.wish, FloatModes::default());
            (plan, exchange)
        });
        let Some(end) = exchange.advance(plan, &Hands(self, rank), &rank.seating, |_| false) else {
            return;
        };
        rank.rounds.set(rank.rounds.get() + exchange.rounds_used());
        match end {
            End::PullFailed => {
                rank.limits.set(Limits { pull_from: usize::MAX, ..rank.limits.get() })
            }
            _ if rank.is_dead() => {}
            _ => rank.ends.borrow_mut().push(end),
        }
        *running = None;
    }

    /// Until no rank can go on. Some ranks get far ahead, as far as the others let them.
    pub fn run(&self, rng: &mut Rng) {
        let mut order: Vec<_> = self.ranks.iter().collect();
        while order.iter().any(|rank| self.can_step(rank)) {
            rng.shuffle(&mut order);
            for rank in &order {
                let steps = [0, 1, 2, 50][rng.usize(..4)];
                (0..steps).take_while(|_| self.can_step(rank)).for_each(|_| self.step(rank));
            }
        }
    }

    /// Those whose flags a rank waits for.
    pub fn missing(&self, rank: &Rank) -> Option<Vec<u32>> {
        rank.running
            .borrow()
            .as_ref()
            .map(|(_, exchange)| exchange.missing(&self.segment, &rank.seating))
    }

    /// Every call that a rank has finished has given the right result.
    pub fn check_results(&self, seed: u64) {
        for rank in &self.ranks {
            for (index, (part, end)) in
                rank.parts.borrow().iter().zip(rank.ends.borrow().iter()).enumerate()
            {
                let is_right = *end != End::Finished || part.output.starts_with(&part.expected);
                assert!(
                    is_right,
                    "seed {seed}, call {index}, rank {}: {:?}",
                    rank.seating.rank, part.call
                );
            }
        }
    }
}
