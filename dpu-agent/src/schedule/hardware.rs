//! A cluster's speeds, as `cost` and the timed simulator both charge for them.

use dpucoll_common::rounds::Latency;
use std::time::Duration;

/// Rates are in bytes per second, and times in seconds.
#[derive(Clone, Copy)]
pub struct Hardware {
    pub link_rate: f64,
    /// One way. A chunk takes it three times: for its header, and for the RDMA read there and back.
    pub link_latency: f64,
    pub pcie_rate: f64,
    pub pcie_latency: f64,
    pub host: Processor,
    pub card: Processor,
    /// Of each agent.
    pub threads: u8,
    /// What a thread spends on posting or taking one message, read or write.
    pub request_time: f64,
}

#[derive(Clone, Copy)]
pub struct Processor {
    /// Sustained, reads and writes together.
    pub memory_rate: f64,
    /// What one thread reads and writes as it sums or copies.
    pub thread_rate: f64,
}

/// Where a node's ranks post their operations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// To an agent on the card, which reaches their memory by RDMA.
    Card,
    /// To an agent on the host, which the card's agent helps.
    HostAndCard,
    /// Nowhere: an ideal library, which only the host's memory and link hold back.
    Library,
}

impl Hardware {
    pub fn latency(&self) -> Latency {
        let time = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        Latency::new(time(self.link_latency), time(self.request_time))
    }

    pub fn processor(&self, placement: Placement, is_helper: bool) -> Processor {
        if is_helper || placement == Placement::Card { self.card } else { self.host }
    }
}
