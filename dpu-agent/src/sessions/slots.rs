//! A session's completion slots: what each request in flight keeps, and the completion that ends it.

use super::memory::{Buffers, Word};
use crate::protocol::Reply;
use dpucoll_common::descriptor::{Completion, INLINE_BYTES, Receipt};
use dpucoll_common::limits::SLOTS;
use dpucoll_common::memory::Window;
use dpucoll_common::{Error, Result, ensure};
use std::time::Instant;

#[derive(Default)]
pub struct Pending {
    serial: u32,
    /// Until the data path takes them.
    pub buffers: Option<Buffers>,
    pub inline_output: Option<Window>,
    /// Set if the host wants to know how long it took.
    pub timed_since: Option<Instant>,
    /// The slot of the next operation of its chain.
    pub follower: Option<u32>,
    /// To be set before it completes.
    pub signal: Option<Word>,
    /// Its outcome, while the host link is setting that.
    pub reply: Option<Reply>,
    list_bytes: usize,
}

#[expect(clippy::large_enum_variant, reason = "boxing would allocate for each request")]
enum Slot {
    /// With its last request's error, for an operation that is chained to that.
    Free(Option<Box<Error>>),
    Pending(Pending),
}

#[derive(Default)]
pub struct Slots {
    all: Vec<Slot>,
    pending: usize,
    list_bytes: usize,
}

impl Slots {
    pub fn pending(&self) -> usize {
        self.pending
    }

    /// In the lists of counts of its operations in flight.
    pub fn list_bytes(&self) -> usize {
        self.list_bytes
    }

    /// An error here means that the host breaks the protocol.
    pub fn take(&mut self, Receipt { slot, serial }: Receipt) -> Result<()> {
        ensure!(slot < SLOTS, Protocol, "it named completion slot {slot}");
        if self.all.len() <= slot as usize {
            self.all.resize_with(slot as usize + 1, || Slot::Free(None));
        }
        let state = &mut self.all[slot as usize];
        ensure!(
            matches!(state, Slot::Free(_)),
            Protocol,
            "it reused completion slot {slot} too soon"
        );
        *state = Slot::Pending(Pending { serial, ..Pending::default() });
        self.pending += 1;
        Ok(())
    }

    pub fn get(&mut self, slot: u32) -> Option<&mut Pending> {
        match self.all.get_mut(slot as usize)? {
            Slot::Pending(pending) => Some(pending),
            Slot::Free(_) => None,
        }
    }

    pub fn charge_lists(&mut self, slot: u32, bytes: usize) {
        if let Some(pending) = self.get(slot) {
            pending.list_bytes = bytes;
            self.list_bytes += bytes;
        }
    }

    /// How a slot's last request ended, if it has.
    pub fn outcome(&self, slot: u32) -> Option<Result<()>> {
        match self.all.get(slot as usize)? {
            Slot::Free(error) => Some(error.as_deref().cloned().map_or(Ok(()), Err)),
            Slot::Pending(_) => None,
        }
    }

    /// Frees the slot. Returns the completion, and the request's follower.
    pub fn complete(
        &mut self,
        slot: u32,
        reply: Reply,
        now: Instant,
    ) -> Option<(Completion, Option<u32>)> {
        let Pending { serial, inline_output, timed_since, follower, list_bytes, .. } =
            std::mem::take(self.get(slot)?);
        (self.pending, self.list_bytes) = (self.pending - 1, self.list_bytes - list_bytes);
        let mut result = [0; INLINE_BYTES];
        let word = timed_since.map(|since| ((now - since).as_nanos() as u64).to_le_bytes());
        let outcome = match (&reply, inline_output) {
            (Reply::Failed(error), _) => Err(error),
            (Reply::Bytes(bytes), _) => Ok(&bytes[..]),
            (_, Some(output)) => {
                output.read(&mut result);
                Ok(&result[..output.len()])
            }
            (_, None) => Ok(word.as_ref().map_or(&[][..], |word| word)),
        };
        self.all[slot as usize] = Slot::Free(outcome.err().cloned().map(Box::new));
        Some((Completion::new(serial, outcome), follower))
    }
}
