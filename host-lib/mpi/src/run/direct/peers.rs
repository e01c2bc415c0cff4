//! This rank's mappings of the node's ranks' buffers, its own among them.

use super::mailbox::Place;
use crate::job::node::Slot;
use dpucoll_common::lock;
use dpucoll_common::memory::Window;
use std::collections::VecDeque;
use std::sync::Mutex;

/// Mapped pages count as resident in both processes, so few are kept of each rank's.
const KEPT_BYTES: u64 = 16 << 20;
const MAX_KEPT: usize = 32;

/// By place on the node, with the latest used first.
static MAPPED: Mutex<Vec<VecDeque<(Place, Window)>>> = Mutex::new(Vec::new());

/// A rank's buffer, and whether it has only now been mapped.
pub fn map(slot: &Slot, rank: usize, wanted: Place) -> Option<(Window, bool)> {
    let (node, owner, ranks) = (slot.node, slot.places[rank], slot.places.len());
    if wanted.id == 0 {
        return Some((
            node.bounce(owner, wanted.file.min(1) as usize).get(0, wanted.len as usize)?,
            false,
        ));
    }
    let mut all = lock(&MAPPED);
    if all.len() <= owner {
        all.resize_with(owner + 1, VecDeque::new);
    }
    let kept = &mut all[owner];
    let holds = |(known, _): &(Place, Window)| {
        known.id == wanted.id
            && known.offset <= wanted.offset
            && wanted.offset.saturating_add(wanted.len) <= known.offset + known.len
    };
    let found = kept.iter().position(holds).and_then(|index| kept.remove(index));
    let is_new = found.is_none();
    let entry = found.or_else(|| Some((wanted, node.map(owner, wanted.file)?)))?;
    let buffer = entry.1.get(wanted.offset as usize, wanted.len as usize)?;
    kept.push_front(entry);
    // With more ranks, each touches less of a buffer.
    let total = |kept: &VecDeque<(Place, _)>| kept.iter().map(|(place, _)| place.len).sum::<u64>();
    while is_new && kept.len() > ranks.min(8) && (kept.len() > MAX_KEPT || total(kept) > KEPT_BYTES)
    {
        kept.pop_back();
    }
    Some((buffer, is_new))
}
