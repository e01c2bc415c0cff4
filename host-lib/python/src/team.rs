//! Teams, and posting to them.
#![allow(unsafe_code)]

use crate::errors::{named, raise};
use crate::interrupts::{duration, interruptible};
use crate::request::Request;
use dpucoll::device::{self, Memory};
use dpucoll::raw::Operation;
use dpucoll::{Block, Collective};
use dpucoll_common::lock;
use pyo3::prelude::*;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::Mutex;

#[pyclass(frozen)]
pub struct Team(pub dpucoll::Team);

#[pyclass(frozen)]
pub struct CudaStream(Mutex<device::Stream>);

#[pymethods]
impl CudaStream {
    #[new]
    fn new(handle: usize) -> PyResult<Self> {
        // SAFETY: it is one of torch's streams, which last as long as the process.
        unsafe { device::Stream::cuda(pointer(handle)) }
            .map(|stream| Self(stream.into()))
            .map_err(raise)
    }

    #[staticmethod]
    fn new_handle_beside(handle: usize) -> PyResult<usize> {
        // SAFETY: as in `new`.
        unsafe { device::cuda_stream_beside(pointer(handle)) }
            .map(|new| new.expose_provenance())
            .map_err(raise)
    }
}

/// An address, a number of elements and, where the call lists them, the counts of its blocks.
type Side = (usize, usize, Option<Vec<u64>>);

#[pymethods]
impl Team {
    #[getter]
    fn rank(&self) -> u32 {
        self.0.rank()
    }

    #[getter]
    fn size(&self) -> u32 {
        self.0.size()
    }

    fn set_timeout(&self, seconds: Option<f64>) {
        self.0.set_timeout(duration(seconds));
    }

    fn set_wire(&self, wire: &str) -> PyResult<()> {
        named("wire", wire).map(|wire| self.0.set_wire(wire))
    }

    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        let team = self.0.clone();
        interruptible(py, move || team.abort())
    }

    fn split(&self, py: Python<'_>, colour: Option<u32>, key: i64) -> PyResult<Option<Self>> {
        let team = self.0.clone();
        Ok(interruptible(py, move || team.split(colour, key))?.map(Self))
    }

    fn subset(&self, py: Python<'_>, ranks: Vec<u32>) -> PyResult<Self> {
        let team = self.0.clone();
        interruptible(py, move || team.subset(&ranks)).map(Self)
    }

    fn shrink(&self, py: Python<'_>) -> PyResult<(Self, Vec<u32>, u64)> {
        let team = self.0.clone();
        interruptible(py, move || team.shrink())
            .map(|shrunk| (Self(shrunk.team), shrunk.ranks, shrunk.completed))
    }

    fn grow(&self, py: Python<'_>, newcomers: u32) -> PyResult<(Self, String)> {
        let team = self.0.clone();
        interruptible(py, move || team.grow(newcomers))
            .map(|grown| (Self(grown.team), grown.id.to_string()))
    }

    fn rename(&self, name: &str) -> PyResult<()> {
        self.0.rename(name).map_err(raise)
    }

    fn channel(&self, name: u64) -> Self {
        Self(self.0.channel(name))
    }

    fn probe(&self, py: Python<'_>, tag: u64) -> PyResult<Request> {
        Ok(Request::new(self.0.probe(tag).map_err(raise)?, py.None()))
    }

    /// `owners` keeps the memory alive. With no `input`, the operation is in place. With a `stream`, it is a GPU's.
    /// `waiting` is the timeout, whether that is patient, and whether the caller will wait at once.
    fn post(
        &self,
        call: (String, String, String, u32, u64, Option<String>),
        input: Option<Side>,
        output: Side,
        waiting: (Option<f64>, bool, bool),
        owners: Py<PyAny>,
        stream: Option<Bound<'_, CudaStream>>,
    ) -> PyResult<Request> {
        let ((kind, dtype, op, root, tag, wire), (timeout, is_patient, is_awaited)) =
            (call, waiting);
        let [inputs, outputs] = [input.as_ref().unwrap_or(&output), &output]
            .map(|side| side.2.clone().map(Block::packed));
        let collective = Collective::from_parts(
            named("collective", &kind)?,
            named("op", &op)?,
            root,
            tag,
            [inputs.as_deref(), outputs.as_deref()],
        );
        let wire = wire.map(|wire| named("wire", &wire)).transpose()?;
        let collective = wire.into_iter().fold(collective.patient(is_patient), Collective::wire);
        let collective = duration(timeout).into_iter().fold(collective, Collective::timeout);
        let dtype = named("type", &dtype)?;
        if let Some(stream) = stream {
            let sides = [input.as_ref().unwrap_or(&output), &output];
            let (memory, own) =
                (sides.map(|side| Memory::cuda(side.0 as u64, side.1)), &stream.get().0);
            // SAFETY: torch's allocator keeps a tensor's memory for the work that its stream has been given.
            let request = stream
                .py()
                .detach(|| unsafe { lock(own).enqueue(&self.0, collective, dtype, memory) });
            return Ok(Request::new(request.map_err(raise)?, stream.py().None()));
        }
        let operation = Operation::new(collective, dtype).awaited(is_awaited);
        let operation = match input {
            Some(input) => {
                operation.input(pointer(input.0), input.1).output(pointer(output.0), output.1)
            }
            None => operation.in_place(pointer(output.0), output.1),
        };
        // SAFETY: the request keeps `owners` until the agent is done, even if Python drops it.
        Ok(Request::new(unsafe { operation.post(&self.0) }.map_err(raise)?, owners))
    }
}
