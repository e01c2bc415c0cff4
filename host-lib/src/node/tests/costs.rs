//! What a call touches in the segment, counted from the real code. `docs/architecture.md` must give the same figures.

use super::calls::collective;
use super::simulator::World;
use crate::node::layout::PIECE_BYTES;
use crate::node::plan::Limits;
use dpucoll_common::processor::Locality;
use dpucoll_common::types::Kind;
use fastrand::Rng;

/// The cache lines of the middle rank and of the busiest, and the bytes of data of the middle one.
fn count(kind: Kind, size: usize, bytes: usize) -> String {
    let rng = &mut Rng::with_seed(1);
    let limits = Limits { piece_bytes: PIECE_BYTES, pull_from: usize::MAX, is_one_round: false };
    let locality = |rank: usize| Locality { socket: rank as u32 / 128, cache: rank as u32 / 8 };
    let world = World::new(&[collective(rng, kind, size, bytes / 4, false)], limits, locality);
    world.run(rng);
    world.check_results(1);
    let mut lines: Vec<_> = world.ranks.iter().map(|rank| rank.lines.borrow().len()).collect();
    let mut moved: Vec<_> = world.ranks.iter().map(|rank| rank.bytes.get()).collect();
    lines.sort_unstable();
    moved.sort_unstable();
    format!("{} ({}); {} B", lines[size / 2], lines[size - 1], moved[size / 2])
}

#[test]
fn the_manual_says_what_a_call_touches() {
    let calls = [
        ("Barrier", Kind::Barrier, 0),
        ("Allreduce of 8 B", Kind::Allreduce, 8),
        ("Broadcast of 8 B", Kind::Broadcast, 8),
        ("Allgather of 8 B each", Kind::Allgather, 8),
        ("Allreduce of 16 KiB", Kind::Allreduce, 16 << 10),
    ];
    let row = |(name, kind, bytes)| {
        format!("| {name} | {} |\n", [8, 64, 256].map(|size| count(kind, size, bytes)).join(" | "))
    };
    let table = calls.map(row).concat();
    assert!(
        include_str!("../../../../docs/architecture.md").contains(&table),
        "it should say:\n{table}"
    );
}
