//! Whether a call is offloaded. Only what every rank knows may count, and never a time, so that all ranks
//! choose alike and a rerun keeps its bits.
//!
//! Before a blocking call the ranks may also ask each other what only some of them know: the size of an
//! alltoallv, and whether the agent can map their buffers. After a no they ask less and less often.

use super::table::{Sizes, Table};
use crate::call::arguments::{Arguments, Sides};
use crate::call::{Form, Name, Reason};
use crate::host::{ABI, Word, array, out};
use crate::job::Job;
use crate::job::communicators::{self, Communicator, Refusal};
use crate::run::offload::Call;
use crate::run::{transfer, waiting};
use dpucoll_common::lock;
use dpucoll_common::types::Kind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// Within a node, an agent that must copy the buffers gains only in reductions of this size.
const SMALLEST_COPIED: u64 = 16 << 20;
const LONGEST_REFUSAL: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Mode {
    Auto,
    Always,
    Never,
}

pub struct Policy {
    pub mode: Mode,
    /// The user's, and the built-in one for the layouts that it lacks.
    pub tables: [Table; 2],
    /// For `dpucoll tune`: every size of every collective counts as a gain.
    pub is_racing: AtomicBool,
}

pub static POLICY: OnceLock<Policy> = OnceLock::new();

/// A call that is valid as far as its size.
pub struct Sized {
    communicator: Arc<Communicator>,
    sides: (Sides, [usize; 2]),
    /// As far as this rank knows.
    pub bytes: u64,
}

impl Sized {
    #[inline(always)]
    pub fn new(arguments: &Arguments, handle: Word) -> Result<Self, Reason> {
        let communicator = communicators::find(handle)?;
        let (rank, size) = (communicator.rank, communicator.size());
        let peers = match arguments.name.kind() {
            Some(_) => [size as usize; 2],
            None => communicator.neighbours()?.each_ref().map(Vec::len),
        };
        let sides = arguments.significant(rank, size)?;
        Ok(Self {
            bytes: arguments.bytes(sides, rank, peers)?,
            communicator,
            sides: (sides, peers),
        })
    }
}

fn within(Sizes { from, until }: Sizes, bytes: u64) -> Result<(), Reason> {
    match bytes {
        _ if bytes < from => Err(Reason::Small),
        _ if until.is_some_and(|until| bytes >= until) => Err(Reason::NoGain),
        _ => Ok(()),
    }
}

fn gains_if_copied(name: Name, communicator: &Communicator, bytes: u64) -> bool {
    communicator.layout().nodes > 1 || (name == Name::Allreduce && bytes >= SMALLEST_COPIED)
}

impl Policy {
    /// The sizes at which this sort of call gains.
    #[inline(always)]
    fn sizes(&self, name: Name, form: Form, communicator: &Communicator) -> Result<Sizes, Reason> {
        if communicator.size() == 1 {
            return Err(Reason::Alone);
        } else if self.is_racing.load(Relaxed) {
            return Ok(Sizes { from: 0, until: None });
        }
        let row = self
            .tables
            .iter()
            .find_map(|table| table.row(communicator.layout()))
            .ok_or(Reason::NoGain)?;
        let sizes = if form == Form::Blocking { &row.blocking } else { &row.nonblocking };
        sizes.get(&name).copied().ok_or(Reason::NoGain)
    }

    /// Whether the table has this call, going by this rank's own size.
    pub fn would_gain(&self, name: Name, form: Form, sized: &Sized) -> bool {
        self.sizes(name, form, &sized.communicator)
            .and_then(|sizes| within(sizes, sized.bytes))
            .is_ok()
    }

    /// For a job that has its agents.
    #[inline(always)]
    pub fn accept<'a>(
        &self,
        job: &Job,
        arguments: &'a Arguments,
        form: Form,
        sized: Sized,
    ) -> Result<Call<'a>, Reason> {
        let (name, Sized { communicator, sides, bytes }) = (arguments.name, sized);
        let sizes =
            (self.mode == Mode::Auto).then(|| self.sizes(name, form, &communicator)).transpose()?;
        match sizes {
            Some(sizes) if name.has_common_size() => within(sizes, bytes)?,
            Some(Sizes { from: 0, until: None }) | None => {}
            Some(_) if form != Form::Blocking => return Err(Reason::UnknownSize),
            Some(_) => {}
        }
        let asks = sizes.filter(|_| form == Form::Blocking && name != Name::Barrier);
        let sort =
            (name, if name.has_common_size() { bytes.checked_ilog2().unwrap_or(0) } else { 0 });
        if asks.is_some()
            && let Some(Refusal { left: left @ 1.., reason: Some(reason), .. }) =
                lock(&communicator.refusals).get_mut(&sort)
        {
            *left -= 1;
            return Err(*reason);
        }

        let call = Call::new(arguments, communicator, sides)?;
        let is_new = call.reduction.is_exotic() || name.kind().is_some_and(Kind::scans);
        let common_bytes = if name.has_common_size() { bytes } else { 0 };
        match sizes {
            _ if form.request() == Some(0) => Err(Reason::Invalid),
            _ if is_new && job.facts.has_old_agent => Err(Reason::OldAgent),
            Some(_) if call.reduction.is_exotic() => Err(Reason::SlowDatatype),
            Some(sizes) if asks.is_some() => ask(&call, sizes, bytes, sort),
            Some(_)
                if job.facts.lacks_heap
                    && !gains_if_copied(name, &call.communicator, common_bytes) =>
            {
                Err(Reason::Memory)
            }
            _ => Ok(()),
        }
        .map(|()| call)
    }
}

/// Learns, through the host MPI, the largest size and the worst memory of any rank.
fn ask(call: &Call<'_>, sizes: Sizes, bytes: u64, sort: (Name, u32)) -> Result<(), Reason> {
    const DIRECT: i64 = 0;
    const COPIED: i64 = 1;
    const DEVICE: i64 = 2;
    let (communicator, name) = (&call.communicator, call.arguments.name);
    let memory = |pieces: &[_]| match () {
        () if !transfer::are_host_memory(pieces) => DEVICE,
        // Each block of a halo exchange is an operation of its own.
        () if name.kind().is_none() && pieces.chunks(1).all(transfer::are_direct) => DIRECT,
        () if transfer::are_direct(pieces) => DIRECT,
        () => COPIED,
    };
    let mut most = [
        bytes.min(i64::MAX as u64) as i64,
        call.pieces.iter().map(|pieces| memory(pieces)).max().unwrap_or(DIRECT),
    ];
    let mut request: Word = 0;
    host!(
        "Iallreduce",
        ABI.in_place,
        array(&mut most),
        2,
        ABI.int64,
        ABI.max,
        communicator.handle,
        out(&mut request)
    );
    waiting::for_host(&mut request);

    let outcome = within(sizes, most[0] as u64).and_then(|()| match most[1] {
        DIRECT => Ok(()),
        COPIED if gains_if_copied(name, communicator, most[0] as u64) => Ok(()),
        _ => Err(Reason::Memory),
    });
    let mut refusals = lock(&communicator.refusals);
    let refusal = refusals.entry(sort).or_default();
    let length = if outcome.is_ok() { 0 } else { (2 * refusal.length).clamp(1, LONGEST_REFUSAL) };
    *refusal = Refusal { left: length / 2, length, reason: outcome.err() };
    outcome
}
