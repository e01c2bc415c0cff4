//! What operations act on.

use super::job::Job;
use crate::fabric::Fabric;
use crate::host::Transfer;
use crate::protocol::SessionId;
use crate::transfer::Staging;
use dpucoll_common::memory::Window;
use std::collections::VecDeque;
use std::time::Instant;

pub struct Io<'a> {
    /// For the host links.
    pub transfers: &'a mut Vec<(SessionId, Transfer)>,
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
