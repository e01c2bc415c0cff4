//! A communicator as the node engine sees it: its ranks on this node, and the first rank of each node, which *leads*.

use super::Job;
use crate::host::{self, Word};
use dpucoll::node::{LocalTeam, SharedName};
use dpucoll_common::auth::Key;
use dpucoll_common::lock;
use dpucoll_common::rounds::Rounds;
use foldhash::HashMap;
use slab::Slab;
use std::sync::{Arc, Mutex};

/// The least that MPI's tags may go up to.
const MOST_TAGS: usize = 32767;
/// So few can all send to each other, and each has a tag for that.
pub const FEW_RANKS: usize = 8;

/// A communicator's.
#[derive(Clone)]
pub struct Name {
    /// It is random, and the same on all its ranks.
    pub key: Key,
    /// As the program knows it.
    pub shown: SharedName,
}

/// A communicator's ranks.
pub struct Members {
    /// In the world.
    pub ranks: Vec<u32>,
    /// By rank, its node. Nodes are in the order of their leaders.
    pub nodes: Vec<u32>,
    pub leaders: Vec<u32>,
    /// Those on this node.
    pub local: Vec<u32>,
    /// On the node that has the most.
    pub ranks_per_node: u32,
}

impl Members {
    /// `None` if some were not started with this rank, and so may not run this layer.
    pub fn new(job: &Job, ranks: Vec<u32>, own: u32) -> Option<Self> {
        let (mut known, mut nodes, mut leaders, mut sizes) =
            (HashMap::default(), Vec::new(), Vec::new(), Vec::new());
        for (world_rank, rank) in ranks.iter().zip(0..) {
            let node = *known.entry(*job.nodes.get(*world_rank as usize)?).or_insert_with(|| {
                leaders.push(rank);
                sizes.push(0);
                leaders.len() - 1
            });
            sizes[node] += 1;
            nodes.push(node as u32);
        }
        let local = (0..ranks.len() as u32)
            .filter(|rank| nodes[*rank as usize] == nodes[own as usize])
            .collect();
        Some(Self { ranks, nodes, leaders, local, ranks_per_node: sizes.into_iter().max()? })
    }

    /// Of a rank that has a tag: any of a few ranks, and otherwise a leader.
    pub fn tag_place(&self, rank: u32) -> usize {
        (if self.ranks.len() <= FEW_RANKS { rank } else { self.nodes[rank as usize] }) as usize
    }
}

/// What messages to this rank carry for one communicator, so that threads do not take each other's.
pub struct Tag(usize);

static TAGS: Mutex<Slab<()>> = Mutex::new(Slab::new());

impl Tag {
    pub fn new() -> Self {
        Self(lock(&TAGS).insert(()))
    }

    /// `None` if MPI may not have so many.
    pub fn number(&self) -> Option<u16> {
        (self.0 <= MOST_TAGS).then_some(self.0 as u16)
    }
}

impl Drop for Tag {
    fn drop(&mut self) {
        lock(&TAGS).try_remove(self.0);
    }
}

/// Every rank of a communicator has one, or none has.
pub struct Tiers {
    /// `None` if this rank is alone on its node.
    pub local: Option<Arc<LocalTeam>>,
    /// In the places that [`Members::tag_place`] gives.
    pub tags: Vec<u16>,
    /// Between the leaders, for the smallest messages.
    pub rounds: Rounds,
    _tag: Option<Tag>,
}

impl Tiers {
    /// `None` if this rank is not alone on its node, and cannot join the others there.
    fn join(job: &Job, members: &Members, name: &Name) -> Option<Option<Arc<LocalTeam>>> {
        if members.local.len() == 1 {
            return Some(None);
        }
        let place = |rank: &u32| {
            job.neighbours.binary_search(&members.ranks[*rank as usize]).ok().map(|at| at as u32)
        };
        let places = members.local.iter().map(place).collect::<Option<_>>()?;
        let witness = job.agent.as_ref().ok()?.root().ok()?.witness(name.shown.clone());
        LocalTeam::join(job.segment.clone()?, witness, name.key, places, 0)
            .map(|local| Some(Arc::new(local)))
    }

    /// Whether this rank could join the others on its node, if the segment has room.
    pub fn is_possible(job: &Job, members: &Members) -> bool {
        job.uses_engine
            && members.ranks.len() > 1
            && (job.segment.is_some() || members.local.len() == 1)
    }

    /// Each node's leader goes first, so that the others find the team in the segment.
    pub fn enter(job: &Job, members: &Members, name: &Name) -> Option<Self> {
        let rounds = Rounds::new(members.leaders.len() as u32, job.network.latency);
        Self::join(job, members, name).map(|local| Self {
            local,
            tags: Vec::new(),
            rounds,
            _tag: None,
        })
    }

    /// Every rank of a communicator on several nodes calls this.
    pub fn agree(
        job: &Job,
        members: &Members,
        handle: Word,
        rank: u32,
        name: &Name,
    ) -> Option<Self> {
        let leads = members.local[0] == rank;
        let own = leads.then(|| Self::enter(job, members, name)).flatten();
        let tag = (leads || members.ranks.len() <= FEW_RANKS).then(Tag::new);
        // The last is set if any rank has failed.
        let places = members.leaders.len().max(FEW_RANKS);
        let (mut tags, number) =
            (vec![0u16; places + 1], tag.as_ref().map_or(Some(0), Tag::number));
        tags[members.tag_place(rank)] = number.unwrap_or(0);
        tags[places] = (number.is_none() || (leads && own.is_none())).into();
        host::join_bits(handle, bytemuck::cast_slice_mut(&mut tags));
        if tags.pop() != Some(0) {
            return None;
        }
        Some(Self { tags, _tag: tag, ..own.or_else(|| Self::enter(job, members, name))? })
    }
}
