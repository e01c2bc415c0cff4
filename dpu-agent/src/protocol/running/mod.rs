//! A formed team's operations: matching them, agreeing on them, and letting them move.

pub mod admission;
pub mod agreement;
pub mod operation;
pub mod operations;
pub mod probes;
pub mod programs;
pub mod stalls;
