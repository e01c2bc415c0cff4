//! The flags, a piece and the gate under loom, which tries every order that the memory model allows.

use super::calls::combine;
use crate::node::exchange::{End, Exchange, Room, Seating, Step, Track};
use crate::node::flags::Wish;
use crate::node::gate::{Bid, Gates};
use crate::node::layout::{self, TO_GROUP, entry};
use crate::node::machine::{Location, Machine, Words};
use crate::node::plan::{Limits, Plan};
use crate::node::tree::{Group, Tree};
use dpucoll_common::call::Call;
use dpucoll_common::types::{DataType, Kind};
use dpucoll_reduce::FloatModes;
use loom::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

/// One rank, whose input and output are a word each. Data is copied with no ordering of its own.
struct Hands {
    words: Arc<BTreeMap<usize, AtomicU64>>,
    input: u32,
    output: Cell<u32>,
}

fn words(all: impl IntoIterator<Item = usize>) -> Arc<BTreeMap<usize, AtomicU64>> {
    Arc::new(all.into_iter().map(|at| (at, AtomicU64::new(0))).collect())
}

impl Words for Hands {
    fn load(&self, at: usize) -> u64 {
        self.words[&at].load(Acquire)
    }

    fn store(&self, at: usize, value: u64) {
        self.words[&at].store(value, Release);
    }

    fn update(&self, at: usize, change: impl FnMut(u64) -> Option<u64>) -> Result<u64, u64> {
        self.words[&at].fetch_update(AcqRel, Acquire, change)
    }

    fn fence(&self) {
        fence(SeqCst);
    }
}

impl Machine for Hands {
    fn copy(&self, from: Location, to: Location, bytes: usize) {
        self.reduce([from].into_iter(), &[to], bytes, FloatModes::default());
    }

    fn reduce(
        &self,
        from: impl Iterator<Item = Location>,
        to: &[Location],
        _: usize,
        _: FloatModes,
    ) {
        let read = |place| {
            if let Location::Segment(at) = place {
                self.words[&at].load(Relaxed) as u32
            } else {
                self.input
            }
        };
        match (from.map(read).reduce(combine).unwrap(), to[0]) {
            (value, Location::Segment(at)) => self.words[&at].store(value.into(), Relaxed),
            (value, _) => self.output.set(value),
        }
    }

    fn address_of_input(&self, _: usize) -> u64 {
        unreachable!("nothing is large enough to pull")
    }

    fn pull(&self, _: u32, _: u64, _: usize, _: usize) -> bool {
        unreachable!("nothing is large enough to pull")
    }
}

const AREAS: [usize; 2] = [0, 1024];
const ROOT: usize = TO_GROUP;

/// A sum of two ranks, of which this one takes at most `steps`. Returns its result, if it gets one.
fn sum(
    words: Arc<BTreeMap<usize, AtomicU64>>,
    rank: usize,
    has_tree: bool,
    mut steps: usize,
) -> Option<u32> {
    let (hands, other) =
        (Hands { words, input: 5 + rank as u32, output: Cell::new(0) }, AREAS[1 - rank]);
    let tree = match has_tree {
        true => Tree {
            groups: vec![Group { others: [other][..].into(), flag: ROOT }],
            watched: [ROOT][..].into(),
        },
        false => Tree { groups: Vec::new(), watched: [other][..].into() },
    };
    let limits = Limits { piece_bytes: 4096, pull_from: usize::MAX, is_one_round: true };
    let plan = Plan::new(Call::new(Kind::Allreduce, DataType::U32, 1), rank as u32, 2, limits);
    let track = Track { offset: 0, mask: 0, stamp: 9 };
    let mut exchange =
        Exchange::new(&plan, track, Room::default(), Wish::Here, FloatModes::default());
    let goes_on = |step| {
        if step == Step::Waiting {
            thread::yield_now();
        }
        steps -= 1;
        steps > 0
    };
    let end =
        exchange.advance(&plan, &hands, &Seating { rank, areas: AREAS.into(), tree }, goes_on)?;
    assert_eq!(end, End::Finished);
    Some(hands.output.get())
}

fn flags() -> Arc<BTreeMap<usize, AtomicU64>> {
    words(
        [AREAS[0], AREAS[1], ROOT]
            .into_iter()
            .flat_map(|flag| [0, 8, 16, 24].map(|word| flag + word)),
    )
}

#[test]
fn a_flag_brings_its_piece_and_one_of_a_groups_last_ranks_raises_its_flag() {
    for has_tree in [false, true] {
        loom::model(move || {
            let (words, expected) = (flags(), Some(combine(5, 6)));
            let shared = words.clone();
            // It only posts, as a rank that is then frozen does.
            let other = thread::spawn(move || sum(shared, 1, has_tree, 2));
            assert_eq!(sum(words, 0, has_tree, usize::MAX), expected);
            other.join().unwrap();
        });
    }
}

#[test]
fn a_rank_that_dies_after_any_step_leaves_the_other_right_or_waiting() {
    for (has_tree, steps) in
        [false, true].into_iter().flat_map(|has_tree| (1..7).map(move |steps| (has_tree, steps)))
    {
        loom::model(move || {
            let words = flags();
            let shared = words.clone();
            let other = thread::spawn(move || sum(shared, 1, has_tree, steps));
            let results = [sum(words, 0, has_tree, 8), other.join().unwrap()];
            assert!(results.iter().flatten().all(|result| *result == combine(5, 6)));
            assert!(steps > 1 || results == [None; 2]);
        });
    }
}

#[test]
fn two_ranks_that_join_and_post_at_once_hear_the_same() {
    for bids in [[Bid::Slot, Bid::Slot], [Bid::Slot, Bid::Nothing]] {
        loom::model(move || {
            let gates = Gates { team: 0, size: 2 };
            let own = [entry::ATTENDANCE, entry::GATES, entry::GATES + 8]
                .map(|word| layout::entry(0) + word);
            let words = words(own.into_iter().chain((0..4).map(layout::slot_users)));
            let post = move |words, bid| {
                let hands = Hands { words, input: 0, output: Cell::new(0) };
                gates.attend(&hands, 0);
                [0, 1].map(|number| gates.enter(&hands, number, bid))
            };
            let shared = words.clone();
            let other = thread::spawn(move || post(shared, bids[1]));
            assert_eq!(post(words, bids[0]), other.join().unwrap());
        });
    }
}
