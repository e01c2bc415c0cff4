//! The cores that a job may use on this machine, which are more than the one that a rank is bound to.

use dpucoll_common::launcher::{Placement, variable};
use dpucoll_common::processor::cores_online;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity};

/// `None` if they are this process's own.
pub fn of_job(placement: &Placement) -> Option<CpuSet> {
    let starter = placement.starter?;
    let launchers = sched_getaffinity(Some(Pid::from_raw(starter)?)).ok()?;
    let name = std::fs::read_to_string(format!("/proc/{starter}/comm")).unwrap_or_default();
    // Slurm's daemon may have the whole machine, of which the step was given only its tasks' masks.
    let is_confined = (launchers.count() as usize) < cores_online();
    match name.starts_with("slurmstepd") && !is_confined {
        true => variable("SLURM_CPU_BIND_LIST").and_then(|masks| union(&masks)),
        false => Some(launchers),
    }
}

/// From hexadecimal masks, as in `0x03,0x0C`.
fn union(masks: &str) -> Option<CpuSet> {
    let mut cores = CpuSet::new();
    for mask in masks.split(',') {
        for (place, digit) in mask.strip_prefix("0x")?.chars().rev().enumerate() {
            let bits = digit.to_digit(16)?;
            let set = (0..4).filter(|bit| bits >> bit & 1 == 1).map(|bit| 4 * place + bit);
            set.filter(|core| *core < CpuSet::MAX_CPU).for_each(|core| cores.set(core));
        }
    }
    Some(cores)
}

#[test]
fn slurms_masks_are_joined_and_its_lists_of_numbers_are_not_taken_for_masks() {
    let cores = union("0x0001,0x0C0,0x10000000000000000").unwrap();
    assert_eq!((0..128).filter(|core| cores.is_set(*core)).collect::<Vec<_>>(), [0, 6, 7, 64]);
    assert!(union("0,1").is_none());
}
