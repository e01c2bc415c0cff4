//! An operation that has been posted.

use crate::link::Guard;
use crate::waiting::node_request::NodeRequest;
use crate::waiting::pending::Pending;
use crate::{Error, Result};
use dpucoll_common::descriptor::Receipt;
use std::fmt;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError, TryLockError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// How often a thread looks whether another has finished waiting for the same request.
const LOOK_EVERY: Duration = Duration::from_micros(100);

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

/// Who has the operation.
#[expect(clippy::large_enum_variant, reason = "boxing would allocate on the posting path")]
enum Holder {
    Agent(Pending),
    Node(Mutex<NodeRequest>),
    /// The request has been consumed.
    Nowhere,
}

fn own(request: &mut Mutex<NodeRequest>) -> &mut NodeRequest {
    request.get_mut().unwrap_or_else(PoisonError::into_inner)
}

/// `None` while another thread has it.
fn unless_busy<T>(
    request: &Mutex<NodeRequest>,
    action: impl FnOnce(&mut NodeRequest) -> T,
) -> Option<T> {
    match request.try_lock() {
        Ok(mut request) => Some(action(&mut request)),
        Err(TryLockError::Poisoned(request)) => Some(action(&mut request.into_inner())),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// A posted operation, which owns its buffers `D` until it has finished. Test it, wait for it or
/// `.await` it; none of those is needed for it to make progress.
///
/// Dropping it neither blocks nor cancels: the operation runs, and its buffers are freed later.
#[must_use = "the operation's buffers and its outcome come back through the request"]
pub struct Request<D: Send + 'static> {
    holder: Holder,
    /// `None` once the request has been consumed.
    data: Option<D>,
}

impl Request<()> {
    pub(crate) fn on_agent(pending: Pending) -> Self {
        Self { holder: Holder::Agent(pending), data: Some(()) }
    }

    pub(crate) fn finished() -> Self {
        Self { holder: Holder::Nowhere, data: Some(()) }
    }

    pub(crate) fn on_node(request: NodeRequest) -> Self {
        Self { holder: Holder::Node(Mutex::new(request)), data: Some(()) }
    }

    pub(crate) fn with<D: Send + 'static>(mut self, data: D) -> Request<D> {
        Request { holder: std::mem::replace(&mut self.holder, Holder::Nowhere), data: Some(data) }
    }

    /// Those of operations that are triggered or chained, which always go to the agent.
    pub(crate) fn receipts(&self) -> &[Receipt] {
        if let Holder::Agent(pending) = &self.holder { pending.receipts() } else { &[] }
    }

    /// Makes `guard` live as long as such an operation.
    pub(crate) fn guard(&mut self, guard: Guard) {
        if let Holder::Agent(pending) = &mut self.holder {
            pending.guard(guard);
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
    /// Whether [`wait`](Self::wait) would return at once. With a local agent it makes no system call.
    pub fn test(&self) -> bool {
        match &self.holder {
            Holder::Agent(pending) => pending.test(),
            Holder::Node(request) => unless_busy(request, NodeRequest::test).unwrap_or(false),
            Holder::Nowhere => true,
        }
    }

    /// Like [`test`](Self::test), waiting for up to `timeout`. The operation goes on either way.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.settle(Instant::now().checked_add(timeout)) || self.test()
    }

    /// For dpucoll's bindings: a finished probe's sender, or a timed operation's nanoseconds on the agent.
    #[doc(hidden)]
    pub fn answer(&self) -> Option<u64> {
        if let Holder::Agent(pending) = &self.holder { pending.answer() } else { None }
    }

    /// For dpucoll's bindings: whether it began in the node engine, and so fills its output only in a test or a wait.
    #[doc(hidden)]
    pub fn is_in_engine(&self) -> bool {
        matches!(self.holder, Holder::Node(_))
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
        match &self.holder {
            Holder::Agent(pending) => pending.settle(deadline),
            Holder::Node(request) => loop {
                match unless_busy(request, |request| request.settle(deadline)) {
                    Some(has_ended) => return has_ended,
                    None if deadline.is_some_and(|deadline| Instant::now() >= deadline) => {
                        return false;
                    }
                    None => std::thread::sleep(LOOK_EVERY),
                }
            },
            Holder::Nowhere => true,
        }
    }

    /// Consumes a settled request. `None` if that has been done.
    fn take(&mut self) -> Option<Result<D, Failure<D>>> {
        let data = self.data.take()?;
        let outcome = match &mut self.holder {
            Holder::Agent(pending) => pending.collect(),
            Holder::Node(request) => own(request).collect(),
            Holder::Nowhere => Ok(()),
        };
        self.holder = Holder::Nowhere;
        Some(match outcome {
            Ok(()) => Ok(data),
            Err(error) => Err(Failure::new(error, data)),
        })
    }
}

impl<D: Send + 'static> Unpin for Request<D> {}

impl<D: Send + 'static> Future for Request<D> {
    type Output = Result<D, Failure<D>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let has_settled = match &mut self.holder {
            Holder::Agent(pending) => pending.poll(context.waker()),
            Holder::Node(request) => own(request).poll(context.waker()),
            Holder::Nowhere => false,
        };
        if has_settled { self.take().map_or(Poll::Pending, Poll::Ready) } else { Poll::Pending }
    }
}

impl<D: Send + 'static> Drop for Request<D> {
    fn drop(&mut self) {
        match &mut self.holder {
            Holder::Agent(pending) => pending.hand_over(self.data.take()),
            Holder::Node(request) => own(request).hand_over(self.data.take()),
            Holder::Nowhere => {}
        }
    }
}

impl<D: Send + 'static> fmt::Debug for Request<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("finished", &self.test()).finish_non_exhaustive()
    }
}
