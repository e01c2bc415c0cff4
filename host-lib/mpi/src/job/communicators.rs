//! The intracommunicators. As one is made, its ranks agree on its team's name and that each has room for
//! one more; the team itself forms when a call first needs it, without any rank waiting.

use super::node::Meetings;
use super::{Agent, Job};
use crate::call::neighbours::{self, Edge};
use crate::call::{Name, Reason};
use crate::host::{self, ABI, Code, Word, array, errors, out};
use dpucoll::{Error, Result, Team};
use dpucoll_common::auth::Key;
use foldhash::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError, RwLock};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    pub nodes: u32,
    /// On the node that has the most.
    pub ranks_per_node: u32,
}

/// A communicator's ranks in the world, in order.
struct Members {
    ranks: Vec<u32>,
    layout: Layout,
}

/// Room for one team among those that a session may have.
struct Reservation {
    name: Key,
    team: OnceLock<Result<Team>>,
}

static RESERVED: AtomicUsize = AtomicUsize::new(0);

impl Drop for Reservation {
    fn drop(&mut self) {
        // The agent must hear of the leaving before the next joining.
        self.team.take();
        RESERVED.fetch_sub(1, Relaxed);
    }
}

/// How many more calls of one sort stay with the host MPI unasked, and why. See `policy`.
#[derive(Clone, Copy, Default)]
pub struct Refusal {
    pub left: u32,
    pub length: u32,
    pub reason: Option<Reason>,
}

pub struct Communicator {
    pub handle: Word,
    pub rank: u32,
    members: Arc<Members>,
    /// One that `MPI_Comm_idup` made could agree on nothing, so it is a channel of its parent's team.
    channel: Option<(u64, OnceLock<Team>)>,
    reservation: Arc<Reservation>,
    /// Counts what its ranks make in the same order, to name each.
    made: AtomicU64,
    neighbours: OnceLock<Option<[Vec<Edge>; 2]>>,
    /// Set if its ranks can do a call's work themselves.
    pub meetings: Option<Meetings>,
    /// By collective and size.
    pub refusals: Mutex<HashMap<(Name, u32), Refusal>>,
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
    match entry {
        Some(entry) => known.insert(handle, entry),
        None => known.remove(&handle),
    }
}

pub fn forget_all() {
    std::mem::take(&mut *KNOWN.write().unwrap_or_else(PoisonError::into_inner));
}

impl Members {
    /// `None` if some were not started with this rank, and so may not run this layer.
    fn of(job: &Job, handle: Word, size: u32) -> Option<Self> {
        let (mut groups, mut own): ([Word; 2], Vec<_>) = ([0; 2], (0..size).collect());
        let mut ranks = vec![u32::MAX; own.len()];
        host!("Comm_group", handle, out(&mut groups[0]));
        host!("Comm_group", ABI.world, out(&mut groups[1]));
        host!(
            "Group_translate_ranks",
            groups[0],
            size,
            array(&mut own),
            groups[1],
            array(&mut ranks)
        );
        groups.iter_mut().for_each(|group| _ = host!("Group_free", out(group)));
        let mut on_node = HashMap::<u64, u32>::default();
        for rank in &ranks {
            *on_node.entry(*job.nodes.get(*rank as usize)?).or_default() += 1;
        }
        let layout =
            Layout { nodes: on_node.len() as u32, ranks_per_node: on_node.into_values().max()? };
        Some(Self { ranks, layout })
    }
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
            .or_else(|| Members::of(job, handle, size).map(Arc::new));
        let members = members.ok_or(Reason::Communicator)?;

        let reserved = RESERVED.fetch_add(1, Relaxed);
        let mut reservation = Reservation { name: Key::default(), team: OnceLock::new() };
        let name = if rank == 0 { Key::random().ok() } else { Some(Key::default()) };
        let is_full = job.agent.as_ref().is_ok_and(|agent| reserved >= agent.most_teams);
        let node = job.node.as_ref().filter(|_| members.layout.nodes == 1 && size > 1);
        let slot = node.filter(|_| rank == 0).and_then(|node| node.reserve(&members.ranks));
        let mut agreed = [(is_full || name.is_none()).into(); 19];
        agreed[..16].copy_from_slice(&name.unwrap_or_default().0);
        agreed[17..].copy_from_slice(&slot.map_or(0, |slot| slot + 1).to_le_bytes());
        host::join_bits(handle, &mut agreed);
        reservation.name.0.copy_from_slice(&agreed[..16]);
        let slot = u16::from_le_bytes([agreed[17], agreed[18]]).checked_sub(1);
        let meetings =
            node.zip(slot).map(|(node, slot)| Meetings::new(node.slot(slot, &members.ranks)));
        (agreed[16] == 0).then_some(()).ok_or(Reason::Limit)?;
        Ok(Arc::new(Self {
            meetings,
            ..Self::new((handle, rank), members, Arc::new(reservation), None)
        }))
    }

    fn new(
        (handle, rank): (Word, u32),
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
            refusals: Mutex::default(),
            posted: AtomicUsize::new(0),
            queued: AtomicUsize::new(0),
            meetings: None,
        }
    }

    /// A duplicate that needs no word between the ranks.
    pub fn channel(&self, handle: Word) -> Arc<Self> {
        let (members, reservation) = (self.members.clone(), self.reservation.clone());
        Arc::new(Self::new((handle, self.rank), members, reservation, Some(self.next_name())))
    }

    /// A random number that every rank gets alike.
    pub fn next_name(&self) -> u64 {
        let seed =
            [self.channel.as_ref().map_or(0, |channel| channel.0), self.made.fetch_add(1, Relaxed)];
        u128::from_le_bytes(
            self.reservation.name.derive("made", seed.map(u64::to_le_bytes).as_flattened()).0,
        ) as u64
    }

    pub fn size(&self) -> u32 {
        self.members.ranks.len() as u32
    }

    pub fn layout(&self) -> Layout {
        self.members.layout
    }

    pub fn neighbours(&self) -> Result<&[Vec<Edge>; 2], Reason> {
        self.neighbours
            .get_or_init(|| neighbours::of(self.handle, self.rank))
            .as_ref()
            .ok_or(Reason::Invalid)
    }

    pub fn team(&self, agent: &Agent) -> Result<&Team> {
        let Reservation { name, team } = &*self.reservation;
        let join = || agent.root()?.named_subset(self.members.ranks.clone(), self.rank, *name);
        let team = team.get_or_init(join).as_ref().map_err(Error::clone)?;
        Ok(self
            .channel
            .as_ref()
            .map_or(team, |(name, own)| own.get_or_init(|| team.channel(*name))))
    }

    /// Fails the team, since its other ranks would wait for this one.
    pub fn abort(&self) {
        self.reservation.team.get().into_iter().flatten().for_each(|team| _ = team.abort());
    }

    /// Aborts, and tells the program.
    pub fn fail(&self, error: &Error) -> Code {
        self.abort();
        let is_alive = find(self.handle).is_ok_and(|known| std::ptr::eq(&*known, self));
        errors::raise(if is_alive { self.handle } else { ABI.world }, error)
    }
}
