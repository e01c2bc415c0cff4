//! Posting and waiting. Callers keep their buffers valid until they have waited, as the header says.

use crate::args::{Args, operation};
use crate::status::{Out, Status, free, make, status};
use crate::{given, list};
use dpucoll::raw::{Persistent, post_chain};
use dpucoll::{Result, Team};
use std::time::Duration;

type Request = dpucoll::Request<()>;

unsafe fn post(team: Option<&Team>, args: *const Args) -> Result<Request> {
    let team = given(team, "team")?;
    // SAFETY: the caller vouches for the arguments and the buffers.
    unsafe { operation(team, args)?.post(team) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_post(
    team: Option<&Team>,
    args: *const Args,
    request: Out<'_, Request>,
) -> Status {
    // SAFETY: as in `post`.
    make(request, || unsafe { post(team, args) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_run(team: Option<&Team>, args: *const Args) -> Status {
    status(|| {
        let team = given(team, "team")?;
        // SAFETY: as in `post`.
        Ok(unsafe { operation(team, args)?.awaited(true).post(team) }?.wait()?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_post_chain(
    teams: *const Option<&Team>,
    args: *const *const Args,
    count: usize,
    request: Out<'_, Request>,
) -> Status {
    // SAFETY: as in `post`, for `count` of each.
    make(request, || unsafe {
        let links =
            given(list(teams, count), "teams")?.iter().zip(given(list(args, count), "args")?);
        let links = links.map(|(team, args)| {
            given(*team, "a team").and_then(|team| Ok((team, operation(team, *args)?)))
        });
        post_chain(&links.collect::<Result<Vec<_>>>()?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_persistent_new(
    team: Option<&Team>,
    args: *const Args,
    persistent: Out<'_, Persistent>,
) -> Status {
    make(persistent, || {
        let team = given(team, "team")?;
        // SAFETY: as in `post`.
        unsafe { operation(team, args)?.persistent(team) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_persistent_start(
    persistent: Option<&mut Persistent>,
    request: Out<'_, Request>,
) -> Status {
    // SAFETY: as in `post`.
    make(request, || unsafe { given(persistent, "persistent")?.start() })
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_persistent_free(persistent: Option<Box<Persistent>>) {
    free(persistent);
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_test(request: Option<&Request>, timeout_ms: u32) -> i32 {
    request
        .is_none_or(|request| {
            request.test()
                || (timeout_ms > 0 && request.wait_for(Duration::from_millis(timeout_ms.into())))
        })
        .into()
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_wait(request: Option<Box<Request>>) -> Status {
    status(|| Ok(given(request, "request")?.wait()?))
}
