//! Ranks that post far apart agree on which calls have slots.

use super::simulator::Segment;
use crate::node::gate::{Bid, Gates};
use crate::node::layout::{self, SLOTS};
use crate::node::machine::Words;
use fastrand::Rng;

const CALLS: usize = 600;

#[test]
fn all_ranks_hear_the_same_of_each_call_and_every_slot_comes_back() {
    let mut slots = 0;
    for seed in 0..200 {
        let (rng, segment) = (&mut Rng::with_seed(seed), Segment::default());
        let size = rng.usize(2..6);
        let (gates, starts): (_, Vec<_>) =
            (Gates { team: 3, size: size as u32 }, (0..size).map(|_| rng.usize(..20)).collect());
        let (mut heard, mut held) = (vec![Vec::new(); size], vec![Vec::new(); size]);
        while heard.iter().any(|own| own.len() < CALLS) {
            let rank = rng.usize(..size);
            for _ in 0..[1, 1, 3, 100][rng.usize(..4)].min(CALLS - heard[rank].len()) {
                let (number, bid) = (
                    heard[rank].len(),
                    [Bid::Slot, Bid::Slot, Bid::Caller, Bid::Nothing][rng.usize(..4)],
                );
                if number == starts[rank] {
                    gates.attend(&segment, number as u64);
                }
                let slot = (number >= starts[rank])
                    .then(|| gates.enter(&segment, number as u64, bid))
                    .flatten();
                let is_shared =
                    |own: &crate::node::gate::Held| slot.is_some_and(|new| new.slot == own.slot);
                assert!(!held[rank].iter().any(is_shared), "seed {seed}: two calls have one slot");
                heard[rank].push(slot);
                held[rank].extend(slot);
            }
            rng.shuffle(&mut held[rank]);
            let kept = rng.usize(..=held[rank].len());
            held[rank].drain(kept..).for_each(|slot| gates.leave(&segment, slot));
        }
        held.into_iter().flatten().for_each(|slot| gates.leave(&segment, slot));
        assert!(heard.iter().all(|own| *own == heard[0]), "seed {seed}");
        assert!((0..SLOTS).all(|slot| segment.load(layout::slot_users(slot)) == 0), "seed {seed}");
        slots += heard[0].iter().flatten().count();
    }
    assert!(slots > 200 * CALLS / 20, "only {slots} calls had slots");
}
