//! What a launcher's environment says about this process's place in its job.
//!
//! Several launchers' variables may be set: one may run inside another, and a shell may still export old
//! ones. The innermost wins, which is the one whose variables the fewest ancestors had.

mod ancestors;
mod names;

use crate::auth::Key;
use crate::{Result, error};
use ancestors::{Ancestor, ancestors};
use names::{LAUNCHERS, Names, Nesting};
use std::{env, fmt};

/// A variable that is set to something.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn number(names: &[&str]) -> Result<Option<u32>> {
    let parse = |(name, text): (&&str, String)| {
        text.parse()
            .map_err(|_| error!(InvalidArgument, "{name} must be a whole number, not {text:?}"))
    };
    names.iter().find_map(|name| Some((name, variable(name)?))).map(parse).transpose()
}

#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub rank: u32,
    /// `None` if only the launcher's PMI or PMIx server says.
    pub size: Option<u32>,
    pub local_rank: u32,
    pub is_one_machine: bool,
    /// The same for all of this job's ranks, and for no other job's.
    pub job: Key,
    /// The launcher's process on this machine.
    pub starter: Option<i32>,
    /// The launcher's PMI or PMIx server numbers the ranks in this way too.
    pub speaks_pmi: bool,
    /// A `dpucoll run -n` further out set `DPUCOLL_TEAM_ID`, for its own ranks.
    pub is_inside_dpucoll: bool,
}

/// What one launcher's variables say.
struct Claim {
    names: &'static Names,
    rank: u32,
    size: Option<u32>,
    /// How many ancestors, from this process on, started with them.
    depth: usize,
}

impl Claim {
    fn read(names: &'static Names, ancestors: &[Ancestor]) -> Result<Option<Self>> {
        let is_set = |name: &&str| variable(name).is_some();
        if !is_set(&names.rank) || !(names.size.is_empty() || names.size.iter().any(is_set)) {
            return Ok(None);
        }
        let had_them = |ancestor: &&Ancestor| {
            ancestor.had(names.rank) && names.size.iter().all(|name| ancestor.had(name))
        };
        Ok(Some(Self {
            names,
            rank: number(&[names.rank])?.unwrap_or(0),
            size: number(names.size)?,
            depth: ancestors.iter().take_while(had_them).count(),
        }))
    }

    fn agrees_with(&self, other: &Self) -> bool {
        self.rank == other.rank
            && self.size.zip(other.size).is_none_or(|(own, theirs)| own == theirs)
    }

    /// torchrun's names without torchrun, as a script or a shell sets them.
    fn is_by_hand(&self) -> bool {
        self.names.nesting == Nesting::Torchrun && variable("TORCHELASTIC_RUN_ID").is_none()
    }

    /// Whether nothing shows that this one, which comes first in the usual order, is inside `other`.
    fn rivals(&self, other: &Self) -> bool {
        let is_leftover = other.is_by_hand() && other.size == Some(1);
        let is_unordered = self.names.nesting == other.names.nesting
            || (other.is_by_hand() && self.names.nesting != Nesting::Dpucoll);
        self.depth == other.depth && is_unordered && !is_leftover && !self.agrees_with(other)
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let launcher = if self.is_by_hand() { "the environment" } else { self.names.launcher };
        write!(f, "{launcher} says {}={}", self.names.rank, self.rank)?;
        let size = self.names.size.first().zip(self.size);
        size.map_or(Ok(()), |(name, size)| write!(f, " {name}={size}"))
    }
}

impl Placement {
    /// `None` if no launcher started this process.
    pub fn from_environment() -> Result<Option<Self>> {
        let (ancestors, mut claims) = (ancestors(), Vec::new());
        for names in &LAUNCHERS {
            claims.extend(Claim::read(names, &ancestors)?);
        }
        claims.sort_by_key(|claim| (claim.depth, claim.is_by_hand(), claim.names.nesting));
        let Some(innermost) = claims.first() else { return Ok(None) };
        if let Some(rival) = claims.iter().find(|other| innermost.rivals(other)) {
            return Err(error!(
                InvalidArgument,
                "cannot tell which launcher started this process: {innermost}, and {rival}; unset the stale pair"
            ));
        }

        // One launcher may set several families of variables, each with some of the facts.
        let agreeing = || claims.iter().filter(|claim| claim.agrees_with(innermost));
        let fact = |names: fn(&Names) -> &'static [&'static str]| {
            agreeing().find_map(|claim| number(names(claim.names)).transpose()).transpose()
        };
        let size =
            agreeing().filter(|claim| claim.depth == innermost.depth).find_map(|claim| claim.size);
        let is_one_machine = match (fact(|names| names.local_size)?, fact(|names| names.nodes)?) {
            (Some(local_size), _) if size.is_some() => Some(local_size) == size,
            (_, Some(nodes)) => nodes == 1,
            _ => size == Some(1),
        };
        let mut job = Key::default();
        for name in innermost.names.job.iter().chain(&["DPUCOLL_JOB"]) {
            job = job.derive(name, variable(name).unwrap_or_default().as_bytes());
        }
        if is_one_machine && innermost.names.rank == "PMI_RANK" {
            job = job.on_this_machine();
        }
        let is_torchrun = innermost.names.nesting == Nesting::Torchrun && !innermost.is_by_hand();
        let is_dpucoll = |claim: &Claim| claim.names.nesting == Nesting::Dpucoll;
        Ok(Some(Self {
            rank: innermost.rank,
            size,
            local_rank: fact(|names| names.local_rank)?.unwrap_or(0),
            is_one_machine,
            job,
            starter: ancestors.get(innermost.depth.max(1)).map(|ancestor| ancestor.pid),
            speaks_pmi: !is_torchrun && agreeing().any(|claim| claim.names.rank.starts_with("PMI")),
            is_inside_dpucoll: claims.iter().any(is_dpucoll) && !agreeing().any(is_dpucoll),
        }))
    }
}

impl Key {
    /// MPICH's launcher gives a job no name, but one of its processes starts all the job's ranks on
    /// a machine, and holds the other end of each one's `PMI_FD`.
    #[allow(unsafe_code)]
    pub fn on_this_machine(&self) -> Self {
        let socket = variable("PMI_FD")
            .and_then(|number| number.parse::<i32>().ok())
            .filter(|number| *number >= 0);
        // SAFETY: the descriptor is only asked for its peer, which fails harmlessly if it is closed.
        let socket = socket.map(|number| unsafe { std::os::fd::BorrowedFd::borrow_raw(number) });
        let starter = socket.and_then(|socket| crate::control::peer_credentials(socket).ok());
        self.derive("starter", &starter.map_or(0, |starter| starter.pid).to_le_bytes())
    }
}
