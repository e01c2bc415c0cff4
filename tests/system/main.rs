//! Whole-system tests, in one binary so that it links once.

mod arm_dpu;
mod bad_input;
mod c_api;
mod collectives;
mod command_line;
mod deaths;
mod frozen;
mod hostless;
mod memory;
mod progress;
#[cfg(feature = "verbs")]
mod rdma;
mod reductions;
mod requests;
mod teams;
