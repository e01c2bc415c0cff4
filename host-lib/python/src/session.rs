//! Sessions and their memory.

use crate::errors::raise;
use crate::interrupts::interruptible;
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
    #[pyo3(signature = (agent, spans_machines = false))]
    fn new(py: Python<'_>, agent: Option<String>, spans_machines: bool) -> PyResult<Self> {
        let connect = move || match agent {
            Some(agent) => dpucoll::Session::connect_to(&agent),
            None if spans_machines => dpucoll::Session::connect_for(true),
            None => dpucoll::Session::connect(),
        };
        interruptible(py, connect).map(Self)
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

    fn join(&self, id: &str, rank: u32, size: u32, name: &str, is_patient: bool) -> PyResult<Team> {
        let options = JoinOptions::new(rank, size).name(name);
        let options = if is_patient { options.however_late() } else { options };
        id.parse().and_then(|id| self.0.join(&id, options)).map(Team).map_err(raise)
    }
}
