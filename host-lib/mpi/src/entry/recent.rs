//! What this thread's recent calls came to. A solver makes the same few again and again, and reading one's arguments
//! anew would take longer than a small collective does.
//!
//! Only calls of predefined types with no lists are kept, since nothing else about those can change. Addresses are not.

use crate::call::arguments::{Arguments, Shape, Side, Sides, Width};
use crate::call::{Form, Name, Reason, datatypes};
use crate::host::{ABI, Word};
use crate::job::communicators::Communicator;
use crate::run::by_ranks::Checked;
use crate::run::valid_call::Call;
use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

const KEPT: usize = 64;

/// A call without its addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Likeness {
    name: Name,
    /// Its form, its width, and which sides are in place.
    traits: u8,
    words: [Word; 7],
}

#[derive(Clone)]
pub enum Fate {
    Passed(Reason),
    /// With which of the two buffers that are passed is the input, and which the output.
    ByRanks(Checked, [usize; 2]),
}

struct Memory {
    likeness: Likeness,
    communicator: Weak<Communicator>,
    fate: Fate,
}

thread_local!(static RECENT: RefCell<Vec<Option<Memory>>> = const { RefCell::new(Vec::new()) });

impl Likeness {
    #[inline(always)]
    pub fn of(arguments: &Arguments, form: Form, communicator: Word) -> Option<Self> {
        let mut traits = match form {
            _ if !arguments.name.has_common_size() => return None,
            Form::Blocking => 0,
            Form::Immediate(_) => 1,
            Form::Persistent(_) => return None,
        };
        let mut words = [
            ABI.handle(communicator),
            ABI.handle(arguments.op),
            arguments.root as u32 as Word,
            0,
            0,
            0,
            0,
        ];
        for (index, Side(buffer, shape, datatype)) in
            arguments.sides.into_iter().flatten().enumerate()
        {
            let (Shape::One(count) | Shape::Each(count)) = shape else { return None };
            words[3 + 2 * index] =
                if arguments.width == Width::Int { count as i32 as Word } else { count };
            words[4 + 2 * index] = ABI.handle(datatype);
            traits |= u8::from(buffer == ABI.in_place) << (1 + index);
        }
        Some(Self { name: arguments.name, traits, words })
    }

    #[inline(always)]
    fn place(&self) -> usize {
        let sum =
            self.words.iter().fold(self.name as usize + 32 * self.traits as usize, |sum, word| {
                sum.rotate_left(9) ^ word
            });
        sum.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - KEPT.ilog2())
    }

    #[inline(always)]
    pub fn recall(&self) -> Option<(Arc<Communicator>, Fate)> {
        let find = |recent: &RefCell<Vec<Option<Memory>>>| {
            let recent = recent.try_borrow().ok()?;
            let memory =
                recent.get(self.place())?.as_ref().filter(|memory| memory.likeness == *self)?;
            let communicator =
                memory.communicator.upgrade().filter(|known| !known.is_freed.load(Relaxed))?;
            Some((communicator, memory.fate.clone()))
        };
        RECENT.try_with(find).ok()?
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

    pub fn note_by_ranks(self, call: &Call<'_>, checked: &Checked) {
        let buffers = call.arguments.sides.map_or([0; 2], |sides| sides.map(|side| side.0));
        let extents = [checked.extent.input, checked.extent.output];
        let side = |end: usize| match extents[end] {
            0 => Some(end),
            _ => [end, 1 - end].into_iter().find(|side| buffers[*side] == checked.addresses[end]),
        };
        // Buffers that are apart next time would be another call.
        let is_overlap = checked.call.in_place && matches!(call.sides, Sides::Apart { .. });
        if let Some(sides) = side(0).zip(side(1)).filter(|_| !is_overlap) {
            self.keep(call.sides, &call.communicator, Fate::ByRanks(checked.clone(), sides.into()));
        }
    }

    fn keep(self, sides: Sides, communicator: &Arc<Communicator>, fate: Fate) {
        if sides.all().all(|side| datatypes::plain_size(side.2).is_some()) {
            let memory =
                Memory { likeness: self, communicator: Arc::downgrade(communicator), fate };
            let _ = RECENT.try_with(|recent| {
                let mut recent = recent.borrow_mut();
                recent.resize_with(KEPT, || None);
                recent[self.place()] = Some(memory);
            });
        }
    }
}
