//! Teams.

use crate::status::{Out, Status, free, make, maybe_make, status};
use crate::{given, list, text};
use dpucoll::{JoinOptions, Session, Team, TeamId};
use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::time::Duration;

const TEAM_ID_BYTES: usize = 320;

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_team_world(session: Option<&Session>, team: Out<'_, Team>) -> Status {
    make(team, || given(session, "session")?.world())
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_team_id_new(
    session: Option<&Session>,
    id: Option<&mut MaybeUninit<[u8; TEAM_ID_BYTES]>>,
) -> Status {
    status(|| {
        write_id(&given(session, "session")?.new_team_id()?, given(id, "id")?);
        Ok(())
    })
}

fn write_id(id: &TeamId, place: &mut MaybeUninit<[u8; TEAM_ID_BYTES]>) {
    let room = &mut place.write([0; TEAM_ID_BYTES])[..TEAM_ID_BYTES - 1];
    room.iter_mut().zip(id.to_string().bytes()).for_each(|(to, byte)| *to = byte);
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_team_grow(
    team: Option<&Team>,
    newcomers: u32,
    larger: Out<'_, Team>,
    id: Option<&mut MaybeUninit<[u8; TEAM_ID_BYTES]>>,
) -> Status {
    make(larger, || {
        let (place, grown) = (given(id, "id")?, given(team, "team")?.grow(newcomers)?);
        write_id(&grown.id, place);
        Ok(grown.team)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_team_join(
    session: Option<&Session>,
    id: *const c_char,
    rank: u32,
    size: u32,
    name: *const c_char,
    team: Out<'_, Team>,
) -> Status {
    make(team, || {
        // SAFETY: the caller passes strings or null.
        let (id, name) = unsafe { (text(id, "id")?, text(name, "name")?) };
        let options = name.into_iter().fold(JoinOptions::new(rank, size), JoinOptions::name);
        given(session, "session")?.join(&given(id, "id")?.parse()?, options)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_team_duplicate(team: Option<&Team>, copy: Out<'_, Team>) -> Status {
    make(copy, || given(team, "team")?.duplicate())
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_team_split(
    team: Option<&Team>,
    colour: i32,
    key: i64,
    part: Out<'_, Team>,
) -> Status {
    maybe_make(part, || given(team, "team")?.split(colour.try_into().ok(), key))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_team_subset(
    team: Option<&Team>,
    ranks: *const u32,
    count: usize,
    part: Out<'_, Team>,
) -> Status {
    // SAFETY: the caller passes that many ranks.
    make(part, || given(team, "team")?.subset(given(unsafe { list(ranks, count) }, "ranks")?))
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_team_rank(team: Option<&Team>) -> u32 {
    team.map_or(0, Team::rank)
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_team_size(team: Option<&Team>) -> u32 {
    team.map_or(0, Team::size)
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_team_set_timeout(team: Option<&Team>, timeout_ms: u32) -> Status {
    status(|| {
        given(team, "team").map(|team| {
            team.set_timeout((timeout_ms > 0).then(|| Duration::from_millis(timeout_ms.into())))
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_team_abort(team: Option<&Team>) -> Status {
    status(|| given(team, "team")?.abort())
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_team_free(team: Option<Box<Team>>) {
    free(team);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_team_shrink(
    team: Option<&Team>,
    survivors: Out<'_, Team>,
    old_ranks: *mut u32,
    completed: Option<&mut MaybeUninit<u64>>,
) -> Status {
    make(survivors, || {
        let shrunk = given(team, "team")?.shrink()?;
        completed.map(|completed| completed.write(shrunk.completed));
        if !old_ranks.is_null() {
            // SAFETY: the caller has room for the old team, which is no smaller.
            unsafe { old_ranks.copy_from(shrunk.ranks.as_ptr(), shrunk.ranks.len()) };
        }
        Ok(shrunk.team)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_team_set_wire(team: Option<&Team>, wire: i32) -> Status {
    status(|| {
        given(team, "team")?.set_wire(crate::args::wire(wire)?.unwrap_or_default());
        Ok(())
    })
}
