//! A preloaded layer that offloads an MPI program's collectives. It is built without MPI.
//!
//! Each module imports only those before it: `host` finds and calls the host MPI; `call` reads a
//! collective's arguments; `job` knows the ranks and their communicators; `run` carries a call out, in the
//! node engine or on the agent; `choice` decides, alike on every rank, whether to; and `entry` defines MPI's functions.
//!
//! Every pointer here is one that the program passed to MPI, and is as valid as MPI requires.
#![deny(clippy::unwrap_used, clippy::expect_used)]

#[macro_use]
mod host;
mod call;
mod choice;
mod entry;
mod job;
mod run;
mod tune;
mod verbs;
