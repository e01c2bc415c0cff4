//! One call's operations on the agent. A session has room for only so many, and a rank cannot pass a call on
//! by itself, so calls beyond that queue here in order, and a thread posts them as room comes free. Each
//! communicator may always have its earliest call posted, so the queue cannot deadlock.
#![allow(unsafe_code)]

use crate::job::Agent;
use crate::job::communicators::{Communicator, Tier};
use dpucoll::raw::{Operation, Persistent};
use dpucoll::{Request, Result, Team};
use dpucoll_common::{error, lock};
use foldhash::HashSet;
use slab::Slab;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const LOOK_EVERY: Duration = Duration::from_micros(500);

pub enum Posting {
    Once(Operation),
    Again(Box<Persistent>),
    /// Another rank of the node posts it.
    Skipped,
}

#[expect(clippy::large_enum_variant, reason = "a flight is boxed whole")]
enum Stage {
    Idle,
    Queued,
    /// With its place in [`POSTED`]. If one could not be posted, that error comes too.
    Posted(SmallVec<[Request<()>; 1]>, usize, Result<()>),
    /// With how long the agent had it.
    Finished(Result<Duration>),
}

pub struct Flight {
    pub communicator: Arc<Communicator>,
    agent: &'static Agent,
    team: Team,
    state: Mutex<(Vec<Posting>, Stage)>,
}

static POSTED: Mutex<Slab<Arc<Flight>>> = Mutex::new(Slab::new());
static OPERATIONS: AtomicUsize = AtomicUsize::new(0);
/// Its thread runs for as long as it is not empty.
static QUEUE: Mutex<VecDeque<Arc<Flight>>> = Mutex::new(VecDeque::new());

impl Flight {
    pub fn new(
        agent: &'static Agent,
        communicator: Arc<Communicator>,
        team: Team,
        operations: impl IntoIterator<Item = Operation>,
        is_persistent: bool,
    ) -> Result<Arc<Self>> {
        let posting = |operation: Operation| match is_persistent {
            true => {
                // SAFETY: MPI has the program keep the buffers until it frees the request.
                unsafe { operation.persistent(&team) }.map(|made| Posting::Again(Box::new(made)))
            }
            false => Ok(Posting::Once(operation)),
        };
        let postings = operations.into_iter().map(posting).collect::<Result<_>>()?;
        Ok(Self::of(agent, communicator, team, postings))
    }

    pub fn of(
        agent: &'static Agent,
        communicator: Arc<Communicator>,
        team: Team,
        postings: Vec<Posting>,
    ) -> Arc<Self> {
        Arc::new(Self { communicator, agent, team, state: Mutex::new((postings, Stage::Idle)) })
    }

    /// The caller keeps the buffers until `wait` has given the outcome.
    pub fn start(self: &Arc<Self>) {
        if self.communicator.queued.load(SeqCst) == 0 && self.try_to_post() {
            return;
        }
        let mut queue = lock(&QUEUE);
        let has_thread = !queue.is_empty()
            || std::thread::Builder::new().name("dpucoll-queue".into()).spawn(drain).is_ok();
        lock(&self.state).1 = match has_thread {
            true => Stage::Queued,
            false => {
                Stage::Finished(Err(error!(LimitReached, "too many collectives are in flight")))
            }
        };
        self.communicator.queued.fetch_add(has_thread.into(), SeqCst);
        if has_thread {
            queue.push_back(self.clone());
        }
    }

    fn try_to_post(self: &Arc<Self>) -> bool {
        let (postings, stage) = &mut *lock(&self.state);
        if self.communicator.posted.load(SeqCst) > 0
            && OPERATIONS.load(SeqCst) + postings.len() > self.agent.most_operations
        {
            return false;
        }
        OPERATIONS.fetch_add(postings.len(), SeqCst);
        self.communicator.posted.fetch_add(1, SeqCst);
        let mut requests = SmallVec::new();
        let outcome = postings.iter_mut().try_for_each(|posting| {
            // SAFETY: MPI has the program leave its buffers alone until the operation completes.
            requests.push(unsafe {
                match posting {
                    Posting::Once(operation) => operation.post(&self.team),
                    Posting::Again(persistent) => persistent.start(),
                    Posting::Skipped => {
                        self.team.skip_collective();
                        return Ok(());
                    }
                }
            }?);
            Ok(())
        });
        if outcome.is_err() {
            self.communicator.abort();
        }
        *stage = Stage::Posted(requests, lock(&POSTED).insert(self.clone()), outcome);
        true
    }

    /// For a blocking call.
    pub fn run(
        agent: &'static Agent,
        communicator: &Arc<Communicator>,
        tier: Tier,
        operation: Operation,
    ) -> Result<()> {
        Underway::start(agent, communicator, tier, operation)?.finish()
    }

    /// Gives its room back if it finishes in time.
    fn settle(&self, (postings, stage): &mut (Vec<Posting>, Stage), patience: Duration) {
        let Stage::Posted(requests, place, posted) = stage else { return };
        let deadline = (!patience.is_zero()).then(|| Instant::now() + patience);
        let has_finished = |request: &Request<()>| {
            deadline.map_or_else(
                || request.test(),
                |deadline| request.wait_for(deadline.saturating_duration_since(Instant::now())),
            )
        };
        if requests.iter().all(has_finished) {
            let longest = requests.iter().filter_map(Request::answer).max().unwrap_or(0);
            let outcomes = requests.drain(..).map(|request| Ok(request.wait()?));
            let outcome = outcomes.fold(posted.clone(), Result::and);
            self.give_room_back(*place, postings.len());
            *stage = Stage::Finished(outcome.map(|()| Duration::from_nanos(longest)));
        }
    }

    fn give_room_back(&self, place: usize, operations: usize) {
        lock(&POSTED).try_remove(place);
        OPERATIONS.fetch_sub(operations, SeqCst);
        self.communicator.posted.fetch_sub(1, SeqCst);
    }

    /// The outcome, if it has finished within `patience`.
    pub fn wait(&self, patience: Duration) -> Option<Result<Duration>> {
        let mut state = lock(&self.state);
        self.settle(&mut state, patience);
        match &state.1 {
            Stage::Finished(outcome) => Some(outcome.clone()),
            Stage::Queued => {
                drop(state);
                std::thread::sleep(patience.min(LOOK_EVERY));
                None
            }
            Stage::Idle | Stage::Posted(..) => None,
        }
    }
}

/// An operation within a blocking call. Dropping it waits, since the program gets its buffers back when the call returns.
pub struct Underway(Arc<Flight>);

impl Underway {
    pub fn start(
        agent: &'static Agent,
        communicator: &Arc<Communicator>,
        tier: Tier,
        operation: Operation,
    ) -> Result<Self> {
        let team = communicator.team(agent, tier)?.clone();
        let flight =
            Flight::new(agent, communicator.clone(), team, [operation.awaited(true)], false)?;
        flight.start();
        Ok(Self(flight))
    }

    pub fn finish(&self) -> Result<()> {
        super::waiting::until(|patience| self.0.wait(patience).is_some());
        self.0.wait(Duration::ZERO).transpose().map(drop)
    }
}

impl Drop for Underway {
    fn drop(&mut self) {
        if self.0.wait(Duration::ZERO).is_none() {
            let _ = self.finish();
        }
    }
}

/// It calls nothing of MPI's, so the program's thread level does not matter.
fn drain() {
    loop {
        let posted: Vec<_> = lock(&POSTED).iter().map(|(_, flight)| flight.clone()).collect();
        for flight in posted {
            // Whoever holds it is waiting for it.
            if let Ok(mut state) = flight.state.try_lock() {
                flight.settle(&mut state, Duration::ZERO);
            }
        }
        let (mut queue, mut blocked) = (lock(&QUEUE), HashSet::default());
        queue.retain(|flight| {
            let line = Arc::as_ptr(&flight.communicator);
            let is_posted = !blocked.contains(&line) && flight.try_to_post();
            if !is_posted {
                blocked.insert(line);
            }
            flight.communicator.queued.fetch_sub(is_posted.into(), SeqCst);
            !is_posted
        });
        if queue.is_empty() {
            return;
        }
        drop(queue);
        std::thread::sleep(LOOK_EVERY);
    }
}
