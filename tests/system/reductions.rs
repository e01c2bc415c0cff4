//! Allreduce against the reference.

use dpucoll::{Collective, Op};
use dpucoll_tests::case::{Case, Kind, reductions};
use dpucoll_tests::cluster::Cluster;
use fastrand::Rng;

const CHUNK_BYTES: usize = 32 << 10;

fn every_type_and_operator(link: &[(&str, &str)], shapes: impl Iterator<Item = (usize, usize)>) {
    let cluster = Cluster::new(4, &[&[("ENGINE__CHUNK_SIZE", "32K")], link].concat());
    let mut rng = Rng::with_seed(3);
    for (size, nodes) in shapes {
        let mut layout: Vec<_> =
            (0..size).map(|rank| if rank < nodes { rank } else { rng.usize(..nodes) }).collect();
        rng.shuffle(&mut layout);
        let ranks = cluster.team(&layout);
        for (dtype, op) in reductions() {
            let chunk = CHUNK_BYTES / dtype.size();
            // Beyond 64 KiB the message goes in chunks, each node owning a share.
            let large = [
                chunk - 1,
                chunk + 1,
                3 * chunk - 1,
                3 * chunk,
                3 * chunk + 1,
                2 * nodes * chunk + 1,
            ];
            for count in [0, 1, size - 1, 13, 1009, large[rng.usize(..6)]] {
                let case =
                    Case { dtype, op, ..Case::random(Kind::Allreduce, size, count, &mut rng) };
                let outputs = case.run(&ranks);
                assert!(
                    rng.u8(..4) > 0 || case.run(&ranks) == outputs,
                    "a rerun gave other bits in {case:?}"
                );
            }
        }
    }
}

/// Counts of ranks and of nodes.
const SOME_SHAPES: [(usize, usize); 5] = [(1, 1), (2, 1), (2, 2), (5, 3), (7, 4)];
const LATE_LINK: &[(&str, &str)] = &[("HOST__EMULATE_DPU_SEED", "7")];

#[test]
fn every_type_and_operator_matches_the_reference() {
    every_type_and_operator(&[], SOME_SHAPES.into_iter());
}

fn every_shape() -> impl Iterator<Item = (usize, usize)> {
    (1..=9).flat_map(|size| (1..=size.min(4)).map(move |nodes| (size, nodes)))
}

#[test]
#[ignore = "it is slow; tests/run --all runs it"]
fn every_type_and_operator_matches_on_every_shape() {
    every_type_and_operator(&[], every_shape());
}

#[test]
#[ignore = "it is slow; tests/run --all runs it"]
fn every_type_and_operator_matches_on_every_shape_and_a_late_link() {
    every_type_and_operator(LATE_LINK, every_shape());
}

#[test]
fn the_bits_do_not_depend_on_the_link_or_the_threads() {
    let settings: [&[_]; 3] = [
        &[],
        &[("HOST__EMULATE_DPU_SEED", "1"), ("ENGINE__THREADS", "1")],
        &[("HOST__CROSS_MEMORY_ATTACH", "false"), ("ENGINE__THREADS", "3")],
    ];
    let outputs = settings.map(|settings| {
        let cluster = Cluster::new(3, settings);
        let ranks = cluster.team(&[0, 1, 0, 2, 1]);
        // Over 8 MiB on a node, results are written past the cache.
        [1000, 1_200_007].map(|count| Case::new(Kind::Allreduce, 5, count).run(&ranks))
    });
    assert!(outputs[0] == outputs[1] && outputs[0] == outputs[2]);
}

#[test]
fn the_reference_rejects_a_result_that_is_slightly_wrong() {
    let cluster = Cluster::new(1, &[]);
    let ranks = cluster.team(&[0, 0, 0]);
    for (dtype, op) in reductions() {
        let case = Case { dtype, op, ..Case::new(Kind::Allreduce, 3, 50) };
        let mut output = case.run(&ranks).remove(0);
        output.iter_mut().step_by(dtype.size()).for_each(|low| *low ^= 0x40);
        assert!(case.fault(&case.inputs(), 0, &output).is_some(), "{case:?}");
    }
}

mod long {
    use super::*;

    #[test]
    #[ignore = "it needs 9 GiB of memory; tests/run --long runs it"]
    fn a_message_over_4_gib_is_reduced_in_bounded_agent_memory() {
        const LEN: usize = (1 << 30) + 1_000_003;
        let cluster = Cluster::new(2, &[]);
        let ranks = cluster.team(&[0, 1]);
        let mut shared = ranks[0].session.alloc::<u32>(LEN).unwrap();
        shared.iter_mut().zip(0..).for_each(|(value, index)| *value = index);
        let first = ranks[0].team.post(Collective::allreduce(Op::Sum), shared).unwrap();
        let mut heap: Vec<u32> = (0..LEN as u32).map(|index| 2 * index).collect();
        ranks[1].team.run(Collective::allreduce(Op::Sum), &mut heap).unwrap();
        assert!(
            first.wait().unwrap()[..] == heap
                && heap.iter().zip(0..).all(|(value, index)| *value == 3 * index)
        );
        assert!(cluster.agents[1].process.size("VmHWM") < 64 << 20);
    }
}
