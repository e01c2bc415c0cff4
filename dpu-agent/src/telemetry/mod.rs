//! What the agent shows of itself: logs, metrics and its recent operations.

pub mod logs;
mod metrics;
mod recorder;

pub use metrics::Metrics;
pub use recorder::{Recorder, timeline};
