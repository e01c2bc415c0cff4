//! One rank's part in one operation of the node engine, and how it waits for the others.

use super::exchange::{End, Exchange, Room, Step};
use super::flags::Wish;
use super::gate::Held;
use super::layout::{self, INLINE_BYTES, SLOT_PIECE};
use super::local_team::{LocalTeam, Ticket};
use super::mover::{Buffers, Mover};
use super::plan::Plan;
use super::watch::{Stall, Timeout, Watch};
use dpucoll_common::call::Call;
use dpucoll_common::{Result, error};
use dpucoll_reduce::FloatModes;
use std::borrow::Cow;
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Polls before the clock is first read, and then between readings.
const POLLS: u32 = 128;
/// Without progress, a rank spins for the first, yields until the second, and then sleeps.
const SPIN: Duration = Duration::from_micros(10);
const YIELD: Duration = Duration::from_micros(200);
/// A yield that takes longer has let another thread run.
const EMPTY_YIELD: Duration = Duration::from_micros(2);
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// The readers of another team's room are in the middle of a copy, unless they have been stopped.
const ROOM_WITHIN: Duration = Duration::from_millis(50);

/// A planned call, and its buffers.
pub struct Task<'a> {
    pub plan: Cow<'a, Plan>,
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
    Rounds {
        room: Option<usize>,
        /// It writes its pieces past the cache.
        streams: bool,
    },
}

/// A wait for the others, which ends at the next progress.
struct Wait {
    since: Instant,
    /// The rank has done nothing else meanwhile, so it counts in the job's accounts.
    is_exposed: bool,
    watch: Option<Box<Watch>>,
}

/// Dropping it in the middle of blocking rounds fails the team. A call that was posted goes on without it.
pub struct Work<'a, T: Deref<Target = LocalTeam>> {
    team: T,
    plan: Cow<'a, Plan>,
    exchange: Exchange,
    buffers: Buffers,
    number: u64,
    timeout: Option<Timeout>,
    holding: Holding,
    /// It is a poll of wishes, and the blocking rounds follow if all are for it.
    is_prelude: bool,
    /// It must fail, although all its rounds have passed.
    is_abandoned: bool,
    wait: Option<Wait>,
}

/// A rank with no room lets the agent do it, which gives the same bits.
#[inline(always)]
fn blocking_exchange(
    team: &LocalTeam,
    plan: &mut Cow<'_, Plan>,
    mut wish: Wish,
) -> (Exchange, Holding) {
    if plan.limits() != team.blocking_limits() {
        plan_again(team, plan);
    }
    let (mut index, mut streams) = (None, false);
    if plan.staged_bytes() > INLINE_BYTES && matches!(wish, Wish::Here | Wish::Anywhere) {
        index = team.take_room().or_else(|| await_room(team));
        wish = if index.is_some() { wish } else { Wish::Agent };
        streams = !plan.takes_two_rounds() && team.should_stream(plan.staged_bytes());
    }
    let room = Room { start: layout::room(index.unwrap_or(0)), rounds: team.rounds() };
    let exchange = Exchange::new(plan, team.blocking_track(), room, wish, modes_for(plan));
    (exchange, Holding::Rounds { room: index, streams })
}

#[inline(always)]
fn modes_for(plan: &Plan) -> FloatModes {
    if plan.kernel.is_some() { FloatModes::current() } else { FloatModes::default() }
}

#[cold]
fn plan_again(team: &LocalTeam, plan: &mut Cow<'_, Plan>) {
    *plan = Cow::Owned(team.plan_blocking(plan.call().clone()));
}

#[cold]
fn end_wait(team: &LocalTeam, wait: &mut Option<Wait>) {
    let Some(Wait { since, is_exposed, watch }) = wait.take() else { return };
    if is_exposed {
        team.witness.queue.link.board().tally_wait(since.elapsed());
    }
    if let Some(watch) = watch {
        watch.end(since.elapsed());
    }
}

#[cold]
fn await_room(team: &LocalTeam) -> Option<usize> {
    let since = Instant::now();
    while since.elapsed() < ROOM_WITHIN {
        std::thread::yield_now();
        if let Some(room) = team.take_room() {
            return Some(room);
        }
    }
    None
}

impl<'a, T: Deref<Target = LocalTeam>> Work<'a, T> {
    #[inline(always)]
    fn new(team: T, task: Task<'a>, exchange: Exchange, holding: Holding) -> Self {
        let Task { plan, buffers, number, timeout } = task;
        Self {
            team,
            plan,
            exchange,
            buffers,
            number,
            timeout,
            holding,
            is_prelude: false,
            is_abandoned: false,
            wait: None,
        }
    }

    /// For a call in which every rank is known to block. A team has one at a time.
    #[inline(always)]
    pub fn blocking(team: T, mut task: Task<'a>, wish: Wish) -> Self {
        let (exchange, holding) = blocking_exchange(&team, &mut task.plan, wish);
        Self::new(team, task, exchange, holding)
    }

    /// For a call that has a slot; [`post`](Self::post) must follow. A call that is [small](super::route::is_small)
    /// then needs nothing more of this rank. A larger one is done in blocking rounds, if every rank wishes that.
    #[inline(always)]
    pub fn posted(team: T, ticket: Ticket, task: Task<'a>, wish: Wish) -> Self {
        let plan = &*task.plan;
        let (track, is_prelude) =
            (team.posted_track(&ticket), !super::route::is_small(plan.call(), team.size()));
        let exchange = if is_prelude {
            Exchange::poll_of_wishes(plan, track, wish)
        } else {
            let room = Room { start: layout::slot(ticket.held.slot) + SLOT_PIECE, rounds: 0 };
            Exchange::new(plan, track, room, wish, modes_for(plan))
        };
        let mut work = Self::new(team, task, exchange, Holding::Slot(ticket.held));
        work.is_prelude = is_prelude;
        work
    }

    /// Stages its piece and raises its flag, which never waits.
    pub fn post(&mut self) {
        let mut steps = 0;
        self.advance(|_| {
            steps += 1;
            steps < 2
        });
    }

    #[inline(always)]
    fn advance(&mut self, mut goes_on: impl FnMut(Step) -> bool) -> Option<End> {
        let (team, plan, wait) = (&*self.team, &*self.plan, &mut self.wait);
        let (segment, seating) = (&*team.segment, &**team.seating());
        let mover = Mover {
            segment,
            seating,
            buffers: self.buffers,
            plan,
            modes: matches!(self.holding, Holding::Rounds { .. })
                .then(|| self.exchange.own_modes()),
            streams: matches!(self.holding, Holding::Rounds { streams: true, .. }),
        };
        self.exchange.advance(
            plan,
            &mover,
            seating,
            #[inline(always)]
            |step| {
                match step {
                    Step::Raised => team.wake_sleepers(),
                    Step::Passed if wait.is_some() => end_wait(team, wait),
                    _ => {}
                }
                goes_on(step)
            },
        )
    }

    /// Does all that it can, and polls up to `polls` times whenever it cannot.
    fn run(&mut self, polls: u32) -> Option<Outcome> {
        while !self.is_abandoned {
            let mut left = polls;
            let end = self.advance(
                #[inline(always)]
                |step| {
                    if step != Step::Waiting {
                        left = polls;
                        return true;
                    }
                    std::hint::spin_loop();
                    left.checked_sub(1).map(|less| left = less).is_some()
                },
            )?;
            if let Some(outcome) = self.conclude(end) {
                return Some(outcome);
            }
        }
        None
    }

    /// `None` if blocking rounds follow.
    #[inline(always)]
    fn conclude(&mut self, end: End) -> Option<Outcome> {
        self.release(self.team.rounds() + self.exchange.rounds_used());
        let (team, call) = (&*self.team, self.plan.call());
        match end {
            End::Finished if self.is_prelude => self.is_prelude = false,
            End::PullFailed => team.stop_pulling(),
            // A rank that has given up has its input back, perhaps before this one had pulled it.
            End::Finished if self.exchange.has_pulled() && team.failed_rank().is_some() => {
                self.is_abandoned = true;
                return None;
            }
            End::Finished => {
                self.buffers.mark_output_defined();
                let board = team.witness.queue.link.board();
                board.note_finished(call.kind);
                if team.rank == 0 {
                    board.tally(call.kind, self.buffers.bytes() as u64);
                }
                return Some(Outcome::Done);
            }
            End::Elsewhere(Wish::Caller) => return Some(Outcome::ForCaller),
            End::Elsewhere(_) | End::Disagreed => return Some(Outcome::ForAgent),
        }
        (self.exchange, self.holding) = blocking_exchange(team, &mut self.plan, Wish::Here);
        None
    }

    /// `rounds` is how many blocking rounds the team has had, if this was one of its blocking calls.
    #[inline(always)]
    fn release(&mut self, rounds: u64) {
        match std::mem::replace(&mut self.holding, Holding::Nothing) {
            Holding::Nothing => {}
            Holding::Slot(held) => self.team.leave(held),
            Holding::Rounds { room, .. } => {
                self.team.note_finished(rounds);
                room.inspect(|room| self.team.segment.rooms.give_back(*room, rounds));
            }
        }
    }

    pub fn call(&self) -> &Call {
        self.plan.call()
    }

    pub fn buffers(&self) -> Buffers {
        self.buffers
    }

    /// How long it has been waiting for the others.
    pub fn waited(&self) -> Duration {
        self.wait.as_ref().map_or(Duration::ZERO, |wait| wait.since.elapsed())
    }

    /// Goes on as far as it can without waiting. Once it has given the outcome, none of these may be called again.
    pub fn test(&mut self) -> Option<Result<Outcome>> {
        self.run(0).map(Ok).or_else(|| self.check().err().map(Err))
    }

    /// Goes on for as long as the others keep up. Most small calls end here.
    #[inline(always)]
    pub fn hurry(&mut self) -> Option<Outcome> {
        self.run(self.polls())
    }

    #[inline(always)]
    fn polls(&self) -> u32 {
        if self.team.segment.is_crowded.load(Relaxed) { 0 } else { POLLS }
    }

    /// Like [`hurry`](Self::hurry), with a little more patience, and then yields once.
    pub fn spin(&mut self) -> Option<Result<Outcome>> {
        let polls = self.polls();
        loop {
            if let Some(outcome) = self.run(polls) {
                return Some(Ok(outcome));
            }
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
        if self.is_abandoned {
            return Err(self.team.abandoned());
        }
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
            Some(Ok(())) if has_failed => self.team.abandoned(),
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

    fn stall(&self, waited: Duration) -> Stall {
        let team = &*self.team;
        let mut ranks = self.exchange.missing(&*team.segment, team.seating());
        if ranks.is_empty() {
            // All have arrived, and one of them has yet to raise a group's flag.
            ranks.extend((0..team.size()).filter(|rank| *rank != team.rank));
        }
        team.stall(self.number, self.plan.call().kind, self.buffers.bytes(), waited, ranks)
    }

    /// The others may use its room until they have given up too.
    fn give_up(&mut self) {
        self.team.fail();
        self.release(u64::MAX / 2);
    }
}

impl<T: Deref<Target = LocalTeam>> Drop for Work<'_, T> {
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
