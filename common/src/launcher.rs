//! What a launcher's environment says about this process's place in its job.

use crate::auth::Key;
use crate::{Result, error};
use std::env;

/// One launcher's variables.
struct Names {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    /// Ranks on this machine, or for Slurm machines in the step.
    spread: &'static str,
    job: &'static [&'static str],
}

const SLURM_NODES: &str = "SLURM_STEP_NUM_NODES";

/// Innermost first: torchrun and mpirun may themselves run under Slurm.
const LAUNCHERS: [Names; 5] = [
    Names {
        rank: "DPUCOLL_RANK",
        size: "DPUCOLL_SIZE",
        local_rank: "DPUCOLL_RANK",
        spread: "DPUCOLL_SIZE",
        job: &[],
    },
    Names {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        spread: "LOCAL_WORLD_SIZE",
        job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Names {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        spread: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    Names {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        spread: "MPI_LOCALNRANKS",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    Names {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        spread: SLURM_NODES,
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// A variable that is set to something.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn number(name: &str) -> Result<Option<u32>> {
    let parse = |text: String| {
        text.parse()
            .map_err(|_| error!(InvalidArgument, "{name} must be a whole number, not {text:?}"))
    };
    variable(name).map(parse).transpose()
}

#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub rank: u32,
    pub size: u32,
    pub local_rank: u32,
    pub is_one_machine: bool,
    /// The same for all of this job's ranks, and for no other job's.
    pub job: Key,
}

impl Placement {
    /// `None` if no launcher started this process.
    pub fn from_environment() -> Result<Option<Self>> {
        let is_set =
            |names: &&Names| variable(names.rank).is_some() && variable(names.size).is_some();
        let Some(names) = LAUNCHERS.iter().find(is_set) else { return Ok(None) };
        let (rank, size) = (number(names.rank)?.unwrap_or(0), number(names.size)?.unwrap_or(1));
        let is_one_machine = number(names.spread)?.map_or(size == 1, |spread| {
            spread == if names.spread == SLURM_NODES { 1 } else { size }
        });
        let mut job = Key::default();
        for name in names.job.iter().chain(&["DPUCOLL_JOB"]) {
            job = job.derive(name, variable(name).unwrap_or_default().as_bytes());
        }
        if is_one_machine && names.rank == "PMI_RANK" {
            job = job.on_this_machine();
        }
        Ok(Some(Self {
            rank,
            size,
            local_rank: number(names.local_rank)?.unwrap_or(0),
            is_one_machine,
            job,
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
        let starter = socket.and_then(|socket| rustix::net::sockopt::socket_peercred(socket).ok());
        self.derive("starter", &starter.map_or(0, |starter| starter.pid.as_raw_pid()).to_le_bytes())
    }
}
