//! Has one collective run where the policy says, or passes it to the host MPI.

use super::recent::{Fate, Likeness};
use crate::call::arguments::Arguments;
use crate::call::{Form, Reason, Runner};
use crate::choice::policy::{Choice, POLICY, Policy};
use crate::choice::profile::{self, Sort};
use crate::host::{Code, SUCCESS, Word};
use crate::job::communicators::{self, Communicator};
use crate::job::{Agent, JOB, Job};
use crate::run::by_ranks::{self, Routine};
use crate::run::offload::Offload;
use crate::run::{leaders, requests, waiting};
use dpucoll::node::Wish;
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
        let communicator = communicators::find(handle).map_or(0, |known| known.id());
        let (bytes, saving) = policy.assess(self.job, arguments, form, handle).unwrap_or_default();
        let (since, outcome) = (Instant::now(), self.offload());
        let code = outcome.map_or_else(|_| host(), |(code, _)| code);
        let sort = Sort {
            name: arguments.name,
            is_blocking: form == Form::Blocking,
            size: bytes.checked_ilog(4).map_or(0, |power| 4u64.pow(power)),
            taker: outcome.map(|(_, runner)| runner),
            saving: saving.unwrap_or_default(),
            function: function.into(),
        };
        if let Some(mut profile) = profile::get() {
            profile.note_call(
                communicator,
                sort,
                bytes,
                if code == SUCCESS { form } else { Form::Blocking },
                since.elapsed(),
            );
        }
        code
    }

    #[inline(always)]
    fn offload(&self) -> Result<(Code, Runner), Reason> {
        let agent = self.job.agent.as_ref().map_err(|reason| *reason)?;
        let likeness = Likeness::of(self.arguments, self.form, self.handle);
        if let Some((communicator, memory)) =
            likeness.as_ref().and_then(|own| own.recall(self.arguments))
        {
            match &memory.fate {
                Fate::Passed(reason) => return Err(*reason),
                Fate::ByRanks(routine, [input, output]) => {
                    let addresses = [input.address(self.arguments), output.address(self.arguments)];
                    if let Some(outcome) =
                        repeat(self.job, agent, &communicator, self.form, routine, addresses)
                    {
                        return outcome;
                    }
                }
                Fate::Tiered(tiered, starts) => {
                    let addresses = starts.map(|start| start.address(self.arguments));
                    if tiered.suits(addresses) && communicator.check().is_ok() {
                        let outcome = tiered.run(self.job, agent, &communicator, addresses);
                        return settle(&communicator, outcome.map(|()| Ok(tiered.runner)));
                    }
                }
            }
        }
        let communicator = communicators::find(self.handle)?;
        settle(&communicator, self.choose_and_run(agent, &communicator, likeness))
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
        let remember = |routine, addresses| {
            if let Some(likeness) = likeness {
                likeness.note_by_ranks(&call, routine, addresses);
            }
        };
        match (choice, self.form) {
            (Choice::Poll(wish), _) => by_ranks::run(agent, &call, wish, |_, _| ()),
            (Choice::Run(Runner::Ranks), Form::Blocking) => {
                by_ranks::run(agent, &call, Wish::Here, remember)
            }
            (Choice::Run(runner @ (Runner::LeadersOverHost | Runner::LeadersOverAgent)), _) => {
                let remember = |tiered, addresses| {
                    if let Some(likeness) = likeness {
                        likeness.note_tiered(&call, tiered, addresses);
                    }
                };
                leaders::run(self.job, agent, &call, runner, remember).map(|()| Ok(runner))
            }
            (Choice::Run(runner), form) => {
                start(self.job, Offload::new(agent, &call, form, runner, remember)?, form)
            }
        }
    }
}

/// Runs a call that has been made before. `None` if this time's buffers must be looked at more closely.
#[inline(never)]
fn repeat(
    job: &Job,
    agent: &'static Agent,
    communicator: &Arc<Communicator>,
    form: Form,
    routine: &Routine,
    addresses: [usize; 2],
) -> Option<Result<(Code, Runner), Reason>> {
    if !routine.suits(addresses) || communicator.check().is_err() {
        return None;
    }
    let outcome = match form {
        Form::Blocking => routine
            .run(agent, communicator, addresses, Wish::Here)
            .map(|runner| runner.ok_or(Reason::Memory)),
        _ => Offload::again(agent, communicator, routine, addresses)
            .and_then(|offload| start(job, offload, form)),
    };
    Some(settle(communicator, outcome))
}

#[inline(always)]
fn settle(
    communicator: &Communicator,
    outcome: dpucoll::Result<Taker>,
) -> Result<(Code, Runner), Reason> {
    match outcome {
        Ok(taker) => taker.map(|runner| (SUCCESS, runner)),
        Err(error) => Ok((communicator.fail(&error), Runner::Agent)),
    }
}

/// Gives the program its request or, for a blocking call, waits.
fn start(job: &Job, offload: Option<Offload>, form: Form) -> dpucoll::Result<Taker> {
    let Some(mut offload) = offload else { return Ok(Err(Reason::Memory)) };
    let runner = offload.runner();
    if let Some(place) = form.request() {
        return requests::enter(job, offload, form, place).map(|()| Ok(runner));
    }
    offload.start()?;
    waiting::until(|patience| offload.wait(patience));
    offload.deliver().map(|_| Ok(runner))
}
