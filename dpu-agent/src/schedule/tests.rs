use super::algorithms::Algorithm;
use super::checker::check;
use super::*;
use dpucoll_common::call::{Block, Call};
use dpucoll_common::rounds::Latency;
use dpucoll_common::types::{DataType, Kind, Op, Rank};
use fastrand::Rng;
use std::sync::Arc;
use strum::VariantArray;

/// Blocks in shuffled order, with gaps.
fn scattered(rng: &mut Rng, counts: &[u64]) -> Arc<[Block]> {
    let mut order: Vec<usize> = (0..counts.len()).collect();
    rng.shuffle(&mut order);
    let (mut blocks, mut end) = (vec![Block::default(); counts.len()], 0);
    for index in order {
        blocks[index] = Block { offset: end + rng.u64(0..3), count: counts[index] };
        end = blocks[index].offset + counts[index];
    }
    blocks.into()
}

fn random_calls(rng: &mut Rng, kind: Kind, size: u32) -> Vec<Call> {
    let count = if rng.bool() { rng.u64(0..100) } else { rng.u64(0..100_000) };
    let (root, all_in_place) = (Rank(rng.u32(0..size)), rng.bool());
    // The second of each needs a partial that differs from an element.
    let (dtype, op) = match (rng.bool(), kind.scans() || rng.bool()) {
        (true, _) => (DataType::F32, Op::Sum),
        (false, true) => (DataType::F16, Op::Sum),
        (false, false) => (DataType::F32, Op::Average),
    };
    let counts: Vec<u64> = (0..size).map(|_| rng.u64(0..3) * rng.u64(0..50)).collect();
    let between = |from: usize, to: usize| {
        counts[(from + to * if all_in_place { 1 } else { 3 }) % counts.len()]
    };
    let call = |rank: usize| {
        let mut call = Call { root, op, ..Call::new(kind, dtype, count) };
        call.in_place = match kind {
            Kind::Alltoall | Kind::Alltoallv => all_in_place,
            _ => rng.bool(),
        };
        let (lists_input, lists_output) = call.lists(Rank(rank as u32));
        if kind == Kind::Alltoallv {
            let peers = 0..counts.len();
            call.input_blocks = Some(scattered(
                rng,
                &peers.clone().map(|to| between(rank, to)).collect::<Vec<_>>(),
            ));
            call.output_blocks = match all_in_place {
                true => call.input_blocks.clone(),
                false => {
                    Some(scattered(rng, &peers.map(|from| between(from, rank)).collect::<Vec<_>>()))
                }
            };
        } else if kind.to_string().ends_with('v') {
            call.count = counts[rank];
            call.output_blocks = lists_output.then(|| scattered(rng, &counts));
            call.input_blocks = lists_input.then(|| match kind {
                Kind::ReduceScatterv => Block::packed(counts.iter().copied()).into(),
                _ => scattered(rng, &counts),
            });
        }
        call.check(Rank(rank as u32), size).unwrap();
        call
    };
    (0..size as usize).map(call).collect()
}

fn programs(
    topology: &Topology,
    calls: &[Call],
    overrides: &str,
    mapped: impl Fn(usize, Side) -> bool,
) -> Vec<Program> {
    let latency = Latency([0, 6, 64][calls[0].root.index() % 3]);
    let tuning =
        Tuning { chunk_bytes: 4096, overrides: overrides.parse().unwrap(), shards: 0, latency };
    let program = |node| {
        let mut local: Vec<_> =
            topology.ranks_on(node).iter().map(|rank| calls[rank.index()].clone()).collect();
        local.resize(local.len().max(1), calls[0].clone());
        Program::new(tuning.choose(topology, &local[0]), topology, node, &local, &mapped)
    };
    (0..topology.node_count() + topology.helper_count()).map(NodeId).map(program).collect()
}

#[test]
fn every_algorithm_passes_the_checker_for_1_to_64_ranks() {
    let mut rng = Rng::with_seed(3);
    for size in 1..=64 {
        let nodes = rng.u32(1..=size);
        let interleaved = Topology::group((0..size).map(|_| rng.u32(0..nodes))).0;
        let racks = rng.u32(1..=12);
        let racks: Vec<_> = interleaved.nodes().map(|_| rng.u32(..racks)).collect();
        let interleaved = interleaved.in_racks(racks);
        for topology in [Topology::blocks(size, 1), Topology::blocks(size, size), interleaved] {
            for &kind in Kind::VARIANTS.iter().filter(|kind| !kind.is_point_to_point()) {
                let pair = algorithms::of(kind);
                let others = algorithms::at_scale(kind);
                for Algorithm { name, .. } in
                    [pair.latency, pair.bandwidth].into_iter().chain(others)
                {
                    let calls = random_calls(&mut rng, kind, size);
                    let bits = *rng.choice(&[0, u64::MAX, 0x9e37_79b9_7f4a_7c15]).unwrap();
                    let mapped =
                        |local: usize, side| bits >> ((2 * local + side as usize) % 64) & 1 == 1;
                    let programs = programs(&topology, &calls, &format!("{kind}={name}"), mapped);
                    let chunks: Vec<_> = programs
                        .iter()
                        .map(|p| (p.choice.name, p.choice.chunk, p.choice.eager))
                        .collect();
                    assert!(
                        chunks.iter().all(|choice| *choice == chunks[0]),
                        "{kind}: nodes choose differently"
                    );
                    check(&topology, &calls, &programs)
                        .unwrap_or_else(|fault| panic!("{kind} {name} on {topology:?}: {fault}"));
                }
            }
        }
    }
}

#[test]
fn large_teams_pass_the_checker_with_three_levels_and_with_racks() {
    let mut rng = Rng::with_seed(4);
    let racked = Topology::blocks(200, 150).in_racks((0..150).map(|node| node * node % 23));
    for topology in [Topology::blocks(65, 65), Topology::blocks(140, 73), racked] {
        for &kind in Kind::VARIANTS {
            let Some(Algorithm { name, .. }) = algorithms::at_scale(kind) else { continue };
            for _ in 0..2 {
                let (calls, mapped) = (random_calls(&mut rng, kind, topology.size()), rng.bool());
                let programs =
                    programs(&topology, &calls, &format!("{kind}={name}"), |_, _| mapped);
                check(&topology, &calls, &programs)
                    .unwrap_or_else(|fault| panic!("{kind}: {fault}"));
            }
        }
    }
}

#[test]
fn trees_of_aggregators_and_cards_pass_the_checker() {
    let mut rng = Rng::with_seed(5);
    for size in (2..40).chain([150]) {
        let nodes = || Topology::group((0..size).map(|rank| rank * 7 % (size * 2 / 3 + 1))).0;
        let count = nodes().node_count();
        let tree = std::iter::repeat_with(|| {
            let end = count + rng.u32(1..=count.min(5));
            Tree::new(count, (0..end - 1).map(|own| rng.u32(count.max(own + 1)..end)).collect())
        });
        let tree = Helpers::Aggregators(tree.flatten().next().unwrap());
        let racked = nodes().in_racks((0..count).map(|node| node % 3));
        for topology in [nodes().with_helpers(tree), racked.with_helpers(Helpers::Cards)] {
            for kind in [Kind::Allreduce, Kind::Reduce, Kind::Broadcast, Kind::Allgather] {
                let (calls, mapped) = (random_calls(&mut rng, kind, size), rng.bool());
                check(&topology, &calls, &programs(&topology, &calls, "", |_, _| mapped))
                    .unwrap_or_else(|fault| panic!("{kind} on {topology:?}: {fault}"));
            }
        }
    }
}

/// A node's default program, and the bytes of each message that it sends, with the receiver.
fn sends(topology: &Topology, node: NodeId, call: &Call) -> (Program, Vec<(NodeId, u64)>) {
    let tuning = Tuning {
        chunk_bytes: 256 << 10,
        overrides: Overrides::default(),
        shards: 0,
        latency: Latency(64),
    };
    let (choice, calls) = (tuning.choose(topology, call), vec![call.clone(); topology.widest()]);
    let (program, mut sends) = (Program::new(choice, topology, node, &calls, |_, _| true), vec![]);
    for routine in &program.routines {
        for start in (0..routine.count).step_by(choice.chunk as usize) {
            for Instruction { action, count, .. } in &routine.instructions {
                let Action::Send { to, form, .. } = action else { continue };
                let count = count.unwrap_or(choice.chunk.min(routine.count - start));
                sends.push((*to, count * choice.reducer.width(*form) as u64));
            }
        }
    }
    (program, sends)
}

#[test]
fn at_4096_nodes_a_node_has_few_peers_and_sends_few_and_large_messages() {
    let (topology, whole) = (Topology::blocks(4096, 4096), 16 << 20);
    for (kind, dtype, count, most_bytes) in [
        (Kind::Allreduce, DataType::F32, whole / 4, 2.3),
        (Kind::Allreduce, DataType::Bf16, whole / 2, 2.5),
        (Kind::Broadcast, DataType::F32, whole / 4, 2.3),
        (Kind::Reduce, DataType::F32, whole / 4, 1.1),
        (Kind::ReduceScatter, DataType::F32, whole / 4 / 4096, 1.1),
        (Kind::Allgather, DataType::F32, whole / 4 / 4096, 1.1),
        (Kind::Alltoall, DataType::F32, whole / 4 / 4096, 2.0),
    ] {
        for node in [0, 1, 63, 64, 2077, 4095].map(NodeId) {
            let (program, sends) = sends(&topology, node, &Call::new(kind, dtype, count));
            let peers = program.peers().collect::<std::collections::HashSet<_>>().len();
            let bytes: u64 = sends.iter().map(|send| send.1).sum();
            let most_peers = if kind == Kind::Alltoall { 4 * 64 } else { 128 };
            assert!(peers <= most_peers, "{kind}: {peers} peers");
            assert!(bytes as f64 <= most_bytes * whole as f64, "{kind}: {bytes} bytes");
            assert!(bytes / sends.len() as u64 >= 32 << 10, "{kind}: {} sends", sends.len());
        }
    }
}

#[test]
fn an_allreduce_leaves_each_rack_about_twice() {
    let rack_of = |node: NodeId| node.0 % 6;
    let (topology, call) =
        (Topology::blocks(96, 96), Call::new(Kind::Allreduce, DataType::U8, 1 << 24));
    let topology = topology.in_racks((0..96).map(NodeId).map(rack_of));
    let mut leaving = [0; 6];
    for node in topology.nodes() {
        let sends = sends(&topology, node, &call).1.into_iter();
        leaving[rack_of(node) as usize] +=
            sends.filter(|send| rack_of(send.0) != rack_of(node)).map(|send| send.1).sum::<u64>();
    }
    assert!(leaving.iter().all(|bytes| *bytes <= 2 << 24), "{leaving:?}");
}

#[test]
fn send_and_receive_pass_the_checker() {
    let calls = [Kind::Send, Kind::Receive].map(|kind| Call::new(kind, DataType::U8, 77));
    for topology in [Topology::blocks(2, 1), Topology::blocks(2, 2)] {
        for mapped in [false, true] {
            check(&topology, &calls, &programs(&topology, &calls, "", |_, _| mapped)).unwrap();
        }
    }
}

/// The checker's agreement on a sound schedule whose first routine on node 1 has been damaged.
fn verdict_after(kind: Kind, damage: impl Fn(&mut Vec<Instruction>)) -> String {
    let topology = Topology::blocks(3, 3);
    let calls = vec![Call { in_place: true, ..Call::new(kind, DataType::F32, 100_000) }; 3];
    let mut programs = programs(&topology, &calls, "", |_, _| true);
    check(&topology, &calls, &programs).unwrap();
    programs[1].routines.iter_mut().for_each(|routine| damage(&mut routine.instructions));
    check(&topology, &calls, &programs).unwrap_err()
}

fn with_operands(change: fn(&mut Vec<Place>)) -> impl Fn(&mut Vec<Instruction>) {
    move |instructions| {
        for instruction in instructions {
            if let Action::Reduce { inputs, .. } = &mut instruction.action {
                change(inputs);
            }
        }
    }
}

#[test]
fn the_checker_rejects_a_lost_doubled_or_reordered_contribution() {
    let changes: [fn(&mut Vec<Place>); 3] =
        [|inputs| inputs.truncate(2), |inputs| inputs.push(inputs[0]), |inputs| inputs.reverse()];
    for change in changes {
        assert!(verdict_after(Kind::Allreduce, with_operands(change)).starts_with("wrong result"));
    }
}

#[test]
fn the_checker_rejects_a_deadlock() {
    let send_only_after_the_reply = |instructions: &mut Vec<Instruction>| {
        if let Action::Send { .. } = instructions[0].action {
            instructions[0].after.push(1);
        }
    };
    assert!(verdict_after(Kind::Allreduce, send_only_after_the_reply).starts_with("deadlock"));
}

#[test]
fn the_checker_rejects_a_write_before_the_last_read() {
    let unfence = |instructions: &mut Vec<Instruction>| {
        instructions.iter_mut().for_each(|i| i.fenced = false)
    };
    assert!(verdict_after(Kind::ReduceScatter, unfence).starts_with("hazard"));
    let overtake_the_send = |instructions: &mut Vec<Instruction>| {
        instructions.iter_mut().for_each(|i| i.after.truncate(1))
    };
    assert!(verdict_after(Kind::Alltoall, overtake_the_send).starts_with("hazard"));
}

#[test]
fn a_wrong_override_names_the_choices() {
    let error = "allreduce=ring".parse::<Overrides>().unwrap_err().to_string();
    assert_eq!(
        error,
        "allreduce has no algorithm \"ring\"; use recursive-doubling or reduce-scatter-allgather or multi-level"
    );
}

#[test]
fn every_stripe_gets_its_part_of_a_cards_work() {
    let tuning = Tuning {
        chunk_bytes: 256 << 10,
        overrides: Overrides::default(),
        shards: 4,
        latency: Latency(0),
    };
    let calls = [Call::new(Kind::Allreduce, DataType::F32, 4 << 20)];
    for nodes in [4, 16, 40, 512] {
        let topology = Topology::blocks(nodes, nodes).with_helpers(Helpers::Cards);
        let (choice, card) = (tuning.choose(&topology, &calls[0]), topology.card_of(NodeId(1)));
        let program = Program::new(choice, &topology, card, &calls, |_, _| true);
        let chunks = [0, 1, 2, 3].map(|index| {
            let first = |routine: &Routine| choice.striping.first_chunk(routine.id, index);
            let of = |own| {
                (first(own)..).step_by(4).take_while(|at| program.has_chunk(own, *at)).count()
            };
            program.routines.iter().map(of).sum::<usize>()
        });
        assert!(chunks.iter().all(|count| count.abs_diff(chunks[0]) <= 1), "{nodes}: {chunks:?}");
    }
}
