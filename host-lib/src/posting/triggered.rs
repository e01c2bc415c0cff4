//! An operation that is posted early and started by one store.

use crate::memory::allocator::Allocation;
use crate::{Collective, Failure, Owned, Request, Result, Team};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

/// A posted operation whose buffers are still the caller's. Make one with [`Team::post_triggered`],
/// and send it to the thread that computes the input. For a word that a device writes, see
/// [`raw::Operation::trigger`](crate::raw::Operation::trigger).
///
/// If it is dropped, the operation never starts, and the other ranks wait for it.
#[must_use = "the operation starts only when it is fired"]
pub struct Triggered<D> {
    request: Request<()>,
    word: Arc<Allocation>,
    data: D,
}

impl Team {
    /// Posts an operation that takes its place in the team's order now, and starts when it is fired.
    pub fn post_triggered<D: Owned>(
        &self,
        collective: Collective,
        mut data: D,
    ) -> Result<Triggered<D>, Failure<D>> {
        let post = || {
            let word = Arc::new(self.queue().allocator.allocate(&*self.queue().link, 8)?);
            #[allow(unsafe_code)]
            // SAFETY: the request keeps the word and, once it is fired, `data`. Until then the agent touches only the word.
            let mut request = unsafe {
                data.describe(collective).trigger(word.window.as_ptr().cast(), 1).post(self)
            }?;
            request.guard(Box::new(word.clone()));
            Ok((request, word))
        };
        match post() {
            Ok((request, word)) => Ok(Triggered { request, word, data }),
            Err(error) => Err(Failure::new(error, data)),
        }
    }
}

impl<D: Owned> Triggered<D> {
    /// The buffers, to fill.
    pub fn data(&mut self) -> D::Slices<'_> {
        self.data.slices()
    }

    /// Starts the operation, with one store and no system call.
    pub fn fire(self) -> Request<D> {
        self.word.window.word().inspect(|word| word.store(1, Release));
        self.request.with(self.data)
    }
}
