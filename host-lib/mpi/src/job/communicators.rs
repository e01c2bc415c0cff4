//! The intracommunicators. As one is made, its ranks agree on its team's name and that each has room for
//! one more; the team itself forms when a call first needs it, without any rank waiting.

use super::tiers::{Members, Name, Tiers};
use super::{Agent, Job};
use crate::call::Reason;
use crate::call::neighbours::{self, Edge};
use crate::host::{self, ABI, Code, Word, array, errors, out};
use dpucoll::node::LocalTeam;
use dpucoll::{Error, ErrorKind, Result, Team};
use dpucoll_common::auth::Key;
use dpucoll_common::types::Kind;
use dpucoll_common::{error, lock};
use foldhash::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError, RwLock};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    pub nodes: u32,
    /// On the node that has the most.
    pub ranks_per_node: u32,
}

/// Which of a communicator's ranks form a team on the agent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    All,
    Leaders,
    /// Those on this node.
    Local,
}

/// Room for its teams among those that a session may have.
struct Reservation {
    name: Name,
    /// By [`Tier`].
    teams: [OnceLock<Result<Team>>; 3],
    count: usize,
}

static RESERVED: AtomicUsize = AtomicUsize::new(0);

impl Drop for Reservation {
    fn drop(&mut self) {
        // The agent must hear of the leaving before the next joining.
        self.teams = Default::default();
        RESERVED.fetch_sub(self.count, Relaxed);
    }
}

pub struct Communicator {
    pub handle: Word,
    pub rank: u32,
    pub members: Arc<Members>,
    /// One that `MPI_Comm_idup` made could agree on nothing, so it is a channel of its parent's team.
    channel: Option<(u64, OnceLock<Team>)>,
    reservation: Arc<Reservation>,
    /// Counts what its ranks make in the same order, to name each.
    made: AtomicU64,
    neighbours: OnceLock<Option<[Vec<Edge>; 2]>>,
    /// Set if its ranks use the node engine.
    pub tiers: Option<Tiers>,
    /// Count its blocking calls, and its non-blocking ones, that have gone there.
    pub numbers: [AtomicU64; 2],
    /// The program has freed its handle.
    pub is_freed: AtomicBool,
    failure: OnceLock<Error>,
    /// Its calls that the agent has, and those that wait for room there.
    pub posted: AtomicUsize,
    pub queued: AtomicUsize,
}

type Known = Result<Arc<Communicator>, Reason>;

static KNOWN: LazyLock<RwLock<HashMap<Word, Known>>> = LazyLock::new(RwLock::default);

pub fn find(handle: Word) -> Known {
    let known = KNOWN.read().unwrap_or_else(PoisonError::into_inner);
    known.get(&ABI.handle(handle)).cloned().unwrap_or(Err(Reason::Communicator))
}

/// Returns what the handle stood for.
pub fn replace(handle: Word, entry: Option<Known>) -> Option<Known> {
    let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
    entry.iter().flatten().for_each(|entry| entry.is_freed.store(false, Relaxed));
    let before = match entry {
        Some(entry) => known.insert(handle, entry),
        None => known.remove(&handle),
    };
    before.iter().flatten().for_each(|before| before.is_freed.store(true, Relaxed));
    before
}

pub fn forget_all() {
    std::mem::take(&mut *KNOWN.write().unwrap_or_else(PoisonError::into_inner));
}

fn name_of(handle: Word) -> Option<String> {
    // No MPI's names are longer.
    let (mut text, mut len) = ([0u8; 256], 0i32);
    host!("Comm_get_name", handle, array(&mut text), out(&mut len));
    text.get(..len as usize)
        .filter(|name| !name.is_empty())
        .map(|name| String::from_utf8_lossy(name).into())
}

fn ranks_in_world(handle: Word, size: u32) -> Vec<u32> {
    let (mut groups, mut own): ([Word; 2], Vec<_>) = ([0; 2], (0..size).collect());
    let mut ranks = vec![u32::MAX; own.len()];
    host!("Comm_group", handle, out(&mut groups[0]));
    host!("Comm_group", ABI.world, out(&mut groups[1]));
    host!("Group_translate_ranks", groups[0], size, array(&mut own), groups[1], array(&mut ranks));
    groups.iter_mut().for_each(|group| _ = host!("Group_free", out(group)));
    ranks
}

impl Communicator {
    /// Every member calls this. `twin` is a communicator of the same ranks.
    pub fn agree(job: &'static Job, handle: Word, twin: Option<&Self>) -> Known {
        if host::is_intercommunicator(handle) {
            return Err(Reason::Communicator);
        }
        let (rank, size) = host::place(handle);
        let members = twin
            .map(|twin| twin.members.clone())
            .or_else(|| Members::new(job, ranks_in_world(handle, size), rank).map(Arc::new));
        let members = members.ok_or(Reason::Communicator)?;

        let is_one_node = members.leaders.len() == 1;
        let count = if is_one_node || members.ranks_per_node == 1 { 1 } else { 3 };
        let reserved = RESERVED.fetch_add(count, Relaxed) + count;
        let shown = Arc::new(Mutex::new(
            name_of(handle).unwrap_or_else(|| format!("a communicator of {size}")),
        ));
        let named = |key| Name { key, shown: shown.clone() };
        let mut reservation =
            Reservation { name: named(Key::default()), teams: Default::default(), count };
        let name = if rank == 0 { Key::random().ok() } else { Some(Key::default()) };
        let is_full = job.agent.as_ref().is_ok_and(|agent| reserved > agent.most_teams);
        let mut has_engine = Tiers::is_possible(job, &members);
        // On one node, the only leader knows the name already, which saves a second round.
        let mut tiers = None;
        if has_engine && is_one_node && rank == 0 {
            tiers = name.and_then(|key| Tiers::enter(job, &members, &named(key)));
            has_engine = tiers.is_some();
        }
        let mut agreed = [0; 18];
        agreed[..16].copy_from_slice(&name.unwrap_or_default().0);
        (agreed[16], agreed[17]) = ((is_full || name.is_none()).into(), (!has_engine).into());
        host::join_bits(handle, &mut agreed);
        reservation.name.key.0.copy_from_slice(&agreed[..16]);
        if agreed[16] != 0 {
            return Err(Reason::Limit);
        }
        let tiers = match agreed[17] {
            0 if is_one_node => tiers.or_else(|| Tiers::enter(job, &members, &reservation.name)),
            0 => Tiers::agree(job, &members, handle, rank, &reservation.name),
            _ => None,
        };
        Ok(Arc::new(Self {
            tiers,
            ..Self::new(handle, rank, members, Arc::new(reservation), None)
        }))
    }

    fn new(
        handle: Word,
        rank: u32,
        members: Arc<Members>,
        reservation: Arc<Reservation>,
        channel: Option<u64>,
    ) -> Self {
        Self {
            handle,
            rank,
            members,
            channel: channel.map(|name| (name, OnceLock::new())),
            reservation,
            made: AtomicU64::new(0),
            neighbours: OnceLock::new(),
            posted: AtomicUsize::new(0),
            queued: AtomicUsize::new(0),
            tiers: None,
            numbers: Default::default(),
            is_freed: AtomicBool::new(false),
            failure: OnceLock::new(),
        }
    }

    /// A duplicate that needs no word between the ranks.
    pub fn channel(&self, handle: Word) -> Arc<Self> {
        let (members, reservation) = (self.members.clone(), self.reservation.clone());
        Arc::new(Self::new(handle, self.rank, members, reservation, Some(self.next_name())))
    }

    /// A random number that every rank gets alike.
    pub fn next_name(&self) -> u64 {
        let seed =
            [self.channel.as_ref().map_or(0, |channel| channel.0), self.made.fetch_add(1, Relaxed)];
        u128::from_le_bytes(
            self.reservation.name.key.derive("made", seed.map(u64::to_le_bytes).as_flattened()).0,
        ) as u64
    }

    /// For a communicator that the program has named.
    pub fn rename(&self) {
        let Some(name) = name_of(self.handle).filter(|_| self.channel.is_none()) else { return };
        self.reservation
            .teams
            .iter()
            .filter_map(OnceLock::get)
            .flatten()
            .for_each(|team| _ = team.rename(&name));
        *lock(&self.reservation.name.shown) = name;
    }

    /// The same on all its ranks, and no other's.
    pub fn id(&self) -> u64 {
        u128::from_le_bytes(self.reservation.name.key.0) as u64
            ^ self.channel.as_ref().map_or(0, |channel| channel.0)
    }

    pub fn size(&self) -> u32 {
        self.members.ranks.len() as u32
    }

    pub fn layout(&self) -> Layout {
        Layout {
            nodes: self.members.leaders.len() as u32,
            ranks_per_node: self.members.ranks_per_node,
        }
    }

    /// Its ranks on this node, if it uses the node engine and they are several.
    #[inline]
    pub fn local(&self) -> Option<&Arc<LocalTeam>> {
        self.tiers.as_ref()?.local.as_ref()
    }

    pub fn neighbours(&self) -> Result<&[Vec<Edge>; 2], Reason> {
        self.neighbours
            .get_or_init(|| neighbours::of(self.handle, self.rank))
            .as_ref()
            .ok_or(Reason::Invalid)
    }

    /// This rank must be in the tier.
    pub fn team(&self, agent: &Agent, tier: Tier) -> Result<&Team> {
        let Members { ranks, leaders, local, .. } = &*self.members;
        let (tier, members) = match tier {
            Tier::Leaders if leaders.len() < ranks.len() => (tier, Some(leaders)),
            Tier::Local if local.len() < ranks.len() => (tier, Some(local)),
            _ => (Tier::All, None),
        };
        let join = || {
            let name = self.reservation.name.key.derive("tier", &[tier as u8]);
            let Some(members) = members else {
                return agent.root()?.named_subset(ranks.clone(), self.rank, name);
            };
            let own = members.binary_search(&self.rank).unwrap_or(0) as u32;
            let in_world = members.iter().map(|rank| ranks[*rank as usize]).collect();
            agent.root()?.named_subset(
                in_world,
                own,
                name.derive("first", &members[0].to_le_bytes()),
            )
        };
        let team = self.reservation.teams[tier as usize]
            .get_or_init(|| {
                join().and_then(|team| {
                    team.rename(&lock(&self.reservation.name.shown)).map(|()| team)
                })
            })
            .as_ref()
            .map_err(Error::clone)?;
        Ok(self
            .channel
            .as_ref()
            .map_or(team, |(name, own)| own.get_or_init(|| team.channel(*name))))
    }

    /// Fails if an earlier call has.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails if one of its ranks is known to have died, on any node.
    pub fn check_lives(&self, agent: &Agent, kind: Kind, waited: Duration) -> Result<()> {
        let deaths =
            agent.root()?.witness(self.reservation.name.shown.clone()).deaths(kind, waited)?;
        match deaths.into_iter().find(|dead| self.members.ranks.contains(dead)) {
            Some(dead) => {
                Err(error!(RankLost, "rank {dead} of MPI_COMM_WORLD has ended").blaming(dead))
            }
            None => Ok(()),
        }
    }

    /// Fails its teams, since their other ranks would wait for this one.
    pub fn abort(&self) {
        self.reservation
            .teams
            .iter()
            .filter_map(OnceLock::get)
            .flatten()
            .for_each(|team| _ = team.abort());
        self.local().inspect(|local| local.fail());
    }

    /// Aborts, and tells the program.
    pub fn fail(&self, error: &Error) -> Code {
        // Another rank's giving up is no cause, if a death made it.
        let agent = super::JOB
            .get()
            .and_then(|job| job.agent.as_ref().ok())
            .filter(|_| error.kind() == ErrorKind::Aborted);
        let death =
            agent.and_then(|agent| self.check_lives(agent, Kind::Barrier, Duration::ZERO).err());
        let error = death.as_ref().unwrap_or(error);
        self.failure.get_or_init(|| error.clone());
        self.abort();
        errors::raise(if self.is_freed.load(Relaxed) { ABI.world } else { self.handle }, error)
    }
}
