//! Sessions and their memory.

use crate::interrupts::interruptible;
use crate::raise;
use crate::team::Team;
use dpucoll::{Buffer, JoinOptions};
use pyo3::prelude::*;

#[pyclass(frozen)]
pub struct Session(dpucoll::Session);

#[pyclass(frozen)]
pub struct Memory {
    #[pyo3(get)]
    address: usize,
    _buffer: Buffer<u8>,
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, agent: Option<String>) -> PyResult<Self> {
        interruptible(py, move || {
            agent.as_deref().map_or_else(dpucoll::Session::connect, dpucoll::Session::connect_to)
        })
        .map(Self)
    }

    fn alloc(&self, py: Python<'_>, bytes: usize) -> PyResult<Memory> {
        let mut buffer = py.detach(|| self.0.alloc::<u8>(bytes)).map_err(raise)?;
        Ok(Memory { address: buffer.as_mut_ptr().expose_provenance(), _buffer: buffer })
    }

    fn world(&self, py: Python<'_>) -> PyResult<Team> {
        let session = self.0.clone();
        interruptible(py, move || session.world()).map(Team)
    }

    fn new_team_id(&self) -> PyResult<String> {
        self.0.new_team_id().map(|id| id.to_string()).map_err(raise)
    }

    fn join(&self, id: &str, rank: u32, size: u32, name: &str) -> PyResult<Team> {
        id.parse()
            .and_then(|id| self.0.join(&id, JoinOptions::new(rank, size).name(name)))
            .map(Team)
            .map_err(raise)
    }
}
