//! From the ranges that a descriptor names to checked regions of its own session's memory.

use crate::host::{HostLink, Region};
use crate::protocol::SessionId;
use dpucoll_common::descriptor::{Area, Descriptor, INLINE_BYTES, Space};
use dpucoll_common::memory::Window;
use dpucoll_common::types::Rank;
use dpucoll_common::{Result, ensure};

/// Each completion slot has room of the agent's own for an inline input, an inline output and a trigger's value.
pub const INLINE_BYTES_PER_SLOT: usize = 3 * INLINE_BYTES;

/// A word in host memory, and the value that matters.
pub struct Word {
    pub region: Region,
    pub value: u64,
}

/// One local rank's memory in one operation.
pub struct Buffers {
    pub rank: Rank,
    pub session: SessionId,
    pub input: Region,
    pub output: Region,
    /// In the larger of the two.
    pub bytes: u64,
    pub float_modes: u8,
}

pub struct Memory<'a> {
    pub link: &'a dyn HostLink,
    /// The descriptor's own part of the room for inline data.
    pub inline: Window,
}

impl Memory<'_> {
    /// Checks that `area` holds `needed` bytes.
    pub fn region(&self, what: &str, area: &Area, needed: u64) -> Result<Region> {
        let len = area.bytes();
        ensure!(
            needed <= len,
            InvalidArgument,
            "the {what} has {len} bytes, and the call needs {needed}"
        );
        match needed {
            0 => Ok(Region::Absent),
            _ => self.link.resolve(area).map_err(|error| error.within(format_args!("the {what}"))),
        }
    }

    /// Like `region`, for what a session reads or writes itself. It never waits for another process's pages.
    pub fn own_region(&self, what: &str, area: &Area, needed: u64) -> Result<Region> {
        let region = self.region(what, area, needed)?;
        Ok(if region.process().is_some() { Region::Deferred(*area) } else { region })
    }

    /// Like `region`, for the input or the output, whose bytes may be in the descriptor.
    pub fn buffer(&self, descriptor: &Descriptor, is_output: bool, needed: u64) -> Result<Region> {
        let (what, area) =
            if is_output { ("output", &descriptor.output) } else { ("input", &descriptor.input) };
        if needed == 0 || area.space()? != Space::Inline {
            return self.region(what, area, needed);
        }
        ensure!(
            needed <= INLINE_BYTES as u64,
            Protocol,
            "{needed} bytes do not fit in a descriptor"
        );
        let copy = self.inline.part(usize::from(is_output) * INLINE_BYTES, needed as usize);
        copy.write(&descriptor.inline);
        Ok(Region::Mapped(copy))
    }

    pub fn trigger(&self, descriptor: &Descriptor) -> Result<Option<Word>> {
        if descriptor.trigger.space()? == Space::Absent {
            return Ok(None);
        }
        let is_aligned = descriptor.trigger.address.is_multiple_of(8);
        ensure!(is_aligned, InvalidArgument, "the trigger is not aligned to 8 bytes");
        let region = self.own_region("trigger", &descriptor.trigger, 8)?;
        Ok(Some(Word { region, value: descriptor.trigger_value }))
    }

    /// Where the trigger's word is copied to.
    pub fn trigger_copy(&self) -> Window {
        self.inline.part(2 * INLINE_BYTES, 8)
    }
}
