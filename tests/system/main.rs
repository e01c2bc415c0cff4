//! Whole-system tests, in one binary so that it links once.

mod bad_input;
mod c_api;
mod collectives;
mod command_line;
mod deaths;
mod frozen;
mod hostless;
mod progress;
mod reductions;
mod requests;
mod teams;
