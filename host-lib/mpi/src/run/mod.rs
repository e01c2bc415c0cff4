//! Carrying a call out on the agent: its buffers, its operations, its request, and waiting for it.

pub mod direct;
mod flight;
pub mod offload;
mod packing;
pub mod requests;
pub mod transfer;
pub mod valid_call;
pub mod waiting;
