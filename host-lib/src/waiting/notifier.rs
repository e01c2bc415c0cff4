//! The one thread that a session starts, at its first `.await`, to wake tasks.

use dpucoll_common::descriptor::Receipt;
use dpucoll_common::error::Context;
use dpucoll_common::{ErrorKind, Result, lock};
use foldhash::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// While it sleeps the thread keeps the session alive, so it looks now and then whether it must.
const LET_GO_EVERY: Duration = Duration::from_millis(250);

/// A session's completions, as the notifier sees them.
pub trait Completions: Send + Sync + 'static {
    fn is_settled(&self, receipts: &[Receipt]) -> bool;
    /// Returns whether it was done before the deadline.
    fn sleep_until(&self, is_done: impl Fn() -> bool, deadline: Option<Instant>) -> bool;
}

#[derive(Default)]
pub struct Notifier {
    thread: Mutex<Option<Thread>>,
    wakers: Mutex<HashMap<u32, (Receipt, Waker)>>,
}

impl Notifier {
    /// The caller must test for completion again afterwards.
    pub fn watch(
        self: &Arc<Self>,
        queue: &Arc<impl Completions>,
        receipt: Receipt,
        waker: &Waker,
    ) -> Result<()> {
        lock(&self.wakers).insert(receipt.slot, (receipt, waker.clone()));
        let mut running = lock(&self.thread);
        if running.is_none() {
            let (notifier, queue) = (self.clone(), Arc::downgrade(queue));
            let started = thread::Builder::new()
                .name("dpucoll-notify".into())
                .spawn(move || notifier.run(&queue));
            *running = Some(
                started.or_fail(ErrorKind::System, "cannot start the notifier")?.thread().clone(),
            );
        }
        running.iter().for_each(Thread::unpark);
        Ok(())
    }

    pub fn forget(&self, receipt: Receipt) {
        let waker = lock(&self.wakers).remove(&receipt.slot);
        drop(waker);
    }

    pub fn stop(&self) {
        lock(&self.thread).iter().for_each(Thread::unpark);
    }

    fn run(&self, queue: &Weak<impl Completions>) {
        while let Some(queue) = queue.upgrade() {
            if lock(&self.wakers).is_empty() {
                drop(queue);
                thread::park();
                continue;
            }
            let is_due = |(receipt, _): &(Receipt, Waker)| queue.is_settled(&[*receipt]);
            queue.sleep_until(
                || lock(&self.wakers).values().any(is_due),
                Some(Instant::now() + LET_GO_EVERY),
            );
            let due: Vec<_> = lock(&self.wakers).extract_if(|_, entry| is_due(entry)).collect();
            due.into_iter().for_each(|(_, (_, waker))| waker.wake());
        }
    }
}
