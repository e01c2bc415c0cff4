//! Our requests. The program holds one of MPI's own for each: a receive of an empty message, which
//! this rank sends itself once the operation has finished. So they mix with any others, in any language.

use crate::abi::{ABI, Code, SUCCESS, Word, out};
use crate::lifecycle::{LAYER, Layer};
use crate::offload::Offload;
use crate::waiting::Backoff;
use dpucoll::{Error, Request, Result};
use dpucoll_common::{ensure, lock};
use foldhash::HashMap;
use slab::Slab;
use smallvec::SmallVec;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

enum State {
    Idle,
    Running(Request<()>),
    /// Its receive has completed, and the program has yet to be told why.
    Failed(Error),
}

pub struct Entry {
    handle: Word,
    tag: usize,
    work: Mutex<(Offload, State)>,
}

#[derive(Default)]
struct Table {
    entries: HashMap<Word, Arc<Entry>>,
    tags: Slab<()>,
}

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);
/// Entries that are not idle. While there are none, a wait or test costs one load.
static ACTIVE: AtomicUsize = AtomicUsize::new(0);

pub fn any_active() -> bool {
    ACTIVE.load(Relaxed) > 0
}

/// Ours among an array of requests, with their places in it.
pub fn among(array: Word, count: usize) -> SmallVec<[(usize, Arc<Entry>); 4]> {
    if array == 0 || LAYER.get().is_none() {
        return SmallVec::new();
    }
    let table = lock(&TABLE);
    (0..count)
        .filter_map(|index| Some((index, table.entries.get(&ABI.handle_at(array, index))?.clone())))
        .collect()
}

fn enter(offload: Offload, place: Word, receive: impl FnOnce(usize) -> Code) -> Result<Arc<Entry>> {
    // Tag 0 is never sent, so that `waiting` can poll for it.
    let tag = lock(&TABLE).tags.insert(()) + 1;
    ensure!(receive(tag) == SUCCESS, System, "MPI cannot make a request");
    let entry = Arc::new(Entry {
        handle: ABI.handle_at(place, 0),
        tag,
        work: Mutex::new((offload, State::Idle)),
    });
    lock(&TABLE).entries.insert(entry.handle, entry.clone());
    Ok(entry)
}

pub fn start_once(layer: &Layer, offload: Offload, place: Word) -> Result<()> {
    enter(offload, place, |tag| host!("Irecv", 0, 0, ABI.byte, 0, tag, layer.private, place))
        .map(|entry| entry.start())
}

pub fn set_up(layer: &Layer, offload: Offload, place: Word) -> Result<()> {
    enter(offload, place, |tag| host!("Recv_init", 0, 0, ABI.byte, 0, tag, layer.private, place))
        .map(drop)
}

impl Entry {
    /// A failure is reported when the request is waited for.
    fn start(&self) {
        let (offload, state) = &mut *lock(&self.work);
        if let State::Idle = state {
            ACTIVE.fetch_add(1, Relaxed);
            *state = offload.start().map_or_else(State::Failed, State::Running);
        }
        if let State::Failed(_) = state {
            let _ = offload.communicator.team.abort();
            self.release_receive();
        }
    }

    fn release_receive(&self) {
        LAYER.get().inspect(|layer| _ = host!("Send", 0, 0, ABI.byte, 0, self.tag, layer.private));
    }

    fn forget(&self) {
        let mut table = lock(&TABLE);
        table.entries.remove(&self.handle);
        table.tags.try_remove(self.tag - 1);
    }

    /// Completes MPI's request if the operation has finished. Returns whether it is still running.
    pub fn advance(&self) -> bool {
        let (offload, state) = &mut *lock(&self.work);
        match std::mem::replace(state, State::Idle) {
            State::Running(request) if request.test() => {
                let outcome = request.wait().map_err(Error::from).and_then(|()| offload.deliver());
                self.release_receive();
                match outcome {
                    Ok(()) => self.retire(offload),
                    Err(error) => *state = State::Failed(error),
                }
            }
            unchanged => *state = unchanged,
        }
        matches!(state, State::Running(_))
    }

    fn retire(&self, offload: &Offload) {
        ACTIVE.fetch_sub(1, Relaxed);
        if !offload.is_persistent() {
            self.forget();
        }
    }

    pub fn sleep(&self, backoff: &mut Option<Backoff>) {
        if let (offload, State::Running(request)) = &*lock(&self.work) {
            backoff.get_or_insert_with(|| Backoff::new(offload.bytes)).sleep_on(request);
        }
    }

    /// Called once MPI has completed the request: raises its error, if it had one.
    pub fn report(&self) -> Option<Code> {
        let mut work = lock(&self.work);
        let State::Failed(error) = &work.1 else { return None };
        let (error, communicator) = (error.clone(), work.0.communicator.clone());
        work.1 = State::Idle;
        self.retire(&work.0);
        drop(work);
        Some(communicator.fail(&error))
    }
}

fn start_all(code: Code, array: Word, count: usize) -> Code {
    if code == SUCCESS {
        among(array, count).iter().for_each(|(_, entry)| entry.start());
    }
    code
}

wrap!("Start", (request), |host| start_all(host(), request, 1));
wrap!("Startall", (count, requests), |host| start_all(host(), requests, count as u32 as usize));

wrap!("Request_free", (request), |host| {
    for (_, entry) in among(request, 1) {
        // MPI forbids freeing a collective that is running. Its buffers are in use, so it finishes first.
        let mut backoff = None;
        while entry.advance() {
            entry.sleep(&mut backoff);
            host!("Request_get_status", entry.handle, out(&mut 0i32), ABI.no_status);
        }
        entry.report();
        if lock(&entry.work).0.is_persistent() {
            entry.forget();
        }
    }
    host()
});
