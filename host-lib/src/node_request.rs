//! An operation that began in the node engine. It moves to the agent if another rank's call has gone there.

use crate::node::{LocalTeam, Outcome, Work};
use crate::operation::Operation;
use crate::pending::Pending;
use crate::{Collective, timer};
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
    fn post_to_agent(self: Arc<Self>, operation: &Operation, number: u64) -> Result<Pending>;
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
    /// What the agent needs beyond the call, if it takes over.
    timeout: Option<Duration>,
    hints: u64,
}

impl NodeRequest {
    #[inline]
    pub fn new(
        work: Work<'static, Arc<LocalTeam>>,
        team: Arc<dyn Sponsor>,
        collective: &Collective,
        number: u64,
    ) -> Self {
        Self {
            state: State::InEngine(work),
            team,
            number,
            timeout: collective.timeout,
            hints: collective.hints,
        }
    }

    /// Returns whether it has ended.
    fn advance(
        &mut self,
        in_engine: impl FnOnce(&mut Work<'static, Arc<LocalTeam>>) -> Option<Result<Outcome>>,
        on_agent: impl FnOnce(&mut Pending) -> bool,
    ) -> bool {
        if let State::InEngine(work) = &mut self.state {
            let outcome = self
                .team
                .check_process()
                .map_or_else(|error| Some(Err(error)), |()| in_engine(work));
            let Some(outcome) = outcome else { return false };
            self.state = match self.team.note_end(work.call().kind, self.number, outcome) {
                Ok(Outcome::ForAgent | Outcome::ForCaller) => {
                    let mut operation = Operation::of_call(work.call(), work.buffers());
                    (operation.collective.timeout, operation.collective.hints) =
                        (self.timeout, self.hints);
                    let posted = self.team.clone().post_to_agent(&operation, self.number);
                    posted.map_or_else(|error| State::Ended(Err(error)), State::OnAgent)
                }
                outcome => State::Ended(outcome.map(drop)),
            };
        }
        if let State::OnAgent(pending) = &mut self.state { on_agent(pending) } else { true }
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
        match &mut self.state {
            State::OnAgent(pending) => pending.hand_over(data),
            State::InEngine(work) => {
                _ = self.team.note_end(work.call().kind, self.number, Ok(Outcome::Done))
            }
            State::Ended(_) => {}
        }
    }
}
