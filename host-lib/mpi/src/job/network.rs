//! How slow the host MPI's network is, which rank 0 measures once and tells the others.
//!
//! It differs from run to run, so it may choose between routes that give the same bits, and nothing else.

use super::tiers::FEW_RANKS;
use crate::host::{self, ABI, Word, out};
use dpucoll_common::rounds::{Latency, Rounds};
use std::time::{Duration, Instant};

const TRIPS: usize = 6;
/// From here, a hop through the agent costs little beside the trip that it hides.
const SLOW_FROM: Duration = Duration::from_micros(60);
/// A send that only queues its message has hidden this much of the cost.
const LEAST_MESSAGE: Duration = Duration::from_nanos(300);

#[derive(Clone, Copy, Default)]
pub struct Network {
    pub latency: Latency,
    one_way: Duration,
    /// What sending one costs a rank.
    message: Duration,
}

impl Network {
    /// Every rank of `bridge` calls this. `far` is on another node than rank 0.
    pub fn measure(bridge: Word, far: u32) -> Self {
        let (rank, size) = host::place(bridge);
        if size as usize <= FEW_RANKS {
            connect_all(bridge, rank, size);
        }
        let (mut message, mut round_trip) = (Duration::MAX, Duration::MAX);
        let send = |to: u32| host!("Send", 0, 0, ABI.byte, to, 0, bridge);
        let receive = |from: u32| host!("Recv", 0, 0, ABI.byte, from, 0, bridge, ABI.no_status);
        for _ in 0..TRIPS {
            if rank == 0 {
                let since = Instant::now();
                send(far);
                message = message.min(since.elapsed());
                receive(far);
                round_trip = round_trip.min(since.elapsed());
            } else if rank == far {
                receive(0);
                send(0);
            }
        }
        let message = message.max(LEAST_MESSAGE);
        let one_way = (round_trip / 2).saturating_sub(message);
        let mut told = [one_way, message].map(|time| time.as_nanos() as u64);
        host!("Bcast", out(&mut told), size_of_val(&told), ABI.byte, 0, bridge);
        let [one_way, message] = told.map(Duration::from_nanos);
        Self { latency: Latency::new(one_way, message), one_way, message }
    }

    pub fn is_slow(&self) -> bool {
        self.one_way >= SLOW_FROM
    }

    /// By a small call's wider rounds. The host MPI doubles its distance in each.
    pub fn time_saved(&self, nodes: u32) -> Duration {
        let time =
            |rounds: Rounds| rounds.time(self.one_way.as_secs_f64(), self.message.as_secs_f64());
        let saved = time(Rounds::binary(nodes.next_power_of_two()))
            - time(Rounds::new(nodes, self.latency));
        Duration::try_from_secs_f64(saved).unwrap_or_default()
    }
}

/// MPIs connect at the first message, which takes turns at both ends. A posted call must not need those.
fn connect_all(bridge: Word, rank: u32, size: u32) {
    for distance in 1..=size / 2 {
        let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
        host!("Sendrecv", 0, 0, ABI.byte, to, 0, 0, 0, ABI.byte, from, 0, bridge, ABI.no_status);
    }
}
