//! Whose flags a rank reads. Up to 8 ranks read each other's. More form groups of up to 8, by cache and then by
//! socket, and groups of those groups. The last to arrive in a group raises its flag, and all read the root's.

use super::layout::TO_GROUP;
use dpucoll_common::processor::Locality;
use smallvec::SmallVec;

pub const GROUP_SIZE: usize = 8;

/// Flags are named by their offsets from those of one round.
pub type Flags = SmallVec<[usize; GROUP_SIZE]>;

pub struct Group {
    /// Without the one that this rank has just raised.
    pub others: Flags,
    pub flag: usize,
}

/// As one rank sees it.
pub struct Tree {
    /// From its own group to the root.
    pub groups: Vec<Group>,
    /// When these are up, and its own, all are.
    pub watched: Flags,
}

impl Tree {
    /// `members` has each rank's area and where it runs.
    pub fn new(members: &[(usize, Locality)], rank: usize) -> Self {
        let others = |group: &[(usize, Locality)], own: usize| -> Flags {
            group.iter().map(|(flag, _)| *flag).filter(|flag| *flag != own).collect()
        };
        let (mut own, mut level) = (members[rank].0, members.to_vec());
        if level.len() <= GROUP_SIZE {
            return Self { groups: Vec::new(), watched: others(&level, own) };
        }
        level.sort_by_key(|(area, locality)| (*locality, *area));
        // Each group has two or more members, so there are fewer groups than ranks to keep their flags.
        let (mut free, mut groups) = (members.iter().map(|(area, _)| area + TO_GROUP), Vec::new());
        while level.len() > 1 {
            let mut above = Vec::new();
            for group in divide(&level) {
                let flag = if group.len() > 1 { free.next().unwrap_or(0) } else { group[0].0 };
                if group.len() > 1 && group.iter().any(|(member, _)| *member == own) {
                    groups.push(Group { others: others(group, own), flag });
                    own = flag;
                }
                above.push((flag, group[0].1));
            }
            level = above;
        }
        Self { groups, watched: [own].into_iter().collect() }
    }
}

/// Into groups that cross no nearer boundary than they must.
fn divide(level: &[(usize, Locality)]) -> impl Iterator<Item = &[(usize, Locality)]> {
    let boundaries: [fn(Locality, Locality) -> bool; 2] =
        [|a, b| a == b, |a, b| a.socket == b.socket];
    let joins_some = |are_near: &fn(Locality, Locality) -> bool| {
        level.len() > GROUP_SIZE && level.windows(2).any(|pair| are_near(pair[0].1, pair[1].1))
    };
    let are_near = boundaries.into_iter().find(joins_some).unwrap_or(|_, _| true);
    level
        .chunk_by(move |a, b| are_near(a.1, b.1))
        .flat_map(|near| near.chunks(near.len().div_ceil(near.len().div_ceil(GROUP_SIZE))))
}
