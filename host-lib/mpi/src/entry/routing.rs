//! Runs one collective on the agent, or passes it to the host MPI.

use crate::call::arguments::Arguments;
use crate::call::{Form, Reason};
use crate::choice::policy::{POLICY, Policy, Sized};
use crate::choice::profile::{self, Sort};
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
        return offload((job, policy), arguments, form, Sized::new(arguments, communicator))
            .unwrap_or_else(|_| host());
    }
    let (name, since, sized) =
        (arguments.name, Instant::now(), Sized::new(arguments, communicator));
    let (bytes, would_gain) = sized
        .as_ref()
        .map_or((0, false), |sized| (sized.bytes, policy.would_gain(name, form, sized)));
    let outcome = offload((job, policy), arguments, form, sized);
    let code = outcome.unwrap_or_else(|_| host());
    let size = bytes.checked_ilog(4).map_or(0, |power| 4u64.pow(power));
    let sort = Sort {
        name,
        is_blocking: form == Form::Blocking,
        size,
        passed: outcome.err(),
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

fn offload(
    (job, policy): (&'static Job, &Policy),
    arguments: &Arguments,
    form: Form,
    sized: Result<Sized, Reason>,
) -> Result<Code, Reason> {
    let agent = job.agent.as_ref().map_err(|reason| *reason)?;
    let call = policy.accept(job, arguments, form, sized?)?;
    let outcome = Offload::new(agent, &call, form, profile::is_on()).and_then(|mut offload| {
        match form.request() {
            Some(place) => requests::enter(job, offload, form, place),
            None => {
                offload.start()?;
                waiting::until(|patience| offload.wait(patience));
                offload.deliver().map(drop)
            }
        }
    });
    Ok(outcome.map_or_else(|error| call.communicator.fail(&error), |()| SUCCESS))
}
