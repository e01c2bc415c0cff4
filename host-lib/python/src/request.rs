//! An operation in flight, which several threads may wait for.

use crate::interrupts::{SLICE, duration};
use dpucoll_common::lock;
use pyo3::prelude::*;
use std::sync::{Mutex, OnceLock, PoisonError, RwLock};
use std::time::Instant;

/// With the objects that own its memory.
type Pending = (dpucoll::Request<()>, Py<PyAny>);

type Orphan = (dpucoll::Request<()>, Box<dyn Send>);

/// Requests that Python dropped too soon.
static ORPHANS: Mutex<Vec<Orphan>> = Mutex::new(Vec::new());

/// Keeps `owners` until the operation has ended.
pub fn abandon(request: dpucoll::Request<()>, owners: impl Send + 'static) {
    lock(&ORPHANS).push((request, Box::new(owners)));
}

#[pyclass(frozen)]
pub struct Request {
    pending: RwLock<Option<Pending>>,
    outcome: OnceLock<dpucoll::Result<Option<u64>>>,
    /// Its output is filled only when it is waited for.
    #[pyo3(get)]
    is_in_engine: bool,
}

fn reap_orphans() {
    let finished: Vec<_> = lock(&ORPHANS).extract_if(.., |orphan| orphan.0.test()).collect();
    finished.into_iter().for_each(|(request, _owners)| drop(request.wait()));
}

impl Request {
    pub fn new(request: dpucoll::Request<()>, owners: Py<PyAny>) -> Self {
        reap_orphans();
        let is_in_engine = request.is_in_engine();
        Self {
            pending: RwLock::new(Some((request, owners))),
            outcome: OnceLock::new(),
            is_in_engine,
        }
    }

    /// Returns the owners if this call was the one to collect the outcome, to be dropped with the GIL.
    fn settle(&self, patience: std::time::Duration) -> Option<Py<PyAny>> {
        let has_finished = self
            .pending
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .as_ref()?
            .0
            .wait_for(patience);
        let mut pending =
            has_finished.then(|| self.pending.write().unwrap_or_else(PoisonError::into_inner))?;
        let (request, owners) = pending.take()?;
        let answer = request.answer();
        self.outcome.get_or_init(|| Ok(request.wait().map(|()| answer)?));
        Some(owners)
    }
}

#[pymethods]
impl Request {
    /// Once a probe has been waited for, the rank that it found.
    #[getter]
    fn sender(&self) -> Option<u64> {
        *self.outcome.get()?.as_ref().ok()?
    }

    /// Returns whether it has finished, or raises its error.
    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<bool> {
        let deadline = duration(seconds).and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            let left = deadline
                .map_or(SLICE, |deadline| deadline.saturating_duration_since(Instant::now()));
            drop(py.detach(|| self.settle(left.min(SLICE))));
            if let Some(outcome) = self.outcome.get() {
                reap_orphans();
                return outcome.clone().map(|_| true).map_err(crate::errors::raise);
            }
            py.check_signals()?;
            if left.is_zero() {
                return Ok(false);
            }
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let pending = self.pending.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        if let Some((request, owners)) = pending {
            abandon(request, owners);
        }
    }
}
