//! What the agent shows of itself: logs, metrics, its state, and its recent operations.

pub mod http;
pub mod logs;
mod metrics;
mod recorder;
mod status;

pub use metrics::Metrics;
#[cfg(feature = "verbs")]
pub use metrics::RdmaCounters;
pub use recorder::{Record, Recorder, timeline};
pub use status::{MemberStatus, OperationStatus, Status, TeamStatus};
