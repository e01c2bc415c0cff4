//! Whether a call is offloaded. Only what every rank knows may count, and never a time, so that all ranks
//! choose alike and a rerun keeps its bits.

use super::question::{Question, Runner, gains_if_copied};
use super::table::{Sizes, Table};
use crate::call::arguments::{Arguments, Sides};
use crate::call::{Form, Name, Reason};
use crate::host::Word;
use crate::job::Job;
use crate::job::communicators::{self, Communicator, Refusal};
use crate::run::valid_call::Call;
use crate::run::{direct, transfer};
use dpucoll_common::lock;
use dpucoll_common::types::Kind;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Below this, some rank's result could come back in the completion, which then cannot say who did the work.
const SMALLEST_CONTESTED: u64 = 64 << 10;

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

/// The parts of a call that count on this rank, with the peers of each, and its size as far as this rank knows.
#[inline(always)]
fn measure(
    arguments: &Arguments,
    communicator: &Communicator,
) -> Result<((Sides, [usize; 2]), u64), Reason> {
    let (rank, size) = (communicator.rank, communicator.size());
    let peers = match arguments.name.kind() {
        Some(_) => [size as usize; 2],
        None => communicator.neighbours()?.each_ref().map(Vec::len),
    };
    let sides = arguments.significant(rank, size)?;
    Ok(((sides, peers), arguments.bytes(sides, rank, peers)?))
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

    /// The call's size, and whether `auto` would take it, going by this rank's own size and datatypes.
    pub fn assess(
        &self,
        arguments: &Arguments,
        form: Form,
        handle: Word,
    ) -> Result<(u64, bool), Reason> {
        let (name, communicator) = (arguments.name, communicators::find(handle)?);
        let (sides, bytes) = measure(arguments, &communicator)?;
        let gains = |call: Call<'_>| {
            let has_gaps = call.pieces.iter().any(|side| transfer::within_one_run(side).is_none());
            let is_refused = has_gaps
                && form == Form::Blocking
                && !gains_if_copied(name, &call.communicator, bytes);
            !call.reduction.is_exotic() && !is_refused
        };
        let is_listed =
            self.sizes(name, form, &communicator).and_then(|sizes| sizes.check(bytes)).is_ok();
        Ok((bytes, is_listed && Call::new(arguments, communicator, sides).is_ok_and(gains)))
    }

    /// For a job that has its agents. The cheapest reasons to pass a call on come first.
    #[inline(always)]
    pub fn accept<'a>(
        &self,
        job: &Job,
        arguments: &'a Arguments,
        form: Form,
        handle: Word,
    ) -> Result<(Call<'a>, Runner), Reason> {
        let (name, communicator) = (arguments.name, communicators::find(handle)?);
        let sizes =
            (self.mode == Mode::Auto).then(|| self.sizes(name, form, &communicator)).transpose()?;
        let mut common_bytes = 0;
        match sizes {
            Some(sizes) if name.has_common_size() => {
                common_bytes = measure(arguments, &communicator)?.1;
                sizes.check(common_bytes)?;
            }
            Some(Sizes { from: 0, until: None }) | None => {}
            Some(_) if form != Form::Blocking => return Err(Reason::UnknownSize),
            Some(_) => {}
        }
        let asks = sizes.filter(|_| form == Form::Blocking && name != Name::Barrier);
        let sort = (name, common_bytes.checked_ilog2().unwrap_or(0));
        if asks.is_some()
            && let Some(Refusal { left: left @ 1.., reason: Some(reason), .. }) =
                lock(&communicator.refusals).get_mut(&sort)
        {
            *left -= 1;
            return Err(*reason);
        }

        let (sides, bytes) = measure(arguments, &communicator)?;
        let call = Call::new(arguments, communicator, sides)?;
        let is_new = call.reduction.is_exotic() || name.kind().is_some_and(Kind::scans);
        let is_contested = matches!(form, Form::Immediate(_))
            && call.communicator.meetings.is_some()
            && !job.facts.lacks_heap
            && direct::is_shareable(name)
            && (SMALLEST_CONTESTED..direct::AGENT_FROM_BYTES).contains(&common_bytes);
        match sizes {
            _ if form.request() == Some(0) => Err(Reason::Invalid),
            _ if is_new && job.facts.has_old_agent => Err(Reason::OldAgent),
            Some(_) if call.reduction.is_exotic() => Err(Reason::SlowDatatype),
            Some(sizes) if asks.is_some() => Question {
                call: &call,
                sizes,
                bytes,
                sort,
                is_racing: self.is_racing.load(Relaxed),
            }
            .ask(),
            Some(_) if is_contested => Ok(Runner::AgentOrRanks),
            Some(_)
                if job.facts.lacks_heap
                    && !gains_if_copied(name, &call.communicator, common_bytes) =>
            {
                Err(Reason::Memory)
            }
            _ => Ok(Runner::Agent),
        }
        .map(|runner| (call, runner))
    }
}
