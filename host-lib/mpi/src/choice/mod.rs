//! Whether a call is offloaded, and the report of what was.

mod lateness;
pub mod policy;
pub mod profile;
pub mod report;
mod rule;
pub mod table;
