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

mod connecting;
pub mod device;
mod exchange;
mod link;
mod memory;
#[doc(hidden)]
pub mod node;
mod posting;
pub mod raw;
mod teams;
mod waiting;

pub use connecting::session::Session;
pub use dpucoll_common::call::Block;
pub use dpucoll_common::team::TeamId;
pub use dpucoll_common::types::{DataType, Op, Wire};
pub use dpucoll_common::{Error, ErrorKind, Result};
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use memory::buffer::Buffer;
pub use memory::data::{Data, Element, Located, Owned};
pub use posting::chain::{Chain, Part};
pub use posting::collective::Collective;
pub use posting::persistent::Persistent;
pub use posting::triggered::Triggered;
pub use teams::grow::Grown;
pub use teams::join_options::JoinOptions;
pub use teams::shrink::Shrunk;
pub use teams::team::Team;
pub use waiting::request::{Failure, Request};

/// For dpucoll's own tools. Not stable.
#[doc(hidden)]
pub mod internal {
    pub use crate::connecting::connection::Connection;
    pub use crate::connecting::settings::HostSettings;
    pub use crate::connecting::starter::STARTER;
}
