//! The memory that a node's ranks share, and the table of the teams in it.

use super::layout::{self, GATES, NAMES, PIECE_BYTES, TEAMS, entry, header, owner};
use super::machine::Words;
use super::rooms::Rooms;
use crate::connecting::fork::Owner;
use dpucoll_common::auth::Key;
use dpucoll_common::launcher::variable;
use dpucoll_common::memory::{self, Mapping, Window};
use dpucoll_common::processor::{Locality, caches, is_amd};
use dpucoll_common::{Result, ensure, error, values};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

/// A team's word holds its name above the number of its holders. With a name and none, it is being cleared.
const HOLDERS: u64 = 0xffff;

/// A sealed memory file that only the ranks hold, as one of them has mapped it.
pub struct Segment {
    words: memory::Words,
    pub(super) place: u32,
    pub(super) rooms: Rooms,
    pub(super) owner: Owner,
    /// The last yield let another thread run, so spinning would keep a rank off its core.
    pub(super) is_crowded: AtomicBool,
    proof: Box<u64>,
}

/// The kernel's single copy pins each page. On AMD's processors that costs more than a second copy does, at every size.
const PULL_FROM: usize = 256 << 10;
const LEAST_PULLED: usize = 4 << 10;

/// The size from which blocks are pulled, unless the kernel refuses.
pub fn pull_from() -> Result<usize> {
    let Some(text) = variable("DPUCOLL_SINGLE_COPY_FROM") else {
        return Ok(if is_amd() { usize::MAX } else { PULL_FROM });
    };
    let size = if text.trim().eq_ignore_ascii_case("never") {
        Some(usize::MAX)
    } else {
        values::parse_size(&text)
    };
    let wrong = || {
        error!(
            InvalidArgument,
            "DPUCOLL_SINGLE_COPY_FROM must be a size such as 256KiB, or never, not {text:?}"
        )
    };
    size.map(|size| size.max(LEAST_PULLED)).ok_or_else(wrong)
}

impl Segment {
    /// Its maker chooses the sizes, which all must use alike.
    pub(super) fn create(places: u32) -> Result<OwnedFd> {
        let (mapping, file) =
            Mapping::create_shared("dpucoll-node", layout::segment_bytes(places))?;
        let words = memory::Words(Arc::new(mapping));
        let piece_bytes =
            (caches().own_bytes / 4).next_multiple_of(4096).clamp(32 << 10, PIECE_BYTES);
        words[header::PIECE_BYTES / 8].store(piece_bytes as u64, Release);
        words[header::PULL_FROM / 8].store(pull_from()? as u64, Release);
        Ok(file)
    }

    pub(super) fn open(file: impl AsFd, place: u32, places: u32) -> Result<Arc<Self>> {
        let mapping = Mapping::open_shared(file)?;
        let is_right = mapping.len() == layout::segment_bytes(places) && place < places;
        ensure!(is_right, Protocol, "the node's segment has the wrong size");
        mapping.keep_from_children();
        let segment = Self {
            words: memory::Words(Arc::new(mapping)),
            place,
            rooms: Rooms::default(),
            owner: Owner::this_process(),
            is_crowded: AtomicBool::new(false),
            proof: Box::new(u128::from_le_bytes(Key::random()?.0) as u64),
        };
        let (area, Locality { socket, cache }) = (layout::area(place), Locality::of_this_thread());
        segment.store(area + owner::PID, std::process::id().into());
        segment.store(area + owner::PROOF, *segment.proof);
        segment.store(
            area + owner::PROOF_ADDRESS,
            (&raw const *segment.proof).expose_provenance() as u64,
        );
        segment.store(area + owner::LOCALITY, u64::from(socket) << 32 | u64::from(cache));
        Ok(Arc::new(segment))
    }

    pub(super) fn locality(&self, area: usize) -> Locality {
        let word = self.load(area + owner::LOCALITY);
        Locality { socket: (word >> 32) as u32, cache: word as u32 }
    }

    #[inline]
    pub(super) fn word(&self, at: usize) -> &AtomicU64 {
        &self.words[at / 8]
    }

    /// For a futex.
    pub(super) fn half_word(&self, at: usize) -> &AtomicU32 {
        memory::low_half(self.word(at))
    }

    /// The part that the agent works on.
    pub(super) fn pools(&self) -> Window {
        Window::whole(self.words.0.clone()).part(layout::POOLS.start, layout::POOLS.len())
    }

    /// The address of a range that lies inside.
    #[inline]
    pub(super) fn address(&self, at: usize, bytes: usize) -> Option<*mut u8> {
        let mapping = &self.words.0;
        (at.checked_add(bytes)? <= mapping.len()).then(|| mapping.as_ptr().wrapping_add(at))
    }

    /// Holds the team of this name, which is made if nobody holds it. `None` if the table is full.
    pub(super) fn hold_team(&self, name: u64) -> Option<usize> {
        let name = (name | 1 << 63) & !HOLDERS;
        let join = |word| (word & !HOLDERS == name && word != name).then_some(word + 1);
        let join_or_make = |word| if word == 0 { Some(name + 1) } else { join(word) };
        (0..TEAMS)
            .find(|team| self.update(NAMES + 8 * team, join).is_ok())
            .or_else(|| (0..TEAMS).find(|team| self.update(NAMES + 8 * team, join_or_make).is_ok()))
    }

    pub(super) fn is_held_as(&self, team: usize, name: u64) -> bool {
        self.load(NAMES + 8 * team) & !HOLDERS == (name | 1 << 63) & !HOLDERS
    }

    pub(super) fn release_team(&self, team: usize) {
        if self.word(NAMES + 8 * team).fetch_sub(1, AcqRel) & HOLDERS == 1 {
            let gates = (0..GATES).map(|gate| entry::GATES + 8 * gate);
            for word in [entry::ATTENDANCE, entry::FAILED].into_iter().chain(gates) {
                self.store(layout::entry(team) + word, 0);
            }
            self.store(NAMES + 8 * team, 0);
        }
    }
}

impl Words for Segment {
    #[inline]
    fn load(&self, at: usize) -> u64 {
        self.word(at).load(Acquire)
    }

    #[inline]
    fn store(&self, at: usize, value: u64) {
        self.word(at).store(value, Release);
    }

    #[inline]
    fn update(&self, at: usize, change: impl FnMut(u64) -> Option<u64>) -> Result<u64, u64> {
        self.word(at).fetch_update(AcqRel, Acquire, change)
    }

    #[inline]
    fn fence(&self) {
        fence(SeqCst);
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // A forked child lacks the mapping, and may have put something else in its place.
        if !self.owner.is_this_process() {
            std::mem::forget(self.words.0.clone());
        }
    }
}
