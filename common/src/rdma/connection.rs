//! A reliable connection: messages, reads and writes.
//!
//! Work is staged and then posted in one call, and only work that someone waits for is signalled.
//! The connection holds all memory that it uses until the device is done with it. A message's
//! immediate data returns credit in its low bits, and carries the caller's note in the other 22.

use super::device::done;
use super::hub::{Loan, News};
use super::queue_pair::QueuePair;
use super::{Access, Endpoint, Hub, Local, OpenPort, Remote};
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
const CREDIT_BITS: u32 = 10;
const MOST_OWED: u32 = (1 << CREDIT_BITS) - 1;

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
    Message { body: &'a [u8], note: u32 },
}

/// Work that had not finished when its connection closed. It may have been done all the same.
pub struct Unfinished<T> {
    pub token: Option<T>,
    /// For a send: its body and its note.
    pub message: Option<(Vec<u8>, u32)>,
}

struct Posted<T> {
    token: Option<T>,
    is_read: bool,
    /// Of a send.
    note: Option<u32>,
    memory: Local,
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
    pub fn new(hub: &Arc<Hub>, place: &OpenPort, mut shape: Shape) -> Result<Self> {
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
    pub fn send(&mut self, body: &[u8], note: u32, token: Option<T>) -> usize {
        let (slot, loan) = self.slot_for(body.len());
        let len = slot.window.len();
        self.send_from((slot, loan), body, note, token);
        len
    }

    /// Sends all of `body` as one message, and takes the token, or returns false if there is no slot for that now.
    pub fn send_whole(&mut self, body: &[u8], note: u32, token: &mut Option<T>) -> bool {
        let room = self.slot_for(body.len());
        let fits = room.0.window.len() == body.len();
        if fits {
            self.send_from(room, body, note, token.take());
        }
        fits
    }

    fn slot_for(&self, len: usize) -> (Local, Option<Loan>) {
        let lent = (len > self.shape.slot_bytes).then(|| self.hub().lend(len));
        let (slot, loan) = lent.flatten().unzip();
        (slot.unwrap_or_else(|| self.next_slot(len)), loan)
    }

    fn send_from(
        &mut self,
        (slot, loan): (Local, Option<Loan>),
        body: &[u8],
        note: u32,
        token: Option<T>,
    ) {
        let immediate = std::mem::take(&mut self.owed) | note << CREDIT_BITS;
        self.credits = self.credits.saturating_sub(1);
        slot.window.write(body);
        self.stage(Opcode::IBV_WR_SEND_WITH_IMM, slot, None, token).__bindgen_anon_1.imm_data =
            immediate.to_be();
        if let Some(posted) = self.posted.back_mut() {
            (posted.note, posted.loan) = (Some(note), loan);
        }
    }

    /// Finishes once the other end's device has answered, whether or not its process runs. It touches no memory.
    pub fn probe(&mut self, token: T) {
        self.write(self.next_slot(0), Remote { address: 0, key: 0 }, token);
    }

    /// Finishes once all earlier writes are in the other end's memory, where other queue pairs' work cannot pass them.
    pub fn flush_writes(&mut self, any_byte: Remote, token: T) {
        self.read(self.next_slot(1), any_byte, token);
    }

    /// How many of its work requests are known to have finished.
    pub fn progress(&self) -> u64 {
        self.retired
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
        self.posted.push_back(Posted { token, is_read, note: None, memory, loan: None });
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
    pub fn take_news(&mut self, report: impl FnMut(Event<'_, T>)) -> Result<bool> {
        let health = self.pair.hub.take(self.pair.endpoint.queue_pair, &mut self.news);
        let has_news = self.tell_news(report);
        health?;
        self.news.failure.take().map_or(Ok(has_news), |status| Err(self.failure(status)))
    }

    fn tell_news(&mut self, mut report: impl FnMut(Event<'_, T>)) -> bool {
        let (finished, mut rest) = (self.news.finished.take(), &self.news.bytes[..]);
        let has_news = finished.is_some() || !self.news.messages.is_empty();
        for (len, immediate) in self.news.messages.drain(..) {
            self.credits = self.credits.saturating_add(immediate & MOST_OWED);
            self.owed = (self.owed + u32::from(self.shape.has_credits)).min(MOST_OWED);
            let body = rest.split_off(..len).unwrap_or_default();
            report(Event::Message { body, note: immediate >> CREDIT_BITS });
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
        has_news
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

    /// Stops the device, reports the last news, and returns the work that is left.
    pub fn close(mut self, report: impl FnMut(Event<'_, T>)) -> Vec<Unfinished<T>> {
        self.news = self.pair.end();
        self.tell_news(report);
        let left = |Posted { token, note, memory, .. }: Posted<T>| {
            let message = note.map(|note| {
                let mut body = Vec::new();
                memory.window.append_to(&mut body);
                (body, note)
            });
            Unfinished { token, message }
        };
        self.posted.into_iter().map(left).collect()
    }
}
