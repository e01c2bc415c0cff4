//! Keeps a host's memory from stopping the agent's threads.
//!
//! A copy from another process waits for its pages, which may never come, and no signal ends that wait. So a thread
//! leaves its *station*, which is all its state, on a shelf while it makes such a copy. A station that lies there for
//! too long gets a new thread. Further copies from that memory are parked until the first has returned.

use crate::datapath::{Job, SCRATCH_BYTES};
use crate::host::{ProcessCopy, Region};
use crate::transfer::{Finished, Staging};
use dpucoll_common::error::Context;
use dpucoll_common::memory::{ProcessMemory, Window};
use dpucoll_common::{ErrorKind, Result, lock};
use smallvec::SmallVec;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A station that is found on its shelf twice in a row moves on.
const LOOK_EVERY: Duration = Duration::from_millis(50);

pub enum Errand {
    Job(Job),
    Copy(ProcessCopy),
}

/// Takes the outcome of an errand that has ended after its station moved on.
pub type LateReports = Arc<dyn Fn(Finished) + Send + Sync>;

pub trait Station {
    /// Works until it has an errand. `None` ends its thread.
    fn next(&mut self) -> Option<Errand>;
    fn report(&mut self, finished: Finished);
}

/// The links' traits leave out `Send` for the simulator's sake.
pub struct Movable(Box<dyn Station>);

#[allow(unsafe_code)]
// SAFETY: outside the simulator, every link reaches its station as a `Box<dyn … + Send>`.
unsafe impl Send for Movable {}

type Memories = SmallVec<[Arc<ProcessMemory>; 2]>;

struct Shelved {
    station: Movable,
    memories: Memories,
    /// Of the errand.
    number: u64,
    was_seen: bool,
}

struct Post {
    name: String,
    shelf: Mutex<(Option<Shelved>, u64)>,
    late: LateReports,
}

#[derive(Default)]
struct Quarantine {
    /// Once for each copy that waits for it.
    stalled: Vec<Arc<ProcessMemory>>,
    parked: Vec<(Errand, LateReports)>,
}

#[derive(Default)]
pub struct Relay {
    posts: Mutex<Vec<Arc<Post>>>,
    quarantine: Mutex<Quarantine>,
    has_stalled: AtomicBool,
}

impl Errand {
    fn memories(&self) -> Memories {
        match self {
            Self::Job(job) => job.binding.process_memories().cloned().collect(),
            Self::Copy(ProcessCopy { region: Region::Process { memory, .. }, .. }) => {
                [memory.clone()].into_iter().collect()
            }
            Self::Copy(_) => Memories::new(),
        }
    }

    fn run(self, scratch: &Window) -> Finished {
        match self {
            Self::Job(job) => Finished { work: job.work, outcome: job.run(scratch) },
            Self::Copy(copy) => copy.run(),
        }
    }
}

impl Quarantine {
    fn holds_up(stalled: &[Arc<ProcessMemory>], errand: &Errand) -> bool {
        errand.memories().iter().any(|own| stalled.iter().any(|other| Arc::ptr_eq(own, other)))
    }

    fn release(&mut self, memories: &Memories) {
        for memory in memories {
            if let Some(place) = self.stalled.iter().position(|other| Arc::ptr_eq(memory, other)) {
                self.stalled.swap_remove(place);
            }
        }
    }
}

impl Relay {
    pub fn start() -> Result<Arc<Self>> {
        let relay = Arc::<Self>::default();
        let watched = relay.clone();
        let thread =
            std::thread::Builder::new().name("relay".into()).spawn(move || watched.watch());
        thread.or_fail(ErrorKind::System, "cannot start a thread").map(|_| relay)
    }

    /// Gives a station its first thread.
    pub fn add(
        self: &Arc<Self>,
        name: String,
        station: impl Station + 'static,
        late: LateReports,
    ) -> Result<()> {
        let post = Arc::new(Post { name, shelf: Mutex::default(), late });
        lock(&self.posts).push(post.clone());
        self.spawn(post, Movable(Box::new(station)))
    }

    fn spawn(self: &Arc<Self>, post: Arc<Post>, station: Movable) -> Result<()> {
        let (relay, scratch) = (self.clone(), Staging::memory(SCRATCH_BYTES)?);
        let thread = std::thread::Builder::new().name(post.name.clone());
        let thread = thread.spawn(move || relay.serve(&post, station, &scratch));
        thread.map(drop).or_fail(ErrorKind::System, "cannot start a thread")
    }

    fn serve(&self, post: &Post, mut station: Movable, scratch: &Window) {
        while let Some(errand) = station.0.next() {
            let memories = errand.memories();
            if memories.is_empty() {
                station.0.report(errand.run(scratch));
                continue;
            }
            let Some(errand) = self.unless_parked(errand, post) else { continue };
            let number = {
                let (shelf, count) = &mut *lock(&post.shelf);
                *count += 1;
                *shelf = Some(Shelved {
                    station,
                    memories: memories.clone(),
                    number: *count,
                    was_seen: false,
                });
                *count
            };
            let finished = errand.run(scratch);
            let Some(shelved) = lock(&post.shelf).0.take_if(|own| own.number == number) else {
                (post.late)(finished);
                return self.run_parked(memories, scratch);
            };
            station = shelved.station;
            station.0.report(finished);
        }
        // A host takes the closing of its sockets to mean that its buffers are its own again. If another
        // thread still has an errand, that is true only once the process has gone.
        std::mem::forget(station);
    }

    fn unless_parked(&self, errand: Errand, post: &Post) -> Option<Errand> {
        if !self.has_stalled.load(Relaxed) {
            return Some(errand);
        }
        let mut quarantine = lock(&self.quarantine);
        if !Quarantine::holds_up(&quarantine.stalled, &errand) {
            return Some(errand);
        }
        quarantine.parked.push((errand, post.late.clone()));
        None
    }

    /// For a thread that has no station any more, and has come back from these memories.
    fn run_parked(&self, mut memories: Memories, scratch: &Window) {
        loop {
            let mut quarantine = lock(&self.quarantine);
            quarantine.release(&memories);
            let Quarantine { stalled, parked } = &mut *quarantine;
            let Some(free) =
                parked.iter().position(|(errand, _)| !Quarantine::holds_up(stalled, errand))
            else {
                return self.has_stalled.store(!stalled.is_empty(), Relaxed);
            };
            let (errand, late) = parked.remove(free);
            memories = errand.memories();
            stalled.extend(memories.iter().cloned());
            drop(quarantine);
            late(errand.run(scratch));
        }
    }

    fn watch(self: &Arc<Self>) {
        loop {
            std::thread::sleep(LOOK_EVERY);
            for post in lock(&self.posts).clone() {
                // Held until the memories are marked, since the old thread may be about to release them.
                let mut shelf = lock(&post.shelf);
                let Some(shelved) =
                    shelf.0.take_if(|own| std::mem::replace(&mut own.was_seen, true))
                else {
                    continue;
                };
                lock(&self.quarantine).stalled.extend(shelved.memories);
                self.has_stalled.store(true, Relaxed);
                drop(shelf);
                if let Err(cause) = self.spawn(post.clone(), shelved.station) {
                    tracing::error!(cause = ?cause.to_string(), "a host's memory has stalled the agent");
                    std::process::exit(1);
                }
            }
        }
    }
}
