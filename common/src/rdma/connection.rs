//! A reliable connection: messages under credit, reads and writes.
//!
//! Work is staged and then posted in one call, and only work that someone waits for is signalled.
//! The connection holds all memory that it uses until the device is done with it. A message's
//! immediate data returns credit in its low half, and carries the caller's note in its high half.

use super::device::done;
use super::queue_pair::{Bell, QueuePair};
use super::{Access, Domain, Endpoint, Gid, Local, Port, Remote};
use crate::error::Context;
use crate::memory::Mapping;
use crate::{Error, ErrorKind, Result, ensure, error};
use ibverbs_sys::{
    self as ffi, ibv_send_flags as Flags, ibv_wc_status as Status, ibv_wr_opcode as Opcode,
};
use std::collections::VecDeque;
use std::ffi::CStr;
use std::sync::Arc;

/// Marks the ids of receives.
const RECEIVE: u64 = 1 << 63;
/// Smaller transfers share the signal of the last one in their batch.
const OWN_SIGNAL_BYTES: usize = 16 << 10;
/// Credits that only messages with no body may use, so that credit can always be returned.
const RESERVED_CREDITS: u32 = 2;

#[derive(Clone, Copy)]
pub struct Shape {
    /// Entries in each queue, if the device has room for them.
    pub depth: u32,
    /// The largest message, and the largest write from a slice.
    pub message_bytes: usize,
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
}

pub struct Connection<T> {
    /// First, so that the device has stopped before any memory goes.
    pair: QueuePair,
    /// A slot for each entry of the send queue, and then for each of the receive queue.
    slots: Local,
    message: Vec<u8>,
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
    pub fn new(domain: &Arc<Domain>, place: (&Port, Gid), shape: Shape) -> Result<Self> {
        let pair = QueuePair::new(domain, place, shape.depth, shape.access)?;
        let depth = pair.endpoint.credits as usize;
        let memory = Mapping::anonymous(2 * depth * shape.message_bytes)?;
        let slots = Local {
            region: Arc::new(domain.register_mapping(&memory, Access::Nothing)?),
            window: memory.into(),
        };
        let (staged, posted) = (Vec::with_capacity(depth), VecDeque::with_capacity(depth));
        let connection = Self {
            pair,
            slots,
            message: vec![0; shape.message_bytes],
            staged,
            posted,
            retired: 0,
            last_signal: 0,
            reads_left: 0,
            credits: 0,
            owed: 0,
        };
        (depth..2 * depth).try_for_each(|slot| connection.expect_message(slot))?;
        Ok(connection)
    }

    pub fn endpoint(&self) -> Endpoint {
        self.pair.endpoint
    }

    pub fn connect(&mut self, theirs: &Endpoint) -> Result<()> {
        (self.reads_left, self.credits) = (self.pair.connect(theirs)?, theirs.credits);
        Ok(())
    }

    pub fn bell(&self) -> &Arc<Bell> {
        &self.pair.bell
    }

    fn depth(&self) -> usize {
        self.pair.endpoint.credits as usize
    }

    fn operations(&self) -> &ffi::ibv_context_ops {
        // SAFETY: the queue pair keeps its context alive.
        unsafe { &(*(*self.pair.raw).context).ops }
    }

    fn slot(&self, slot: usize, len: usize) -> Local {
        Local {
            region: self.slots.region.clone(),
            window: self.slots.window.part(slot * self.message.len(), len.min(self.message.len())),
        }
    }

    fn expect_message(&self, slot: usize) -> Result<()> {
        let mut entry = scatter_entry(&self.slot(slot, usize::MAX));
        let mut work = ffi::ibv_recv_wr {
            wr_id: RECEIVE | slot as u64,
            sg_list: &raw mut entry,
            num_sge: 1,
            next: std::ptr::null_mut(),
        };
        // SAFETY: the slot is registered, and outlives the queue pair.
        let status = self.operations().post_recv.map_or(libc::ENOSYS, |post| unsafe {
            post(self.pair.raw, &mut work, &mut std::ptr::null_mut())
        });
        done(status).or_fail(ErrorKind::System, "cannot post an RDMA receive")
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
        self.has_room(1)
            && self.credits > if has_body { RESERVED_CREDITS } else { (self.owed == 0).into() }
    }

    pub fn send(&mut self, body: &[u8], note: u16, token: Option<T>) {
        let immediate = std::mem::take(&mut self.owed) | u32::from(note) << 16;
        self.credits = self.credits.saturating_sub(1);
        self.stage_bytes(Opcode::IBV_WR_SEND_WITH_IMM, body, None, token)
            .__bindgen_anon_1
            .imm_data = immediate.to_be();
    }

    pub fn write_bytes(&mut self, bytes: &[u8], to: Remote) {
        self.stage_bytes(Opcode::IBV_WR_RDMA_WRITE, bytes, Some(to), None);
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

    fn stage_bytes(
        &mut self,
        opcode: Opcode::Type,
        bytes: &[u8],
        remote: Option<Remote>,
        token: Option<T>,
    ) -> &mut ffi::ibv_send_wr {
        let slot = self.slot((self.next_id() % self.depth() as u64) as usize, bytes.len());
        slot.window.write(bytes);
        self.stage(opcode, slot, remote, token)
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
        if !is_read && len <= self.pair.capacity.max_inline_data as usize {
            work.send_flags |= Flags::IBV_SEND_INLINE.0;
        }
        // Only a signal frees the entries before it.
        if len >= OWN_SIGNAL_BYTES || id - self.last_signal >= self.depth() as u64 / 4 {
            (self.last_signal, work.send_flags) =
                (id, work.send_flags | Flags::IBV_SEND_SIGNALED.0);
        }
        let index = self.staged.len();
        self.staged.push((work, scatter_entry(&memory)));
        self.posted.push_back(Posted { token, is_read, _memory: memory });
        &mut self.staged[index].0
    }

    /// Posts what is staged, and any credit that is due. Returns how many requests that was.
    pub fn ring(&mut self) -> Result<usize> {
        if self.owed as usize >= self.depth() / 2 && self.can_send(false) {
            self.send(&[], 0, None);
        }
        let count = self.staged.len();
        let awaited =
            self.posted.iter().rev().take(count).position(|posted| posted.token.is_some());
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
            let status = self.operations().post_send.map_or(libc::ENOSYS, |post| unsafe {
                post(self.pair.raw, next, &mut std::ptr::null_mut())
            });
            self.staged.clear();
            done(status).or_fail(
                ErrorKind::NodeLost,
                format_args!("cannot post RDMA work {}", self.pair.place),
            )?;
        }
        Ok(count)
    }

    /// Makes the bell ring on the next completion. The caller must poll once more afterwards.
    pub fn arm(&self) {
        // SAFETY: the queue is live.
        self.operations().req_notify_cq.map(|notify| unsafe { notify(self.pair.completions, 0) });
    }

    /// Reports all that has happened, and returns whether anything has. After an error, `close` it.
    pub fn poll(&mut self, mut report: impl FnMut(Event<'_, T>)) -> Result<bool> {
        let mut has_news = false;
        loop {
            let mut batch = [ffi::ibv_wc::default(); 16];
            // SAFETY: the batch has the room that is stated.
            let count = self.operations().poll_cq.map_or(-1, |poll| unsafe {
                poll(self.pair.completions, batch.len() as i32, batch.as_mut_ptr())
            });
            ensure!(count >= 0, System, "cannot poll the RDMA completion queue");
            batch[..count as usize]
                .iter()
                .try_for_each(|completion| self.complete(completion, &mut report))?;
            has_news |= count > 0;
            if (count as usize) < batch.len() {
                return Ok(has_news);
            }
        }
    }

    fn complete(
        &mut self,
        completion: &ffi::ibv_wc,
        report: &mut impl FnMut(Event<'_, T>),
    ) -> Result<()> {
        if let Some((status, _)) = completion.error() {
            return Err(self.failure(status));
        }
        if completion.wr_id() & RECEIVE != 0 {
            let (slot, immediate) = (
                (completion.wr_id() ^ RECEIVE) as usize,
                u32::from_be(completion.imm_data().unwrap_or(0)),
            );
            let window = self.slot(slot, completion.len()).window;
            window.read(&mut self.message);
            (self.credits, self.owed) =
                (self.credits.saturating_add(immediate & 0xffff), (self.owed + 1).min(0xffff));
            report(Event::Message {
                body: &self.message[..window.len()],
                note: (immediate >> 16) as u16,
            });
            return self.expect_message(slot);
        }
        // Work completes in order, so a signal speaks for all before it.
        while self.retired <= completion.wr_id()
            && let Some(posted) = self.posted.pop_front()
        {
            (self.retired, self.reads_left) =
                (self.retired + 1, self.reads_left + u8::from(posted.is_read));
            posted.token.into_iter().for_each(|token| report(Event::Finished(token)));
        }
        Ok(())
    }

    fn failure(&self, status: Status::Type) -> Error {
        // SAFETY: it returns a constant string for any number.
        let (name, place) = (
            unsafe { CStr::from_ptr(ffi::ibv_wc_status_str(status)) }.to_string_lossy(),
            &self.pair.place,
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

fn scatter_entry(memory: &Local) -> ffi::ibv_sge {
    ffi::ibv_sge {
        addr: memory.window.as_ptr().expose_provenance() as u64,
        length: memory.window.len() as u32,
        lkey: memory.region.local_key,
    }
}
