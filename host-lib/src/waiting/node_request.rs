//! An operation that began in the node engine. It moves to the agent if another rank's call has gone there, or
//! for the middle stage of `combining`.

use crate::Collective;
use crate::memory::vouched::Vouched;
use crate::node::{LocalTeam, Outcome, Work};
use crate::posting::combining::Combining;
use crate::posting::operation::Operation;
use crate::teams::order::Begun;
use crate::waiting::pending::Pending;
use crate::waiting::timer;
use dpucoll_common::Result;
use dpucoll_common::types::Kind;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

const POLL_PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(5)];

/// The team's side of it.
pub trait Sponsor: Send + Sync {
    /// Fails in a forked child, which lacks the segment.
    fn check_process(&self) -> Result<()>;
    fn note_end(&self, kind: Kind, number: u64, outcome: Result<Outcome>) -> Result<Outcome>;
    fn post_to_agent(self: Arc<Self>, operation: Vouched<'_>, number: u64) -> Result<Pending>;
}

#[expect(clippy::large_enum_variant, reason = "boxing would allocate on the posting path")]
enum State {
    InEngine(Work<'static, Arc<LocalTeam>>),
    OnAgent(Pending),
    Ended(Result<()>),
}

pub struct NodeRequest {
    state: State,
    team: Arc<dyn Sponsor>,
    number: u64,
    combining: Option<Box<Combining>>,
    /// What the agent needs beyond the call, if it takes over.
    timeout: Option<Duration>,
    hints: u64,
}

impl NodeRequest {
    #[inline]
    pub fn new(
        Begun { work, number, combining }: Begun,
        team: Arc<dyn Sponsor>,
        collective: &Collective,
    ) -> Self {
        let Collective { timeout, hints, .. } = *collective;
        Self { state: State::InEngine(work), team, number, combining, timeout, hints }
    }

    /// Returns whether it has ended.
    fn advance(
        &mut self,
        mut in_engine: impl FnMut(&mut Work<'static, Arc<LocalTeam>>) -> Option<Result<Outcome>>,
        mut on_agent: impl FnMut(&mut Pending) -> bool,
    ) -> bool {
        loop {
            self.state = match (&mut self.state, &self.combining) {
                (State::InEngine(work), _) => {
                    let outcome = self
                        .team
                        .check_process()
                        .map_or_else(|error| Some(Err(error)), |()| in_engine(work));
                    let Some(outcome) = outcome else { return false };
                    self.after_engine(outcome)
                }
                (State::OnAgent(pending), Some(combining)) => {
                    if !on_agent(pending) {
                        return false;
                    }
                    match pending.collect() {
                        Ok(()) => State::InEngine(combining.broadcast(self.number)),
                        Err(error) => {
                            combining.abandon();
                            State::Ended(Err(error))
                        }
                    }
                }
                (State::OnAgent(pending), None) => return on_agent(pending),
                (State::Ended(_), _) => return true,
            };
        }
    }

    fn after_engine(&mut self, outcome: Result<Outcome>) -> State {
        let State::InEngine(work) = &self.state else { return State::Ended(outcome.map(drop)) };
        match (&mut self.combining, &outcome) {
            (Some(combining), Ok(Outcome::Done)) if !combining.has_reduced => {
                combining.has_reduced = true;
                let operation = combining.operation();
                return self.post(operation);
            }
            // Some rank had no room for the broadcast. Only the engine can do that.
            (Some(combining), Ok(Outcome::ForAgent)) if combining.has_reduced => {
                return State::InEngine(combining.broadcast(self.number));
            }
            _ => {}
        }
        let combining = self.combining.take();
        let kind = if combining.is_some() { Kind::Allreduce } else { work.call().kind };
        match self.team.note_end(kind, self.number, outcome) {
            Ok(Outcome::ForAgent | Outcome::ForCaller) => {
                let alone = || Operation::of_call(work.call(), work.buffers());
                self.post(combining.map_or_else(alone, |combining| combining.operation()))
            }
            outcome => State::Ended(outcome.map(drop)),
        }
    }

    fn post(&self, mut operation: Operation) -> State {
        (operation.collective.timeout, operation.collective.hints) = (self.timeout, self.hints);
        #[allow(unsafe_code)]
        // SAFETY: it is made of the buffers that this request was posted with.
        let posted = self.team.clone().post_to_agent(unsafe { operation.vouch() }, self.number);
        posted.map_or_else(|error| State::Ended(Err(error)), State::OnAgent)
    }

    pub fn test(&mut self) -> bool {
        self.advance(Work::test, |pending| pending.test())
    }

    pub fn settle(&mut self, deadline: Option<Instant>) -> bool {
        self.advance(|work| work.wait(deadline), |pending| pending.settle(deadline))
    }

    pub fn poll(&mut self, waker: &Waker) -> bool {
        let in_engine = |work: &mut Work<'_, _>| {
            work.test().or_else(|| {
                timer::wake_after((work.waited() / 4).clamp(POLL_PAUSES[0], POLL_PAUSES[1]), waker);
                None
            })
        };
        self.advance(in_engine, |pending| pending.poll(waker))
    }

    /// Once it has ended.
    pub fn collect(&mut self) -> Result<()> {
        match &mut self.state {
            State::OnAgent(pending) => pending.collect(),
            State::Ended(outcome) => outcome.clone(),
            State::InEngine(_) => Ok(()),
        }
    }

    /// The engine touches `data` only within these calls, but a rank that has gone to the agent needs this one there.
    pub fn hand_over(&mut self, data: impl Send + 'static) {
        self.test();
        self.combining.iter().for_each(|combining| combining.abandon());
        match &mut self.state {
            State::OnAgent(pending) => pending.hand_over(data),
            State::InEngine(work) => {
                _ = self.team.note_end(work.call().kind, self.number, Ok(Outcome::Done))
            }
            State::Ended(_) => {}
        }
    }
}
