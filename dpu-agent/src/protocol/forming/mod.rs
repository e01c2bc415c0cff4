//! From a host's request to join until the team has its roster.

pub mod joining;
pub mod meetings;
pub mod reservation;
pub mod unformed;
pub mod uplink;
