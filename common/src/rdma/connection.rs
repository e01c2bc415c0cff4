//! A reliable connection: messages, reads and writes.
//!
//! Work is staged and then posted in one call, and only work that someone waits for is signalled.
//! The connection holds all memory that it uses until the device is done with it. A message's
//! immediate data returns credit in its low half, and carries the caller's note in its high half.

use super::device::done;
use super::hub::{Loan, News};
use super::queue_pair::QueuePair;
use super::{Access, Endpoint, Hub, Local, Place, Remote};
use crate::error::Context;
use crate::memory::Mapping;
use crate::{Error, ErrorKind, Result, error};
use ibverbs_sys::{
    self as ffi, ibv_send_flags as Flags, ibv_wc_status as Status, ibv_wr_opcode as Opcode,
};
use std::collections::VecDeque;
use std::ffi::CStr;
use std::sync::Arc;

/// Smaller transfers share the signal of the last one in their batch.
const OWN_SIGNAL_BYTES: usize = 16 << 10;
/// Credits that only messages with no body may use, so that credit can always be returned.
const RESERVED_CREDITS: u32 = 2;

#[derive(Clone, Copy)]
pub struct Shape {
    /// Entries in the send queue, if the device has room for them.
    pub depth: u32,
    /// Each entry has a slot of this size, for a message or a write from a slice.
    pub slot_bytes: usize,
    pub inline_bytes: u32,
    /// The hub is this connection's alone, so the other end may count on its receives.
    pub has_credits: bool,
    pub access: Access,
}

pub enum Event<'a, T> {
    Finished(T),
    Message { body: &'a [u8], note: u16 },
}

struct Posted<T> {
    token: Option<T>,
    is_read: bool,
    _memory: Local,
    loan: Option<Loan>,
}

pub struct Connection<T> {
    /// First, so that the device has stopped before any memory goes.
    pair: QueuePair,
    slots: Local,
    shape: Shape,
    news: News,
    staged: Vec<(ffi::ibv_send_wr, ffi::ibv_sge)>,
    /// Work that is staged or with the device. The first has the id `retired`.
    posted: VecDeque<Posted<T>>,
    retired: u64,
    last_signal: u64,
    reads_left: u8,
    credits: u32,
    owed: u32,
}

// SAFETY: the pointers in staged work are set just before posting, and point into `self`.
unsafe impl<T: Send> Send for Connection<T> {}

impl<T> Connection<T> {
    pub fn new(hub: &Arc<Hub>, place: &Place, mut shape: Shape) -> Result<Self> {
        shape.depth = shape.depth.min(place.device.limits.max_qp_wr as u32);
        let memory = Mapping::anonymous(shape.depth as usize * shape.slot_bytes)?;
        Ok(Self {
            slots: Local::of(&hub.domain, memory, Access::Nothing)?,
            pair: QueuePair::new(hub, place, [shape.depth, shape.inline_bytes], shape.access)?,
            shape,
            news: News::default(),
            staged: Vec::with_capacity(shape.depth as usize),
            posted: VecDeque::with_capacity(shape.depth as usize),
            retired: 0,
            last_signal: 0,
            reads_left: 0,
            credits: 0,
            owed: 0,
        })
    }

    pub fn endpoint(&self) -> Endpoint {
        self.pair.endpoint
    }

    pub fn connect(&mut self, theirs: &Endpoint) -> Result<()> {
        (self.reads_left, self.credits) = (self.pair.connect(theirs)?, theirs.credits);
        Ok(())
    }

    pub fn hub(&self) -> &Arc<Hub> {
        &self.pair.hub
    }

    /// What its hub's `poll` is to call it.
    pub fn set_label(&self, label: usize) {
        self.hub().label(self.endpoint().queue_pair, label);
    }

    fn depth(&self) -> usize {
        self.shape.depth as usize
    }

    /// Whether this many more sends, reads or writes may be staged.
    pub fn has_room(&self, count: usize) -> bool {
        self.posted.len() + count <= self.depth()
    }

    /// Beyond the device's limit, a read would hold up all work behind it.
    pub fn can_read(&self) -> bool {
        self.has_room(1) && self.reads_left > 0
    }

    pub fn can_send(&self, has_body: bool) -> bool {
        let reserved = if has_body { RESERVED_CREDITS } else { (self.owed == 0).into() };
        self.has_room(1) && (self.credits > reserved || !self.shape.has_credits)
    }

    /// Sends as much of `body` as one message takes, which is a slot's worth at least. Returns how much that was.
    pub fn send(&mut self, body: &[u8], note: u16, token: Option<T>) -> usize {
        let immediate = std::mem::take(&mut self.owed) | u32::from(note) << 16;
        self.credits = self.credits.saturating_sub(1);
        let lent = (body.len() > self.shape.slot_bytes).then(|| self.hub().lend(body.len()));
        let (slot, loan) = lent.flatten().unzip();
        let slot = slot.unwrap_or_else(|| self.next_slot(body.len()));
        let len = slot.window.len();
        slot.window.write(body);
        self.stage(Opcode::IBV_WR_SEND_WITH_IMM, slot, None, token).__bindgen_anon_1.imm_data =
            immediate.to_be();
        self.posted.back_mut().into_iter().zip(loan).for_each(|(own, loan)| own.loan = Some(loan));
        len
    }

    pub fn write_bytes(&mut self, bytes: &[u8], to: Remote) {
        let slot = self.next_slot(bytes.len());
        slot.window.write(bytes);
        self.stage(Opcode::IBV_WR_RDMA_WRITE, slot, Some(to), None);
    }

    pub fn write(&mut self, from: Local, to: Remote, token: T) {
        self.stage(Opcode::IBV_WR_RDMA_WRITE, from, Some(to), Some(token));
    }

    pub fn read(&mut self, into: Local, from: Remote, token: T) {
        self.reads_left = self.reads_left.saturating_sub(1);
        self.stage(Opcode::IBV_WR_RDMA_READ, into, Some(from), Some(token));
    }

    fn next_id(&self) -> u64 {
        self.retired + self.posted.len() as u64
    }

    fn next_slot(&self, len: usize) -> Local {
        let (index, size) = (self.next_id() as usize % self.depth(), self.shape.slot_bytes);
        self.slots.part(index * size, len.min(size))
    }

    fn stage(
        &mut self,
        opcode: Opcode::Type,
        memory: Local,
        remote: Option<Remote>,
        token: Option<T>,
    ) -> &mut ffi::ibv_send_wr {
        let (id, len, is_read) =
            (self.next_id(), memory.window.len(), opcode == Opcode::IBV_WR_RDMA_READ);
        let mut work =
            ffi::ibv_send_wr { wr_id: id, opcode, num_sge: (len > 0).into(), ..Default::default() };
        if let Some(Remote { address, key }) = remote {
            (work.wr.rdma.remote_addr, work.wr.rdma.rkey) = (address, key);
        }
        if !is_read && len <= self.pair.inline_bytes {
            work.send_flags |= Flags::IBV_SEND_INLINE.0;
        }
        // Only a signal frees the entries before it.
        if len >= OWN_SIGNAL_BYTES || id - self.last_signal >= self.depth() as u64 / 4 {
            (self.last_signal, work.send_flags) =
                (id, work.send_flags | Flags::IBV_SEND_SIGNALED.0);
        }
        let index = self.staged.len();
        self.staged.push((work, memory.entry()));
        self.posted.push_back(Posted { token, is_read, _memory: memory, loan: None });
        &mut self.staged[index].0
    }

    /// Posts what is staged, and any credit that is due. Returns how many requests that was.
    pub fn ring(&mut self) -> Result<usize> {
        if self.owed >= self.endpoint().credits.div_ceil(2) && self.can_send(false) {
            self.send(&[], 0, None);
        }
        let count = self.staged.len();
        let is_awaited = |posted: &Posted<T>| posted.token.is_some() || posted.loan.is_some();
        let awaited = self.posted.iter().rev().take(count).position(is_awaited);
        let mut next = std::ptr::null_mut();
        for (from_end, (work, entry)) in self.staged.iter_mut().rev().enumerate() {
            if Some(from_end) == awaited {
                work.send_flags |= Flags::IBV_SEND_SIGNALED.0;
            }
            (work.sg_list, work.next) = (entry, next);
            next = work;
        }
        if count > 0 {
            // SAFETY: the list is whole, and `posted` holds its memory until it has completed.
            let status = self
                .hub()
                .domain
                .device
                .operations()
                .post_send
                .map_or(libc::ENOSYS, |post| unsafe {
                    post(self.pair.raw, next, &mut std::ptr::null_mut())
                });
            self.staged.clear();
            done(status).or_fail(
                ErrorKind::NodeLost,
                format_args!("cannot post RDMA work {}", self.pair.name),
            )?;
        }
        Ok(count)
    }

    /// Polls its hub, and then does what `take_news` does.
    pub fn poll(&mut self, report: impl FnMut(Event<'_, T>)) -> Result<bool> {
        self.hub().poll(|_| ());
        self.take_news(report)
    }

    /// Reports what its hub has found for it, and returns whether that was anything. After an error, `close` it.
    pub fn take_news(&mut self, mut report: impl FnMut(Event<'_, T>)) -> Result<bool> {
        let health = self.pair.hub.take(self.pair.endpoint.queue_pair, &mut self.news);
        let (finished, mut rest) = (self.news.finished.take(), &self.news.bytes[..]);
        let has_news = finished.is_some() || !self.news.messages.is_empty();
        for (len, immediate) in self.news.messages.drain(..) {
            self.credits = self.credits.saturating_add(immediate & 0xffff);
            self.owed = (self.owed + u32::from(self.shape.has_credits)).min(0xffff);
            let body = rest.split_off(..len).unwrap_or_default();
            report(Event::Message { body, note: (immediate >> 16) as u16 });
        }
        self.news.bytes.clear();
        // Work completes in order, so a signal speaks for all before it.
        while Some(self.retired) <= finished
            && let Some(posted) = self.posted.pop_front()
        {
            (self.retired, self.reads_left) =
                (self.retired + 1, self.reads_left + u8::from(posted.is_read));
            posted.token.into_iter().for_each(|token| report(Event::Finished(token)));
        }
        health?;
        self.news.failure.take().map_or(Ok(has_news), |status| Err(self.failure(status)))
    }

    fn failure(&self, status: Status::Type) -> Error {
        // SAFETY: it returns a constant string for any number.
        let (name, place) = (
            unsafe { CStr::from_ptr(ffi::ibv_wc_status_str(status)) }.to_string_lossy(),
            &self.pair.name,
        );
        match status {
            Status::IBV_WC_REM_ACCESS_ERR => {
                error!(MemoryAccess, "RDMA {place} was refused: the memory is not registered")
            }
            Status::IBV_WC_RETRY_EXC_ERR => error!(
                NodeLost,
                "RDMA {place} gets no answer: the other end has gone, the link is cut, or rdma.gid_index is wrong"
            ),
            _ => error!(NodeLost, "RDMA {place} failed: {name}"),
        }
    }

    /// Stops the device, and returns the tokens of work that never finished.
    pub fn close(self) -> Vec<T> {
        drop(self.pair);
        self.posted.into_iter().filter_map(|posted| posted.token).collect()
    }
}
