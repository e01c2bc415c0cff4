//! One rank's membership of a team.
#![allow(unsafe_code)]

use crate::memory::data::sealed::Describe;
use crate::memory::vouched::Vouched;
use crate::node::{Outcome, SharedName, Witness};
use crate::posting::prepare::{Prepared, Target, Timing};
use crate::posting::queue::Queue;
use crate::teams::order::{Lineage, Order};
use crate::waiting::node_request::{NodeRequest, Sponsor};
use crate::waiting::pending::{Label, Pending, Standing};
use crate::waiting::request::holding;
use crate::{Collective, Data, Failure, JoinOptions, Owned, Request, Result, Wire};
use dpucoll_common::auth::Key;
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::{Completion, Descriptor, Lane, Verb};
use dpucoll_common::error::Context;
use dpucoll_common::limits::MAX_NAME_BYTES;
use dpucoll_common::team::{Formation, Origin};
use dpucoll_common::types::{Kind, Rank};
use dpucoll_common::{ErrorKind, error, lock};
use foldhash::HashMap;
use smallvec::smallvec;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

struct Member {
    queue: Arc<Queue>,
    handle: u32,
    rank: u32,
    size: u32,
    standing: Arc<Standing>,
    algorithms: String,
    /// For a [channel](Team::channel), the membership that it shares.
    shared: Option<Team>,
    /// Its lanes' tags count from here.
    first_tag: u64,
    /// In milliseconds, or zero.
    timeout: AtomicU64,
    wire: AtomicU8,
    order: Order,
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
    /// Joins a team that has an id, of which `token` is the secret part.
    pub(crate) fn found(
        queue: Arc<Queue>,
        origin: Origin,
        token: Key,
        options: JoinOptions,
    ) -> Result<Self> {
        let secret = (!options.keeps_to_agent && options.algorithms.is_empty()).then_some(token);
        Self::join(queue, origin, options, secret, None)
    }

    fn join(
        queue: Arc<Queue>,
        origin: Origin,
        options: JoinOptions,
        secret: Option<Key>,
        lineage: Option<Lineage>,
    ) -> Result<Self> {
        static HANDLES: AtomicU32 = AtomicU32::new(1);
        let job_rank =
            queue.job_rank.get_or_init(|| crate::connecting::job::rank().unwrap_or(options.rank));
        let request = options.clone().request(origin, *job_rank);
        request.check()?;
        let bytes = serde_json::to_vec(&request)
            .or_fail(ErrorKind::InvalidArgument, "cannot describe the team")?;
        let handle = HANDLES.fetch_add(1, Relaxed);
        // If the agent refuses, it says so to every later request on this handle.
        queue.tell(Descriptor::new(Verb::Join, handle), &bytes)?;
        let standing = Standing::named(options.name.clone());
        let witness = Witness { queue, handle, is_same_team: true, name: None };
        let order = Order::new(secret, lineage, witness, standing);
        Ok(Self::of(order, options, None))
    }

    fn of(order: Order, options: JoinOptions, channel: Option<(Team, u64)>) -> Self {
        let (shared, first_tag) = channel.unzip();
        Self(Arc::new(Member {
            queue: order.witness.queue.clone(),
            handle: order.witness.handle,
            rank: options.rank,
            size: options.size,
            standing: order.standing.clone(),
            algorithms: options.algorithms,
            shared,
            first_tag: first_tag.unwrap_or(0),
            timeout: AtomicU64::new(0),
            wire: AtomicU8::new(Wire::Exact as u8),
            order,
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
        let order = Order::new(None, None, self.0.order.witness.clone(), self.standing());
        Self::of(order, options, Some((shared, name)))
    }

    /// For the MPI layer, whose segment has all of this team's ranks on the node, in their order.
    #[doc(hidden)]
    pub fn witness(&self, name: SharedName) -> Witness {
        Witness { is_same_team: false, name: Some(name), ..self.0.order.witness.clone() }
    }

    /// For the MPI layer: counts a collective that another rank of this node posts for all of them.
    #[doc(hidden)]
    pub fn skip_collective(&self) {
        self.0.order.next_for_agent(&Call::new(Kind::Barrier, crate::DataType::U8, 0));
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
        &self.0.standing.name
    }

    /// For dpucoll's bindings, whose programs name a team after making it: the name in errors and on the agent.
    #[doc(hidden)]
    pub fn rename(&self, name: &str) -> Result<()> {
        let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
        *lock(&self.0.standing.new_name) = Some(name.into());
        self.queue().tell(Descriptor::new(Verb::Rename, self.0.handle), name.as_bytes())
    }

    /// Waits until every rank has joined.
    pub fn ready(&self) -> Result<()> {
        self.nodes().map(|_| ())
    }

    /// How many agents the ranks are behind. It waits until every rank has joined.
    pub fn nodes(&self) -> Result<u32> {
        match self.0.order.formation.get() {
            Some(formation) => Ok(formation.nodes),
            None => self.await_formation().map(|(formation, _)| formation.nodes),
        }
    }

    /// Also gives the agent's last algorithm.
    fn await_formation(&self) -> Result<(Formation, String)> {
        let completion = self.command(Verb::AwaitTeam)?;
        let answer = completion
            .outcome()
            .map_err(|error| error.within(format_args!("cannot form team {:?}", self.name())))?;
        let (formation, algorithm) =
            Formation::parse(answer).ok_or_else(|| self.queue().connection.unexpected())?;
        Ok((
            *self.0.order.formation.get_or_init(|| formation),
            String::from_utf8_lossy(algorithm).into(),
        ))
    }

    /// The algorithm of the last operation that finished on this node, for `dpucoll perf`.
    #[doc(hidden)]
    pub fn last_algorithm(&self) -> Result<String> {
        let (_, agents) = self.await_formation()?;
        Ok(if self.0.order.was_last_in_engine() { "by-ranks".into() } else { agents })
    }

    /// Posts an operation, which keeps `data` until it has finished.
    pub fn post<D: Owned>(
        &self,
        collective: Collective,
        mut data: D,
    ) -> Result<Request<D>, Failure<D>> {
        let operation = data.describe(collective);
        // SAFETY: the request keeps `data`, whose elements do not move with it.
        holding(self.submit(unsafe { operation.vouch() }), data)
    }

    /// Posts an operation and waits for it, so that `data` may be borrowed.
    pub fn run<D: Data>(&self, collective: Collective, mut data: D) -> Result<()> {
        let operation = Describe::describe(&mut data, collective).awaited(true);
        // SAFETY: `data` is held until the wait has returned.
        Ok(self.submit(unsafe { operation.vouch() })?.wait()?)
    }

    /// For the torch backend: finishes once some rank waits to send to this one with `tag`.
    #[doc(hidden)]
    pub fn probe(&self, tag: u64) -> Result<Request<()>> {
        let receipts = self.queue().reserve(1)?;
        let mut descriptor = Descriptor::new(Verb::Probe, self.0.handle);
        (descriptor.receipt, descriptor.id.lane.tag) =
            (receipts[0], tag.wrapping_add(self.0.first_tag));
        self.queue().push(&descriptor);
        let labels = smallvec![Label::of_probe(self.standing())];
        Ok(Request::on_agent(Pending::new(self.queue().clone(), receipts, labels)))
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

    pub(crate) fn wire(&self) -> Wire {
        Wire::from_repr(self.0.wire.load(Relaxed)).unwrap_or_default()
    }

    /// Fails the team on every rank, which ends all its operations.
    pub fn abort(&self) -> Result<()> {
        let answer = self.command(Verb::Abort);
        self.0.standing.note_failure();
        answer?.outcome().map(|_| ())
    }

    /// Joins a team that takes this one's algorithms, timeout and wire.
    pub(crate) fn join_from(&self, origin: Origin, options: JoinOptions) -> Result<Team> {
        let order = &self.0.order;
        let (secret, lineage) = match &origin {
            Origin::Child { salt, members, .. } => {
                let lineage = order.descend(bytemuck::cast_slice(members));
                (order.secret().map(|secret| secret.derive("child", &salt.0)), lineage)
            }
            // Survivors start afresh, since the dead may hold parts of the old segment.
            _ => (
                order
                    .secret()
                    .map(|secret| secret.derive("survivors", &options.size.to_le_bytes())),
                None,
            ),
        };
        let options = options.algorithms(&self.0.algorithms);
        let child = Self::join(self.0.queue.clone(), origin, options, secret, lineage)?;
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
        let receipts = queue.reserve_for_command()?;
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

    pub(crate) fn submit(&self, operation: Vouched<'_>) -> Result<Request<()>> {
        let target = self.target();
        if !operation.collective.kind.is_point_to_point()
            && let Some(begun) = self.0.order.start_in_engine(&target, operation)
        {
            return Ok(Request::on_node(NodeRequest::new(
                begun,
                self.0.clone(),
                &operation.collective,
            )));
        }
        let prepared = Prepared::new(&target, operation, Timing::AtPosting)?;
        self.submit_prepared(&prepared, || self.next_sequence(&prepared)).map(Request::on_agent)
    }

    /// Takes a number only once nothing can fail, so that an error leaves the ranks in step.
    pub(crate) fn submit_prepared(
        &self,
        prepared: &Prepared,
        number: impl FnOnce() -> u64,
    ) -> Result<Pending> {
        let receipts = self.queue().reserve(1)?;
        let mut descriptor = Descriptor { receipt: receipts[0], ..prepared.snapshot() };
        descriptor.id.sequence = number();
        self.queue().push(&descriptor);
        let labels = smallvec![Label::new(prepared, self.standing(), descriptor.id.sequence)];
        Ok(Pending::new(self.queue().clone(), receipts, labels))
    }

    pub(crate) fn next_sequence(&self, prepared: &Prepared) -> u64 {
        let lane = prepared.descriptor.id.lane;
        if lane == self.ordinary_lane() {
            return self.0.order.next_for_agent(&prepared.call);
        }
        let mut transfers = lock(&self.0.transfers);
        let next = transfers.entry((lane, prepared.call.kind)).or_default();
        std::mem::replace(next, *next + 1)
    }

    pub(crate) fn target(&self) -> Target<'_> {
        let Member { queue, standing, handle, rank, size, .. } = &*self.0;
        let (ordinary_lane, timeout) = (self.ordinary_lane(), self.timeout());
        Target {
            queue,
            name: &standing.name,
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

    pub(crate) fn algorithms(&self) -> &str {
        &self.0.algorithms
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

    pub(crate) fn standing(&self) -> Arc<Standing> {
        self.0.standing.clone()
    }

    pub(crate) fn order(&self) -> &Order {
        &self.0.order
    }
}

impl Sponsor for Member {
    fn check_process(&self) -> Result<()> {
        self.queue.connection.owner.check()
    }

    fn note_end(&self, kind: Kind, number: u64, outcome: Result<Outcome>) -> Result<Outcome> {
        let outcome = outcome.map_err(|error| self.standing.blame(error, kind, number))?;
        self.order.note_end(number, outcome == Outcome::Done);
        Ok(outcome)
    }

    fn post_to_agent(self: Arc<Self>, operation: Vouched<'_>, number: u64) -> Result<Pending> {
        let team = Team(self);
        let prepared = Prepared::new(&team.target(), operation, Timing::AtPosting);
        // The others would wait for it for ever.
        let posted = prepared.and_then(|prepared| team.submit_prepared(&prepared, || number));
        posted.inspect_err(|_| _ = team.abort())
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
