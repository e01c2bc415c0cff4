//! Who may see which job's names and addresses.

use crate::protocol::{JobStatus, TeamStatus};

const HIDDEN: &str = "(hidden)";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Viewer {
    Operator,
    /// `None` for a host that is too old to say.
    User(Option<u32>),
    Stranger,
}

impl Viewer {
    /// `show_all` is the setting.
    pub fn of(user: Option<u32>, show_all: bool) -> Self {
        let is_operator =
            user.is_some_and(|user| [0, rustix::process::geteuid().as_raw()].contains(&user));
        if show_all || is_operator { Self::Operator } else { Self::User(user) }
    }

    /// `owner` is `None` for what is nobody's here.
    pub fn may_see(self, owner: Option<Option<u32>>) -> bool {
        self == Self::Operator || owner.map(Self::User) == Some(self)
    }

    pub fn redact_job(self, job: &mut JobStatus) {
        if !self.may_see(Some(job.user)) {
            job.name = HIDDEN.into();
        }
    }

    pub fn redact_team(self, team: &mut TeamStatus, owner: Option<Option<u32>>) {
        if self.may_see(owner) {
            return;
        }
        let hosts = team.members.iter_mut().flat_map(|member| &mut member.host);
        let agents =
            team.operations.iter_mut().flat_map(|operation| &mut operation.waiting_for_agent);
        hosts
            .chain(agents)
            .chain(&mut team.error)
            .chain([&mut team.name])
            .for_each(|text| *text = HIDDEN.into());
    }
}
