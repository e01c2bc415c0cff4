//! How the driver's threads share cores with hosts.

#![allow(unsafe_code)]

/// Stops this thread, and those that it starts, from preempting a host when it wakes. Otherwise
/// posting would cost a rank that shares its core a whole time slice. Refusal only costs overlap.
pub fn yield_to_hosts() {
    // SAFETY: these calls only read the parameter, and affect only this thread.
    unsafe {
        if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
            libc::sched_setscheduler(
                0,
                libc::SCHED_BATCH,
                &libc::sched_param { sched_priority: 0 },
            );
        }
    }
}
