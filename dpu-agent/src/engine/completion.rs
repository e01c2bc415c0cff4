//! From outcomes back to completions, and to the next operations of their chains.

use super::Engine;
use super::session::{Debt, Post, Slot};
use dpucoll_common::descriptor::{Completion, Descriptor, INLINE_BYTES};
use dpucoll_common::memory::Window;
use dpucoll_common::{Error, Result};

impl Engine {
    /// Completes an operation that ran, or that never will.
    pub(super) fn complete_post(&mut self, post: &Post, outcome: Result<(), &Error>) {
        let mut result = [0; INLINE_BYTES];
        let mut len = post.inline_output.as_ref().map_or(0, Window::len);
        post.inline_output.iter().for_each(|output| output.read(&mut result));
        let time = post.is_timed.then(|| post.arrived.elapsed().as_nanos() as u64);
        if let Some(answer) = post.is_declined.then_some(Descriptor::DECLINED).or(time)
            && len == 0
        {
            len = size_of::<u64>();
            result[..len].copy_from_slice(&answer.to_le_bytes());
        }
        self.complete(post.debt, outcome.map(|()| &result[..len]));
        self.note_completion(post, outcome.is_ok());
    }

    pub(super) fn complete(
        &mut self,
        Debt { session: id, receipt }: Debt,
        outcome: Result<&[u8], &Error>,
    ) {
        let session = &mut self.io.sessions[id.0];
        session.link.complete(receipt.slot, &Completion::new(receipt.serial, outcome));
        session.pending -= 1;
        let error = outcome.err().cloned();
        let slot = &mut session.slots[receipt.slot as usize];
        if let Slot::Pending(Some(follower)) =
            std::mem::replace(slot, Slot::Finished(error.clone().map(Box::new)))
        {
            self.released.push_back((*follower, error.map_or(Ok(()), Err)));
        }
        self.reap_session(id);
    }
}
