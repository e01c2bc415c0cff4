//! Reduce-scatter and allgather for large teams. Consecutive ranks' blocks are batched into flows of about a
//! chunk, from at most 64 nodes. A batch is reduced up the team's `levels` and its holder hands out the blocks; or
//! its holder collects the blocks and they spread down.
//!
//! log₈ n + 1 rounds, in which a node sends about S, in as many messages as S has chunks or n / 64 if that is more.

use crate::schedule::builder::{Builder, Flow, Piece};
use crate::schedule::topology::NodeId;
use dpucoll_common::types::Rank;
use std::collections::BTreeMap;

const MOST_NODES: usize = 64;

/// A rank's block, and where it starts in its batch.
#[derive(Clone, Copy)]
struct Member {
    rank: Rank,
    start: u64,
    count: u64,
}

/// `describe` gets each batch's turn and members. A block of more than a chunk is a flow of its own.
fn for_each_batch(
    builder: &mut Builder<'_, '_>,
    count_of: impl Fn(Rank) -> u64,
    describe: impl Fn(&mut Flow<'_>, u32, &[Member]),
) {
    let (site, topology) = (builder.site, builder.site.topology);
    let mut ranks = topology.ranks().filter(|rank| count_of(*rank) > 0).peekable();
    for turn in 0.. {
        let (mut members, mut total, mut nodes) = (Vec::<Member>::new(), 0, 0);
        while let Some(&rank) = ranks.peek() {
            let last_node = members.last().map(|last| topology.node_of(last.rank));
            nodes += usize::from(last_node != Some(topology.node_of(rank)));
            if last_node.is_some() && (total + count_of(rank) > site.chunk || nodes > MOST_NODES) {
                break;
            }
            members.push(Member { rank, start: total, count: count_of(rank) });
            total += count_of(rank);
            ranks.next();
        }
        let describe = |flow: &mut Flow<'_>| describe(flow, turn, &members);
        match members.len() {
            0 => return,
            1 => builder.flow(turn.into(), total, describe),
            _ => builder.batch(turn.into(), total, describe),
        }
    }
}

/// The members on each node that this one deals with: all of them, if it is the holder.
fn by_node(flow: &Flow<'_>, holder: NodeId, members: &[Member]) -> BTreeMap<NodeId, Vec<Member>> {
    let (site, mut nodes) = (flow.site, BTreeMap::<_, Vec<_>>::new());
    for member in members {
        let node = site.topology.node_of(member.rank);
        if site.node == holder || site.node == node {
            nodes.entry(node).or_default().push(*member);
        }
    }
    nodes
}

fn total(members: &[Member]) -> u64 {
    members.iter().map(|member| member.count).sum()
}

pub fn reduce_scatter(builder: &mut Builder<'_, '_>) {
    let (site, call) = (builder.site, builder.site.shared());
    let count_of = |rank| call.input_block(rank).count;
    for_each_batch(builder, count_of, |flow, turn, members| {
        let holder = flow.top_holder(turn);
        let result = flow.collect_up_levels(turn, call.input_block(members[0].rank).offset);
        let mut own = Vec::new();
        for (node, there) in by_node(flow, holder, members) {
            let pieces = |value| there.iter().map(move |m| Piece::of(value, m.start, m.count));
            let theirs = result.map(|result| flow.join(pieces(result)));
            let Some(ours) = flow.hand_over(theirs, [holder, node], total(&there)) else {
                continue;
            };
            let mut start = 0;
            for Member { rank, count, .. } in there {
                own.push((rank, flow.join([Piece::of(ours, start, count)])));
                start += count;
            }
        }
        for (rank, block) in own {
            // In place, the result moves to the front, onto the blocks of lower ranks.
            let is_in_place = site.call(rank).is_some_and(|call| call.in_place);
            flow.overwrites_input |= is_in_place && call.input_block(rank).offset > 0;
            flow.write(block, [(rank, 0)]);
        }
    });
}

pub fn allgather(builder: &mut Builder<'_, '_>) {
    let site = builder.site;
    let count_of = |rank| site.shared().output_block(rank).count;
    for_each_batch(builder, count_of, |flow, turn, members| {
        let holder = flow.top_holder(turn);
        let mut pieces = BTreeMap::new();
        for (node, there) in by_node(flow, holder, members) {
            let read = |flow: &mut Flow<'_>, Member { rank, count, .. }: Member| {
                let resident = site.call(rank).filter(|call| call.in_place);
                let offset = resident.map_or(0, |call| call.output_block(rank).offset);
                Piece::of(flow.read_run(rank, offset, count), 0, count)
            };
            let ours = (node == site.node).then(|| {
                let blocks: Vec<_> = there.iter().map(|member| read(flow, *member)).collect();
                flow.join(blocks)
            });
            let Some(theirs) = flow.hand_over(ours, [node, holder], total(&there)) else {
                continue;
            };
            let mut start = 0;
            for member in there {
                pieces.insert(member.rank, Piece::of(theirs, start, member.count));
                start += member.count;
            }
        }
        let held = (site.node == holder).then(|| flow.join(pieces.into_values()));
        let Some(batch) = flow.spread_down_levels(turn, held) else { return };
        let mut places = Vec::new();
        for (&rank, call) in site.local_ranks().iter().zip(site.calls) {
            let lacked = members.iter().filter(|member| member.rank != rank || !call.in_place);
            places.extend(lacked.map(|Member { rank: source, start, count }| {
                (Piece::of(batch, *start, *count), rank, call.output_block(*source).offset)
            }));
        }
        flow.write_pieces(places);
    });
}
