//! An operation that has been posted, until its outcome has been collected.

pub mod node_request;
pub mod notifier;
pub mod pending;
pub mod request;
pub mod timer;
