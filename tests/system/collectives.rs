//! Every collective against the reference.

use dpucoll::Collective;
use dpucoll_tests::case::{Case, Kind, collectives};
use dpucoll_tests::cluster::{Cluster, each, team_of, uses_verbs};
use fastrand::Rng;

const FOR_LATENCY: &str = "allreduce=recursive-doubling,allgather=bruck,allgatherv=bruck,alltoall=bruck,\
    broadcast=tree,gather=tree,scatter=tree,reduce=tree,reduce-scatter=tree,reduce-scatterv=tree,\
    scan=doubling,exscan=doubling";
const FOR_BANDWIDTH: &str = "allreduce=reduce-scatter-allgather,allgather=ring,allgatherv=ring,alltoall=pairwise,\
    broadcast=ring,gather=direct,scatter=direct,reduce=reduce-scatter-gather,reduce-scatter=direct,reduce-scatterv=direct,\
    scan=chain,exscan=chain";

fn on_random_layouts(seed: u64, link: &[(&str, &str)]) {
    let (nodes, layouts) = if uses_verbs() { (3, 3) } else { (5, 60) };
    let cluster = Cluster::new(nodes, &[&[("ENGINE__CHUNK_SIZE", "16K")], link].concat());
    let mut rng = Rng::with_seed(seed);
    for round in 0..layouts {
        let (size, spread) =
            if uses_verbs() { (4, nodes) } else { (1 + round % 8, rng.usize(1..=nodes)) };
        let mut layout: Vec<_> =
            (0..size).map(|rank| if rank < spread { rank } else { rng.usize(..spread) }).collect();
        rng.shuffle(&mut layout);
        let sessions = layout.iter().map(|node| cluster.agents[*node].connect()).collect();
        let ranks = team_of(sessions, |options| {
            options.algorithms(["", FOR_LATENCY, FOR_BANDWIDTH][round % 3])
        });
        for kind in collectives() {
            for count in [0, rng.usize(1..9), rng.usize(9..600), rng.usize(9000..20_000)] {
                Case::random(kind, size, count, &mut rng).run(&ranks);
            }
        }
    }
}

#[test]
fn every_collective_matches_the_reference() {
    on_random_layouts(1, &[]);
}

#[test]
fn every_collective_matches_on_a_late_link_with_the_smallest_pool() {
    on_random_layouts(
        2,
        &[
            ("HOST__EMULATE_DPU_SEED", "5"),
            ("ENGINE__POOL_SIZE", "4K"),
            ("HOST__RING_ENTRIES", "1"),
        ],
    );
}

#[test]
fn any_rank_can_be_the_root() {
    let cluster = Cluster::new(3, &[]);
    let ranks = cluster.team(&[1, 0, 2, 1, 1]);
    for kind in collectives().filter(|kind| kind.has_root()) {
        for (root, count, in_place) in
            (0..5).flat_map(|root| [(root, 3, true), (root, 30_011, root % 2 == 0)])
        {
            Case { root, in_place, ..Case::new(kind, 5, count) }.run(&ranks);
        }
    }
}

#[test]
fn reduce_scatter_in_place_moves_many_chunks_to_the_front() {
    let cluster = Cluster::new(2, &[("ENGINE__CHUNK_SIZE", "4K"), ("HOST__EMULATE_DPU_SEED", "9")]);
    let ranks = cluster.team(&[0, 1, 1, 0]);
    for (kind, seed) in
        (0..6).flat_map(|seed| [(Kind::ReduceScatter, seed), (Kind::ReduceScatterv, seed)])
    {
        Case { in_place: true, seed, ..Case::new(kind, 4, 50_021) }.run(&ranks);
    }
}

#[test]
fn sends_match_receives_by_tag_and_then_in_order() {
    let cluster = Cluster::new(2, &[]);
    each(&cluster.team(&[0, 0, 1]), |rank| {
        let (team, own) = (&rank.team, rank.team.rank());
        let message = |from: u32, tag: u64, serial: u64| {
            vec![u64::from(from) * 100 + tag * 10 + serial; [3, 70_001][tag as usize]]
        };
        for distance in 0..3 {
            let (to, from) = ((own + distance) % 3, (own + 3 - distance) % 3);
            let sends = [(0, 0), (1, 0), (0, 1)].map(|(tag, serial)| {
                team.post(Collective::send(to, tag), message(own, tag, serial)).unwrap()
            });
            for (tag, serial) in [(1, 0), (0, 0), (0, 1)] {
                let mut received = message(9, tag, 9);
                team.run(Collective::receive(from, tag), &mut received).unwrap();
                assert!(received == message(from, tag, serial));
            }
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        }
    });
}

#[test]
fn a_barrier_waits_for_the_last_rank() {
    let cluster = Cluster::new(3, &[]);
    let ranks = cluster.team(&[0, 1, 1, 2]);
    for last in 0..4 {
        let others = ranks.iter().filter(|rank| rank.team.rank() != last);
        let early: Vec<_> =
            others.map(|rank| rank.team.post(Collective::barrier(), ()).unwrap()).collect();
        assert!(
            !early.iter().any(|request| request.wait_for(std::time::Duration::from_millis(20)))
        );
        ranks[last as usize].team.run(Collective::barrier(), ()).unwrap();
        early.into_iter().for_each(|request| request.wait().unwrap());
    }
}
