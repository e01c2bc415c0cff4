//! A rank's staging for blocking calls, which all its teams share.
//!
//! Others may still be reading a room when its rank's call returns. The same team's next rounds show when they are
//! done, so a room stays with its team for as long as it can. Another team may have it once every reader says so.

use super::exchange::Seating;
use super::layout::ROOMS;
use dpucoll_common::lock;
use std::sync::{Arc, Mutex};

/// The team that last used a room.
pub struct Tenant {
    pub team: usize,
    pub name: u64,
    pub seating: Arc<Seating>,
    /// Its rounds, up to the last that used the room.
    pub rounds: u64,
}

#[derive(Default)]
struct State {
    is_taken: bool,
    tenant: Option<Tenant>,
}

#[derive(Default)]
pub struct Rooms(Mutex<[State; ROOMS]>);

impl Rooms {
    /// `tenant` is called if the room is not that team's already. `None` if all are in use.
    #[inline]
    pub fn take(
        &self,
        name: u64,
        has_left: impl Fn(&Tenant) -> bool,
        tenant: impl FnOnce() -> Tenant,
    ) -> Option<usize> {
        let mut rooms = lock(&self.0);
        let is_own = |room: &State| {
            !room.is_taken && room.tenant.as_ref().is_some_and(|own| own.name == name)
        };
        let index = match rooms.iter().position(is_own) {
            Some(index) => index,
            None => {
                let is_free =
                    |room: &State| !room.is_taken && room.tenant.as_ref().is_none_or(&has_left);
                let index = rooms.iter().position(is_free)?;
                rooms[index].tenant = Some(tenant());
                index
            }
        };
        rooms[index].is_taken = true;
        Some(index)
    }

    #[inline]
    pub fn give_back(&self, index: usize, rounds: u64) {
        let state = &mut lock(&self.0)[index];
        state.is_taken = false;
        if let Some(tenant) = &mut state.tenant {
            tenant.rounds = rounds;
        }
    }
}
