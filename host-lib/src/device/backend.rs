//! What a kind of device must do. Work goes on two queues: the caller's, and a *return* queue of the library's,
//! so that results come back while later pieces go out.

use super::pieces::Memory;
use crate::link::Guard;
use crate::posting::queue::Queue;
use crate::{Result, Team};
use dpucoll_common::descriptor::Receipt;
use dpucoll_common::memory::Window;

/// How many pieces may be between the device and the agent at once.
pub const SLOTS: usize = 4;

/// Raising `word` to `value` starts one of `team`'s operations.
pub struct Trigger {
    pub word: Window,
    pub value: u32,
    pub team: Team,
}

/// What a graph does for one piece in each replay: it calls `start`, waits until `done` is 1, and resets that.
pub struct Replay {
    /// It does not block. It is dropped with the graph.
    pub start: Box<dyn Fn() + Send + Sync>,
    pub done: Window,
}

pub trait Backend: Send {
    /// Finds what would make a copy fail, before anything is posted.
    fn check(&self, memory: &Memory, bytes: u64) -> Result<()>;
    /// Lets the device reach `staging` and the session's board, for as long as the result is kept.
    fn attach(&mut self, queue: &Queue, staging: &Window) -> Result<Guard>;

    /// On the caller's queue: copies from `offset` bytes into `memory`.
    fn copy_out(&mut self, memory: &Memory, offset: u64, to: &Window) -> Result<()>;
    /// On the caller's queue. The return queue then waits for this point.
    fn fire(&mut self, trigger: Trigger) -> Result<()>;
    /// On the return queue. The result is dropped once the board shows that completion.
    fn await_agent(&mut self, queue: &Queue, receipt: Receipt) -> Result<Guard>;
    /// On the return queue.
    fn copy_in(&mut self, from: &Window, memory: &Memory, offset: u64) -> Result<()>;
    /// On the return queue: the slot is free from here on.
    fn free(&mut self, slot: usize) -> Result<()>;
    /// On the caller's queue.
    fn await_free(&mut self, slot: usize) -> Result<()>;

    /// The id of the graph into which the caller's queue is being captured.
    fn capturing(&self) -> Result<Option<u64>> {
        Ok(None)
    }
    /// During a capture, in place of `fire` and `await_agent`.
    fn record(&mut self, _: Replay) -> Result<()> {
        Err(dpucoll_common::error!(InvalidArgument, "this kind of device has no graphs"))
    }

    /// Sends the queues' work to the device.
    fn flush(&mut self) -> Result<()>;
    /// Blocks until the return queue is empty.
    fn drain(&mut self);
}
