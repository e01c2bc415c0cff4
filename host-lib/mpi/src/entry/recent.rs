//! What this thread's recent calls came to. A solver makes the same few again and again, and reading one's arguments
//! anew would take longer than a small collective does.
//!
//! Only calls of predefined types with no lists are kept, since nothing else about those can change. Addresses are not.

use crate::call::arguments::{Arguments, Shape, Side, Sides, Width};
use crate::call::{Form, Reason, datatypes};
use crate::host::{ABI, Word};
use crate::job::communicators::Communicator;
use crate::run::by_ranks::Routine;
use crate::run::valid_call::Call;
use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

const KEPT: usize = 64;

/// A call without its addresses.
#[derive(Clone, Copy)]
pub struct Likeness([Word; 7]);

#[expect(
    clippy::large_enum_variant,
    reason = "it is boxed whole, and read without a second pointer"
)]
pub enum Fate {
    Passed(Reason),
    /// With which of the two buffers that are passed is the input, and which the output.
    ByRanks(Routine, [usize; 2]),
}

pub struct Memory {
    likeness: Likeness,
    communicator: Weak<Communicator>,
    pub fate: Fate,
}

thread_local!(static RECENT: [Cell<Option<Rc<Memory>>>; KEPT] = const { [const { Cell::new(None) }; KEPT] });

impl Likeness {
    #[inline(always)]
    pub fn of(arguments: &Arguments, form: Form, communicator: Word) -> Option<Self> {
        let abi = &*ABI;
        let is_immediate = match form {
            _ if !arguments.name.has_common_size() => return None,
            Form::Blocking => false,
            Form::Immediate(1..) => true,
            Form::Immediate(_) | Form::Persistent(_) => return None,
        };
        let side = |Side(buffer, shape, datatype)| {
            let (Shape::One(count) | Shape::Each(count)) = shape else { return None };
            let count = if arguments.width == Width::Int { count as i32 as Word } else { count };
            Some((count, abi.handle(datatype), Word::from(buffer == abi.in_place)))
        };
        let (sent, received) = match arguments.sides {
            Some([sent, received]) => (side(sent)?, side(received)?),
            None => Default::default(),
        };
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
    pub fn recall(&self) -> Option<(Arc<Communicator>, Rc<Memory>)> {
        let find = |recent: &[Cell<Option<Rc<Memory>>>; KEPT]| {
            let memory = recent[self.place()].take();
            recent[self.place()].set(memory.clone());
            memory
        };
        let is_alike =
            |other: &Self| self.0.iter().zip(&other.0).fold(0, |odd, (a, b)| odd | a ^ b) == 0;
        let memory = RECENT.try_with(find).ok()?.filter(|memory| is_alike(&memory.likeness))?;
        Some((memory.communicator.upgrade().filter(|known| !known.is_freed.load(Relaxed))?, memory))
    }

    pub fn note_passed(
        self,
        arguments: &Arguments,
        communicator: &Arc<Communicator>,
        reason: Reason,
    ) {
        // A user op's handle may come to stand for another, but never for a predefined one.
        if reason != Reason::Invalid
            && let Ok(sides) = arguments.significant(communicator.rank, communicator.size())
        {
            self.keep(sides, communicator, Fate::Passed(reason));
        }
    }

    pub fn note_by_ranks(self, call: &Call<'_>, routine: Routine, addresses: [usize; 2]) {
        let buffers = call.arguments.sides.map_or([0; 2], |sides| sides.map(|side| side.0));
        let side = |end: usize| match routine.uses()[end] {
            false => Some(end),
            true => [end, 1 - end].into_iter().find(|side| buffers[*side] == addresses[end]),
        };
        // Buffers that are apart next time would be another call.
        let is_overlap = routine.plan.call().in_place && matches!(call.sides, Sides::Apart { .. });
        if let Some(sides) = side(0).zip(side(1)).filter(|_| !is_overlap) {
            self.keep(call.sides, &call.communicator, Fate::ByRanks(routine, sides.into()));
        }
    }

    fn keep(self, sides: Sides, communicator: &Arc<Communicator>, fate: Fate) {
        if sides.all().all(|side| datatypes::plain_size(side.2).is_some()) {
            let memory =
                Memory { likeness: self, communicator: Arc::downgrade(communicator), fate };
            let _ = RECENT.try_with(|recent| recent[self.place()].set(Some(Rc::new(memory))));
        }
    }
}
