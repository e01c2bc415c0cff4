//! Making teams, and keeping the order of their operations.

pub mod children;
pub mod grow;
pub mod join_options;
pub mod order;
pub mod shrink;
pub mod team;
