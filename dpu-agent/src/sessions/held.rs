//! Operations that wait for the one before them in a chain, and then for a word in host memory.

use super::memory::Word;
use crate::host::{Direction, HostLink, Region, Transfer};
use crate::protocol::{Event, Post};
use crate::transfer::WorkId;
use dpucoll_common::Result;
use dpucoll_common::memory::Window;
use dpucoll_common::types::Rank;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

/// A trigger that takes a system call or an RDMA read to see is looked at no more often than this.
const POLL_EVERY: Duration = Duration::from_micros(20);

pub struct Waiting {
    post: Post,
    rank: Rank,
    /// With the place that its word is copied to. `None` once it need not wait for that.
    trigger: Option<(Word, Window)>,
    /// `None` while the host link is reading the word.
    next_poll: Option<Instant>,
}

impl Waiting {
    pub fn new(post: Post, rank: Rank, trigger: Option<(Word, Window)>) -> Self {
        Self { next_poll: Some(post.arrived), post, rank, trigger }
    }

    fn has_fired(&self) -> bool {
        let has_reached = |(word, copy): &(Word, Window)| {
            copy.word().is_some_and(|copy| copy.load(Relaxed) >= word.value)
        };
        self.trigger.as_ref().is_none_or(has_reached)
    }

    /// Copies the word. `None` if that is not due, or will finish later.
    fn poll(&mut self, link: &mut dyn HostLink, now: Instant) -> Option<Result<()>> {
        let ((Word { region, .. }, copy), due) = self.trigger.as_ref().zip(self.next_poll)?;
        match region {
            // Acquire: what the host wrote before the trigger is the operation's input.
            Region::Mapped(word) => {
                copy.write(&word.word()?.load(Acquire).to_le_bytes());
                Some(Ok(()))
            }
            _ if now < due => None,
            Region::Deferred(area) => {
                let (window, work) = (copy.clone(), WorkId::Trigger(self.post.request));
                link.start(Transfer {
                    direction: Direction::FromHost,
                    area: *area,
                    offset: 0,
                    window,
                    work,
                });
                self.next_poll = None;
                None
            }
            Region::Absent | Region::Process { .. } => None,
        }
    }

    fn release(self, outcome: Result<()>, now: Instant) -> Event {
        Event::Released(Post { arrived: now, ..self.post }, outcome)
    }
}

/// By slot.
#[derive(Default)]
pub struct Held {
    chained: BTreeMap<u32, Waiting>,
    triggered: BTreeMap<u32, Waiting>,
}

impl Held {
    pub fn has_triggers(&self) -> bool {
        !self.triggered.is_empty()
    }

    /// It waits until `follow` is called.
    pub fn insert(&mut self, waiting: Waiting) {
        self.chained.insert(waiting.post.request.slot, waiting);
    }

    pub fn follow(&mut self, slot: u32, predecessor: Result<()>, now: Instant) -> Option<Event> {
        let waiting = self.chained.remove(&slot)?;
        if predecessor.is_err() || waiting.trigger.is_none() {
            return Some(waiting.release(predecessor, now));
        }
        self.triggered.insert(slot, waiting);
        None
    }

    /// Its team has failed. It still waits for its predecessor, and for a read of its trigger.
    pub fn cancel(&mut self, slot: u32, now: Instant) -> Option<Event> {
        let waiting = self.chained.get_mut(&slot).or(self.triggered.get_mut(&slot))?;
        waiting.trigger = None;
        waiting.next_poll?;
        self.triggered.remove(&slot).map(|waiting| waiting.release(Ok(()), now))
    }

    pub fn poll(&mut self, link: &mut dyn HostLink, now: Instant) -> Vec<Event> {
        let poll = |(slot, waiting): (&u32, &mut Waiting)| {
            let outcome = waiting.poll(link, now)?;
            waiting.next_poll = Some(now + pause(waiting, now));
            (outcome.is_err() || waiting.has_fired()).then_some((*slot, outcome))
        };
        let read: Vec<_> = self.triggered.iter_mut().filter_map(poll).collect();
        read.into_iter().filter_map(|(slot, outcome)| self.note_read(slot, outcome, now)).collect()
    }

    pub fn note_read(&mut self, slot: u32, outcome: Result<()>, now: Instant) -> Option<Event> {
        let waiting = self.triggered.get_mut(&slot)?;
        waiting.next_poll = Some(now + pause(waiting, now));
        let rank = waiting.rank;
        let outcome =
            outcome.map_err(|error| error.within(format_args!("{rank}'s trigger")).blaming(rank.0));
        if !(outcome.is_err() || waiting.has_fired()) {
            return None;
        }
        self.triggered.remove(&slot).map(|waiting| waiting.release(outcome, now))
    }
}

fn pause(waiting: &Waiting, now: Instant) -> Duration {
    ((now - waiting.post.arrived) / 8).clamp(POLL_EVERY, Duration::from_millis(1))
}
