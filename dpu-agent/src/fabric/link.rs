//! One connection to another agent, whatever carries it.

use crate::transfer::{Finished, Readiness, WorkId};
use crate::wire::{Header, Message, Peer};
use dpucoll_common::memory::Window;
use dpucoll_common::{Error, Result, ensure, error};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// Where a bulk frame's body goes, and what to report once it is there.
pub type Destination = (Window, WorkId);

/// Takes what a link has received.
pub struct Inbound<'a> {
    pub peer: &'a Peer,
    pub messages: &'a mut Vec<Message>,
    pub finished: &'a mut Vec<Finished>,
    /// `None` discards the body.
    pub destination_of: &'a mut dyn FnMut(&Peer, &Header) -> Option<Destination>,
}

/// Where the news of many links arrives, so that those with none cost nothing.
pub trait SharedQueue {
    fn wakeup_file(&self) -> BorrowedFd<'_>;
    fn note_wakeup(&self);
    /// The file becomes ready on any news after the next `poll`.
    fn arm(&self);
    /// Gives the number of each link that has news.
    fn poll(&self, with_news: &mut dyn FnMut(usize));
}

/// Messages arrive in order and overtake bulk frames, so that a large operation never starves a small one
/// or a heartbeat.
pub trait Link {
    /// It, or a shared queue's, becomes ready when a sleeping driver must wake.
    fn wakeup_file(&self) -> Option<BorrowedFd<'_>>;
    fn shared_queues(&self) -> Vec<Arc<dyn SharedQueue>> {
        Vec::new()
    }
    /// What its shared queues are to call it.
    fn set_number(&mut self, _number: usize) {}
    fn note_wakeup(&mut self);
    fn arm(&mut self) -> Readiness;
    /// Whether it is waiting for the wire in the middle of bulk data, so that spinning would gain nothing.
    fn is_streaming(&self) -> bool {
        false
    }
    /// Whether it needs no turn until it is woken or has something to send.
    fn is_idle(&self) -> bool {
        false
    }
    /// Returns whether it needs a turn.
    fn tick(&mut self, _now: std::time::Instant) -> bool {
        false
    }
    fn send(&mut self, header: &Header, body: &[u8]);
    /// The work is reported once the window may change.
    fn send_bulk(&mut self, header: &Header, window: Window, work: WorkId);
    /// Each returns how many bytes moved.
    fn flush(&mut self, finished: &mut Vec<Finished>) -> Result<usize>;
    fn receive(&mut self, inbound: &mut Inbound<'_>) -> Result<usize>;
    /// Ends the conversation once all that was sent has been delivered. `receive` then fails.
    fn hang_up(&mut self);
    /// Tells the other end why, if that takes no waiting. Returns the work that was never reported.
    fn close(self: Box<Self>, why: &str) -> Vec<WorkId>;
}

/// The error for a connection that the other end has closed, with or without saying why.
pub fn closed_by_peer(last_words: &[u8]) -> Error {
    match String::from_utf8_lossy(last_words).as_ref() {
        "" => error!(NodeLost, "it closed the connection"),
        why => error!(NodeLost, "it gave up on this agent: {why}"),
    }
}

pub fn check_backlog(bytes: usize) -> Result<()> {
    ensure!(bytes <= 1 << 30, LimitReached, "it has left 1 GiB of messages unread");
    Ok(())
}
