//! An operation that has been posted.

use crate::copies::Copied;
use crate::link::Guard;
use crate::prepare::Prepared;
use crate::queue::{Queue, Receipts};
use crate::{Error, Result};
use dpucoll_common::descriptor::Receipt;
use dpucoll_common::types::Kind;
use smallvec::SmallVec;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// An operation this small may finish sooner than a sleeping thread wakes, so waiting spins first.
const SPIN_BELOW_BYTES: u64 = 2 << 20;
const SPIN: Duration = Duration::from_micros(200);

/// What a request knows of each of its operations.
pub(crate) struct Label {
    team: Arc<str>,
    kind: Kind,
    sequence: u64,
    bytes: u64,
    copied_output: Copied,
    _guards: Option<Arc<[Guard]>>,
}

impl Prepared {
    pub(crate) fn label(&self, team: Arc<str>, sequence: u64) -> Label {
        let (kind, bytes, copied_output) = (self.kind, self.bytes, self.copied_output.clone());
        Label { team, kind, sequence, bytes, copied_output, _guards: self.guards.clone() }
    }
}

impl Label {
    pub(crate) fn of_probe(team: Arc<str>) -> Self {
        Self {
            team,
            kind: Kind::Receive,
            sequence: 0,
            bytes: 0,
            copied_output: Copied::default(),
            _guards: None,
        }
    }
}

/// An error, with the buffers of the operation that it ended. `?` turns it into an [`Error`].
pub struct Failure<D> {
    error: Error,
    data: D,
}

impl<D> Failure<D> {
    pub(crate) fn new(error: Error, data: D) -> Self {
        Self { error, data }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The error and the buffers, which the agent no longer touches.
    pub fn into_parts(self) -> (Error, D) {
        (self.error, self.data)
    }
}

impl<D> From<Failure<D>> for Error {
    fn from(failure: Failure<D>) -> Self {
        failure.error
    }
}

impl<D> fmt::Debug for Failure<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<D> fmt::Display for Failure<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<D> std::error::Error for Failure<D> {}

/// The agent's side of a request.
struct Pending {
    queue: Arc<Queue>,
    receipts: Receipts,
    labels: SmallVec<[Label; 1]>,
    is_awaited: bool,
}

impl Pending {
    /// The outcome, once settled: that of the first operation that failed.
    fn collect(&mut self) -> Result<()> {
        let outcome = self.receipts.iter().zip(&self.labels).try_for_each(|(receipt, label)| {
            let completion = self.queue.completion(*receipt);
            let delivered = completion.and_then(|completion| {
                completion.outcome().map(|result| label.copied_output.fill(result))
            });
            delivered.map_err(|error| {
                error.within(format_args!(
                    "{} {} on team {:?}",
                    label.kind, label.sequence, label.team
                ))
            })
        });
        self.hand_over(());
        outcome
    }

    /// Gives up the slots. If the agent is not done, the queue keeps them and `data` until it is.
    fn hand_over(&mut self, data: impl Send + 'static) {
        let receipts = std::mem::take(&mut self.receipts);
        if receipts.is_empty() || !self.queue.connection.owner.is_this_process() {
            return;
        }
        receipts
            .iter()
            .filter(|_| self.is_awaited)
            .for_each(|receipt| self.queue.notifier.forget(*receipt));
        match self.queue.is_settled(&receipts) {
            true => self.queue.release(&receipts),
            false => {
                self.queue.abandon(receipts, Box::new((data, std::mem::take(&mut self.labels))))
            }
        }
    }
}

/// A posted operation, which owns its buffers `D` until it has finished. Test it, wait for it or
/// `.await` it; none of those is needed for it to make progress.
///
/// Dropping it neither blocks nor cancels: the operation runs, and its buffers are freed later.
#[must_use = "the operation's buffers and its outcome come back through the request"]
pub struct Request<D: Send + 'static> {
    pending: Pending,
    /// `None` once the request has been consumed.
    data: Option<D>,
}

impl Request<()> {
    pub(crate) fn of_many(
        queue: Arc<Queue>,
        receipts: Receipts,
        labels: SmallVec<[Label; 1]>,
    ) -> Self {
        Self { pending: Pending { queue, receipts, labels, is_awaited: false }, data: Some(()) }
    }

    pub(crate) fn with<D: Send + 'static>(mut self, data: D) -> Request<D> {
        let Pending { queue, receipts, labels, .. } = &mut self.pending;
        let pending = Pending {
            queue: queue.clone(),
            receipts: std::mem::take(receipts),
            labels: std::mem::take(labels),
            is_awaited: false,
        };
        Request { pending, data: Some(data) }
    }

    pub(crate) fn receipts(&self) -> &[Receipt] {
        &self.pending.receipts
    }

    /// Makes `guard` live as long as the operation.
    pub(crate) fn guard(&mut self, guard: Guard) {
        if let Some(label) = self.pending.labels.first_mut() {
            label._guards = Some([guard, Box::new(label._guards.take())].into());
        }
    }
}

/// Joins the outcome of posting to the buffers that were posted.
pub(crate) fn holding<D: Send + 'static>(
    posted: Result<Request<()>>,
    data: D,
) -> Result<Request<D>, Failure<D>> {
    match posted {
        Ok(request) => Ok(request.with(data)),
        Err(error) => Err(Failure::new(error, data)),
    }
}

impl<D: Send + 'static> Request<D> {
    /// Whether [`wait`](Self::wait) would return at once. With a local agent it reads one word.
    pub fn test(&self) -> bool {
        self.pending.queue.test(&self.pending.receipts)
    }

    /// Like [`test`](Self::test), waiting for up to `timeout`. The operation goes on either way.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.settle(Instant::now().checked_add(timeout)) || self.test()
    }

    /// For dpucoll's bindings: a finished probe's sender, or a timed operation's nanoseconds on the agent.
    #[doc(hidden)]
    pub fn answer(&self) -> Option<u64> {
        let Pending { queue, receipts, labels, .. } = &self.pending;
        (!labels.first()?.copied_output.is_inline()).then_some(())?;
        let completion = queue.completion(*receipts.first()?).ok()?;
        Some(u64::from_le_bytes(*completion.outcome().ok()?.first_chunk()?))
    }

    /// Sleeps until the operation has finished, and hands back its buffers.
    pub fn wait(mut self) -> Result<D, Failure<D>> {
        loop {
            self.settle(None);
            if let Some(outcome) = self.take() {
                return outcome;
            }
        }
    }

    fn settle(&self, deadline: Option<Instant>) -> bool {
        let Pending { queue, receipts, labels, .. } = &self.pending;
        let is_small = labels.iter().map(|label| label.bytes).sum::<u64>() < SPIN_BELOW_BYTES;
        queue.wait(receipts, if is_small { SPIN } else { Duration::ZERO }, deadline)
    }

    /// Consumes a settled request. `None` if that has been done.
    fn take(&mut self) -> Option<Result<D, Failure<D>>> {
        let data = self.data.take()?;
        Some(match self.pending.collect() {
            Ok(()) => Ok(data),
            Err(error) => Err(Failure::new(error, data)),
        })
    }
}

impl<D: Send + 'static> Unpin for Request<D> {}

impl<D: Send + 'static> Future for Request<D> {
    type Output = Result<D, Failure<D>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let pending = &mut self.pending;
        while !pending.queue.test(&pending.receipts)
            && let Some(receipt) = pending.queue.unsettled(&pending.receipts)
        {
            pending.is_awaited = true;
            // With no thread to be had, the task polls instead.
            if pending.queue.notifier.watch(&pending.queue, receipt, context.waker()).is_err() {
                context.waker().wake_by_ref();
            }
            if !pending.queue.is_settled(&[receipt]) {
                return Poll::Pending;
            }
        }
        self.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<D: Send + 'static> Drop for Request<D> {
    fn drop(&mut self) {
        self.pending.hand_over(self.data.take());
    }
}

impl<D: Send + 'static> fmt::Debug for Request<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("finished", &self.test()).finish_non_exhaustive()
    }
}
