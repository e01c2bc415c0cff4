//! Runs one call on the agent, or passes it to the host MPI.
#![allow(unsafe_code)]

use crate::abi::{Code, SUCCESS, Word};
use crate::arguments::{Arguments, Pieces, Side, Sides};
use crate::communicators::{self, Communicator};
use crate::datatypes::{self, Element};
use crate::lifecycle::{LAYER, Layer};
use crate::policy::{self, Mode, Reason};
use crate::transfer::View;
use crate::{report, requests, waiting};
use dpucoll::raw::{Operation, Persistent};
use dpucoll::{Collective, DataType, Op, Request, Result};
use dpucoll_common::types::{Kind, Rank};
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::Arc;

/// With the place for the request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Blocking,
    Immediate(Word),
    Persistent(Word),
}

/// A call that every rank offloads.
struct Accepted {
    layer: &'static Layer,
    communicator: Arc<Communicator>,
    sides: Sides,
    pieces: [Option<Pieces>; 2],
    reduction: (Element, Op),
    bytes: u64,
}

/// An operation, with the memory that it is packed in.
pub struct Offload {
    pub communicator: Arc<Communicator>,
    pub bytes: u64,
    operation: Operation,
    persistent: Option<Persistent>,
    /// With whether the agent reads it, and whether it writes it.
    views: [Option<(View, bool, bool)>; 2],
}

/// Most of a solver's calls are small and blocking, and take under a microsecond: they get the short way.
#[inline(always)]
pub fn route(
    function: &'static str,
    form: Form,
    communicator: Word,
    arguments: &Arguments,
    host: impl FnOnce() -> Code,
) -> Code {
    let is_auto = LAYER.get().is_some_and(|layer| layer.mode == Mode::Auto);
    if form == Form::Blocking
        && is_auto
        && !report::is_on()
        && !policy::may_block(arguments.kind, || arguments.bytes_in_one_block())
    {
        return host();
    }
    consider(function, form, communicator, arguments).unwrap_or_else(host)
}

/// `None` if the call stays with the host MPI.
fn consider(
    function: &'static str,
    form: Form,
    communicator: Word,
    arguments: &Arguments,
) -> Option<Code> {
    let accepted = accept(form, communicator, arguments);
    report::count(function, accepted.as_ref().err().copied());
    let accepted = accepted.ok()?;
    let (layer, communicator) = (accepted.layer, accepted.communicator.clone());
    let outcome = Offload::new(accepted, arguments).and_then(|mut offload| match form {
        Form::Blocking => {
            waiting::finish(layer, offload.start()?, offload.bytes).and_then(|()| offload.deliver())
        }
        Form::Immediate(place) => requests::start_once(layer, offload, place),
        Form::Persistent(place) => {
            // SAFETY: MPI has the program keep the buffers until it frees the request.
            offload.persistent = Some(unsafe { offload.operation.persistent(&communicator.team) }?);
            requests::set_up(layer, offload, place)
        }
    });
    Some(outcome.map_or_else(|error| communicator.fail(&error), |()| SUCCESS))
}

fn accept(form: Form, handle: Word, arguments: &Arguments) -> Result<Accepted, Reason> {
    let layer = LAYER.get().ok_or(Reason::Off)?;
    let communicator = communicators::find(handle)?;
    let (kind, rank, size) = (arguments.kind, communicator.team.rank(), communicator.team.size());
    let sides = arguments.significant(rank, size)?;
    let bytes = arguments.bytes(sides, rank, size)?;
    policy::weigh(layer, &communicator, (kind, form == Form::Blocking), bytes)?;
    if let Form::Immediate(0) | Form::Persistent(0) = form {
        return Err(Reason::Invalid);
    }

    let (mut pieces, mut reduction) = ([None, None], (Element::Plain(DataType::U8), Op::Sum));
    for (side, pieces) in sides.all().zip(&mut pieces) {
        let is_empty =
            pieces.insert(arguments.pieces(side, rank, size)?).iter().all(|piece| piece.1 == 0);
        if kind.reduces() || !is_empty {
            datatypes::size(side.2)?;
        }
        if kind.reduces() {
            reduction = datatypes::reduction(side.2, arguments.op)?;
        }
    }
    Ok(Accepted { layer, communicator, sides, pieces, reduction, bytes })
}

impl Offload {
    fn new(accepted: Accepted, arguments: &Arguments) -> Result<Self> {
        let Accepted { layer, communicator, sides, pieces, reduction: (element, op), bytes } =
            accepted;
        let (kind, root) = (arguments.kind, arguments.call().root.0);
        // The output comes first, so that an input which lies among its blocks can be set aside.
        let mut pieces = pieces.into_iter().flatten().rev();
        let mut view = |side: Side, taken| {
            View::new(&layer.session, side, pieces.next().unwrap_or_default(), element, taken)
        };
        let operation = |lists| {
            Operation::new(Collective::from_parts(kind, op, (root, 0), lists), element.dtype())
        };

        let (operation, views) = match sides {
            Sides::InPlace(side) => {
                let both = view(side, 0..0)?;
                let (lists_input, lists_output) =
                    arguments.call().lists(Rank(communicator.team.rank()));
                let lists = [lists_input, lists_output]
                    .map(|is_listed| both.blocks.as_deref().filter(|_| is_listed));
                let is_written = !matches!(kind, Kind::Broadcast | Kind::Scatter | Kind::Scatterv);
                (
                    operation(lists).in_place(pointer(both.start), both.len),
                    [Some((both, true, is_written)), None],
                )
            }
            Sides::Apart { input, output } => {
                let output = output.map(|side| view(side, 0..0)).transpose()?;
                let input = input
                    .map(|side| view(side, output.as_ref().map_or(0..0, View::bytes)))
                    .transpose()?;
                let [(from, from_len), (to, to_len)] = [&input, &output]
                    .map(|view| view.as_ref().map_or((0, 0), |view| (view.start, view.len)));
                let operation =
                    operation([&input, &output].map(|view| view.as_ref()?.blocks.as_deref()));
                let operation =
                    operation.input(pointer(from), from_len).output(pointer(to), to_len);
                (
                    operation,
                    [input.map(|view| (view, true, false)), output.map(|view| (view, false, true))],
                )
            }
        };
        Ok(Self { communicator, bytes, operation, persistent: None, views })
    }

    /// The caller keeps `self` until it has waited for the request.
    pub fn start(&mut self) -> Result<Request<()>> {
        self.views
            .iter_mut()
            .flatten()
            .filter(|(_, is_read, _)| *is_read)
            .try_for_each(|(view, ..)| view.pack())?;
        // SAFETY: MPI has the program leave its buffers alone until the operation completes.
        unsafe {
            match &mut self.persistent {
                Some(persistent) => persistent.start(),
                None => self.operation.post(&self.communicator.team),
            }
        }
    }

    pub fn deliver(&mut self) -> Result<()> {
        self.views
            .iter_mut()
            .flatten()
            .filter(|(.., is_written)| *is_written)
            .try_for_each(|(view, ..)| view.unpack())
    }

    pub fn is_persistent(&self) -> bool {
        self.persistent.is_some()
    }
}
