//! Collectives that an agent finishes while the host computes.
//!
//! Once every rank has posted an operation, its result reaches their memory without any of them
//! running another instruction; only a small result may wait in shared memory for its rank to collect it.
//!
//! Start a program with `dpucoll run -n 4 -- PROGRAM`:
//!
//! ```
//! use dpucoll::{Collective, Op, Session};
//! # if std::env::var_os("DPUCOLL_AGENT").is_none() { return Ok(println!("SKIPPED: it needs `dpucoll run`")) }
//!
//! let session = Session::connect()?;
//! let team = session.world()?;
//! let mut gradients = session.alloc::<f32>(1 << 20)?;
//! gradients.fill(team.rank() as f32);
//!
//! let request = team.post(Collective::allreduce(Op::Sum), gradients)?;
//! // Compute here.
//! let gradients = request.wait()?;
//! assert_eq!(gradients[0], (0..team.size()).sum::<u32>() as f32);
//! # Ok::<(), dpucoll::Error>(())
//! ```
//!
//! An error from the agent fails the whole team, on every rank, and leaves outputs undefined. Other
//! teams go on. An error from posting itself has posted nothing.

#![deny(clippy::unwrap_used, clippy::expect_used, missing_docs)]

mod allocator;
mod buffer;
mod chain;
mod children;
mod collective;
mod combining;
#[doc(hidden)]
mod connection;
mod copies;
mod data;
pub mod device;
mod exchange;
mod fork;
mod grow;
mod job;
mod join_options;
mod link;
#[doc(hidden)]
pub mod node;
mod node_request;
mod notifier;
mod operation;
mod order;
mod pending;
mod persistent;
mod prepare;
mod queue;
pub mod raw;
mod request;
mod session;
#[doc(hidden)]
mod settings;
mod shrink;
mod starter;
mod team;
mod timer;
mod triggered;
mod valgrind;

pub use buffer::Buffer;
pub use chain::{Chain, Part};
pub use collective::Collective;
pub use data::{Data, Element, Located, Owned};
pub use dpucoll_common::call::Block;
pub use dpucoll_common::team::TeamId;
pub use dpucoll_common::types::{DataType, Op, Wire};
pub use dpucoll_common::{Error, ErrorKind, Result};
pub use float8::{F8E4M3, F8E5M2};
pub use grow::Grown;
pub use half::{bf16, f16};
pub use join_options::JoinOptions;
pub use persistent::Persistent;
pub use request::{Failure, Request};
pub use session::Session;
pub use shrink::Shrunk;
pub use team::Team;
pub use triggered::Triggered;

/// For dpucoll's own tools. Not stable.
#[doc(hidden)]
pub mod internal {
    pub use crate::connection::Connection;
    pub use crate::settings::HostSettings;
    pub use crate::starter::STARTER;
}
