//! The request of MPI's own that the program holds for one of ours, so that the two kinds mix in any language.

use super::packing::COPYING_TAG;
use crate::call::Form;
use crate::host::{ABI, Code, Handles, Ints, SUCCESS, Word};
use crate::job::{JOB, Job};
use dpucoll::Result;
use dpucoll_common::{ensure, lock};
use slab::Slab;
use std::sync::Mutex;

const FIRST_TAG: usize = COPYING_TAG + 1;

static TAGS: Mutex<Slab<()>> = Mutex::new(Slab::new());

/// A generalized request. Those cannot be persistent, so a persistent one is the receive of an empty message that this
/// rank sends itself, which some MPIs carry through the network card.
pub struct Receipt {
    pub handle: Word,
    tag: Option<usize>,
}

/// # Safety
/// `status` must be one, as it is when MPI calls this.
#[allow(unsafe_code)]
unsafe extern "C" fn fill_status(_: Word, status: Word) -> Code {
    // SAFETY: by this function's contract.
    unsafe { Ints::new(status, ABI.status_layout.0) }.set(ABI.status_layout.1, SUCCESS);
    host!("Status_set_cancelled", status, 0);
    host!("Status_set_elements", status, ABI.byte, 0)
}

/// There is nothing to free, and a collective cannot be cancelled.
extern "C" fn do_nothing() -> Code {
    SUCCESS
}

impl Receipt {
    /// Puts the request at `place`.
    pub fn new(job: &Job, form: Form, place: Handles) -> Result<Self> {
        let tag = matches!(form, Form::Persistent(_)).then(|| FIRST_TAG + lock(&TAGS).insert(()));
        let (query, idle) = (fill_status as *const (), do_nothing as *const ());
        let code = match tag {
            Some(tag) => host!("Recv_init", 0, 0, ABI.byte, 0, tag, job.private, place.address()),
            None => host!("Grequest_start", query, idle, idle, 0, place.address()),
        };
        let receipt = Self { handle: place.at(0), tag };
        ensure!(code == SUCCESS, System, "MPI cannot make a request");
        Ok(receipt)
    }

    pub fn is_persistent(&self) -> bool {
        self.tag.is_some()
    }

    pub fn complete(&self) {
        match self.tag.zip(JOB.get()) {
            Some((tag, job)) => host!("Send", 0, 0, ABI.byte, 0, tag, job.private),
            None => host!("Grequest_complete", self.handle),
        };
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if let Some(tag) = self.tag {
            lock(&TAGS).try_remove(tag - FIRST_TAG);
        }
    }
}
