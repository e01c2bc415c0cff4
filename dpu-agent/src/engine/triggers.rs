//! Posts that wait for a word in host memory to reach a value.

use super::{Engine, Finished, SessionId, Ticket};
use crate::host::Region;
use dpucoll_common::Result;
use dpucoll_common::memory::Window;
use std::sync::atomic::Ordering;
use std::time::Duration;

/// A trigger that takes a system call or an RDMA read to see is looked at no more often than this.
const TRIGGER_POLL: Duration = Duration::from_micros(20);

impl Engine {
    pub(super) fn poll_triggers(&mut self, id: SessionId) -> bool {
        let session = &mut self.io.sessions[id.0];
        if session.triggered.is_empty() {
            return false;
        }
        let mut triggered = std::mem::take(&mut session.triggered);
        let before = self.finished.len();
        for (&slot, post) in &mut triggered {
            let Some(trigger) = post.trigger.as_mut().filter(|trigger| !trigger.is_polling) else {
                continue;
            };
            let (ticket, copy) =
                (Ticket::Trigger { session: id, slot }, session.trigger_copy(slot));
            let outcome = match &trigger.word {
                // Acquire: what the host wrote before the trigger is the operation's input.
                Region::Mapped(word) => word
                    .word()
                    .map(|word| copy.write(&word.load(Ordering::Acquire).to_le_bytes()))
                    .map(Ok),
                _ if self.now < trigger.next_poll => continue,
                word => session.read(word, copy.clone(), ticket),
            };
            trigger.next_poll = self.now
                + TRIGGER_POLL.max((self.now - post.arrived) / 8).min(Duration::from_millis(1));
            trigger.is_polling = outcome
                .as_ref()
                .is_none_or(|outcome| outcome.is_err() || has_reached(&copy, trigger.value));
            self.finished.extend(
                outcome.filter(|_| trigger.is_polling).map(|outcome| Finished { ticket, outcome }),
            );
        }
        session.triggered = triggered;
        self.finished.len() > before
    }

    pub(super) fn redeem_trigger(&mut self, id: SessionId, slot: u32, outcome: Result<()>) {
        let session = &mut self.io.sessions[id.0];
        let Some(mut post) = session.triggered.remove(&slot) else { return };
        post.trigger.take_if(|trigger| has_reached(&session.trigger_copy(slot), trigger.value));
        post.trigger.iter_mut().for_each(|trigger| trigger.is_polling = false);
        let rank = post.seat.rank;
        self.release(
            post,
            outcome.map_err(|error| error.within(format_args!("{rank}'s trigger")).blaming(rank.0)),
        );
    }
}

fn has_reached(copy: &Window, value: u64) -> bool {
    copy.word().is_some_and(|word| word.load(Ordering::Relaxed) >= value)
}
