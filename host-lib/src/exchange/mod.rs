//! Passes rank 0's text to every rank through the launcher: by PMIx, which Open MPI's `mpirun`, Slurm and
//! PALS speak, or by PMI-1, which MPICH's `mpirun` and Flux do.

mod mpich;
mod pmi;
mod pmix;

use dpucoll_common::launcher::{Placement, variable};
use std::ffi::CStr;

const KEY: &CStr = c"dpucoll.world";

/// Every rank must call it, once. Returns the text and the job's size, or `None` if the launcher offers no way.
pub fn from_first_rank(placement: &Placement, own: &str) -> Option<(String, u32)> {
    if !placement.speaks_pmi {
        None
    } else if variable("PMI_FD").or(variable("PMI_PORT")).is_none() {
        pmix::exchange(placement.rank, own)
    } else if let Some(mpi) = mpich::Running::find() {
        // A process has one conversation with its PMI server, and this one's is its MPI's.
        mpi.exchange(own)
    } else {
        pmi::exchange(placement, own)
    }
}
