//! Waiting for the agent or for other ranks while the host MPI, which moves only when it is called, still gets its turns.
//!
//! No MPI says whether a poll did anything, but one that handles a message takes several times as long as
//! one that does not. So after each sleep a rank polls for a moment, and goes on for as long as slow polls
//! keep coming.

use crate::host::{ABI, SUCCESS, Word, out};
use crate::job::JOB;
use dpucoll::Result;
use dpucoll::node::{LocalTeam, Outcome, Work};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

const SHORTEST_SLEEP: Duration = Duration::from_micros(250);
pub const LONGEST_SLEEP: Duration = Duration::from_millis(2);
/// How long it polls after a sleep, in idle polls. That covers a peer's answer to what the first poll did.
const FIRST_LOOK: u32 = 100;
/// How long it goes on after a slow poll, likewise.
const LINGER: u32 = 400;
/// Over TCP each poll is a system call, and so many would take the agent's core. So looks end by time too: most after
/// a glance, and a few, and any that finds work, after a round trip on such a network.
const GLANCE: Duration = Duration::from_micros(20);
const ROUND_TRIP: Duration = Duration::from_micros(200);
const GLANCES_FOR_A_LONG_LOOK: u32 = 8;
pub const POLLS_BETWEEN_YIELDS: u32 = 64;

/// A receive that never matches. Testing it is the one call that makes every MPI progress.
struct Probe(Word);

impl Probe {
    fn new() -> Self {
        let mut request: Word = 0;
        JOB.get().inspect(|job| {
            _ = host!("Irecv", 0, 0, ABI.byte, 0, 0, job.private, out(&mut request))
        });
        Self(request)
    }

    fn poll(&mut self) -> Duration {
        let since = Instant::now();
        host!("Test", out(&mut self.0), out(&mut 0i32), ABI.no_status);
        since.elapsed()
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        host!("Cancel", out(&mut self.0));
        host!("Wait", out(&mut self.0), ABI.no_status);
    }
}

/// The slowest of a run of idle polls. MPIs look at some of their networks only now and then.
static SLOWEST_IDLE: OnceLock<Duration> = OnceLock::new();

/// To be called when no message is under way.
pub fn calibrate() {
    let mut probe = Probe::new();
    let slowest = (0..8).filter_map(|_| (0..32).map(|_| probe.poll()).max()).min();
    SLOWEST_IDLE.get_or_init(|| slowest.unwrap_or_default());
}

/// Polls the host MPI until it has been idle for a moment, or `is_done`. Returns whether it was busy.
fn serve(
    probe: &mut Probe,
    mut time_left: Duration,
    is_done: &mut impl FnMut(Duration) -> bool,
) -> bool {
    let floor = 2 * SLOWEST_IDLE.get().copied().unwrap_or_default();
    let (mut left, mut fastest, mut slow_polls) = (FIRST_LOOK, Duration::MAX, 0);
    for turn in 0u32.. {
        let time = probe.poll();
        fastest = fastest.min(time);
        // The first polls after a sleep or a yield find the caches cold.
        if turn % POLLS_BETWEEN_YIELDS > 1 && time > floor.max(3 * fastest) {
            (left, time_left, slow_polls) = (LINGER, ROUND_TRIP, slow_polls + 1);
        } else if turn > 1 {
            time_left = time_left.saturating_sub(time);
        }
        left -= 1;
        if left == 0 || time_left.is_zero() || is_done(Duration::ZERO) {
            break;
        } else if (turn + 1) % POLLS_BETWEEN_YIELDS == 0 {
            std::thread::yield_now();
        }
    }
    slow_polls > 2
}

/// Returns once `is_done`, which may sleep for as long as it is told.
pub fn until(mut is_done: impl FnMut(Duration) -> bool) {
    let (mut sleep, mut probe, mut since) = (SHORTEST_SLEEP, None, Instant::now());
    let (mut glances, mut was_busy) = (0, false);
    while !is_done(sleep) {
        let slept = sleep.max(since.elapsed());
        glances = if was_busy { 0 } else { (glances + 1) % GLANCES_FOR_A_LONG_LOOK };
        let time = if glances == 0 { ROUND_TRIP } else { GLANCE };
        was_busy = serve(probe.get_or_insert_with(Probe::new), time, &mut is_done);
        sleep = if was_busy { SHORTEST_SLEEP } else { LONGEST_SLEEP.min(2 * slept) };
        since = Instant::now();
    }
}

/// Waits for the other ranks as the host MPI would, polling it, and after a while mostly asleep.
#[cold]
pub fn for_engine(work: &mut Work<'_, &LocalTeam>) -> Result<Outcome> {
    const WITHOUT_MPI: Duration = Duration::from_micros(20);
    const WITHOUT_SLEEP: Duration = Duration::from_millis(5);
    let mut probe = None;
    loop {
        let mut outcome = work.spin();
        match work.waited() {
            waited if outcome.is_some() || waited < WITHOUT_MPI => {}
            waited if waited < WITHOUT_SLEEP => _ = probe.get_or_insert_with(Probe::new).poll(),
            _ => until(|sleep| {
                outcome = outcome
                    .take()
                    .or_else(|| if sleep.is_zero() { work.test() } else { work.sleep(sleep) });
                outcome.is_some() || work.waited() < WITHOUT_SLEEP
            }),
        }
        if let Some(outcome) = outcome {
            return outcome;
        }
    }
}

/// Waits for a request of the host MPI's own, and returns whether it succeeded. `check` may end a long wait.
pub fn for_host(request: &mut Word, mut check: impl FnMut() -> Result<()>) -> Result<bool> {
    for poll in 1u64.. {
        let mut is_done = 0i32;
        let code = host!("Test", out(request), out(&mut is_done), ABI.no_status);
        if code != SUCCESS || is_done != 0 {
            return Ok(code == SUCCESS);
        } else if poll % u64::from(POLLS_BETWEEN_YIELDS) == 0 {
            check()?;
            std::thread::yield_now();
        }
    }
    Ok(false)
}
