//! What operations act on.

use super::job::Job;
use crate::fabric::Fabric;
use crate::sessions::Sessions;
use crate::transfer::Staging;
use dpucoll_common::memory::Window;
use std::collections::VecDeque;
use std::time::Instant;

pub struct Io<'a> {
    pub sessions: &'a mut Sessions,
    pub fabric: &'a mut Fabric,
    pub staging: &'a mut Staging,
    /// For whichever thread takes them.
    pub jobs: &'a mut VecDeque<Job>,
    /// How many jobs one operation needs outstanding to keep every thread busy.
    pub job_depth: usize,
    /// For jobs that are done on the spot.
    pub scratch: &'a Window,
    pub now: Instant,
}
