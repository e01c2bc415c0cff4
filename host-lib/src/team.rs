//! One rank's membership of a team.

use crate::data::sealed::Describe;
use crate::operation::Operation;
use crate::prepare::{Prepared, Target, Timing};
use crate::queue::Queue;
use crate::request::{Label, holding};
use crate::{Collective, Data, Failure, JoinOptions, Owned, Request, Result, Wire};
use dpucoll_common::auth::Key;
use dpucoll_common::descriptor::{Completion, Descriptor, Lane, Verb};
use dpucoll_common::error::Context;
use dpucoll_common::team::{JoinRequest, Origin};
use dpucoll_common::types::{Kind, Rank};
use dpucoll_common::{ErrorKind, error, lock};
use foldhash::HashMap;
use smallvec::smallvec;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

struct Member {
    queue: Arc<Queue>,
    handle: u32,
    rank: u32,
    size: u32,
    name: Arc<str>,
    algorithms: String,
    /// For a [channel](Team::channel), the membership that it shares.
    shared: Option<Team>,
    /// Its lanes' tags count from here.
    first_tag: u64,
    /// Set once the team is known to have formed.
    nodes: OnceLock<u32>,
    /// In milliseconds, or zero.
    timeout: AtomicU64,
    wire: AtomicU8,
    ordinary_posts: AtomicU64,
    /// By kind too, since a rank may be at both ends of a lane.
    transfers: Mutex<HashMap<(Lane, Kind), u64>>,
    persistent_lanes: AtomicU64,
    /// How many children each set of ranks has made.
    children: Mutex<HashMap<Key, u64>>,
}

/// A set of ranks that run collectives together. Clones share one membership, from any thread;
/// threads that post to one team must agree on an order, so give each its own
/// [`duplicate`](Self::duplicate).
///
/// The rank leaves once the last clone has been dropped and its operations have finished.
#[derive(Clone)]
pub struct Team(Arc<Member>);

impl Team {
    pub(crate) fn join(queue: Arc<Queue>, request: JoinRequest) -> Result<Self> {
        static HANDLES: AtomicU32 = AtomicU32::new(1);
        request.check()?;
        let bytes = serde_json::to_vec(&request)
            .or_fail(ErrorKind::InvalidArgument, "cannot describe the team")?;
        let side = queue.allocator.allocate(&*queue.link, bytes.len())?;
        side.window.write(&bytes);
        let (handle, receipts) = (HANDLES.fetch_add(1, Relaxed), queue.reserve(1)?);
        queue.push(&Descriptor {
            receipt: receipts[0],
            side: side.area,
            ..Descriptor::new(Verb::Join, handle)
        });
        // If the agent refuses, it says so to every later request on this handle.
        queue.abandon(receipts, Box::new(side));
        let JoinRequest { rank, size, name, algorithms, .. } = request;
        let options = JoinOptions { rank: rank.0, size, name, algorithms };
        Ok(Self::of(queue, handle, options, None))
    }

    fn of(
        queue: Arc<Queue>,
        handle: u32,
        options: JoinOptions,
        channel: Option<(Team, u64)>,
    ) -> Self {
        let (shared, first_tag) = channel.unzip();
        Self(Arc::new(Member {
            queue,
            handle,
            rank: options.rank,
            size: options.size,
            name: options.name.into(),
            algorithms: options.algorithms,
            shared,
            first_tag: first_tag.unwrap_or(0),
            nodes: OnceLock::new(),
            timeout: AtomicU64::new(0),
            wire: AtomicU8::new(Wire::Exact as u8),
            ordinary_posts: AtomicU64::new(0),
            transfers: Mutex::default(),
            persistent_lanes: AtomicU64::new(0),
            children: Mutex::default(),
        }))
    }

    /// For dpucoll's bindings: the same team, with an order of operations of its own. It costs the agent
    /// nothing, and fails with the team. `name` must be the same on every rank, and random.
    #[doc(hidden)]
    pub fn channel(&self, name: u64) -> Team {
        let options = JoinOptions::new(self.rank(), self.size()).name(self.name());
        let shared = self.0.shared.as_ref().unwrap_or(self).clone();
        Self::of(self.0.queue.clone(), self.0.handle, options, Some((shared, name)))
    }

    /// This member's rank, from 0.
    pub fn rank(&self) -> u32 {
        self.0.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.0.size
    }

    /// The name that errors use.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Waits until every rank has joined.
    pub fn ready(&self) -> Result<()> {
        self.nodes().map(|_| ())
    }

    /// How many agents the ranks are behind. It waits until every rank has joined.
    pub fn nodes(&self) -> Result<u32> {
        if let Some(nodes) = self.0.nodes.get() {
            return Ok(*nodes);
        }
        let completion = self.command(Verb::AwaitTeam)?;
        let nodes = completion
            .outcome()
            .map_err(|error| error.within(format_args!("cannot form team {:?}", self.name())))?;
        Ok(*self
            .0
            .nodes
            .get_or_init(|| nodes.first_chunk().map_or(0, |nodes| u32::from_le_bytes(*nodes))))
    }

    /// The algorithm of the last operation that finished on this node, for `dpucoll perf`.
    #[doc(hidden)]
    pub fn last_algorithm(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(
            self.command(Verb::AwaitTeam)?.outcome()?.get(4..).unwrap_or_default(),
        )
        .into())
    }

    /// Posts an operation, which keeps `data` until it has finished.
    pub fn post<D: Owned>(
        &self,
        collective: Collective,
        mut data: D,
    ) -> Result<Request<D>, Failure<D>> {
        holding(self.submit(&data.describe(collective)), data)
    }

    /// Posts an operation and waits for it, so that `data` may be borrowed.
    pub fn run<D: Data>(&self, collective: Collective, mut data: D) -> Result<()> {
        Ok(self.submit(&Describe::describe(&mut data, collective).awaited(true))?.wait()?)
    }

    /// For the torch backend: finishes once some rank waits to send to this one with `tag`.
    #[doc(hidden)]
    pub fn probe(&self, tag: u64) -> Result<Request<()>> {
        let receipts = self.queue().reserve(1)?;
        let mut descriptor = Descriptor::new(Verb::Probe, self.0.handle);
        (descriptor.receipt, descriptor.id.lane.tag) =
            (receipts[0], tag.wrapping_add(self.0.first_tag));
        self.queue().push(&descriptor);
        Ok(Request::of_many(
            self.queue().clone(),
            receipts,
            smallvec![Label::of_probe(self.shared_name())],
        ))
    }

    /// Sets the [timeout](Collective::timeout) of later operations that have none of their own.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.0.timeout.store(
            timeout.map_or(0, |timeout| timeout.as_millis().clamp(1, u32::MAX.into()) as u64),
            Relaxed,
        );
    }

    /// Compresses later sums and averages of `f32` between nodes, in allreduce, reduce and reduce-scatter. All
    /// ranks must call it at the same point in the team's order.
    pub fn set_wire(&self, wire: Wire) {
        self.0.wire.store(wire as u8, Relaxed);
    }

    fn wire(&self) -> Wire {
        Wire::from_repr(self.0.wire.load(Relaxed)).unwrap_or_default()
    }

    /// Fails the team on every rank, which ends all its operations.
    pub fn abort(&self) -> Result<()> {
        self.command(Verb::Abort)?.outcome().map(|_| ())
    }

    /// Joins a team that takes this one's algorithms, timeout and wire.
    pub(crate) fn join_from(&self, origin: Origin, options: JoinOptions) -> Result<Team> {
        let child = Self::join(
            self.0.queue.clone(),
            options.algorithms(&self.0.algorithms).request(origin),
        )?;
        child.set_timeout(self.timeout());
        child.set_wire(self.wire());
        Ok(child)
    }

    fn command(&self, verb: Verb) -> Result<Completion> {
        self.ask(Descriptor::new(verb, self.0.handle), None)
    }

    pub(crate) fn ask(
        &self,
        descriptor: Descriptor,
        timeout: Option<Duration>,
    ) -> Result<Completion> {
        let queue = self.queue();
        let receipts = queue.reserve(1)?;
        queue.push(&Descriptor { receipt: receipts[0], ..descriptor });
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        if !queue.sleep_until(|| queue.is_settled(&receipts), deadline) {
            queue.abandon(receipts, Box::new(()));
            return Err(error!(
                TimedOut,
                "not every rank of team {:?} that lives has called this in time",
                self.name()
            ));
        }
        let completion = queue.completion(receipts[0]);
        queue.release(&receipts);
        completion
    }

    pub(crate) fn submit(&self, operation: &Operation) -> Result<Request<()>> {
        let prepared = Prepared::new(&self.target(), operation, Timing::AtPosting)?;
        self.submit_prepared(&prepared, || self.next_sequence(&prepared))
    }

    /// Takes a number only once nothing can fail, so that an error leaves the ranks in step.
    pub(crate) fn submit_prepared(
        &self,
        prepared: &Prepared,
        number: impl FnOnce() -> u64,
    ) -> Result<Request<()>> {
        let receipts = self.queue().reserve(1)?;
        let mut descriptor = Descriptor { receipt: receipts[0], ..prepared.snapshot() };
        descriptor.id.sequence = number();
        self.queue().push(&descriptor);
        Ok(Request::of_many(
            self.queue().clone(),
            receipts,
            smallvec![prepared.label(self.shared_name(), descriptor.id.sequence)],
        ))
    }

    pub(crate) fn next_sequence(&self, prepared: &Prepared) -> u64 {
        let lane = prepared.descriptor.id.lane;
        if lane == self.ordinary_lane() {
            return self.0.ordinary_posts.fetch_add(1, Relaxed);
        }
        let mut transfers = lock(&self.0.transfers);
        let next = transfers.entry((lane, prepared.kind)).or_default();
        std::mem::replace(next, *next + 1)
    }

    pub(crate) fn target(&self) -> Target<'_> {
        let Member { queue, name, handle, rank, size, .. } = &*self.0;
        let (ordinary_lane, timeout) = (self.ordinary_lane(), self.timeout());
        Target {
            queue,
            name,
            handle: *handle,
            rank: Rank(*rank),
            size: *size,
            ordinary_lane,
            timeout,
            wire: self.wire(),
        }
    }

    pub(crate) fn ordinary_lane(&self) -> Lane {
        Lane::collective(self.0.first_tag)
    }

    pub(crate) fn new_lane(&self) -> Lane {
        let number = self.0.persistent_lanes.fetch_add(1, Relaxed) + 1;
        Lane::collective(self.0.first_tag.wrapping_add(number))
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.0.timeout.load(Relaxed)))
            .filter(|timeout| !timeout.is_zero())
    }

    pub(crate) fn queue(&self) -> &Arc<Queue> {
        &self.0.queue
    }

    pub(crate) fn children(&self) -> &Mutex<HashMap<Key, u64>> {
        &self.0.children
    }

    pub(crate) fn handle(&self) -> u32 {
        self.0.handle
    }

    pub(crate) fn shared_name(&self) -> Arc<str> {
        self.0.name.clone()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.shared.is_none() && self.queue.connection.owner.is_this_process() {
            self.queue.push(&Descriptor::new(Verb::Leave, self.handle));
        }
    }
}

impl std::fmt::Debug for Team {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Team")
            .field("name", &self.name())
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}
