//! Whether a team's ranks share a cache, which decides how a rank writes its pieces.
//!
//! Between the caches of an AMD processor, data goes twice as fast through memory as from one cache to the other, and
//! within one cache it goes slower. A virtual machine does not say truly which it is, and may be moved. So now and
//! then a rank times a load of a line that another has written. Only the speed depends on it.

use dpucoll_common::processor::is_amd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A smaller piece would wait longer for memory than it saves.
const STREAMED_FROM_BYTES: usize = 4 << 10;
/// A line takes about 20 ns within a cache, and 100 between two.
const FAR: Duration = Duration::from_nanos(60);
/// It measures once in this many bytes, and in every call that is larger.
const MEASURE_EVERY_BYTES: usize = 256 << 10;
/// Two measurements in a row change its mind.
const CONVICTION: u32 = 3;

#[derive(Default)]
pub struct Distance {
    bytes_to_go: AtomicU32,
    measurements: AtomicU32,
    far_votes: AtomicU32,
}

impl Distance {
    /// For a call that stages this much. `load` reads a line of another rank's, which its number chooses. If it is
    /// told not to, it reads one nearby, so that the page is known when it does.
    #[inline]
    pub fn should_stream(&self, bytes: usize, load: impl Fn(u32, bool) -> u64) -> bool {
        if bytes < STREAMED_FROM_BYTES || !is_amd() {
            return false;
        }
        match (self.bytes_to_go.load(Relaxed) as usize).checked_sub(bytes) {
            Some(left) => self.bytes_to_go.store(left as u32, Relaxed),
            None => self.measure(load),
        }
        2 * self.far_votes.load(Relaxed) > CONVICTION
    }

    fn measure(&self, load: impl Fn(u32, bool) -> u64) {
        let turn = self.measurements.fetch_add(1, Relaxed);
        std::hint::black_box(load(turn, false));
        let timed_load = || {
            let since = Instant::now();
            std::hint::black_box(load(turn, true));
            since.elapsed()
        };
        // The second finds the line in this core's cache, and so times the clock.
        let [first, second] = [timed_load(), timed_load()];
        let is_far = first.saturating_sub(second) > FAR;
        let votes = self.far_votes.load(Relaxed);
        self.far_votes.store(
            if is_far { CONVICTION.min(votes + 1) } else { votes.saturating_sub(1) },
            Relaxed,
        );
        self.bytes_to_go.store(MEASURE_EVERY_BYTES as u32, Relaxed);
    }
}
