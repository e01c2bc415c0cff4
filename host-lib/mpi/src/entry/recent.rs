//! What this thread's recent calls came to. A solver makes the same few again and again, and reading one's arguments
//! anew would take longer than a small collective does.
//!
//! Only calls of predefined types are kept, since those never change. Lists are compared, and addresses are not kept.

use crate::call::arguments::{Arguments, Shape, Side, Sides, Width};
use crate::call::{Form, Reason, datatypes};
use crate::host::{ABI, Handles, Word};
use crate::job::communicators::Communicator;
use crate::run::by_ranks::Routine;
use crate::run::leaders::Tiered;
use crate::run::valid_call::ValidCall;
use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

const KEPT: usize = 64;

/// A call without its addresses.
#[derive(Clone, Copy)]
pub struct Likeness([Word; 7]);

pub enum Fate {
    Passed(Reason),
    ByRanks(Routine, [Start; 2]),
    Tiered(Tiered, [Start; 2]),
}

/// Where the input or the output starts: in which of the two buffers that are passed, and how far in.
#[derive(Clone, Copy)]
pub struct Start(usize, usize);

impl Start {
    #[inline(always)]
    pub fn address(self, arguments: &Arguments) -> usize {
        arguments.sides.as_ref().map_or(0, |sides| sides[self.0 & 1].0.wrapping_add(self.1))
    }
}

pub struct Memory {
    likeness: Likeness,
    /// For each side that is passed, its counts, displacements and types, if it lists them and they count.
    lists: [Vec<i64>; 2],
    communicator: Weak<Communicator>,
    pub fate: Fate,
}

/// `None` for an array that is not there.
fn listed(side: Side, width: Width, size: u32) -> Option<impl Iterator<Item = i64>> {
    let (counts, places) = match side.1 {
        Shape::Listed(counts @ 1.., places @ 1..) | Shape::Typed(counts @ 1.., places @ 1..) => {
            (counts, Some(places))
        }
        Shape::Packed(counts @ 1..) | Shape::Own(counts @ 1..) => (counts, None),
        _ => return None,
    };
    let all = move |array| {
        #[allow(unsafe_code)]
        // SAFETY: the program has passed it, for a communicator of this size.
        let list = unsafe { crate::call::arguments::List::new(width, array, size as usize) };
        (0..size as usize).map(move |index| list.at(index))
    };
    let types = listed_types(side, size).map(|datatype| datatype as i64);
    Some(all(counts).chain(places.into_iter().flat_map(all)).chain(types))
}

/// None, unless the side has one for each peer.
#[inline(always)]
fn listed_types(side: Side, size: u32) -> impl Iterator<Item = Word> {
    let peers = if let Shape::Typed(..) = side.1 { size as usize } else { 0 };
    #[allow(unsafe_code)]
    // SAFETY: the program has passed it, for a communicator of this size.
    let types = unsafe { Handles::new(side.2, peers) };
    (0..peers).map(move |peer| types.at(peer))
}

impl Memory {
    #[inline(always)]
    fn has_lists_of(&self, arguments: &Arguments, size: u32) -> bool {
        let is_same = |index: usize| {
            let (kept, side) =
                (&self.lists[index], arguments.sides.as_ref().map(|sides| &sides[index]));
            kept.is_empty()
                || side
                    .and_then(|side| listed(*side, arguments.width, size))
                    .is_some_and(|now| now.eq(kept.iter().copied()))
        };
        is_same(0) && is_same(1)
    }
}

thread_local!(static RECENT: [Cell<Option<Rc<Memory>>>; KEPT] = const { [const { Cell::new(None) }; KEPT] });

impl Likeness {
    #[inline(always)]
    pub fn of(arguments: &Arguments, form: Form, communicator: Word) -> Option<Self> {
        let abi = &*ABI;
        let is_immediate = match form {
            _ if arguments.name.kind().is_none() => return None,
            Form::Blocking => false,
            Form::Immediate(place) if place.len() > 0 => true,
            Form::Immediate(_) | Form::Persistent(_) => return None,
        };
        let side = |Side(buffer, shape, datatype)| {
            let (count, datatype) = match shape {
                Shape::One(count) | Shape::Each(count) => {
                    (arguments.width.value(count) as Word, datatype)
                }
                Shape::Listed(..) | Shape::Packed(_) | Shape::Own(_) => (0, datatype),
                Shape::Typed(..) => (0, 0),
            };
            (count, abi.handle(datatype), Word::from(buffer == abi.in_place))
        };
        let [sent, received] = arguments.sides.map(|sides| sides.map(side)).unwrap_or_default();
        let traits = (arguments.name as Word) << 3
            | Word::from(is_immediate) << 2
            | sent.2 << 1
            | received.2;
        let (op, communicator) = (abi.handle(arguments.op), abi.handle(communicator));
        Some(Self([
            arguments.root << 32 | traits,
            communicator,
            op,
            sent.0,
            sent.1,
            received.0,
            received.1,
        ]))
    }

    #[inline(always)]
    fn place(&self) -> usize {
        let sum = self.0.iter().fold(0, |sum: Word, word| sum.rotate_left(9) ^ word);
        sum.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - KEPT.ilog2())
    }

    #[inline(always)]
    pub fn recall(&self, arguments: &Arguments) -> Option<(Arc<Communicator>, Rc<Memory>)> {
        let find = |recent: &[Cell<Option<Rc<Memory>>>; KEPT]| {
            let memory = recent[self.place()].take();
            recent[self.place()].set(memory.clone());
            memory
        };
        let is_alike =
            |other: &Self| self.0.iter().zip(&other.0).fold(0, |odd, (a, b)| odd | a ^ b) == 0;
        let memory = RECENT.try_with(find).ok()?.filter(|memory| is_alike(&memory.likeness))?;
        let communicator =
            memory.communicator.upgrade().filter(|known| !known.is_freed.load(Relaxed))?;
        memory.has_lists_of(arguments, communicator.size()).then_some((communicator, memory))
    }

    pub fn note_passed(
        self,
        arguments: &Arguments,
        communicator: &Arc<Communicator>,
        reason: Reason,
    ) {
        // A user op's handle may come to stand for another, but never for a predefined one. The size of a call whose
        // counts are private is the largest of any rank, which this one cannot tell from its own.
        if (arguments.name.has_common_size() || reason == Reason::UnknownSize)
            && reason != Reason::Invalid
            && let Ok(sides) = arguments.significant(communicator.rank, communicator.size())
        {
            self.keep(arguments, sides, communicator, Fate::Passed(reason));
        }
    }

    pub fn note_by_ranks(self, call: &ValidCall<'_>, routine: Routine, addresses: [usize; 2]) {
        let is_in_place = routine.plan.call().in_place;
        self.note(call, is_in_place, addresses, |starts| Fate::ByRanks(routine, starts));
    }

    pub fn note_tiered(self, call: &ValidCall<'_>, tiered: Tiered, addresses: [usize; 2]) {
        self.note(call, tiered.call.in_place, addresses, |starts| Fate::Tiered(tiered, starts));
    }

    fn note(
        self,
        call: &ValidCall<'_>,
        is_in_place: bool,
        addresses: [usize; 2],
        fate: impl FnOnce([Start; 2]) -> Fate,
    ) {
        let passed = call.arguments.sides.map_or([0; 2], |sides| sides.map(|side| side.0));
        let sides = match call.sides {
            Sides::InPlace(side) => [Some(side); 2],
            // Buffers that are apart next time would be another call.
            Sides::Apart { .. } if is_in_place => return,
            Sides::Apart { input, output } => [input, output],
        };
        let starts = [0, 1].map(|end| {
            let index =
                if sides[end].is_none_or(|side| side.0 == passed[end]) { end } else { 1 - end };
            Start(index, addresses[end].wrapping_sub(passed[index]))
        });
        self.keep(call.arguments, call.sides, &call.communicator, fate(starts));
    }

    fn keep(
        self,
        arguments: &Arguments,
        sides: Sides,
        communicator: &Arc<Communicator>,
        fate: Fate,
    ) {
        let is_plain = |datatype| datatypes::plain_size(datatype).is_some();
        let has_plain_types = |side: Side| match side.1 {
            Shape::Typed(..) => listed_types(side, communicator.size()).all(is_plain),
            _ => is_plain(side.2),
        };
        if !sides.all().all(has_plain_types) {
            return;
        }
        let list = |passed: Side| {
            // Such a side may have the other's lists this time, and rubbish the next.
            let is_ignored = passed.0 == ABI.in_place
                && matches!(passed.1, Shape::Listed(..) | Shape::Typed(..));
            let counts = !is_ignored && sides.all().any(|side| side.1 == passed.1);
            listed(passed, arguments.width, communicator.size())
                .filter(|_| counts)
                .into_iter()
                .flatten()
                .collect()
        };
        let lists = arguments.sides.map(|passed| passed.map(list)).unwrap_or_default();
        let memory =
            Memory { likeness: self, lists, communicator: Arc::downgrade(communicator), fate };
        let _ = RECENT.try_with(|recent| recent[self.place()].set(Some(Rc::new(memory))));
    }
}
