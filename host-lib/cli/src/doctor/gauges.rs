//! Times a cluster's links, and finds where a copy stops being cheaper than a registration.

#![allow(unsafe_code)]

use anyhow::Result;
use dpucoll::raw::Registration;
use dpucoll::{Collective, JoinOptions, Op, Session, Team};
use std::time::{Duration, Instant};

const LARGE_BYTES: usize = 16 << 20;
/// Too large for a descriptor, so that it is read and written.
const SMALL_BYTES: usize = 128;
const MOST_RUNS: usize = 101;
const TIME_FOR_EACH: Duration = Duration::from_millis(500);

/// One way, in seconds, and in bytes per second.
pub struct Speed {
    pub latency: f64,
    pub rate: f64,
}

/// In seconds. `step` is told whether it is the last.
fn median(mut step: impl FnMut(bool) -> Result<()>) -> Result<f64> {
    let (start, mut times) = (Instant::now(), Vec::new());
    loop {
        let is_last =
            times.len() >= MOST_RUNS || (times.len() > 1 && start.elapsed() > TIME_FOR_EACH);
        let began = Instant::now();
        step(is_last)?;
        times.push(began.elapsed());
        if is_last {
            times.sort();
            return Ok(times[times.len() / 2].as_secs_f64());
        }
    }
}

/// Between this host and its agent, by a team of one.
pub fn host_link(session: &Session) -> Result<Speed> {
    let team = session.join(&session.new_team_id()?, JoinOptions::new(0, 1).name("qualify"))?;
    let (input, mut output) =
        (session.alloc::<u8>(LARGE_BYTES)?, session.alloc::<u8>(LARGE_BYTES)?);
    let there_and_back = median(|_| Ok(team.run(Collective::barrier(), ())?))?;
    let copy = median(|_| Ok(team.run(Collective::allreduce(Op::Sum), (&input, &mut output))?))?;
    Ok(Speed { latency: there_and_back / 2.0, rate: LARGE_BYTES as f64 / copy })
}

/// From rank 0 to rank `far` and back, hosts' links included. All ranks call it, and rank 0's figures count.
pub fn fabric(session: &Session, team: &Team, far: u32) -> Result<Speed> {
    let mut buffer = session.alloc::<u8>(LARGE_BYTES)?;
    let mut one_way = |bytes: usize| -> Result<f64> {
        let message = &mut buffer[..bytes];
        message[0] = 0;
        while team.rank() == far && message[0] == 0 {
            team.run(Collective::receive(0, 0), &mut *message)?;
            team.run(Collective::send(0, 0), &*message)?;
        }
        let round_trip = |is_last: bool| {
            message[0] = is_last.into();
            team.run(Collective::send(far, 0), &*message)?;
            Ok(team.run(Collective::receive(far, 0), &mut *message)?)
        };
        Ok(if team.rank() == 0 { median(round_trip)? / 2.0 } else { 0.0 })
    };
    Ok(Speed { latency: one_way(SMALL_BYTES)?, rate: LARGE_BYTES as f64 / one_way(LARGE_BYTES)? })
}

/// The least power of two, up to 1 MiB, at which registering a buffer is quicker than copying it in and out.
pub fn copy_below(session: &Session) -> Result<usize> {
    let (mut ordinary, mut registered) = (vec![1u8; 1 << 20], session.alloc::<u8>(1 << 20)?);
    for bytes in (12..20).map(|power| 1 << power) {
        // SAFETY: the memory outlives the registration, and no operation uses it.
        let register =
            |_| Ok(unsafe { Registration::new(session, ordinary.as_mut_ptr(), bytes) }.map(drop)?);
        let registering = median(register)?;
        let copying = median(|_| {
            registered[..bytes].copy_from_slice(&ordinary[..bytes]);
            ordinary[..bytes].copy_from_slice(std::hint::black_box(&registered[..bytes]));
            Ok(())
        })?;
        if registering < copying {
            return Ok(bytes);
        }
    }
    Ok(1 << 20)
}
