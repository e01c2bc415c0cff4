//! One completion queue and one receive queue for many connections, so that neither the cost of a
//! poll nor pinned memory grows with each.

use super::device::{created, done};
use super::memory::explain;
use super::{Access, Domain, Local};
use crate::error::Context;
use crate::memory::Mapping;
use crate::{Error, ErrorKind, Result, ensure, lock};
use foldhash::HashMap;
use ibverbs_sys::{self as ffi, ibv_wc_status as Status};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

/// Marks the ids of receives.
const RECEIVE: u64 = 1 << 63;
/// A flood from some connections must not keep the caller here.
const MOST_BATCHES: usize = 64;

#[derive(Clone, Copy)]
pub struct Capacity {
    pub receives: u32,
    /// Slots for messages that are too large for a connection's own.
    pub large_sends: u32,
    pub message_bytes: usize,
    /// The depths of all its connections together. Some cards cannot make a completion queue larger later.
    pub sends: u32,
}

/// What has happened to one connection since it last looked.
#[derive(Default)]
pub(super) struct News {
    /// The id of its last work that has finished.
    pub finished: Option<u64>,
    /// Each one's length and immediate data.
    pub messages: Vec<(usize, u32)>,
    pub bytes: Vec<u8>,
    pub failure: Option<Status::Type>,
}

#[derive(Default)]
struct Member {
    news: News,
    label: Option<usize>,
    is_listed: bool,
    depth: u32,
}

#[derive(Default)]
struct State {
    /// By queue pair.
    members: HashMap<u32, Member>,
    with_news: Vec<u32>,
    free_slots: Vec<u32>,
    /// Completions of sends that could be waiting at once.
    demand: u32,
    /// Connections that have ended with no word from the device on their last receive.
    departures: u32,
    failure: Option<Error>,
}

/// Its descriptor becomes readable on the first completion after `arm`.
pub struct Hub {
    channel: *mut ffi::ibv_comp_channel,
    pub(super) completions: *mut ffi::ibv_cq,
    pub(super) receives: *mut ffi::ibv_srq,
    /// For receives, and then for large sends.
    slots: Local,
    pub(super) capacity: Capacity,
    state: Mutex<State>,
    pub domain: Arc<Domain>,
}

// SAFETY: libibverbs allows its objects to be used from any thread.
unsafe impl Send for Hub {}
// SAFETY: as above.
unsafe impl Sync for Hub {}

/// A slot for a large send, which goes back when this is dropped.
pub(super) struct Loan(Arc<Hub>, u32);

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.0.state).free_slots.push(self.1);
    }
}

impl AsFd for Hub {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }
}

impl Hub {
    /// Hubs with different numbers for `core` get their interrupts on different cores, as far as the device allows.
    pub fn new(domain: Arc<Domain>, mut capacity: Capacity, core: usize) -> Result<Arc<Self>> {
        let device = domain.device.clone();
        capacity.receives = capacity.receives.min(device.limits.max_srq_wr as u32);
        capacity.sends =
            capacity.sends.min((device.limits.max_cqe as u32).saturating_sub(capacity.receives));
        let Capacity { receives, large_sends, message_bytes, sends } = capacity;
        ensure!(receives > 0, System, "{} has no shared receive queues", device.name);
        let memory = Mapping::anonymous((receives + large_sends) as usize * message_bytes)?;
        let free_slots = (receives..receives + large_sends).collect();
        let mut hub = Self {
            channel: null_mut(),
            completions: null_mut(),
            receives: null_mut(),
            slots: Local::of(&domain, memory, Access::Messages)?,
            capacity,
            state: Mutex::new(State { free_slots, ..State::default() }),
            domain,
        };
        let attr = ffi::ibv_srq_attr { max_wr: receives, max_sge: 1, srq_limit: 0 };
        let mut wish = ffi::ibv_srq_init_attr { attr, srq_context: null_mut() };
        // SAFETY: each object is made from live ones, and `drop` skips those that were not made.
        let mut create = || unsafe {
            hub.channel = created(ffi::ibv_create_comp_channel(device.context))?;
            rustix::io::ioctl_fionbio(&hub, true)?;
            let (entries, vector) =
                ((receives + sends) as i32, (core % device.interrupt_vectors()) as i32);
            hub.completions = created(ffi::ibv_create_cq(
                device.context,
                entries,
                null_mut(),
                hub.channel,
                vector,
            ))?;
            hub.receives = created(ffi::ibv_create_srq(hub.domain.raw, &mut wish))?;
            Ok(())
        };
        create()
            .map_err(|cause| explain(format_args!("create queues on {}", device.name), &cause))?;
        (0..receives).try_for_each(|slot| hub.expect_message(slot))?;
        Ok(Arc::new(hub))
    }

    fn slot(&self, slot: u32, len: usize) -> Local {
        let size = self.capacity.message_bytes;
        self.slots.part(slot as usize * size, len.min(size))
    }

    fn expect_message(&self, slot: u32) -> Result<()> {
        let mut entry = self.slot(slot, usize::MAX).entry();
        let (wr_id, next) = (RECEIVE | u64::from(slot), null_mut());
        let mut work = ffi::ibv_recv_wr { wr_id, sg_list: &raw mut entry, num_sge: 1, next };
        // SAFETY: the slot is registered, and outlives the queue.
        let status =
            self.domain.device.operations().post_srq_recv.map_or(libc::ENOSYS, |post| unsafe {
                post(self.receives, &mut work, &mut null_mut())
            });
        done(status).or_fail(ErrorKind::System, "cannot post an RDMA receive")
    }

    pub(super) fn lend(self: &Arc<Self>, len: usize) -> Option<(Local, Loan)> {
        let slot = lock(&self.state).free_slots.pop()?;
        Some((self.slot(slot, len), Loan(self.clone(), slot)))
    }

    /// Makes room for every work request of a new queue pair, since on an error each one completes.
    pub(super) fn admit(&self, number: u32, depth: u32) -> Result<()> {
        let (state, device) = (&mut *lock(&self.state), &self.domain.device);
        ensure!(
            state.demand + depth <= self.capacity.sends,
            LimitReached,
            "{} has no room for more connections",
            device.name
        );
        state.demand += depth;
        state.members.insert(number, Member { depth, ..Member::default() });
        Ok(())
    }

    /// For a queue pair in the error state. `destroy` may discard its completions, so they are taken first: receives
    /// among them must be posted again. None is left for a later queue pair with that number.
    pub(super) fn dismiss(&self, number: u32, destroy: impl FnOnce()) -> News {
        let is_clean = self.domain.device.await_last_receive(number);
        let state = &mut *lock(&self.state);
        while self.drain(state) {}
        destroy();
        while self.drain(state) {}
        let member = state.members.remove(&number).unwrap_or_default();
        state.demand -= member.depth;
        state.departures += u32::from(!is_clean);
        member.news
    }

    /// Whether a new connection should use it. Room is kept for those that return with their port, and each that has
    /// ended with no word from the device may have taken a receive with it.
    pub fn is_fit(&self) -> bool {
        let (state, capacity) = (lock(&self.state), self.capacity);
        state.failure.is_none()
            && state.demand < capacity.sends / 4 * 3
            && state.departures < capacity.receives / 2
    }

    pub(super) fn label(&self, number: u32, label: usize) {
        lock(&self.state).members.entry(number).and_modify(|member| member.label = Some(label));
    }

    /// Sorts what has completed by connection. `with_news` gets the labels of those that have news.
    pub fn poll(&self, with_news: impl FnMut(usize)) {
        let state = &mut *lock(&self.state);
        self.drain(state);
        if state.failure.is_some() {
            return state.members.values().filter_map(|member| member.label).for_each(with_news);
        }
        let State { members, with_news: numbers, .. } = state;
        let label = |number| {
            let member = members.get_mut(&number)?;
            member.is_listed = false;
            member.label
        };
        numbers.drain(..).filter_map(label).for_each(with_news);
    }

    /// Swaps a connection's news for an empty record.
    pub(super) fn take(&self, number: u32, news: &mut News) -> Result<()> {
        let state = &mut *lock(&self.state);
        state.members.entry(number).and_modify(|member| std::mem::swap(&mut member.news, news));
        self.domain.device.fault.get().or(state.failure.as_ref()).cloned().map_or(Ok(()), Err)
    }

    /// Returns whether more may be waiting.
    fn drain(&self, state: &mut State) -> bool {
        if state.failure.is_some() {
            return false;
        }
        let outcome = self.domain.device.fault.get().cloned().map_or_else(|| self.sort(state), Err);
        outcome.map_err(|error| state.failure = Some(error)).unwrap_or(false)
    }

    fn sort(&self, state: &mut State) -> Result<bool> {
        let mut batch = [ffi::ibv_wc::default(); 16];
        for _ in 0..MOST_BATCHES {
            // SAFETY: the batch has the room that is stated.
            let count = self.domain.device.operations().poll_cq.map_or(-1, |poll| unsafe {
                poll(self.completions, batch.len() as i32, batch.as_mut_ptr())
            });
            ensure!(count >= 0, System, "cannot poll the RDMA completion queue");
            batch[..count as usize].iter().try_for_each(|own| self.file(own, state))?;
            if (count as usize) < batch.len() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn file(&self, completion: &ffi::ibv_wc, state: &mut State) -> Result<()> {
        let slot = (completion.wr_id() & RECEIVE != 0).then_some(completion.wr_id() as u32);
        if let Some(Member { news, is_listed, .. }) = state.members.get_mut(&completion.qp_num) {
            if !std::mem::replace(is_listed, true) {
                state.with_news.push(completion.qp_num);
            }
            match (completion.error(), slot) {
                (Some((status, _)), _) => news.failure = news.failure.or(Some(status)),
                (None, None) => news.finished = Some(completion.wr_id()),
                (None, Some(slot)) => {
                    let window = self.slot(slot, completion.len()).window;
                    window.append_to(&mut news.bytes);
                    let immediate = u32::from_be(completion.imm_data().unwrap_or(0));
                    news.messages.push((window.len(), immediate));
                }
            }
        }
        slot.map_or(Ok(()), |slot| self.expect_message(slot))
    }

    /// The caller must poll once more afterwards.
    pub fn arm(&self) {
        // SAFETY: the queue is live.
        self.domain
            .device
            .operations()
            .req_notify_cq
            .map(|notify| unsafe { notify(self.completions, 0) });
    }

    /// Call when its descriptor has become readable.
    pub fn answer(&self) {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is live, and each event is acknowledged at once.
        unsafe {
            while ffi::ibv_get_cq_event(self.channel, &mut queue, &mut context) == 0 {
                ffi::ibv_ack_cq_events(queue, 1);
            }
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        if self.domain.device.is_ours() {
            // SAFETY: every queue pair held this hub, and has gone.
            unsafe {
                self.receives.as_mut().map(|queue| ffi::ibv_destroy_srq(queue));
                self.completions.as_mut().map(|queue| ffi::ibv_destroy_cq(queue));
                self.channel.as_mut().map(|channel| ffi::ibv_destroy_comp_channel(channel));
            }
        }
    }
}
