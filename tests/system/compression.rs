//! Compression on the fabric keeps its stated bound, and gives every rank the same bits.

use dpucoll::{Collective, ErrorKind, Op, Wire};
use dpucoll_tests::cluster::{Cluster, Rank, each, team_of};
use dpucoll_tests::process::assert_says;
use fastrand::Rng;

/// By turns: ordinary values, one giant among dwarfs, any magnitude at all, NaNs and infinities, runs of each
/// magnitude that f32 has, and `ranks` shares of nearly its largest value.
fn awkward(len: usize, rank: u32, ranks: u32) -> Vec<f32> {
    let mut rng = Rng::with_seed(rank.into());
    let mut value = |index: usize| {
        let ordinary = 2.0 * rng.f32() - 1.0;
        let scaled = |exponent: i32| (f64::from(ordinary) * 2f64.powi(exponent)) as f32;
        match (index / 200 % 6, rng.u8(..50)) {
            (1, 0) => ordinary * 1e30,
            (2, _) => scaled(rng.i32(-149..125)),
            (3, 0) => f32::from_bits(0x7f80_0001 | rng.u32(..)),
            (3, 1) => f32::INFINITY.copysign(ordinary),
            (4, _) => scaled((index / 1200 * 3 + index % 200 / 67) as i32 * 2 % 274 - 149),
            (5, _) => f32::MAX / ranks as f32 * (0.9999 - 0.01 * rng.f32() * (index % 4) as f32),
            _ => ordinary,
        }
    };
    (0..len).map(&mut value).collect()
}

/// The bound in docs/api.md. Returns how many results were rounded at all.
fn check_bound(
    inputs: &[Vec<f32>],
    wire: Wire,
    op: Op,
    roundings: i32,
    first: usize,
    got: &[f32],
) -> usize {
    let divisor = if op == Op::Average { inputs.len() as f64 } else { 1.0 };
    let (unit, of_neighbours) =
        if wire == Wire::Fp8 { (1.0 / 16.0, 0.5f64.powi(17)) } else { (1.0 / 256.0, 0.0) };
    let growth = (1.0f64 + unit + 1e-6).powi(roundings) - 1.0;
    let is_rounded = |(got, index): &(&f32, usize)| {
        let all = inputs.iter().map(|input| f64::from(input[*index]) / divisor);
        let (exact, magnitude) = (
            all.clone().sum::<f64>(),
            all.map(|value| value.abs().max(f32::MIN_POSITIVE.into())).sum::<f64>(),
        );
        let near = |input: &Vec<f32>| {
            let around =
                input[index.saturating_sub(31)..].iter().take(63).filter(|value| value.is_finite());
            around.fold(0.0, |most, value| f64::from(value.abs()).max(most)) / divisor
        };
        let error = (f64::from(**got) - exact).abs();
        let is_right = match exact {
            _ if exact.is_nan() => got.to_bits() == 0x7fc0_0000,
            _ if exact.is_infinite() => f64::from(**got) == exact,
            _ => {
                let own = growth * magnitude;
                error <= own
                    || error
                        <= own
                            + growth / unit * of_neighbours * inputs.iter().map(near).sum::<f64>()
            }
        };
        assert!(is_right, "{got:e} for {exact:e} at {index}, as {wire}");
        error > 1e-5 * magnitude
    };
    got.iter().zip(first..).filter(is_rounded).count()
}

fn check_reductions(ranks: &[Rank], roundings: i32) {
    let size = ranks.len();
    for (wire, op, share) in [
        (Wire::Bf16, Op::Sum, 1031),
        (Wire::Fp8, Op::Average, 1031),
        (Wire::Fp8, Op::Sum, 20_011),
        (Wire::Bf16, Op::Average, 20_011),
    ] {
        let inputs: Vec<_> =
            (0..size).map(|rank| awkward(size * share, rank as u32, size as u32)).collect();
        let results = each(ranks, |Rank { session, team }| {
            let input = &inputs[team.rank() as usize];
            let mut all = session.alloc::<f32>(input.len()).unwrap();
            all.copy_from_slice(input);
            let (mut reduced, mut own) = (input.clone(), vec![0.0; share]);
            team.run(Collective::reduce_scatter(op).wire(wire), (&all, &mut own)).unwrap();
            team.run(Collective::reduce(op, 1).wire(wire), &mut reduced).unwrap();
            team.set_wire(wire);
            team.run(Collective::allreduce(op), &mut all).unwrap();
            check_bound(&inputs, wire, op, roundings, team.rank() as usize * share, &own);
            if team.rank() == 1 {
                check_bound(&inputs, wire, op, roundings, 0, &reduced);
            }
            all.iter().map(|value| value.to_bits()).collect::<Vec<_>>()
        });
        assert!(
            results.iter().all(|result| *result == results[0]),
            "ranks got different bits as {wire}"
        );
        assert!(
            check_bound(&inputs, wire, op, roundings, 0, bytemuck::cast_slice(&results[0]))
                > share / 2
        );
    }
}

#[test]
fn every_algorithm_keeps_the_bound_and_gives_every_rank_the_same_bits() {
    let cluster = Cluster::new(5, &[("ENGINE__CHUNK_SIZE", "32K"), ("ENGINE__SHARDS", "2")]);
    for (layout, algorithms, roundings) in [
        (&[0, 1][..], "", 2),
        (
            &[0, 1, 2, 0, 3, 4],
            "allreduce=reduce-scatter-allgather,reduce=reduce-scatter-gather,reduce-scatter=direct",
            2,
        ),
        (&[0, 1, 2, 0, 3, 4], "allreduce=recursive-doubling,reduce=tree,reduce-scatter=tree", 4),
        (
            &[0, 1, 2, 0, 3, 4],
            "allreduce=multi-level,reduce=multi-level,reduce-scatter=multi-level",
            4,
        ),
    ] {
        let sessions = layout.iter().map(|node| cluster.agents[*node].connect()).collect();
        check_reductions(&team_of(sessions, |options| options.algorithms(algorithms)), roundings);
    }
    let (cluster, _aggregator) = Cluster::aggregated(3, &[], &[]);
    check_reductions(&cluster.team(&[0, 1, 2]), 2);
}

#[test]
fn the_fabric_carries_a_half_or_a_quarter_and_by_default_all() {
    const LEN: usize = 1 << 20;
    let cluster = Cluster::new(2, &[]);
    let (ranks, sent) =
        (cluster.team(&[0, 1]), || cluster.agents[0].metric("fabric_sent_bytes_total"));
    for (wire, share) in [(None, 1.0), (Some(Wire::Bf16), 0.5), (Some(Wire::Fp8), 33.0 / 128.0)] {
        let (before, sum) =
            (sent(), wire.into_iter().fold(Collective::allreduce(Op::Sum), Collective::wire));
        each(&ranks, |rank| rank.team.run(sum.clone(), vec![1f32; LEN]).unwrap());
        assert!((0.0..0.01).contains(&((sent() - before) / (4 * LEN) as f64 - share)), "{wire:?}");
    }
}

#[test]
fn the_largest_floats_stay_finite_and_a_teams_choice_leaves_the_rest_exact() {
    let cluster = Cluster::new(2, &[]);
    each(&cluster.team(&[0, 1]), |Rank { team, .. }| {
        for wire in [Wire::Bf16, Wire::Fp8] {
            team.set_wire(wire);
            let first = |collective, value: f32, len| {
                let values = vec![value * team.rank() as f32; len];
                team.post(collective, values).unwrap().wait().unwrap()[0]
            };
            assert!((0.9 * f32::MAX..=f32::MAX).contains(&first(
                Collective::allreduce(Op::Sum),
                f32::MAX,
                2000
            )));
            let sum = Collective::allreduce(Op::Sum);
            assert_eq!(
                team.post(sum.clone(), vec![0.6 * f32::MAX; 2000]).unwrap().wait().unwrap()[0],
                f32::INFINITY
            );
            for (collective, len) in [
                (sum.clone(), 1000),
                (sum.wire(Wire::Exact), 2000),
                (Collective::allreduce(Op::Max), 2000),
                (Collective::broadcast(1), 2000),
            ] {
                assert_eq!(first(collective, 1.001, len), 1.001);
            }
        }
    });
}

#[test]
fn ranks_that_choose_differently_or_wrongly_are_told() {
    let cluster = Cluster::new(2, &[]);
    each(&cluster.team(&[0, 1]), |Rank { team, .. }| {
        let sum = |wire| Collective::allreduce(Op::Sum).wire(wire);
        assert_says(
            team.run(sum(Wire::Fp8), vec![0f64; 9]).unwrap_err().to_string(),
            &["f32", "travel as fp8"],
        );
        let error = team
            .run(sum([Wire::Exact, Wire::Bf16][team.rank() as usize]), vec![0f32; 5000])
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_says(error.to_string(), &["as bf16"]);
    });
}
