//! A caller's bytes that the library copies itself: in a descriptor or a completion, or through registered memory.

#![allow(unsafe_code)]

use crate::memory::vouched::Lent;
use dpucoll_common::descriptor::INLINE_BYTES;
use dpucoll_common::memory::Window;

#[derive(Clone, Default)]
pub struct Copied {
    pub lent: Lent,
    /// Where the agent finds them, unless they are inline.
    pub stand_in: Option<Window>,
}

impl Copied {
    pub fn is_inline(&self) -> bool {
        self.lent.bytes() > 0 && self.stand_in.is_none()
    }

    /// Copies an input to its stand-in, or else to `inline`.
    pub fn deposit(&self, inline: &mut [u8; INLINE_BYTES]) {
        let (to, room) = match &self.stand_in {
            Some(window) => (window.as_ptr(), window.len()),
            None => (inline.as_mut_ptr(), INLINE_BYTES),
        };
        // SAFETY: the input has been lent, and the room is there. With no bytes, this copies none.
        unsafe {
            to.copy_from(
                std::ptr::with_exposed_provenance(self.lent.address()),
                self.lent.bytes().min(room),
            )
        }
    }

    /// Fills an output from its stand-in, or else from `inline`.
    pub fn fill(&self, inline: &[u8]) {
        let (from, len) = match &self.stand_in {
            Some(window) => (window.as_ptr().cast_const(), window.len()),
            None => (inline.as_ptr(), inline.len()),
        };
        // SAFETY: the output has been lent, and the agent is done with the stand-in.
        unsafe {
            from.copy_to(
                std::ptr::with_exposed_provenance_mut(self.lent.address()),
                self.lent.bytes().min(len),
            )
        }
    }
}
