//! Who may see which job's names and addresses.

use crate::protocol::{Status, TeamStatus};
use serde::{Deserialize, Serialize};

const HIDDEN: &str = "(hidden)";

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Viewer {
    Operator,
    User(u32),
    Stranger,
}

impl Viewer {
    /// `show_all` is the setting.
    pub fn of(user: Option<u32>, show_all: bool) -> Self {
        match user {
            _ if show_all => Self::Operator,
            Some(user) if [0, rustix::process::geteuid().as_raw()].contains(&user) => {
                Self::Operator
            }
            Some(user) => Self::User(user),
            None => Self::Stranger,
        }
    }

    /// `owner` is `None` for what is nobody's here.
    pub fn may_see(self, owner: Option<u32>) -> bool {
        self == Self::Operator || owner.map(Self::User) == Some(self)
    }

    pub fn redact(self, status: &mut Status) {
        for team in &mut status.teams {
            let job = status.jobs.iter().find(|job| Some(&job.id) == team.job.as_ref());
            if !self.may_see(job.map(|job| job.user)) {
                hide(team);
            }
        }
        for job in status.jobs.iter_mut().filter(|job| !self.may_see(Some(job.user))) {
            job.name = HIDDEN.into();
        }
    }
}

fn hide(team: &mut TeamStatus) {
    let hosts = team.members.iter_mut().flat_map(|member| &mut member.host);
    let others = team
        .operations
        .iter_mut()
        .flat_map(|own| own.waiting_for_agent.iter_mut().chain(&mut own.communicator));
    hosts
        .chain(others)
        .chain(&mut team.error)
        .chain([&mut team.name])
        .for_each(|text| *text = HIDDEN.into());
}
