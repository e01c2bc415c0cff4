//! How far away another agent is, from the kernel's own timing of the handshake, which leaves out both agents' delays.
#![allow(unsafe_code)]

use super::channel::Channel;
use crate::settings::Fabric;
use crate::wire::Transport;
use dpucoll_common::rounds::Latency;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// What a thread spends on sending one small message, or on taking one.
const TCP_MESSAGE: Duration = Duration::from_micros(5);
const VERBS_MESSAGE: Duration = Duration::from_nanos(500);
/// The handshake is TCP's, so up to this much of its time is the kernels', which RDMA does not spend.
const IN_THE_KERNELS: Duration = Duration::from_micros(25);
const USUAL_FOR_VERBS: Duration = Duration::from_micros(3);

pub fn of(settings: &Fabric, channel: &Channel) -> Latency {
    let measured = shortest_round_trip(channel) / 2;
    let (one_way, message) = match settings.transport {
        Transport::Tcp => (measured, TCP_MESSAGE),
        Transport::Verbs => {
            (measured.saturating_sub(IN_THE_KERNELS).max(USUAL_FOR_VERBS), VERBS_MESSAGE)
        }
    };
    Latency::new(settings.latency.unwrap_or(one_way), message)
}

/// Zero if the kernel does not say.
fn shortest_round_trip(channel: &Channel) -> Duration {
    /// `tcpi_min_rtt`, which the C library's `tcp_info` ends before.
    const MIN_RTT: usize = 37;
    let mut info = [0u32; MIN_RTT + 1];
    let (socket, mut bytes) =
        (channel.line().as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the kernel writes no more than `bytes`.
    unsafe {
        libc::getsockopt(
            socket,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut bytes,
        )
    };
    Duration::from_micros(info[MIN_RTT].into())
}
