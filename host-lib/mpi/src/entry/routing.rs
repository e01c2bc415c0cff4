//! Has one collective run where the policy says, or passes it to the host MPI.

use super::recent::{Fate, Likeness};
use crate::call::arguments::Arguments;
use crate::call::{Form, Reason, Runner};
use crate::choice::policy::{self, Choice, POLICY, Policy};
use crate::choice::profile::{self, Sort};
use crate::host::{Code, SUCCESS, Word};
use crate::job::communicators::{self, Communicator};
use crate::job::{Agent, JOB, Job};
use crate::run::by_ranks::{self, Checked};
use crate::run::offload::Offload;
use crate::run::valid_call::Call;
use crate::run::{leaders, requests, waiting};
use dpucoll::node::{Outcome, Wish};
use std::sync::Arc;
use std::time::Instant;

/// Who has taken a call, or why it stays with the host MPI.
type Taker = Result<Runner, Reason>;

#[inline(always)]
pub fn route(
    function: &'static str,
    form: Form,
    communicator: Word,
    arguments: &Arguments,
    host: &dyn Fn() -> Code,
) -> Code {
    let Some((job, policy)) = JOB.get().zip(POLICY.get()) else { return host() };
    let router = Router { job, policy, arguments, form, handle: communicator };
    if profile::is_on() {
        return router.profiled(function, host);
    }
    router.offload().map_or_else(|_| host(), |(code, _)| code)
}

struct Router<'a> {
    job: &'static Job,
    policy: &'a Policy,
    arguments: &'a Arguments,
    form: Form,
    handle: Word,
}

impl Router<'_> {
    #[inline(never)]
    fn profiled(&self, function: &'static str, host: &dyn Fn() -> Code) -> Code {
        let Self { policy, arguments, form, handle, .. } = *self;
        let (bytes, would_gain) =
            policy.assess(self.job, arguments, form, handle).unwrap_or_default();
        let (since, outcome) = (Instant::now(), self.offload());
        let code = outcome.map_or_else(|_| host(), |(code, _)| code);
        let sort = Sort {
            name: arguments.name,
            is_blocking: form == Form::Blocking,
            size: bytes.checked_ilog(4).map_or(0, |power| 4u64.pow(power)),
            taker: outcome.map(|(_, runner)| runner),
            would_gain,
            function: function.into(),
        };
        if let Some(mut profile) = profile::get() {
            profile.note_call(
                sort,
                bytes,
                if code == SUCCESS { form } else { Form::Blocking },
                since.elapsed(),
            );
        }
        code
    }

    #[inline(never)]
    fn offload(&self) -> Result<(Code, Runner), Reason> {
        let agent = self.job.agent.as_ref().map_err(|reason| *reason)?;
        let likeness = Likeness::of(self.arguments, self.form, self.handle);
        let known = match likeness.as_ref().and_then(Likeness::recall) {
            Some((_, Fate::Passed(reason))) => return Err(reason),
            Some((communicator, Fate::ByRanks(checked, sides))) => {
                Some(communicator).zip(self.readdress(checked, sides))
            }
            None => None,
        };
        let (outcome, communicator) = match known {
            Some((communicator, checked)) => (
                communicator.check().and_then(|()| self.repeat(agent, &communicator, checked)),
                communicator,
            ),
            None => {
                let communicator = communicators::find(self.handle)?;
                (self.choose_and_run(agent, &communicator, likeness), communicator)
            }
        };
        match outcome {
            Ok(taker) => taker.map(|runner| (SUCCESS, runner)),
            Err(error) => Ok((communicator.fail(&error), Runner::Agent)),
        }
    }

    /// The same call on this time's buffers, unless they must be looked at more closely.
    #[inline(always)]
    fn readdress(&self, checked: Checked, sides: [usize; 2]) -> Option<Checked> {
        let addresses =
            self.arguments.sides.map_or([0; 2], |passed| sides.map(|side| passed[side & 1].0));
        Some(Checked { addresses, ..checked }).filter(Checked::is_still_usable)
    }

    #[inline(always)]
    fn repeat(
        &self,
        agent: &'static Agent,
        communicator: &Arc<Communicator>,
        checked: Checked,
    ) -> dpucoll::Result<Taker> {
        match by_ranks::in_engine(communicator, checked, Wish::Here)? {
            Outcome::Done => Ok(Ok(Runner::Ranks)),
            Outcome::ForCaller => Ok(Err(Reason::Memory)),
            Outcome::ForAgent => match policy::read(self.arguments, communicator) {
                Ok((call, _)) => by_ranks::on_agent(agent, &call).map(|()| Ok(Runner::Agent)),
                Err(reason) => Ok(Err(reason)),
            },
        }
    }

    #[inline(never)]
    fn choose_and_run(
        &self,
        agent: &'static Agent,
        communicator: &Arc<Communicator>,
        likeness: Option<Likeness>,
    ) -> dpucoll::Result<Taker> {
        let (call, choice) =
            match self.policy.choose(self.job, self.arguments, self.form, communicator) {
                Ok(chosen) => chosen,
                Err(reason) => {
                    likeness.inspect(|likeness| {
                        likeness.note_passed(self.arguments, communicator, reason)
                    });
                    return Ok(Err(reason));
                }
            };
        communicator.check()?;
        let remember = |checked: &Checked| {
            _ = likeness.inspect(|likeness| likeness.note_by_ranks(&call, checked))
        };
        match (choice, self.form) {
            (Choice::Poll(wish), _) => by_ranks::run(agent, &call, wish, |_| ()),
            (Choice::Run(Runner::Ranks), Form::Blocking) => {
                by_ranks::run(agent, &call, Wish::Here, remember)
            }
            (Choice::Run(runner @ (Runner::LeadersOverHost | Runner::LeadersOverAgent)), _) => {
                leaders::run(self.job, agent, &call, runner).map(|()| Ok(runner))
            }
            (Choice::Run(runner), _) => self.post(agent, &call, runner),
        }
    }

    fn post(
        &self,
        agent: &'static Agent,
        call: &Call<'_>,
        runner: Runner,
    ) -> dpucoll::Result<Taker> {
        let Some(mut offload) = Offload::new(agent, call, self.form, runner)? else {
            return Ok(Err(Reason::Memory));
        };
        let runner = offload.runner();
        if let Some(place) = self.form.request() {
            return requests::enter(self.job, offload, self.form, place).map(|()| Ok(runner));
        }
        offload.start()?;
        waiting::until(|patience| offload.wait(patience));
        offload.deliver().map(|_| Ok(runner))
    }
}
