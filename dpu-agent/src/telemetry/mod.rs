//! What the agent shows of itself: logs, metrics and its recent operations.

mod job_series;
mod jobs;
pub mod logs;
mod metrics;
mod recorder;
mod viewer;

pub use metrics::Metrics;
pub use recorder::{Recorder, timeline};
pub use {
    job_series::job_series,
    jobs::{JobKey, Jobs, Tenant},
    viewer::Viewer,
};
