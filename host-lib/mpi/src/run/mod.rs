//! Carrying a call out, in the node engine or on the agent: its buffers, its operations, its request, and waiting.

pub mod by_ranks;
pub mod exchange;
mod flight;
mod gathered;
pub mod leaders;
pub mod offload;
mod operations;
mod over_host;
mod packing;
mod pooled;
mod receipt;
pub mod requests;
mod sums;
pub mod transfer;
pub mod valid_call;
pub mod waiting;
