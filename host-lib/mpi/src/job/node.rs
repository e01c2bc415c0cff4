//! The memory that the job's ranks on one node share: a slot of mailboxes for each communicator within the
//! node, and room for each rank to copy buffers to. A rank opens another's memory files through `/proc`.

use crate::host::{self, ABI, array, out};
use dpucoll::Session;
use dpucoll::raw::SharedFile;
use dpucoll_common::memory::{Mapping, Window, Words};
use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

/// Words that share no cache line with their neighbours.
pub const LINE: usize = 16;
/// Blocking calls take turns in the first two, and non-blocking ones use the third.
const ROUNDS: usize = 3;
pub const CONTESTED_ROUND: usize = 2;
/// For each of a rank's two buffers.
pub const BOUNCE_BYTES: usize = 2 << 20;
const MAX_RANKS: usize = 512;
/// Of addresses. Only what is used takes memory.
const SLOTS_BYTES: usize = 256 << 20;
const MAX_SLOTS: usize = 4096;

pub struct Node {
    words: Words,
    /// In the world, in order.
    ranks: Vec<u32>,
    pids: Vec<u32>,
    slots: usize,
    pub is_bouncing: AtomicBool,
    pub for_agent: SharedFile,
    /// The others have checked that they can open this one.
    _file: OwnedFd,
}

/// One communicator's mailboxes.
pub struct Slot {
    pub node: &'static Node,
    /// In words.
    start: usize,
    /// By rank in the communicator, its place on the node.
    pub places: Vec<usize>,
}

/// A communicator's part in the calls that its ranks do themselves.
pub struct Meetings {
    pub slot: Slot,
    pub last_blocking: AtomicU64,
    /// The last contested call, and those that are unfinished on this rank.
    pub contests: Mutex<(u64, BTreeSet<u64>)>,
}

impl Meetings {
    pub fn new(slot: Slot) -> Self {
        let last = |round| slot.decision(round).0.load(Acquire) / 2;
        let (last_blocking, contests) =
            (last(0).max(last(1)).into(), (last(CONTESTED_ROUND), BTreeSet::new()).into());
        Self { slot, last_blocking, contests }
    }
}

fn mailbox_words(ranks: usize) -> usize {
    2 * LINE + (4 * ranks).next_multiple_of(LINE)
}

/// It opens with the number of its users, and a decision for each round.
fn slot_words(ranks: usize) -> usize {
    LINE * (1 + ROUNDS) + ROUNDS * ranks * mailbox_words(ranks)
}

fn path(pid: u32, file: u64) -> String {
    format!("/proc/{pid}/fd/{file}")
}

fn open(path: &str) -> Option<OwnedFd> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    File::options().read(true).write(true).custom_flags(flags).open(path).ok().map(Into::into)
}

fn from_every_rank(mut own: [u64; 3]) -> Vec<[u64; 3]> {
    let mut all = vec![[0; 3]; host::place(ABI.world).1 as usize];
    host!("Allgather", out(&mut own), 24, ABI.byte, array(&mut all), 24, ABI.byte, ABI.world);
    all
}

/// What another process needs to find a file of this one, and to know it for the right one.
fn describe(file: Option<&OwnedFd>) -> [u64; 3] {
    let inode = file.and_then(|file| rustix::fs::fstat(file).ok()).map_or(0, |stat| stat.st_ino);
    [std::process::id().into(), file.map_or(0, |file| file.as_raw_fd() as u64), inode]
}

fn checked_path([pid, file, inode]: [u64; 3]) -> Option<String> {
    let path = path(pid as u32, file);
    std::fs::metadata(&path).is_ok_and(|found| found.ino() == inode).then_some(path)
}

impl Node {
    /// Every rank of the world calls this, with those of its node. `None` if this one cannot reach them all.
    pub fn open(ranks: Vec<u32>, session: &Session) -> Option<Self> {
        let (count, is_first) = (ranks.len(), ranks.first() == Some(&host::place(ABI.world).0));
        let slots = (SLOTS_BYTES / 8 / slot_words(count)).clamp(1, MAX_SLOTS);
        let bytes = 2 * count * BOUNCE_BYTES + 8 * slots * slot_words(count);
        // Past this limit, sizing the file would end the process.
        let most = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        let is_wanted =
            (2..=MAX_RANKS).contains(&count) && most.is_none_or(|most| bytes as u64 <= most);
        let made = (is_first && is_wanted)
            .then(|| dpucoll_common::memory::sealed_file("dpucoll-node", bytes).ok())
            .flatten();
        let first = from_every_rank(describe(made.as_ref()))[ranks[0] as usize];
        let file = made.or_else(|| open(&checked_path(first)?));
        let all = from_every_rank(describe(file.as_ref()));
        let pid = |rank: &u32| {
            let own @ [pid, _, inode] = all[*rank as usize];
            checked_path(own).filter(|_| inode == first[2]).map(|_| pid as u32)
        };
        let (pids, file) = (ranks.iter().map(pid).collect::<Option<_>>()?, file?);
        Some(Self {
            words: Words(Arc::new(Mapping::open_shared(&file).ok()?)),
            ranks,
            pids,
            slots,
            is_bouncing: AtomicBool::new(false),
            for_agent: SharedFile::new(session, file.as_fd()).ok()?,
            _file: file,
        })
    }

    /// The memory file that a rank has open under this number.
    pub fn map(&self, place: usize, file: u64) -> Option<Window> {
        Mapping::open_shared(open(&path(*self.pids.get(place)?, file))?).ok().map(Window::from)
    }

    /// `side` is 0 for the input, and 1 for the output.
    pub fn bounce(&self, place: usize, side: usize) -> Window {
        Window::whole(self.words.0.clone()).part((2 * place + side) * BOUNCE_BYTES, BOUNCE_BYTES)
    }

    fn slot_start(&self, slot: usize) -> usize {
        let count = self.ranks.len();
        2 * count * BOUNCE_BYTES / 8 + slot * slot_words(count)
    }

    /// Called by a new communicator's first rank. Each member then calls `slot`, and drops what that gives.
    pub fn reserve(&'static self, members: &[u32]) -> Option<u16> {
        let is_taken = |slot: &usize| {
            let users = &self.words[self.slot_start(*slot)];
            users.load(Relaxed) == 0
                && users.compare_exchange(0, members.len() as u64, Acquire, Relaxed).is_ok()
        };
        let number = (0..self.slots).find(is_taken)? as u16;
        let slot = std::mem::ManuallyDrop::new(Slot {
            node: self,
            start: self.slot_start(number.into()),
            places: Vec::new(),
        });
        for round in 0..ROUNDS {
            (0..members.len()).for_each(|rank| slot.mailbox(round, rank)[0].store(0, Release));
        }
        Some(number)
    }

    pub fn slot(&'static self, number: u16, members: &[u32]) -> Slot {
        let places = members.iter().map(|rank| self.ranks.binary_search(rank).unwrap_or(0));
        Slot { node: self, start: self.slot_start(number.into()), places: places.collect() }
    }
}

impl Slot {
    /// Also says where it is in the file. It only grows, from one communicator to the next too.
    pub fn decision(&self, round: usize) -> (&AtomicU64, usize) {
        let index = self.start + LINE * (1 + round);
        (&self.node.words[index], 8 * index)
    }

    pub fn mailbox(&self, round: usize, rank: usize) -> &[AtomicU64] {
        let each = mailbox_words(self.node.ranks.len());
        &self.node.words[self.start + LINE * (1 + ROUNDS) + (rank * ROUNDS + round) * each..]
            [..each]
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.node.words[self.start].fetch_sub(1, AcqRel);
    }
}
