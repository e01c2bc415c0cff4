//! Allreduce, reduce and broadcast for large teams. The message is cut into shares by its size, not by the number of
//! nodes. Each is reduced up the team's `levels` to a holder of its own, and spreads down the same way.
//!
//! 2 log₈ n rounds. The lowest level is evenly loaded, so an allreduce's nodes send 2 S, and the busiest a little more.
//! With cards as the holders, a card's memory carries S three times and a little more: in, through the sum, and out.

use crate::schedule::builder::{Builder, Flow};
use crate::schedule::levels::CIRCLE;
use crate::schedule::routes::{Path, share};

/// More shares spread the upper levels' work over more nodes.
const MOST_SHARES: u64 = 256;
/// A root deals with every share's holder.
const MOST_ROOTED_SHARES: u64 = 64;

/// `describe` gets each share's turn and offset.
fn for_each_share(builder: &mut Builder<'_, '_>, describe: impl Fn(&mut Flow<'_>, u32, u64)) {
    let site = builder.site;
    let most = if site.shared().kind.has_root() { MOST_ROOTED_SHARES } else { MOST_SHARES };
    let wanted = (site.shared().count / site.chunk).clamp(CIRCLE.into(), most) as u32;
    let shares = wanted.next_multiple_of(site.topology.levels().round_of_turns());
    for turn in 0..shares {
        let block = share(site.shared().count, shares, turn);
        builder.flow(turn.into(), block.count, |flow| describe(flow, turn, block.offset));
    }
}

pub fn allreduce(builder: &mut Builder<'_, '_>) {
    for_each_share(builder, |flow, turn, offset| {
        let result = flow.collect_up_levels(turn, offset);
        if let Some(result) = flow.spread_down_levels(turn, result) {
            flow.write_everywhere(result, offset);
        }
    });
}

pub fn reduce(builder: &mut Builder<'_, '_>) {
    for_each_share(builder, |flow, turn, offset| {
        let (site, result) = (flow.site, flow.collect_up_levels(turn, offset));
        let ends = [flow.top_holder(turn), site.root_node()];
        if let Some(result) = flow.hand_over(result, ends, flow.count) {
            flow.write(result, [(site.shared().root, offset)]);
        }
    });
}

pub fn broadcast(builder: &mut Builder<'_, '_>) {
    for_each_share(builder, |flow, turn, offset| {
        let (site, root) = (flow.site, flow.site.shared().root);
        let ends = [site.root_node(), flow.top_holder(turn)];
        let held = flow.carry(Path::Direct, ends, |flow| flow.read(root, offset));
        if let Some(message) = flow.spread_down_levels(turn, held) {
            super::broadcast::deliver(flow, message, offset);
        }
    });
}
