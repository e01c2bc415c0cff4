//! How many of an operation's chunks may be under way on the links at once.
//!
//! A few are enough on a fast, short link, and then staging and socket buffers stay in the cache, which
//! saves a fifth of the time. A pause between chunks shows a slower or longer link, which gets more.

use crate::schedule::MOST_CHUNKS;
use std::time::{Duration, Instant};

const LEAST_PER_FLOW: usize = 4;
const LEAST: usize = 8;
const PAUSE: Duration = Duration::from_micros(750);
/// Without a pause, the pipeline loses one chunk for this many that finish.
const DECAY: usize = 8;

pub struct Pipeline {
    least: usize,
    /// In parts of a chunk, `DECAY` to the whole.
    size: usize,
    open: usize,
    last: Option<Instant>,
}

impl Pipeline {
    pub fn new(flows: usize) -> Self {
        let least = DECAY * (LEAST_PER_FLOW * flows).clamp(LEAST, MOST_CHUNKS);
        Self { least, size: least, open: 0, last: None }
    }

    pub fn is_full(&self) -> bool {
        self.open * DECAY >= self.size
    }

    pub fn start_chunk(&mut self) {
        self.open += 1;
    }

    pub fn finish_chunk(&mut self, now: Instant) {
        let has_paused = self.last.replace(now).is_some_and(|last| now - last > PAUSE);
        self.size = if has_paused { 2 * self.size } else { self.size - 1 }
            .clamp(self.least, DECAY * MOST_CHUNKS);
        self.open -= 1;
    }
}
