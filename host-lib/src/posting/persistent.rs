//! An operation that is set up once and started many times.

use crate::waiting::request::holding;
use crate::{Collective, Failure, Owned, Request, Team, raw};

/// An operation that keeps its buffers between runs. Make one with [`Team::persistent`].
pub struct Persistent<D> {
    /// Dropped first, since it may hold registrations of `data`.
    operation: raw::Persistent,
    data: D,
}

impl Team {
    /// Checks an operation and registers its buffers, once. All ranks must set up a team's persistent
    /// collectives in the same order, and may then start them in any order.
    pub fn persistent<D: Owned>(
        &self,
        collective: Collective,
        mut data: D,
    ) -> Result<Persistent<D>, Failure<D>> {
        #[allow(unsafe_code)]
        // SAFETY: the result keeps `data`, whose elements do not move with it.
        let operation = unsafe { data.describe(collective).persistent(self) };
        match operation {
            Ok(operation) => Ok(Persistent { operation, data }),
            Err(error) => Err(Failure::new(error, data)),
        }
    }
}

impl<D: Owned> Persistent<D> {
    /// The buffers, to fill before a start and to read after it.
    pub fn data(&mut self) -> D::Slices<'_> {
        self.data.slices()
    }

    /// Starts the operation. The request hands it back.
    #[allow(clippy::result_large_err, reason = "boxing would allocate on the posting path")]
    pub fn start(mut self) -> Result<Request<Self>, Failure<Self>> {
        holding(self.operation.submit(), self)
    }

    /// Ends the operation, and returns its buffers.
    pub fn into_data(self) -> D {
        self.data
    }
}
