//! Calls on torch's CPU tensors that need no staging. One that is waited for at once goes from the tensors to the
//! result in one call.
#![allow(unsafe_code)]

use crate::errors::{named, raise};
use crate::interrupts::{SLICE, duration};
use crate::request::{Request, abandon};
use crate::team::Team;
use dpucoll::raw::Operation;
use dpucoll::{Block, Collective, DataType, Op};
use dpucoll_common::types::Kind;
use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;
use std::cell::Cell;
use std::ptr::with_exposed_provenance_mut as pointer;

/// A list of tensors with more than this is better staged in registered memory.
const MOST_JOINED_BYTES: usize = 256 << 10;

thread_local!(static SCRATCH: Cell<Vec<u128>> = const { Cell::new(Vec::new()) });

#[pyclass(frozen)]
pub struct Blocking {
    team: dpucoll::Team,
    /// torch's types that can be used as they lie.
    types: Vec<(Py<PyAny>, DataType)>,
    strided: Py<PyAny>,
}

#[pyclass(frozen)]
pub struct Transfer {
    team: dpucoll::Team,
    operation: Operation,
    storage: Py<PyAny>,
}

#[pymethods]
impl Transfer {
    fn post(&self, py: Python<'_>) -> PyResult<Request> {
        // SAFETY: the request keeps the storage until the agent is done, even if Python drops it.
        let request = unsafe { self.operation.post(&self.team) }.map_err(raise)?;
        Ok(Request::new(request, self.storage.clone_ref(py)))
    }
}

#[derive(Clone, Copy)]
struct Piece {
    address: usize,
    bytes: usize,
}

/// The tensors that make a call's input, or its output.
#[derive(Default)]
struct Side(SmallVec<[Piece; 8]>);

impl Side {
    fn bytes(&self) -> usize {
        self.0.iter().map(|piece| piece.bytes).sum()
    }

    /// How much scratch stands in for it.
    fn joined_bytes(&self) -> usize {
        if self.0.len() > 1 { self.bytes().next_multiple_of(size_of::<u128>()) } else { 0 }
    }

    fn whole(&self, scratch: usize) -> Option<Piece> {
        match self.0[..] {
            [] => None,
            [only] => Some(only),
            _ => Some(Piece { address: scratch, bytes: self.bytes() }),
        }
    }

    /// Each tensor, with its place in the scratch.
    fn joined(&self, mut scratch: usize) -> impl Iterator<Item = (Piece, usize)> {
        self.0.iter().filter(|piece| self.0.len() > 1 && piece.bytes > 0).map(move |piece| {
            scratch += piece.bytes;
            (*piece, scratch - piece.bytes)
        })
    }
}

impl Blocking {
    /// `None` unless all can be used as they lie, and have the type of those before.
    fn side(
        &self,
        tensors: &Bound<'_, PyAny>,
        dtype: &mut Option<DataType>,
    ) -> PyResult<Option<Side>> {
        let (py, mut side) = (tensors.py(), Side::default());
        for index in 0..tensors.len()? {
            let tensor = tensors.get_item(index)?;
            let own = tensor.getattr(intern!(py, "dtype"))?;
            let known = self.types.iter().find(|(torchs, _)| own.is(torchs));
            let is_plain = known.is_some_and(|(_, own)| dtype.get_or_insert(*own) == own)
                && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
                && tensor.getattr(intern!(py, "layout"))?.is(&self.strided)
                && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
                && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
            if !is_plain {
                return Ok(None);
            }
            side.0.push(Piece {
                address: tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
                bytes: tensor.getattr(intern!(py, "nbytes"))?.extract()?,
            });
        }
        Ok(Some(side))
    }
}

#[pymethods]
impl Blocking {
    #[new]
    fn new(team: &Team, types: Vec<(Py<PyAny>, String)>, strided: Py<PyAny>) -> PyResult<Self> {
        let types = types.into_iter().map(|(torchs, name)| Ok((torchs, named("type", &name)?)));
        Ok(Self { team: team.0.clone(), types: types.collect::<PyResult<_>>()?, strided })
    }

    /// A send or a receive, for the caller to post. `None` if the tensors must be staged.
    fn transfer(
        &self,
        kind: &str,
        tensors: Bound<'_, PyAny>,
        peer: u32,
        tag: u64,
    ) -> PyResult<Option<Transfer>> {
        let side = self.side(&tensors, &mut None)?.unwrap_or_default();
        let [Piece { address, bytes }] = side.0[..] else { return Ok(None) };
        let collective =
            Collective::from_parts(named("collective", kind)?, Op::Sum, peer, tag, [None; 2]);
        let operation = Operation::new(collective, DataType::U8).in_place(pointer(address), bytes);
        let storage =
            tensors.get_item(0)?.call_method0(intern!(tensors.py(), "untyped_storage"))?;
        Ok(Some(Transfer { team: self.team.clone(), operation, storage: storage.unbind() }))
    }

    /// Returns false, having posted nothing, if the tensors must be staged. With one list empty, the call is in
    /// place. Its blocks are the tensors, unless `splits` gives the input's and the output's elements.
    #[pyo3(signature = (call, inputs, outputs, patience, splits = None))]
    fn run(
        &self,
        call: Names<'_>,
        inputs: Bound<'_, PyAny>,
        outputs: Bound<'_, PyAny>,
        patience: Option<f64>,
        splits: Option<[Vec<usize>; 2]>,
    ) -> PyResult<bool> {
        let (kind, mut dtype): (Kind, _) = (named("collective", &call.0.to_cow()?)?, None);
        let (Some(input), Some(output)) =
            (self.side(&inputs, &mut dtype)?, self.side(&outputs, &mut dtype)?)
        else {
            return Ok(false);
        };
        let joined_bytes = input.joined_bytes() + output.joined_bytes();
        if joined_bytes > MOST_JOINED_BYTES {
            return Ok(false);
        }
        let mut scratch = SCRATCH.take();
        scratch.resize(scratch.len().max(joined_bytes / size_of::<u128>()), 0);
        let input_place = scratch.as_mut_ptr().expose_provenance();
        let output_place = input_place + input.joined_bytes();

        // What is only moved goes as bytes, as it does for a rank that stages.
        let element_bytes = dtype.map_or(1, DataType::size);
        let dtype = dtype.filter(|_| kind.reduces()).unwrap_or(DataType::U8);
        let units = |bytes: usize| bytes / dtype.size();
        let blocks = |index: usize, side: &Side| match &splits {
            Some(splits) => Block::packed(
                splits[index].iter().map(|count| units(count.saturating_mul(element_bytes)) as u64),
            ),
            None => Block::packed(side.0.iter().map(|piece| units(piece.bytes) as u64)),
        };
        let lists = [
            matches!(kind, Kind::ReduceScatterv | Kind::Alltoallv).then(|| blocks(0, &input)),
            matches!(kind, Kind::Allgatherv | Kind::Alltoallv).then(|| blocks(1, &output)),
        ];
        let op = named("op", &call.1.to_cow()?)?;
        let collective =
            Collective::from_parts(kind, op, call.2, 0, lists.each_ref().map(Option::as_deref));
        let collective =
            duration(patience).into_iter().fold(collective.patient(true), Collective::timeout);
        let operation = Operation::new(collective, dtype).awaited(true);
        let operation = match (input.whole(input_place), output.whole(output_place)) {
            (Some(from), Some(to))
                if from.address < to.address + to.bytes
                    && to.address < from.address + from.bytes =>
            {
                return Ok(false);
            }
            (Some(from), Some(to)) => operation
                .input(pointer(from.address), units(from.bytes))
                .output(pointer(to.address), units(to.bytes)),
            (Some(only), None) | (None, Some(only)) => {
                operation.in_place(pointer(only.address), units(only.bytes))
            }
            (None, None) => operation,
        };

        for (piece, place) in input.joined(input_place) {
            // SAFETY: the tensor holds these bytes, and the scratch has room for them.
            unsafe { pointer::<u8>(place).copy_from(pointer(piece.address), piece.bytes) };
        }
        // SAFETY: the tensors and the scratch live until the operation has ended, here or among the orphans.
        let request = unsafe { operation.post(&self.team) }.map_err(raise)?;
        while !inputs.py().detach(|| request.wait_for(SLICE)) {
            if let Err(interrupt) = inputs.py().check_signals() {
                abandon(request, (inputs.unbind(), outputs.unbind(), scratch));
                return Err(interrupt);
            }
        }
        request.wait().map_err(|failure| raise(failure.into()))?;
        for (piece, place) in output.joined(output_place) {
            // SAFETY: as for the input.
            unsafe { pointer::<u8>(place).copy_to(pointer(piece.address), piece.bytes) };
        }
        SCRATCH.set(scratch);
        Ok(true)
    }
}

/// The collective, the op and the root.
#[derive(FromPyObject)]
struct Names<'py>(Bound<'py, pyo3::types::PyString>, Bound<'py, pyo3::types::PyString>, u32);
