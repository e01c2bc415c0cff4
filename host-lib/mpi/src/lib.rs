//! A preloaded layer that offloads an MPI program's collectives.
//!
//! It is built without MPI. `abi` finds the host MPI at run time; `collectives` turns each call into
//! `Arguments`; `policy` decides, alike on every rank, whether to offload; `transfer` maps the buffers;
//! and `requests` and `completion` let the result be waited for among MPI's own requests.
//!
//! Every pointer here is one that the program passed to MPI, and is as valid as MPI requires.
#![deny(clippy::unwrap_used, clippy::expect_used)]

#[macro_use]
mod abi;
mod arguments;
mod collectives;
mod communicators;
mod completion;
mod datatypes;
mod errors;
mod lifecycle;
mod memory;
mod narrowing;
mod offload;
mod policy;
mod report;
mod requests;
mod transfer;
mod verbs;
mod waiting;
