//! What the agent shows of itself: logs, metrics, its recent operations, and who holds a job up.

pub mod diagnosis;
mod exposition;
mod job_series;
mod jobs;
pub mod logs;
mod metrics;
mod recorder;
mod timeline;
mod viewer;

pub use exposition::Exposition;
pub use job_series::job_series;
pub use jobs::{JobKey, Jobs, Owner, Tenant};
pub use metrics::Metrics;
pub use recorder::Recorder;
pub use timeline::{Clock, MOST_SLICES, Slice, timeline};
pub use viewer::Viewer;
