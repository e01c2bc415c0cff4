//! Sleeping on the agent while the host MPI, which moves only when it is called, still gets its turns.

use crate::abi::{ABI, SUCCESS, Word, out};
use crate::lifecycle::Layer;
use dpucoll::{Request, Result};
use std::time::{Duration, Instant};

const SHORTEST: Duration = Duration::from_micros(50);
const LONGEST: Duration = Duration::from_millis(8);
/// A poll that takes this long has moved data, and more is likely to come.
const BUSY_POLL: Duration = Duration::from_micros(150);

pub struct Backoff {
    pause: Duration,
    woke: Option<Instant>,
}

impl Backoff {
    /// The first pause is about the least that an operation of this size takes.
    pub fn new(bytes: u64) -> Self {
        Self { pause: Duration::from_nanos(bytes / 4).clamp(SHORTEST, LONGEST), woke: None }
    }

    /// Returns whether the operation has finished. If not, the caller polls the host MPI.
    pub fn sleep_on(&mut self, request: &Request<()>) -> bool {
        if let Some(woke) = self.woke {
            self.pause =
                if woke.elapsed() > BUSY_POLL { SHORTEST } else { LONGEST.min(2 * self.pause) };
        }
        let has_finished = request.wait_for(self.pause);
        self.woke = Some(Instant::now());
        has_finished
    }
}

pub fn finish(layer: &Layer, request: Request<()>, bytes: u64) -> Result<()> {
    let mut backoff = Backoff::new(bytes);
    if !backoff.sleep_on(&request) {
        // Testing a receive that never matches is the one call that makes every MPI progress.
        let mut idle: Word = 0;
        host!("Irecv", 0, 0, ABI.byte, 0, 0, layer.private, out(&mut idle));
        while host!("Test", out(&mut idle), out(&mut 0i32), ABI.no_status) == SUCCESS
            && !backoff.sleep_on(&request)
        {}
        host!("Cancel", out(&mut idle));
        host!("Wait", out(&mut idle), ABI.no_status);
    }
    Ok(request.wait()?)
}
