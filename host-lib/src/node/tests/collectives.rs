//! Every collective, on teams with and without a tree, in any order of steps and with a death at any write.

use super::calls::{Part, collective};
use super::simulator::World;
use crate::node::exchange::End;
use crate::node::flags::Wish;
use crate::node::plan::Limits;
use dpucoll_common::call::Block;
use dpucoll_common::processor::Locality;
use dpucoll_common::types::{Kind, Rank};
use fastrand::Rng;
use strum::VariantArray;

fn kinds() -> impl Iterator<Item = Kind> {
    Kind::VARIANTS.iter().copied().filter(|kind| !kind.is_point_to_point())
}

/// Pieces are small, so that a short call has many.
fn limits(size: usize, pulls: bool) -> Limits {
    Limits {
        piece_bytes: 64 * size.max(4),
        pull_from: if pulls { 200 } else { usize::MAX },
        is_one_round: false,
    }
}

fn random_calls(rng: &mut Rng, size: usize, calls: usize) -> Vec<Vec<Part>> {
    let call = |_| {
        let (kind, in_place) = (rng.choice(kinds().collect::<Vec<_>>()).unwrap(), rng.bool());
        let most =
            [2, 12, 100, if kind.reduces() { 2400 } else { 1200 } / size.min(12)][rng.usize(..4)];
        let count =
            rng.usize(..=if kind == Kind::Allreduce || kind.scans() { 3 * most } else { most });
        collective(rng, kind, size, count, in_place)
    };
    (0..calls).map(call).collect()
}

fn random_world(rng: &mut Rng, calls: &[Vec<Part>]) -> World {
    let (limits, caches) = (limits(calls[0].len(), rng.bool()), rng.u32(1..12));
    let locality =
        |_| Some(rng.u32(..caches)).map(|cache| Locality { socket: cache / 4, cache }).unwrap();
    World::new(calls, limits, locality)
}

fn have_all_ended(world: &World, ends: &[End]) -> bool {
    world.ranks.iter().all(|rank| *rank.ends.borrow() == ends)
}

#[test]
fn every_collective_is_right_in_any_order_of_steps() {
    for seed in 0..1200 {
        let rng = &mut Rng::with_seed(seed);
        let size = if seed % 200 == 0 { 70 } else { [2, 2, 3, 4, 5, 8, 9, 17][rng.usize(..8)] };
        let calls = random_calls(rng, size, 6);
        let mut world = random_world(rng, &calls);
        world.ranks[0].may_pull = seed % 3 > 0;
        world.run(rng);
        assert!(have_all_ended(&world, &[End::Finished; 6]), "seed {seed}");
        world.check_results(seed);
    }
}

#[test]
fn a_death_at_any_write_gives_no_wrong_result_and_the_dead_rank_is_waited_for() {
    for (seed, (kind, size)) in (0..).zip(kinds().flat_map(|kind| [(kind, 3), (kind, 9)])) {
        let rng = &mut Rng::with_seed(seed);
        let calls = [if size == 3 { 70 } else { 3 }, 1]
            .map(|count| collective(rng, kind, size, count, false));
        for writes in 1.. {
            let (world, victim) = (
                World::new(&calls, limits(size, seed % 4 == 0), |_| Locality::default()),
                size / 2,
            );
            world.ranks[victim].writes_left.set(writes);
            world.run(&mut Rng::with_seed(writes));
            world.check_results(seed);
            for missing in world
                .ranks
                .iter()
                .filter(|rank| !rank.is_dead())
                .filter_map(|rank| world.missing(rank))
            {
                // With none missing, a group's flag is, and every rank is asked after.
                assert!(
                    missing == [victim as u32] || (missing.is_empty() && size > 8),
                    "{kind}, {writes}: {missing:?}"
                );
            }
            if !world.ranks[victim].is_dead() {
                assert!(writes > 6 && have_all_ended(&world, &[End::Finished; 2]));
                break;
            }
        }
    }
}

#[test]
fn calls_that_disagree_end_so_on_every_rank_and_the_next_call_works() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let size = [2, 3, 9, 20][rng.usize(..4)];
        let mut calls = random_calls(rng, size, 2);
        let (odd, other) = (rng.usize(..size), random_calls(rng, size, 1).remove(0));
        let Part { call, input, .. } = &mut calls[0][odd];
        if call.kind == Kind::Alltoallv && !call.in_place {
            let mut blocks = call.input_blocks.as_deref().unwrap().to_vec();
            let block = &mut blocks[rng.usize(..size)];
            *block = Block { offset: 0, count: block.count + 1 };
            input.resize(input.len() + block.count as usize, 0);
            call.input_blocks = Some(blocks.into());
        } else if call.kind == Kind::Reduce && call.root != Rank(odd as u32) && size > 2 {
            call.root = (0..3)
                .map(Rank)
                .find(|root| ![call.root.index(), odd].contains(&root.index()))
                .unwrap();
        } else if call.kind != other[odd].call.kind
            || (call.count != other[odd].call.count && call.kind == Kind::Broadcast)
        {
            calls[0][odd] = other[odd].clone();
        } else {
            continue;
        }
        let world = random_world(rng, &calls);
        world.run(rng);
        assert!(have_all_ended(&world, &[End::Disagreed, End::Finished]), "seed {seed}");
        world.check_results(seed);
    }
}

#[test]
fn one_rank_that_wants_a_call_done_elsewhere_has_its_way_and_no_input_has_changed() {
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let (size, wish) =
            ([2, 5, 11][rng.usize(..3)], [Wish::Agent, Wish::Caller][rng.usize(..2)]);
        let calls = random_calls(rng, size, 3);
        let mut world = random_world(rng, &calls);
        world.ranks[rng.usize(..size)].wish = wish;
        world.run(rng);
        assert!(have_all_ended(&world, &[End::Elsewhere(wish); 3]), "seed {seed}");
        for (rank, own) in world.ranks.iter().enumerate() {
            let parts = own.parts.borrow();
            assert!(
                parts
                    .iter()
                    .zip(&calls)
                    .all(|(now, before)| !now.call.in_place || now.output == before[rank].output)
            );
        }
    }
}
