//! A symbolic checker for lowered programs. It runs every node's instructions on symbols, and proves
//! that no node waits for ever, that each output gets the right inputs once each and in order, and
//! that no order of execution can overwrite an input before it is read.

use super::specification::{Terms, joined, specification};
use super::{Action, Helpers, NodeId, Place, Program, Routine, Side, Span, Topology};
use dpucoll_common::call::Call;
use dpucoll_common::types::Rank;
use dpucoll_reduce::{Form, Reducer};
use std::collections::{BTreeMap, HashMap, HashSet};

/// A value: runs of elements, each with its count and its first terms.
type Runs = Vec<(u64, Terms)>;
/// A node, and an instruction of its routine.
type Event = (NodeId, usize);

struct Access {
    rank: Rank,
    span: Span,
    flow: u64,
    count: u64,
    event: Event,
    /// For a write, what it wrote.
    terms: Option<Terms>,
    fenced: bool,
    is_of_batch: bool,
}

#[derive(Default)]
struct Trace {
    accesses: Vec<Access>,
    /// By flow, the events that each event directly waits for.
    causes: HashMap<(u64, Event), Vec<Event>>,
}

pub fn check(topology: &Topology, calls: &[Call], programs: &[Program]) -> Result<(), String> {
    let mut flows: BTreeMap<u64, Vec<(NodeId, &Routine)>> = BTreeMap::new();
    for (node, program) in (0..).map(NodeId).zip(programs) {
        if !program.routines.is_sorted_by(|a, b| a.id < b.id) {
            return Err(format!("{node:?} repeats a flow id"));
        }
        program
            .routines
            .iter()
            .for_each(|routine| flows.entry(routine.id).or_default().push((node, routine)));
    }
    let mut trace = Trace::default();
    for (id, parts) in &flows {
        if parts.iter().any(|(_, routine)| routine.count != parts[0].1.count) {
            return Err(format!("nodes disagree on the count of flow {id}"));
        }
        let (reducer, (held, wire)) = (programs[0].choice.reducer, Default::default());
        Run { topology, trace: &mut trace, held, wire, reducer }.flow(parts)?;
    }
    let mut order: Vec<_> = topology.nodes().collect();
    match (programs[0].choice.name, topology.helpers()) {
        ("multi-level" | "cards", _) => order.sort_by_key(|node| topology.levels().rack_of(*node)),
        ("aggregator", Helpers::Aggregators(tree)) => {
            order.sort_by_key(|node| tree.path(*node).into_iter().rev().collect::<Vec<_>>())
        }
        _ => {}
    }
    check_results(topology, &order, calls, &trace)?;
    check_hazards(&trace)
}

/// What an instruction has put in a place.
struct Held {
    place: Place,
    runs: Runs,
    form: Form,
}

struct Run<'a> {
    topology: &'a Topology,
    trace: &'a mut Trace,
    held: HashMap<Event, Vec<Held>>,
    wire: HashMap<(NodeId, NodeId), (Runs, Form, Event)>,
    reducer: Reducer,
}

fn count_of(runs: &Runs) -> u64 {
    runs.iter().map(|run| run.0).sum()
}

/// The elements from `start` on, and at most `count` of them.
fn part(runs: &Runs, mut start: u64, mut count: u64) -> Runs {
    let mut part = Runs::new();
    for (length, terms) in runs {
        let (skipped, taken) = (start.min(*length), length.saturating_sub(start).min(count));
        (start, count) = (start - skipped, count - taken);
        let moved_on = || terms.iter().map(|(rank, at)| (*rank, at + skipped)).collect();
        if taken > 0 {
            part.push((taken, moved_on()));
        }
    }
    part
}

impl Run<'_> {
    fn flow(&mut self, parts: &[(NodeId, &Routine)]) -> Result<(), String> {
        let all = parts.iter().flat_map(|&(node, routine)| {
            (0..routine.instructions.len()).map(move |i| ((node, i), routine))
        });
        let mut waiting: Vec<_> = all.collect();
        while !waiting.is_empty() {
            let mut stuck = Vec::new();
            for &(event, routine) in &waiting {
                if !self.try_instruction(event, routine)? {
                    stuck.push((event, routine));
                }
            }
            if stuck.len() == waiting.len() {
                return Err(format!(
                    "deadlock: {:?} never runs in flow {}",
                    stuck[0].0, stuck[0].1.id
                ));
            }
            waiting = stuck;
        }
        self.wire
            .keys()
            .next()
            .map_or(Ok(()), |pair| Err(format!("deadlock: nobody receives {pair:?}")))
    }

    fn try_instruction(&mut self, event: Event, routine: &Routine) -> Result<bool, String> {
        let (node, instruction) = (event.0, &routine.instructions[event.1]);
        let mut causes: Vec<Event> =
            instruction.after.iter().map(|earlier| (node, *earlier)).collect();
        if !causes.iter().all(|cause| self.trace.causes.contains_key(&(routine.id, *cause))) {
            return Ok(false);
        }
        let (runs, form, outputs) = match &instruction.action {
            Action::Fetch { from, to } => (
                self.get(Place::Mapped(*from), Form::Element, event, routine)?,
                Form::Element,
                vec![*to],
            ),
            Action::Store { from, to } => (
                self.get(*from, Form::Element, event, routine)?,
                Form::Element,
                vec![Place::Mapped(*to)],
            ),
            Action::Copy { from, to } => {
                (self.get(*from, Form::Element, event, routine)?, Form::Element, to.clone())
            }
            Action::Reduce { stage, inputs, outputs } => {
                let operands: Result<Vec<_>, _> = inputs
                    .iter()
                    .map(|input| self.get(*input, stage.from, event, routine))
                    .collect();
                let operands = operands?.concat();
                if operands.len() != inputs.len() {
                    return Err(format!("{node:?} reduces blocks that were joined"));
                }
                let count = operands[0].0;
                let terms = operands.into_iter().flat_map(|run| run.1).collect();
                (vec![(count, terms)], stage.to, outputs.clone())
            }
            Action::Send { from, to, form } => {
                let runs = self.get(*from, *form, event, routine)?;
                if self.wire.insert((node, *to), (runs, *form, event)).is_some() || *to == node {
                    return Err(format!("{node:?} sends an ambiguous message to {to:?}"));
                }
                (Vec::new(), *form, Vec::new())
            }
            Action::Receive { from, to, form } => {
                let Some((runs, sent_form, send)) = self.wire.remove(&(*from, node)) else {
                    return Ok(false);
                };
                if sent_form != *form {
                    return Err(format!("{node:?} receives a {sent_form:?} as a {form:?}"));
                }
                if count_of(&runs) != instruction.count.unwrap_or(routine.count) {
                    return Err(format!("{node:?} receives the wrong count from {from:?}"));
                }
                causes.push(send);
                (runs, *form, vec![*to])
            }
        };
        for place in outputs {
            match place {
                Place::Mapped(_) if form != Form::Element => {
                    return Err(format!("{node:?} writes a partial to a host"));
                }
                Place::Mapped(mut span) => {
                    for (count, terms) in &runs {
                        self.record(span, *count, event, routine, Some(terms.clone()));
                        span.offset += count;
                    }
                }
                Place::Packed(start) => {
                    let end = start + count_of(&runs) as usize * self.reducer.width(form);
                    self.check_room(node, routine, start..end)?;
                }
                Place::Slot(_) => {}
            }
            self.held.entry(event).or_default().push(Held { place, runs: runs.clone(), form });
        }
        self.trace.causes.insert((routine.id, event), causes);
        Ok(true)
    }

    fn check_room(
        &self,
        node: NodeId,
        routine: &Routine,
        bytes: std::ops::Range<usize>,
    ) -> Result<(), String> {
        let events = (0..routine.instructions.len()).filter_map(|at| self.held.get(&(node, at)));
        let is_taken = events.flatten().any(|Held { place, runs, form }| {
            let length = count_of(runs) as usize * self.reducer.width(*form);
            matches!(place, Place::Packed(at) if *at < bytes.end && bytes.start < at + length)
        });
        match is_taken || bytes.end > routine.slots * 64 {
            true => Err(format!("{node:?} has no room at {bytes:?} of its batch")),
            false => Ok(()),
        }
    }

    /// How many elements after the start of what is held a place lies.
    fn distance(&self, held: &Held, place: Place) -> Option<u64> {
        match (held.place, place) {
            (Place::Packed(from), Place::Packed(to)) => {
                Some((to.checked_sub(from)? / self.reducer.width(held.form)) as u64)
            }
            (Place::Mapped(from), Place::Mapped(to))
                if Span { offset: to.offset, ..from } == to =>
            {
                to.offset.checked_sub(from.offset)
            }
            (from, to) => (from == to).then_some(0),
        }
    }

    /// What an instruction finds in a place: the outputs of those that it waits for, or a rank's input.
    fn get(
        &mut self,
        place: Place,
        wanted: Form,
        event: Event,
        routine: &Routine,
    ) -> Result<Runs, String> {
        let instruction = &routine.instructions[event.1];
        let count = instruction.count.unwrap_or(routine.count);
        let (mut runs, mut form) = (Runs::new(), Form::Element);
        let earlier = instruction.after.iter().filter_map(|by| self.held.get(&(event.0, *by)));
        for held in earlier.flatten() {
            let found = count_of(&runs);
            let next = match place {
                Place::Packed(at) => {
                    Place::Packed(at + found as usize * self.reducer.width(wanted))
                }
                _ => place,
            };
            let more = self.distance(held, next).map(|at| part(&held.runs, at, count - found));
            if let Some(more) = more.filter(|more| !more.is_empty()) {
                runs.extend(more);
                form = held.form;
            }
        }
        if let (Place::Mapped(span), true) = (place, runs.is_empty()) {
            let rank = self.record(span, count, event, routine, None);
            runs.push((count, vec![(rank, span.offset)]));
        }
        if count_of(&runs) != count {
            return Err(format!("{event:?} may read {place:?} before it is filled"));
        }
        // Where inputs are partials as they stand, so is any element.
        let is_element = runs[0].1.len() == 1 || form == Form::Element;
        match form == wanted || (self.reducer.input_is_partial() && is_element) {
            true => Ok(runs),
            false => Err(format!("{event:?} takes a {form:?} for a {wanted:?}")),
        }
    }

    fn record(
        &mut self,
        span: Span,
        count: u64,
        event: Event,
        routine: &Routine,
        terms: Option<Terms>,
    ) -> Rank {
        let rank = self.topology.ranks_on(event.0)[span.local];
        let fenced = routine.instructions[event.1].fenced;
        self.trace.accesses.push(Access {
            rank,
            span,
            flow: routine.id,
            count,
            event,
            terms,
            fenced,
            is_of_batch: routine.is_batch,
        });
        rank
    }
}

fn check_results(
    topology: &Topology,
    order: &[NodeId],
    calls: &[Call],
    trace: &Trace,
) -> Result<(), String> {
    let mut written = vec![Vec::new(); calls.len()];
    for access in &trace.accesses {
        let in_place = calls[access.rank.index()].in_place;
        if (access.span.side == Side::Output) != (in_place || access.terms.is_some()) {
            return Err(format!("{} uses the wrong buffer", access.rank));
        }
        written[access.rank.index()]
            .extend(access.terms.clone().map(|terms| (access.span.offset, access.count, terms)));
    }
    for (rank, written) in topology.ranks().zip(written) {
        let (got, wanted) = (joined(written), joined(specification(topology, order, calls, rank)));
        if got != wanted {
            return Err(format!("wrong result: {rank} gets {got:?}, not {wanted:?}"));
        }
    }
    Ok(())
}

fn check_hazards(trace: &Trace) -> Result<(), String> {
    let mut reads: HashMap<Rank, Vec<&Access>> = HashMap::new();
    for read in trace
        .accesses
        .iter()
        .filter(|access| access.terms.is_none() && access.span.side == Side::Output)
    {
        reads.entry(read.rank).or_default().push(read);
    }
    for write in trace.accesses.iter().filter(|access| access.terms.is_some()) {
        for read in reads.get(&write.rank).into_iter().flatten() {
            let (read_at, write_at) = (read.span.offset, write.span.offset);
            if read_at >= write_at + write.count || write_at >= read_at + read.count {
                continue;
            }
            let same_chunk_is_safe = read.flow != write.flow || precedes(trace, read, write);
            // A read further on is of the same chunk or an earlier one, which a fence waits for.
            let other_chunks_are_safe = (read.flow == write.flow
                && (read_at == write_at || write.is_of_batch))
                || (write.fenced
                    && read.flow <= write.flow
                    && (read_at >= write_at || write.is_of_batch));
            if !(same_chunk_is_safe && other_chunks_are_safe) {
                return Err(format!(
                    "hazard: {}'s input at {read_at} may be overwritten before it is read",
                    read.rank
                ));
            }
        }
    }
    Ok(())
}

fn precedes(trace: &Trace, read: &Access, write: &Access) -> bool {
    let (mut frontier, mut seen) = (vec![write.event], HashSet::new());
    while let Some(event) = frontier.pop() {
        if event == read.event {
            return true;
        }
        frontier
            .extend(trace.causes[&(write.flow, event)].iter().filter(|cause| seen.insert(**cause)));
    }
    false
}
