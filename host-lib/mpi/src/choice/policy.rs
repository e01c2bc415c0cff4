//! Whether a call is offloaded. Only what every rank knows may count, so that all ranks choose alike.

use super::rule::{Saving, Situation};
use super::table::{Sizes, Table};
use crate::call::arguments::Arguments;
use crate::call::{Form, Reason, Runner};
use crate::host::{ABI, Word, out};
use crate::job::Job;
use crate::job::communicators::{self, Communicator};
use crate::run::valid_call::ValidCall;
use dpucoll::node::{Wish, route};
use dpucoll_common::types::Kind;
use dpucoll_reduce::Reducer;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

#[derive(Clone, Copy, PartialEq, Eq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Mode {
    Auto,
    Always,
    Never,
}

pub struct Policy {
    pub mode: Mode,
    /// The user's. For the layouts that it has, it overrides the rule.
    pub table: Table,
    /// For `dpucoll tune`: every size of every collective counts as a gain.
    pub is_racing: AtomicBool,
}

pub static POLICY: OnceLock<Policy> = OnceLock::new();

#[derive(Clone, Copy)]
pub enum Choice {
    Run(Runner),
    /// Only some ranks know its size, so they tell each other their wishes as it begins in the node engine.
    Poll(Wish),
}

/// The call, and its size as far as this rank knows.
fn read<'a>(
    arguments: &'a Arguments,
    communicator: &Arc<Communicator>,
) -> Result<(ValidCall<'a>, u64), Reason> {
    let (rank, size) = (communicator.rank, communicator.size());
    let peers = match arguments.name.kind() {
        Some(_) => [size as usize; 2],
        None => communicator.neighbours()?.each_ref().map(Vec::len),
    };
    let sides = arguments.significant(rank, size)?;
    let bytes = arguments.bytes(sides, rank, peers)?;
    Ok((ValidCall::new(arguments, communicator.clone(), sides, peers)?, bytes))
}

fn situation(job: &Job, call: &ValidCall<'_>, form: Form, bytes: u64) -> Situation {
    let (name, communicator, reduction) = (call.arguments.name, &call.communicator, call.reduction);
    let (dtype, op, ranks) = (reduction.dtype, reduction.op, communicator.size());
    let fits = |kind: Kind| {
        let divides = call.arguments.call(kind).divides_input()
            || matches!(kind, Kind::Allgather | Kind::Gather);
        // Listed blocks may be uneven, so each counts as all of them.
        let is_listed = matches!(kind, Kind::Allgatherv | Kind::ReduceScatterv);
        let count = if divides && !is_listed { bytes / u64::from(ranks) } else { bytes };
        route::is_small(&dpucoll_common::call::Call { count, ..call.arguments.call(kind) }, ranks)
    };
    Situation {
        name,
        is_blocking: form == Form::Blocking,
        bytes: name.has_common_size().then_some(bytes),
        fits_in_slot: matches!(form, Form::Immediate(_)) && name.kind().is_some_and(fits),
        can_be_tiered: Reducer { dtype, op, ranks, wide: true, wire: Default::default() }
            .input_is_partial(),
        has_user_op: call.has_user_op,
        network: job.network,
        ranks,
        layout: communicator.layout(),
        has_engine: communicator.tiers.is_some(),
        facts: job.facts,
    }
}

/// The most of any rank.
fn largest(bytes: u64, communicator: &Communicator) -> u64 {
    let mut most = bytes.min(i64::MAX as u64);
    host!("Allreduce", ABI.in_place, out(&mut most), 1, ABI.int64, ABI.max, communicator.handle);
    most
}

impl Policy {
    /// The sizes at which a table says that this sort of call gains. `None` if it says nothing of the layout.
    fn sizes(
        &self,
        arguments: &Arguments,
        form: Form,
        communicator: &Communicator,
    ) -> Result<Option<&Sizes>, Reason> {
        if communicator.size() == 1 {
            return Err(Reason::Alone);
        } else if self.is_racing.load(Relaxed) {
            return Ok(Some(&Sizes::ALL));
        }
        let Some(row) = self.table.row(communicator.layout()) else { return Ok(None) };
        let sizes = if form == Form::Blocking { &row.blocking } else { &row.nonblocking };
        sizes.get(&arguments.name).map(Some).ok_or(Reason::NoGain)
    }

    /// The call's size, and what it would save if `auto` would take it, going by this rank's own size.
    pub fn assess(
        &self,
        job: &Job,
        arguments: &Arguments,
        form: Form,
        handle: Word,
    ) -> Result<(u64, Option<Saving>), Reason> {
        let communicator = communicators::find(handle)?;
        let (call, bytes) = read(arguments, &communicator)?;
        let has_engine = communicator.tiers.is_some() || self.mode != Mode::Auto;
        let situation = Situation { has_engine, ..situation(job, &call, form, bytes) };
        let gains = self.sizes(arguments, form, &communicator).and_then(|sizes| match sizes {
            Some(sizes) => sizes.check(bytes),
            None => situation.gains(),
        });
        Ok((bytes, (gains.is_ok() && !call.reduction.is_slow()).then(|| situation.saving())))
    }

    /// For a job that has its agents.
    pub fn choose<'a>(
        &self,
        job: &Job,
        arguments: &'a Arguments,
        form: Form,
        communicator: &Arc<Communicator>,
    ) -> Result<(ValidCall<'a>, Choice), Reason> {
        if form.request().is_some_and(|place| place.len() == 0) {
            return Err(Reason::Invalid);
        } else if self.mode == Mode::Always {
            return Ok((read(arguments, communicator)?.0, Choice::Run(Runner::Agent)));
        }
        let sizes = self.sizes(arguments, form, communicator)?;
        if sizes.is_none() && arguments.name.kind().is_none() {
            return Err(Reason::NoGain);
        } else if sizes.is_none() && form != Form::Blocking && !arguments.name.has_common_size() {
            return Err(Reason::UnknownSize);
        }
        let (call, bytes) = read(arguments, communicator)?;
        if call.reduction.is_slow() {
            return Err(Reason::SlowDatatype);
        }
        let situation = situation(job, &call, form, bytes);
        let runner = situation.runner();
        match sizes {
            None => situation.gains()?,
            // A table says nothing of these.
            Some(_) if call.has_user_op => situation.gains()?,
            Some(sizes) if *sizes == Sizes::ALL || situation.bytes.is_some() => {
                sizes.check(bytes)?
            }
            Some(_) if form != Form::Blocking => return Err(Reason::UnknownSize),
            Some(sizes) if runner == Runner::Ranks => {
                let wish = match sizes.check(bytes) {
                    Ok(()) => Wish::Here,
                    Err(Reason::Small) => Wish::Anywhere,
                    Err(_) => Wish::Caller,
                };
                return Ok((call, Choice::Poll(wish)));
            }
            Some(sizes) => sizes.check(largest(bytes, communicator))?,
        }
        Ok((call, Choice::Run(runner)))
    }
}
