//! RDMA. The settings and what two ends tell each other are always here; the wrapper round
//! libibverbs comes with the feature `verbs`.
#![allow(unsafe_code)]

#[cfg(feature = "verbs")]
mod bond;
mod choice;
#[cfg(feature = "verbs")]
mod connection;
#[cfg(feature = "verbs")]
mod device;
#[cfg(feature = "verbs")]
mod extended;
#[cfg(feature = "verbs")]
mod hub;
#[cfg(feature = "verbs")]
mod memory;
#[cfg(feature = "verbs")]
mod numbering;
mod ports;
#[cfg(feature = "verbs")]
mod queue_pair;
mod settings;

pub use choice::{Candidate, Route};
pub use ports::{Gid, GidKind, Port, survey};
pub use settings::Settings;
#[cfg(feature = "verbs")]
pub use {
    bond::{Bell, Bond, Queues, RemoteCopy, Way},
    connection::{Connection, Event, Shape},
    device::{Device, Devices, OpenPort, hides_pages_from_children},
    hub::{Capacity, Hub},
    memory::{Access, Domain, Local, Region, Registry},
};

use serde::{Deserialize, Serialize};
use std::net::Ipv6Addr;

/// What one end of a reliable connection must know of the other.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub gid: Ipv6Addr,
    pub kind: GidKind,
    pub lid: u16,
    pub queue_pair: u32,
    pub first_packet: u32,
    /// As libibverbs numbers it: 1 for 256 bytes to 5 for 4096.
    pub mtu: u32,
    /// RDMA reads that this end can serve at once.
    pub reads_served: u8,
    /// Messages that may be sent to it before it gives credit for more.
    pub credits: u32,
    pub needs_global_header: bool,
}

impl Endpoint {
    pub fn as_gid(&self) -> Gid {
        Gid { index: 0, address: self.gid, kind: self.kind }
    }
}

/// Of a connection's first port, and perhaps its second.
pub type Endpoints = (Endpoint, Option<Endpoint>);

/// An address in the other end's registered memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

impl Remote {
    /// The other end's device checks the range.
    pub fn plus(self, offset: u64) -> Self {
        Self { address: self.address.wrapping_add(offset), ..self }
    }
}

/// Why a build without the feature cannot do what was asked.
pub fn not_built() -> crate::Error {
    crate::error!(InvalidArgument, "this build has no RDMA; build it with `--features verbs`")
}
