//! Runs one collective on the agent, or passes it to the host MPI.

use crate::call::arguments::Arguments;
use crate::call::{Form, Reason};
use crate::choice::policy::{POLICY, Policy};
use crate::choice::profile::{self, Sort};
use crate::choice::question::Runner;
use crate::host::{Code, SUCCESS, Word};
use crate::job::{JOB, Job};
use crate::run::offload::Offload;
use crate::run::{requests, waiting};
use std::time::Instant;

pub fn route(
    function: &'static str,
    form: Form,
    communicator: Word,
    arguments: &Arguments,
    host: &dyn Fn() -> Code,
) -> Code {
    let Some((job, policy)) = JOB.get().zip(POLICY.get()) else { return host() };
    if !profile::is_on() {
        return offload((job, policy), arguments, form, communicator)
            .map_or_else(|_| host(), |(code, _)| code);
    }
    let (bytes, would_gain) = policy.assess(arguments, form, communicator).unwrap_or_default();
    let (name, since) = (arguments.name, Instant::now());
    let outcome = offload((job, policy), arguments, form, communicator);
    let code = outcome.map_or_else(|_| host(), |(code, _)| code);
    let size = bytes.checked_ilog(4).map_or(0, |power| 4u64.pow(power));
    let sort = Sort {
        name,
        is_blocking: form == Form::Blocking,
        size,
        passed: outcome.err(),
        is_by_ranks: matches!(outcome, Ok((_, true))),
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

/// Also returns whether the ranks did the work.
fn offload(
    (job, policy): (&'static Job, &Policy),
    arguments: &Arguments,
    form: Form,
    communicator: Word,
) -> Result<(Code, bool), Reason> {
    let agent = job.agent.as_ref().map_err(|reason| *reason)?;
    let (call, runner) = policy.accept(job, arguments, form, communicator)?;
    let post = |is_contested| {
        let mut offload = Offload::new(agent, &call, form, is_contested)?;
        if let Some(place) = form.request() {
            return requests::enter(job, offload, form, place);
        }
        offload.start()?;
        waiting::until(|patience| offload.wait(patience));
        offload.deliver().map(drop)
    };
    let (outcome, is_by_ranks) = match runner {
        Runner::Agent => (post(false), false),
        Runner::AgentOrRanks => (post(true), false),
        Runner::Ranks(outcome) => (outcome, true),
    };
    Ok((outcome.map_or_else(|error| call.communicator.fail(&error), |()| SUCCESS), is_by_ranks))
}
