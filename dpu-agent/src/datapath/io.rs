//! What operations act on.

use super::job::Job;
use crate::fabric::Fabric;
use crate::host::Transfer;
use crate::protocol::SessionId;
use crate::transfer::{Finished, Staging};
use dpucoll_common::memory::Window;
use std::collections::VecDeque;
use std::time::Instant;

pub struct Io<'a> {
    /// For the host links.
    pub transfers: &'a mut VecDeque<(SessionId, Transfer)>,
    /// What links and other threads have done.
    pub finished: &'a mut Vec<Finished>,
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
