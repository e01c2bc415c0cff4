//! The order of one rank's ordinary collectives on a team, and its way into the node engine.
//!
//! A team uses the engine if all its ranks are behind one agent or, with agents on cards, to combine each node's ranks
//! first. Nothing waits for that to be set up: each post takes
//! the next step, and calls go to the agent, with the same bits, until every rank has the segment.

#![allow(unsafe_code)]

use crate::memory::vouched::Vouched;
use crate::node::route::{self, Circumstances};
use crate::node::{
    Buffers, Entrance, LocalTeam, MAX_RANKS, Segment, Sharing, Task, Timeout, Wish, Witness, Work,
};
use crate::posting::combining::Combining;
use crate::posting::prepare::Target;
use crate::posting::queue::Receipts;
use crate::waiting::pending::Standing;
use dpucoll_common::auth::Key;
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::{Descriptor, Verb};
use dpucoll_common::lock;
use dpucoll_common::team::Formation;
use dpucoll_common::types::Kind;
use smallvec::SmallVec;
use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

/// A team that makes fewer calls is not worth a segment.
const FIRST_STEP_AT: u64 = 2;
/// After these first steps, a sharing that is held up gets one this often.
const EAGER_STEPS: u32 = 16;
const STEP_EVERY: Duration = Duration::from_millis(1);

/// A team on one node and all that are drawn from it, which share a segment.
struct Family {
    /// With its steps so far, and the time of the last.
    sharing: Mutex<(Sharing, u32, Instant)>,
    is_over: AtomicBool,
}

impl Family {
    fn step(&self) {
        if self.is_over.load(Relaxed) {
            return;
        }
        let (sharing, steps, last) = &mut *lock(&self.sharing);
        if *steps < EAGER_STEPS || last.elapsed() >= STEP_EVERY {
            sharing.step();
            (*steps, *last) = (steps.saturating_add(1), Instant::now());
            self.is_over.store(sharing.is_over(), Relaxed);
        }
    }

    fn segment(&self) -> Option<Arc<Segment>> {
        lock(&self.sharing).0.segment().cloned()
    }
}

/// A team's part in its family.
pub struct Lineage {
    family: Arc<Family>,
    /// By rank, its rank in the family's first team.
    places: Vec<u32>,
}

#[derive(Default)]
struct Count {
    next: u64,
    /// Its question whether the team has formed.
    inquiry: Option<Receipts>,
    /// Calls that are in the engine, or have failed there.
    unfinished: SmallVec<[u64; 8]>,
    /// The one of them that uses the team's blocking rounds.
    blocking: Option<u64>,
    was_last_in_engine: bool,
}

pub struct Order {
    /// Known to the team's ranks alone. `None` for a team that keeps to the agent.
    secret: Option<Key>,
    pub witness: Witness,
    pub standing: Arc<Standing>,
    pub formation: OnceLock<Formation>,
    lineage: OnceLock<Lineage>,
    /// `None` inside if the segment was full.
    local: OnceLock<Option<Arc<LocalTeam>>>,
    count: Mutex<Count>,
}

/// Of the team's part on this node.
fn name_of(formation: &Formation) -> Vec<u8> {
    [&formation.serial.to_le_bytes()[..], &formation.node.to_le_bytes()].concat()
}

/// A call that has begun in the engine.
pub struct Begun {
    pub work: Work<'static, Arc<LocalTeam>>,
    pub number: u64,
    /// Set if that is only the first of its stages.
    pub combining: Option<Box<Combining>>,
}

impl Order {
    pub fn new(
        secret: Option<Key>,
        lineage: Option<Lineage>,
        witness: Witness,
        standing: Arc<Standing>,
    ) -> Self {
        let (formation, local, count) = Default::default();
        let lineage = lineage.map_or_else(OnceLock::new, OnceLock::from);
        Self { secret, witness, standing, formation, lineage, local, count }
    }

    pub fn secret(&self) -> Option<Key> {
        self.secret
    }

    /// `None` unless the team is known to have a use for the engine on this node.
    fn lineage(&self) -> Option<&Lineage> {
        let (secret, formation) = self.secret.zip(self.formation.get())?;
        let Formation { nodes, local_rank, local_size, .. } = *formation;
        let found = || {
            let sharing =
                Sharing::new(secret.derive("family", &name_of(formation)), local_rank, local_size);
            let family =
                Family { sharing: Mutex::new((sharing, 0, Instant::now())), is_over: false.into() };
            Lineage { family: Arc::new(family), places: (0..local_size).collect() }
        };
        let has_use = nodes == 1 || self.witness.queue.connection.welcome.is_on_card;
        (has_use && (2..=MAX_RANKS).contains(&local_size)).then(|| self.lineage.get_or_init(found))
    }

    fn is_on_one_node(&self) -> bool {
        self.formation.get().is_some_and(|formation| formation.nodes == 1)
    }

    /// That of a team of these ranks or, with none listed, of all. This one must be known to have formed.
    pub fn descend(&self, members: &[u32]) -> Option<Lineage> {
        let Lineage { family, places } = self.lineage().filter(|_| self.is_on_one_node())?;
        let listed = members.iter().filter_map(|rank| places.get(*rank as usize).copied());
        Some(Lineage {
            family: family.clone(),
            places: if members.is_empty() { places.clone() } else { listed.collect() },
        })
    }

    /// The engine, if it may take the next call.
    fn usable(&self) -> Option<&Arc<LocalTeam>> {
        let local = self.local.get()?.as_ref()?;
        self.lineage.get()?.family.step();
        let is_sound = local.failed_rank().is_none() && !self.standing.has_failed();
        (is_sound && self.witness.queue.is_agent_alive()).then_some(local)
    }

    /// Takes a step towards the engine.
    fn approach(&self, count: &mut Count) -> Option<()> {
        let secret =
            self.secret.filter(|_| count.next >= FIRST_STEP_AT && !self.standing.has_failed())?;
        self.inquire(count);
        let Lineage { family, places } = self.lineage()?;
        family.step();
        let (segment, name) =
            (family.segment()?, secret.derive("team", &name_of(self.formation.get()?)));
        let local =
            LocalTeam::join(segment, self.witness.clone(), name, places.clone(), count.next)
                .map(Arc::new);
        let local = self.local.get_or_init(|| local).as_ref()?;
        self.standing.local.set(Arc::downgrade(local)).ok()
    }

    fn inquire(&self, count: &mut Count) {
        let Witness { queue, handle, .. } = &self.witness;
        if let Some(receipts) = count.inquiry.take_if(|receipts| queue.is_settled(receipts)) {
            let answer = queue.completion(receipts[0]).ok();
            queue.release(&receipts);
            match answer.as_ref().and_then(|answer| Formation::parse(answer.outcome().ok()?)) {
                Some((formation, _)) => _ = self.formation.set(formation),
                None => self.standing.note_failure(),
            }
        } else if count.inquiry.is_none()
            && self.formation.get().is_none()
            && let Ok(receipts) = queue.reserve_for_command()
        {
            queue.push(&Descriptor {
                receipt: receipts[0],
                ..Descriptor::new(Verb::AwaitTeam, *handle)
            });
            count.inquiry = Some(receipts);
        }
    }

    /// Starts an ordinary collective in the engine. `None` if it is for the agent, which
    /// also has the errors of a call that is wrong.
    pub fn start_in_engine(&self, team: &Target<'_>, operation: Vouched<'_>) -> Option<Begun> {
        self.local.get()?.as_ref().filter(|_| operation.trigger.is_none())?;
        let (call, extent, [input, output]) = team.check(&operation).ok()?;
        let local = self.usable()?;
        // SAFETY: the operation is vouched for, and the extent lies within its buffers.
        let buffers =
            unsafe { Buffers::new([input.address, output.address], extent, call.in_place) };
        let is_library = |address, bytes| {
            Some(bytes == 0 || team.queue.allocator.find(address, bytes as usize).ok()?.is_some())
        };
        let are_library =
            is_library(input.address, extent.input)? & is_library(output.address, extent.output)?;

        let mut count = lock(&self.count);
        let own = Circumstances {
            blocks: operation.is_awaited && count.blocking.is_none(),
            is_at_hand: are_library || buffers.are_host_memory(),
            mapped_bytes: (are_library && !team.queue.connection.is_remote)
                .then_some(buffers.bytes()),
        };
        let is_patient = operation.collective.hints & Descriptor::PATIENT != 0;
        let limit = operation.collective.timeout.or(team.timeout);
        let timeout = limit.map(|limit| Timeout { limit, since: (!is_patient).then(Instant::now) });
        let (call, buffers, combining, wish) = if self.is_on_one_node() {
            let wish = route::wish(&call, team.size, own);
            (call, buffers, None, wish)
        } else if route::combines_first(&call, team.size, own) {
            let combining = Box::new(Combining::new(local.clone(), call, buffers, timeout));
            let (call, buffers) = combining.reduction();
            (call, buffers, Some(combining), Wish::Here)
        } else {
            return None;
        };
        let number = count.next;
        if wish != Wish::Here {
            return None;
        }
        let Entrance::Slot(ticket) = local.enter(number, wish) else { return None };
        (count.next, count.was_last_in_engine) = (number + 1, combining.is_none());
        count.unfinished.push(number);
        if !route::is_small(&call, local.size()) {
            count.blocking = Some(number);
        }
        let plan = Cow::Owned(local.plan_posted(call));
        let mut work =
            Work::posted(local.clone(), ticket, Task { plan, buffers, number, timeout }, wish);
        work.post();
        Some(Begun { work, number, combining })
    }

    /// Numbers a call that goes to the agent, and tells any rank that has begun it in the engine.
    pub fn next_for_agent(&self, call: &Call) -> u64 {
        let mut count = lock(&self.count);
        if self.local.get().is_none() {
            self.approach(&mut count);
        }
        let number = count.next;
        if let Some(local) = self.usable()
            && let Entrance::Slot(ticket) = local.enter(number, Wish::Agent)
        {
            // The call's own blocks and root may be of ranks on other nodes.
            let call = if self.is_on_one_node() {
                call.clone()
            } else {
                Call::new(Kind::Barrier, call.dtype, 0)
            };
            let plan = Cow::Owned(local.plan_posted(call));
            let task = Task { plan, buffers: Buffers::NONE, number, timeout: None };
            Work::posted(&**local, ticket, task, Wish::Agent).post();
        }
        (count.next, count.was_last_in_engine) = (number + 1, false);
        number
    }

    /// The engine has finished a call, or has passed it to the agent.
    pub fn note_end(&self, number: u64, is_done: bool) {
        let mut count = lock(&self.count);
        count.unfinished.retain(|other| *other != number);
        count.blocking.take_if(|other| *other == number);
        count.was_last_in_engine &= is_done;
    }

    pub fn was_last_in_engine(&self) -> bool {
        lock(&self.count).was_last_in_engine
    }

    /// How many calls it has made, and the first that the engine has not finished.
    pub fn progress(&self) -> (u64, Option<u64>) {
        let count = lock(&self.count);
        (count.next, count.unfinished.iter().min().copied())
    }
}

impl Drop for Order {
    fn drop(&mut self) {
        if self.witness.queue.connection.owner.is_this_process()
            && let Some(receipts) = lock(&self.count).inquiry.take()
        {
            self.witness.queue.abandon(receipts, Box::new(()));
        }
    }
}
