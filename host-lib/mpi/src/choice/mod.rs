//! Whether a call is offloaded, and the report of what was.

pub mod policy;
pub mod profile;
pub mod question;
pub mod report;
pub mod table;
