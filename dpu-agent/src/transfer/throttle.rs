//! Holds what one user's operations send to a rate. Each chunk books its time, so they take turns.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// So much may be sent ahead of time, which covers a thread's sleep.
const BURST: Duration = Duration::from_millis(4);

pub struct Throttle {
    origin: Instant,
    bytes_per_second: f64,
    /// In nanoseconds from `origin`.
    booked_until: AtomicU64,
}

impl Throttle {
    pub fn new(bytes_per_second: f64, origin: Instant) -> Self {
        Self { origin, bytes_per_second, booked_until: AtomicU64::new(0) }
    }

    /// Returns when the caller may send more.
    pub fn book(&self, bytes: usize, now: Instant) -> Instant {
        let cost = (bytes as f64 * 1e9 / self.bytes_per_second) as u64;
        self.booked_until.fetch_max((now - self.origin).as_nanos() as u64, Relaxed);
        let until = self.booked_until.fetch_add(cost, Relaxed).saturating_add(cost);
        self.origin + Duration::from_nanos(until).saturating_sub(BURST)
    }
}
