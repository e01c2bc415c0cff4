//! One rank's part in one operation of the node engine, and how it waits for the others.

use super::exchange::{End, Exchange, Room, Step};
use super::flags::Wish;
use super::gate::Held;
use super::layout::{self, INLINE_BYTES, SLOT_PIECE};
use super::local_team::{LocalTeam, Ticket};
use super::mover::{Buffers, Mover};
use super::plan::{Plan, reducer};
use super::watch::{Stall, Timeout, Watch};
use dpucoll_common::call::Call;
use dpucoll_common::{Error, Result, error};
use dpucoll_reduce::{FloatModes, Form, Kernel, Stage};
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Polls before the clock is first read, and then between readings.
const POLLS: u32 = 64;
/// Without progress, a rank spins for the first, yields until the second, and then sleeps.
const SPIN: Duration = Duration::from_micros(10);
const YIELD: Duration = Duration::from_micros(200);
/// A yield that takes longer has let another thread run.
const EMPTY_YIELD: Duration = Duration::from_micros(2);
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// The readers of another team's room are in the middle of a copy, unless they have been stopped.
const ROOM_WITHIN: Duration = Duration::from_millis(50);

/// A checked call, and its buffers.
pub struct Task {
    /// Its ranks are those of the local team.
    pub call: Call,
    /// They cover the call's extent.
    pub buffers: Buffers,
    /// For `dpucoll status`.
    pub number: u64,
    /// `None` for no limit.
    pub timeout: Option<Timeout>,
}

/// How an operation ended, which is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The result is in the output.
    Done,
    /// Every rank must post it to the agent: one has, or has no room, or the calls disagree, and the agent says how.
    ForAgent,
    /// Every rank must do it by its caller's own means.
    ForCaller,
}

/// What an operation holds in the segment.
enum Holding {
    Nothing,
    Slot(Held),
    /// The team's blocking rounds, and perhaps one of this rank's rooms.
    Rounds(Option<usize>),
}

/// A wait for the others, which ends at the next progress.
struct Wait {
    since: Instant,
    /// The rank has done nothing else meanwhile, so it counts in the job's accounts.
    is_exposed: bool,
    watch: Option<Box<Watch>>,
}

/// Dropping it in the middle of blocking rounds fails the team. A call that was posted goes on without it.
pub struct Work<T: Deref<Target = LocalTeam>> {
    team: T,
    exchange: Exchange,
    buffers: Buffers,
    kernel: Option<Kernel>,
    number: u64,
    timeout: Option<Timeout>,
    holding: Holding,
    /// It is a poll of wishes, and the blocking rounds follow if all are for it.
    is_prelude: bool,
    wait: Option<Wait>,
}

/// A rank with no room lets the agent do it, which gives the same bits.
#[inline]
fn blocking_exchange(team: &LocalTeam, call: Call, mut wish: Wish) -> (Exchange, Holding) {
    let plan = Plan::new(call, team.rank, team.size(), team.blocking_limits());
    let mut room = None;
    if plan.staged_bytes() > INLINE_BYTES && matches!(wish, Wish::Here | Wish::Anywhere) {
        room = team.take_room().or_else(|| await_room(team));
        wish = if room.is_some() { wish } else { Wish::Agent };
    }
    let (index, room) = room.unzip();
    let (track, modes) = (team.blocking_track(), FloatModes::current());
    (Exchange::new(plan, track, room.unwrap_or_default(), wish, modes), Holding::Rounds(index))
}

#[cold]
fn await_room(team: &LocalTeam) -> Option<(usize, Room)> {
    let since = Instant::now();
    while since.elapsed() < ROOM_WITHIN {
        std::thread::yield_now();
        if let Some(room) = team.take_room() {
            return Some(room);
        }
    }
    None
}

impl<T: Deref<Target = LocalTeam>> Work<T> {
    /// For a call in which every rank is known to block. A team has one at a time.
    #[inline]
    pub fn blocking(team: T, task: Task, wish: Wish) -> Self {
        let Task { call, buffers, number, timeout } = task;
        let (exchange, holding) = blocking_exchange(&team, call, wish);
        let (kernel, is_prelude, wait) = (Self::kernel(&team, &exchange), false, None);
        Self { team, exchange, buffers, kernel, number, timeout, holding, is_prelude, wait }
    }

    /// For a call that has a slot. One that is [small](super::route::is_small) needs nothing more of this rank. A
    /// larger one is done in blocking rounds, if every rank's wish is for that.
    #[inline]
    pub fn posted(team: T, ticket: Ticket, task: Task, wish: Wish) -> Self {
        let Task { call, buffers, number, timeout } = task;
        let (track, is_prelude) =
            (team.posted_track(&ticket), !super::route::is_small(&call, team.size()));
        let plan = Plan::new(call, team.rank, team.size(), LocalTeam::POSTED_LIMITS);
        let exchange = if is_prelude {
            Exchange::poll_of_wishes(plan, track, wish)
        } else {
            let room = Room { start: layout::slot(ticket.held.slot) + SLOT_PIECE, next: 0 };
            Exchange::new(plan, track, room, wish, FloatModes::current())
        };
        let (kernel, holding) = (Self::kernel(&team, &exchange), Holding::Slot(ticket.held));
        let mut work = Self {
            team,
            exchange,
            buffers,
            kernel,
            number,
            timeout,
            holding,
            is_prelude,
            wait: None,
        };
        // Staging and raising, which never wait.
        (0..2).for_each(|_| _ = work.step());
        work
    }

    #[inline]
    fn kernel(team: &LocalTeam, exchange: &Exchange) -> Option<Kernel> {
        let (call, stage) =
            (exchange.plan.call(), Stage { from: Form::Element, to: Form::Element });
        call.kind.reduces().then(|| reducer(call, team.size()).kernel(stage)).flatten()
    }

    #[inline(always)]
    fn step(&mut self) -> Step {
        let (team, width) = (&*self.team, self.exchange.plan.call().dtype.size());
        let (segment, seating) = (&*team.segment, &**team.seating());
        let mover = Mover { segment, seating, buffers: self.buffers, kernel: self.kernel, width };
        let step = self.exchange.step(&mover, seating);
        if step == Step::Raised {
            team.wake_sleepers();
        }
        step
    }

    /// Does all that it can, and polls up to `polls` times whenever it cannot.
    fn run(&mut self, polls: u32) -> Option<Result<Outcome>> {
        let mut left = polls;
        loop {
            match self.step() {
                Step::Waiting if left == 0 => return None,
                Step::Waiting => {
                    left -= 1;
                    std::hint::spin_loop();
                }
                Step::Moved | Step::Raised => {
                    left = polls;
                    self.end_wait();
                }
                Step::Ended(end) => {
                    if let Some(outcome) = self.conclude(end) {
                        return Some(outcome);
                    }
                }
            }
        }
    }

    #[inline]
    fn end_wait(&mut self) {
        if self.wait.is_some()
            && let Some(Wait { since, is_exposed: true, .. }) = self.wait.take()
        {
            self.team.witness.queue.link.board().tally_wait(since.elapsed());
        }
    }

    /// `None` if blocking rounds follow.
    #[inline]
    fn conclude(&mut self, end: End) -> Option<Result<Outcome>> {
        self.end_wait();
        self.release(self.team.rounds() + self.exchange.rounds_used());
        let (team, call) = (&*self.team, self.exchange.plan.call());
        match end {
            End::Finished if self.is_prelude => self.is_prelude = false,
            End::PullFailed => team.stop_pulling(),
            // A rank that has given up has its input back, perhaps before this one had pulled it.
            End::Finished if self.exchange.has_pulled() && team.failed_rank().is_some() => {
                return Some(Err(self.abandoned()));
            }
            End::Finished => {
                self.buffers.mark_output_defined();
                if team.rank == 0 {
                    team.witness.queue.link.board().tally(call.kind, self.buffers.bytes() as u64);
                }
                return Some(Ok(Outcome::Done));
            }
            End::Elsewhere(Wish::Caller) => return Some(Ok(Outcome::ForCaller)),
            End::Elsewhere(_) | End::Disagreed => return Some(Ok(Outcome::ForAgent)),
        }
        (self.exchange, self.holding) = blocking_exchange(team, call.clone(), Wish::Here);
        None
    }

    /// `rounds` is how many blocking rounds the team has had, if this was one of its blocking calls.
    #[inline]
    fn release(&mut self, rounds: u64) {
        match std::mem::replace(&mut self.holding, Holding::Nothing) {
            Holding::Nothing => {}
            Holding::Slot(held) => self.team.leave(held),
            Holding::Rounds(room) => {
                self.team.note_finished(rounds);
                room.inspect(|room| {
                    self.team.segment.rooms.give_back(*room, self.exchange.room, rounds)
                });
            }
        }
    }

    pub fn call(&self) -> &Call {
        self.exchange.plan.call()
    }

    /// How long it has been waiting for the others.
    pub fn waited(&self) -> Duration {
        self.wait.as_ref().map_or(Duration::ZERO, |wait| wait.since.elapsed())
    }

    /// Goes on as far as it can without waiting. Once it has given the outcome, none of these may be called again.
    pub fn test(&mut self) -> Option<Result<Outcome>> {
        self.run(0).or_else(|| self.check().err().map(Err))
    }

    /// Goes on for as long as the others keep up, and then yields once.
    #[inline]
    pub fn spin(&mut self) -> Option<Result<Outcome>> {
        let polls = if self.team.segment.is_crowded.load(Relaxed) { 0 } else { POLLS };
        self.run(polls).or_else(|| self.spin_longer(polls))
    }

    fn spin_longer(&mut self, polls: u32) -> Option<Result<Outcome>> {
        loop {
            self.wait.get_or_insert_with(|| Wait {
                since: Instant::now(),
                is_exposed: true,
                watch: None,
            });
            match self.check() {
                Err(error) => return Some(Err(error)),
                Ok(waited) if polls == 0 || waited >= SPIN => break,
                Ok(_) => {}
            }
            if let Some(outcome) = self.run(polls) {
                return Some(outcome);
            }
        }
        let since = Instant::now();
        std::thread::yield_now();
        self.team.segment.is_crowded.store(since.elapsed() > EMPTY_YIELD, Relaxed);
        None
    }

    /// Sleeps until the others move, for at most `time`, and goes on if they have.
    pub fn sleep(&mut self, time: Duration) -> Option<Result<Outcome>> {
        let (team, time) = (&*self.team, time.min(self.waited() / 4).min(LONGEST_SLEEP));
        team.sleep(time, || self.exchange.can_go_on(&*team.segment, team.seating()));
        self.test()
    }

    /// Spins, yields and sleeps until it has ended, or until the deadline.
    #[inline]
    pub fn wait(&mut self, deadline: Option<Instant>) -> Option<Result<Outcome>> {
        loop {
            let left =
                deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            if left.is_zero() {
                return self.test();
            }
            if let Some(outcome) =
                if self.waited() < YIELD { self.spin() } else { self.sleep(left) }
            {
                return Some(outcome);
            }
        }
    }

    /// For a rank that cannot go on: how long it has waited, or why it must give up.
    fn check(&mut self) -> Result<Duration> {
        let now = Instant::now();
        let waited = now
            - self.wait.get_or_insert(Wait { since: now, is_exposed: false, watch: None }).since;
        let has_failed = self.team.failed_rank().is_some();
        let is_over =
            |timeout: &Timeout| timeout.since.map_or(waited, |since| now - since) >= timeout.limit;
        let overdue =
            self.timeout.filter(is_over).map(|timeout| timeout.limit.max(Duration::from_millis(1)));
        if !Watch::is_due(waited) && !has_failed && overdue.is_none() {
            return Ok(waited);
        }
        let watch = self.wait.as_mut().and_then(|wait| wait.watch.take());
        let mut watch = watch.unwrap_or_else(|| Box::new(Watch::new(self.team.witness.clone())));
        let cause = match watch.poll(waited, || self.stall(waited)) {
            _ if self.exchange.can_go_on(&*self.team.segment, self.team.seating()) => {
                return Ok(waited);
            }
            Some(Err(loss)) => loss,
            Some(Ok(())) if has_failed => self.abandoned(),
            _ if overdue.is_some() => error!(TimedOut, "it timed out"),
            _ => {
                self.wait
                    .iter_mut()
                    .zip([watch])
                    .for_each(|(wait, watch)| wait.watch = Some(watch));
                return Ok(waited);
            }
        };
        let witness = Some(&self.team.witness).filter(|witness| witness.is_same_team);
        let fault =
            witness.and_then(|own| own.give_up(&self.stall(waited), overdue.unwrap_or_default()));
        self.give_up();
        Err(fault.unwrap_or(cause))
    }

    fn abandoned(&self) -> Error {
        let rank = self.team.failed_rank().unwrap_or(0);
        let named = if self.team.witness.is_same_team {
            format!("rank {rank}")
        } else {
            "another rank".into()
        };
        error!(Aborted, "a call has failed on {named}").blaming(rank)
    }

    fn stall(&self, waited: Duration) -> Stall {
        let (team, mut missing) = (&*self.team, [0; 64]);
        let mut ranks = self.exchange.missing(&*team.segment, team.seating());
        if ranks.is_empty() {
            // All have arrived, and one of them has yet to raise a group's flag.
            ranks.extend((0..team.size()).filter(|rank| *rank != team.rank));
        }
        for rank in ranks {
            let index = if team.witness.is_same_team { rank } else { team.places[rank as usize] };
            missing[index as usize / 8] |= 1 << (index % 8);
        }
        let (kind, bytes) = (self.exchange.plan.call().kind, self.buffers.bytes() as u64);
        Stall { number: self.number, kind, bytes, waited, missing }
    }

    /// The others may use its room until they have given up too.
    fn give_up(&mut self) {
        self.team.fail();
        self.release(u64::MAX / 2);
    }
}

impl<T: Deref<Target = LocalTeam>> Drop for Work<T> {
    #[inline]
    fn drop(&mut self) {
        match self.holding {
            Holding::Nothing => {}
            _ if !self.team.segment.owner.is_this_process() => {}
            Holding::Slot(_) if !self.is_prelude || self.exchange.wants_it_elsewhere() => {
                self.release(0)
            }
            _ => self.give_up(),
        }
    }
}
