//! Each launcher's variables. Where a fact has several names, the first that is set counts.

/// Which launchers usually run inside which, innermost first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Nesting {
    Dpucoll,
    Torchrun,
    Mpirun,
    ResourceManager,
    /// Variables that launchers set beside their own.
    Pmix,
}

pub struct Names {
    pub launcher: &'static str,
    pub nesting: Nesting,
    pub rank: &'static str,
    /// Empty if only the launcher's PMI or PMIx server says.
    pub size: &'static [&'static str],
    pub local_rank: &'static [&'static str],
    /// Ranks on this machine.
    pub local_size: &'static [&'static str],
    pub nodes: &'static [&'static str],
    /// Together, they tell this job from others.
    pub job: &'static [&'static str],
}

const NONE: Names = Names {
    launcher: "",
    nesting: Nesting::Mpirun,
    rank: "",
    size: &[],
    local_rank: &[],
    local_size: &[],
    nodes: &[],
    job: &[],
};

pub const LAUNCHERS: [Names; 9] = [
    Names {
        launcher: "dpucoll run",
        nesting: Nesting::Dpucoll,
        rank: "DPUCOLL_RANK",
        size: &["DPUCOLL_SIZE"],
        local_rank: &["DPUCOLL_RANK"],
        local_size: &["DPUCOLL_SIZE"],
        ..NONE
    },
    Names {
        launcher: "torchrun",
        nesting: Nesting::Torchrun,
        rank: "RANK",
        size: &["WORLD_SIZE"],
        local_rank: &["LOCAL_RANK"],
        local_size: &["LOCAL_WORLD_SIZE"],
        nodes: &["GROUP_WORLD_SIZE"],
        job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Names {
        launcher: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: &["OMPI_COMM_WORLD_LOCAL_RANK"],
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
        ..NONE
    },
    // Hydra, and any resource manager that serves PMI.
    Names {
        launcher: "a PMI launcher",
        rank: "PMI_RANK",
        size: &["PMI_SIZE"],
        local_rank: &["MPI_LOCALRANKID", "PMI_LOCAL_RANK"],
        local_size: &["MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"],
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID", "FLUX_JOB_ID", "PALS_APID"],
        ..NONE
    },
    Names {
        launcher: "Hydra with -pmi-port",
        rank: "PMI_ID",
        local_rank: &["MPI_LOCALRANKID"],
        local_size: &["MPI_LOCALNRANKS"],
        job: &["PMI_PORT"],
        ..NONE
    },
    Names {
        launcher: "PALS",
        nesting: Nesting::ResourceManager,
        rank: "PALS_RANKID",
        local_rank: &["PALS_LOCAL_RANKID"],
        local_size: &["PALS_LOCAL_SIZE"],
        job: &["PALS_APID"],
        ..NONE
    },
    Names {
        launcher: "Flux",
        nesting: Nesting::ResourceManager,
        rank: "FLUX_TASK_RANK",
        size: &["FLUX_JOB_SIZE"],
        local_rank: &["FLUX_TASK_LOCAL_ID"],
        nodes: &["FLUX_JOB_NNODES"],
        job: &["FLUX_JOB_ID"],
        ..NONE
    },
    // A batch script has SLURM_PROCID too, but is no step.
    Names {
        launcher: "srun",
        nesting: Nesting::ResourceManager,
        rank: "SLURM_PROCID",
        size: &["SLURM_STEP_NUM_TASKS"],
        local_rank: &["SLURM_LOCALID"],
        nodes: &["SLURM_STEP_NUM_NODES"],
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        ..NONE
    },
    Names {
        launcher: "a PMIx launcher",
        nesting: Nesting::Pmix,
        rank: "PMIX_RANK",
        job: &["PMIX_NAMESPACE"],
        ..NONE
    },
];
