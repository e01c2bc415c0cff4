//! Agents on hosts, which combine their ranks and have their cards do the rest.

use crate::deaths::running;
use dpucoll::{Collective, Op};
use dpucoll_tests::case::{Case, Kind, collectives};
use dpucoll_tests::cluster::{Agent, Cluster, Rank, SECRET, each, helper, scaled, uses_verbs};
use dpucoll_tests::process::{assert_says, eventually};
use fastrand::Rng;
use rustix::process::Signal;

/// In the RDMA lab a card's agent serves hosts too, as on a real one. Here it can only be an aggregator.
fn with_cards(nodes: usize, shards: &str) -> (Cluster, Vec<Agent>) {
    let role = ("ROLE", if uses_verbs() { "node" } else { "aggregator" });
    let cards: Vec<_> = (0..nodes).map(|_| helper(&[role])).collect();
    let folder = tempfile::tempdir().unwrap();
    let sockets: Vec<_> =
        (0..nodes).map(|node| format!("{}/{node}", folder.path().display())).collect();
    let settings = cards.iter().zip(&sockets).map(|(card, socket)| {
        [
            SECRET,
            ("FABRIC__CARD", &card.fabric),
            ("ENGINE__SHARDS", shards),
            ("HOST__LISTEN", socket),
        ]
    });
    (Cluster { folder, ..Cluster::each_with(settings) }, cards)
}

/// How many times the message an agent's memory carries in one allreduce of library buffers.
fn traffic(ranks: &[Rank], agent: &Agent) -> f64 {
    let (bytes, before) = (scaled(48 << 20), agent.metric("memory_traffic_bytes_total"));
    each(ranks, |rank| {
        let mut buffer = rank.session.alloc::<u8>(bytes).unwrap();
        buffer.fill(1);
        rank.team.run(Collective::allreduce(Op::Sum), &mut buffer).unwrap();
        assert!(buffer.iter().all(|byte| usize::from(*byte) == ranks.len()));
    });
    let counted = || (agent.metric("memory_traffic_bytes_total") - before) / bytes as f64;
    eventually("the agent has counted the operation", || counted() > 0.0);
    counted()
}

#[test]
fn a_cards_memory_carries_little_more_than_three_times_the_message_with_one_rank_or_eight() {
    let (cluster, cards) = with_cards(3, "0");
    for each in [1, 8] {
        let ranks = cluster.team(&(0..3 * each).map(|rank| rank / each).collect::<Vec<_>>());
        let on_links = || {
            ["sent", "received"].map(|way| cards[0].metric(&format!("fabric_{way}_bytes_total")))
        };
        let (before, times) = (on_links(), traffic(&ranks, &cards[0]));
        println!("With {each} ranks a node, a card's memory carried {times:.2} times the message.");
        assert!((3.3..3.4).contains(&times), "{times}");
        for (after, before) in on_links().into_iter().zip(before) {
            assert!((0.99..1.02).contains(&((after - before) / scaled(48 << 20) as f64)));
        }
        assert_eq!(ranks[0].team.last_algorithm().unwrap(), "cards");
    }
}

#[test]
fn with_one_rank_the_hosts_agent_computes_nothing() {
    let (cluster, _cards) = with_cards(2, "0");
    // The cards read the input and deliver the output.
    assert_eq!(traffic(&cluster.team(&[0, 1]), &cluster.agents[0]), 2.0);
}

#[test]
fn every_collective_matches_the_reference_and_only_large_reductions_use_the_cards() {
    let ((cluster, cards), rng) = (with_cards(3, "2"), &mut Rng::with_seed(10));
    let ranks = cluster.team(&[0, 1, 2, 1]);
    for (kind, count) in collectives().flat_map(|kind| [7, 70_009].map(|count| (kind, count))) {
        let case = Case::random(kind, ranks.len(), count, rng);
        assert!(case.run(&ranks) == case.run(&ranks));
        let uses_cards = matches!(kind, Kind::Allreduce | Kind::Reduce) && count > 7;
        assert_eq!(ranks[0].team.last_algorithm().unwrap() == "cards", uses_cards, "{kind}");
    }
    Case::new(Kind::Allreduce, ranks.len(), 700_000).run(&ranks);
    drop(ranks);
    eventually("the cards forget the team", || {
        cards.iter().all(|card| card.metric("teams") == 0.0)
    });
}

#[test]
fn a_cards_death_is_an_error_and_later_teams_do_without_cards() {
    let (cluster, cards) = with_cards(2, "2");
    let ranks = running(&cluster, &[0, 1, 1], "700000");
    cards[1].process.signal(Signal::KILL);
    ranks.iter().for_each(|rank| assert_says(rank.line(), &["NodeLost", "card", &cards[1].fabric]));
    let ranks = cluster.team(&[0, 1]);
    Case::new(Kind::Allreduce, 2, 70_000).run(&ranks);
    assert_ne!(ranks[0].team.last_algorithm().unwrap(), "cards");
}

#[test]
fn with_a_card_alone_ranks_that_wait_combine_first_and_get_the_same_bits() {
    let emulated = [("HOST__EMULATE_DPU_SEED", "5")];
    let cluster = Cluster::new(2, if uses_verbs() { &[] } else { &emulated });
    let (agent, len) = (&cluster.agents[0], scaled(4 << 20) / 4 + 3);
    for on_first in [8, 3] {
        let ranks = cluster.team(
            &(0..on_first + 2)
                .map(|rank| usize::from(rank == 1 || rank > on_first))
                .collect::<Vec<_>>(),
        );
        let input = |rank: &Rank| {
            let mut rng = Rng::with_seed(rank.team.rank().into());
            (0..len).map(|_| rng.f32() - 0.5).collect::<Vec<_>>()
        };
        let sum = |posts: fn(u32) -> bool, is_in_place: bool| {
            let before = agent.metric("memory_traffic_bytes_total");
            let results = each(&ranks, |rank| {
                let (mut values, call) = (input(rank), Collective::allreduce(Op::Sum));
                match (posts(rank.team.rank()), is_in_place) {
                    (true, _) => return rank.team.post(call, values).unwrap().wait().unwrap(),
                    (_, true) => rank.team.run(call, &mut values).unwrap(),
                    _ => rank.team.run(call, (&input(rank), &mut values)).unwrap(),
                }
                values
            });
            eventually("the agent has counted it", || {
                agent.metric("memory_traffic_bytes_total") > before
            });
            (results, (agent.metric("memory_traffic_bytes_total") - before) / (4 * len) as f64)
        };
        let (posted, when_posted) = sum(|_| true, true);
        let exact: f64 = ranks.iter().map(|rank| f64::from(input(rank)[len - 1])).sum();
        assert!((f64::from(posted[0][len - 1]) - exact).abs() < 1e-5);
        eventually("the ranks combine", || sum(|_| false, true).1 <= 7.0);
        for is_in_place in [true, false] {
            let (results, times) = sum(|_| false, is_in_place);
            println!(
                "With {on_first} ranks, the card carried {times:.2} times the message, and {when_posted:.2} if posted."
            );
            assert!(results == posted && times <= 7.0, "{times}");
            assert!(sum(|rank| rank == 2, is_in_place).0 == posted);
            assert!(sum(|rank| rank == 1, is_in_place).0 == posted);
        }
        let failures = each(&ranks, |rank| {
            let len =
                len + usize::from(rank.team.rank() == 1 || rank.team.rank() as usize > on_first);
            rank.team.run(Collective::allreduce(Op::Sum), vec![0f32; len]).unwrap_err().kind()
        });
        assert!(failures.iter().all(|kind| *kind == dpucoll::ErrorKind::Mismatch), "{failures:?}");
    }
}
