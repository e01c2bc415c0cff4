//! One large allocation, and which of its pages have been moved.

use crate::pages::{self, Backing, Pages, Snapshot, around, common, within};
use dpucoll_common::heap::{Loan, Reach, SMALLEST_BLOCK_BYTES, Use};
use dpucoll_common::memory::HUGE_PAGE_BYTES;
use rangemap::RangeSet;
use rustix::process::{Resource, getrlimit};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Each holds a file descriptor, of which they take at most a quarter.
const MAX_FILES: u64 = 1024;
/// Each is a mapping, which the kernel limits.
const MAX_RUNS: usize = 16;
/// For a block whose pages were sparse, or could not be moved.
const USES_BEFORE_RETRY: u32 = 16;

static FILES: AtomicU64 = AtomicU64::new(0);
static LAST_ID: AtomicU64 = AtomicU64::new(0);
/// How many ids have stopped being current.
pub static RETIRED: AtomicU64 = AtomicU64::new(0);

/// What sessions may keep something for: the block's file, or its pages as they are now.
struct Exposure {
    id: u64,
    backing: Option<Backing>,
    moved: RangeSet<usize>,
    /// Operations in flight.
    loans: u32,
}

impl Exposure {
    fn new(backing: Option<Backing>) -> Self {
        FILES.fetch_add(1, Relaxed);
        Self { id: LAST_ID.fetch_add(1, Relaxed) + 1, backing, moved: RangeSet::new(), loans: 0 }
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        FILES.fetch_sub(1, Relaxed);
        RETIRED.fetch_add(1, Relaxed);
    }
}

pub struct Block {
    /// What glibc was asked for.
    pub room: Range<usize>,
    /// What its present owner asked for.
    pub len: usize,
    /// The pages that hold nothing of any other allocation.
    own: Pages,
    has_own_mapping: bool,
    /// Uses to let pass before it is exposed.
    pub patience: u32,
    pub was_used: bool,
    /// It was exposed, freed and handed out again, so exposing it paid.
    pub was_reused: bool,
    /// The program or its MPI relies on the pages that it has.
    is_fixed: bool,
    /// A file, present or past, is mapped somewhere in it.
    pub has_file_pages: bool,
    exposure: Option<Box<Exposure>>,
}

impl Block {
    pub fn new(room: Range<usize>, has_own_mapping: bool, patience: u32) -> Self {
        Self {
            len: room.len(),
            own: if has_own_mapping { around(&room) } else { within(&room) },
            room,
            has_own_mapping,
            patience,
            was_used: false,
            was_reused: false,
            is_fixed: false,
            has_file_pages: false,
            exposure: None,
        }
    }

    pub fn is_movable(&self, buffer: &Range<usize>) -> bool {
        !self.is_fixed && self.room.start <= buffer.start && buffer.end <= self.room.end
    }

    pub fn id(&self) -> Option<u64> {
        self.exposure.as_ref().map(|exposure| exposure.id)
    }

    /// A loan may outlast the block's use, if the ranks took the operation from the agent.
    pub fn is_worth_keeping(&self) -> bool {
        !self.is_fixed && self.exposure.is_some()
    }

    pub fn lend(&mut self, wanted: &Use) -> Option<Loan> {
        let buffer = wanted.address..wanted.address.checked_add(wanted.len)?;
        self.is_movable(&buffer).then_some(())?;
        self.was_used = true;
        let may_move = wanted.reach == Reach::File as u32 && wanted.len >= SMALLEST_BLOCK_BYTES / 2;
        let is_due = wanted.counts && self.patience == 0;
        self.patience = self.patience.saturating_sub(wanted.counts.into());
        if is_due && wanted.reach == Reach::Registration as u32 {
            self.exposure.get_or_insert_with(|| Box::new(Exposure::new(None)));
        } else if is_due && may_move && self.move_pages(&buffer).is_none() {
            self.patience = USES_BEFORE_RETRY;
        }

        let exposure = self.exposure.as_mut()?;
        let mut loan = Loan {
            id: exposure.id,
            block: self.room.start,
            block_len: self.room.len(),
            ..Loan::default()
        };
        if wanted.reach != Reach::Registration as u32 {
            let backing = exposure.backing.as_ref()?;
            for gap in exposure.moved.gaps(&buffer) {
                // A page that also holds other data stays private, and the file gets a copy of the buffer's part.
                let is_edge = may_move && gap.len() < pages::page();
                (is_edge && (!wanted.stores_edges || backing.store(&gap))).then_some(())?;
                loan.edges[usize::from(gap.start != buffer.start)] = gap.len() as u32;
            }
            (loan.file, loan.offset) = (backing.descriptor(), buffer.start - backing.base);
        }
        exposure.loans += 1;
        Some(loan)
    }

    /// Only pages that hold nothing but the buffer move, since another thread may be writing any other.
    fn move_pages(&mut self, buffer: &Range<usize>) -> Option<()> {
        let start = if buffer.start == self.room.start { self.own.start } else { buffer.start };
        let end =
            if buffer.end >= self.room.start + self.len { around(buffer).end } else { buffer.end };
        let wanted = common(&within(&(start..end)), &self.own);
        let nothing = RangeSet::new();
        let moved = self.exposure.as_ref().map_or(&nothing, |exposure| &exposure.moved);
        if moved.gaps(&wanted).next().is_none() {
            return Some(());
        }
        let gaps: Vec<_> = moved.gaps(&wanted).collect();
        let is_large_and_sparse =
            |gap: &Pages| gap.len() >= HUGE_PAGE_BYTES && pages::are_sparse(gap);
        if moved.len() >= MAX_RUNS + self.room.len() / HUGE_PAGE_BYTES
            || gaps.iter().any(is_large_and_sparse)
        {
            return None;
        }
        if self.exposure.as_ref().is_none_or(|exposure| exposure.backing.is_none()) {
            let most = getrlimit(Resource::Nofile)
                .current
                .map_or(MAX_FILES, |most| MAX_FILES.min(most / 4));
            (FILES.load(Relaxed) < most).then_some(())?;
            self.exposure = Some(Box::new(Exposure::new(Some(Backing::new(&self.room)?))));
        }
        let Exposure { backing, moved, .. } = &mut **self.exposure.as_mut()?;
        self.has_file_pages = true;
        for mut gap in gaps {
            while !gap.is_empty() {
                let piece =
                    gap.start..gap.end.min((gap.start + 1).next_multiple_of(HUGE_PAGE_BYTES));
                backing.as_ref()?.take(&piece).then_some(())?;
                gap.start = piece.end;
                moved.insert(piece);
            }
        }
        Some(())
    }

    pub fn end_loan(&mut self) {
        if let Some(exposure) = &mut self.exposure {
            exposure.loans = exposure.loans.saturating_sub(1);
        }
    }

    /// Makes its pages private again, unless the agent is using them.
    fn withdraw(&mut self) {
        let is_private = |exposure: &mut Box<Exposure>| {
            let Exposure { backing, moved, loans, .. } = &**exposure;
            *loans == 0 && backing.iter().all(|backing| moved.iter().all(|run| backing.detach(run)))
        };
        self.exposure.take_if(is_private);
    }

    /// Makes its pages private for good.
    pub fn fix(&mut self) {
        self.withdraw();
        self.is_fixed = true;
    }

    /// For a fork: copies of whatever could not be made private.
    pub fn snapshots(&mut self) -> Vec<Snapshot> {
        // A registration is no concern of the child's, and the kernel leaves the parent its pages.
        if !self.has_file_pages {
            return Vec::new();
        }
        self.withdraw();
        self.patience = self.patience.max(1);
        let Some(Exposure { backing: Some(backing), moved, .. }) = self.exposure.as_deref() else {
            return Vec::new();
        };
        moved.iter().filter_map(|run| backing.snapshot(run)).collect()
    }

    /// In a forked child, whose pages are all its own.
    pub fn disown(&mut self) {
        self.exposure = None;
    }

    /// The program is about to discard these pages' contents, or the pages themselves.
    pub fn drop_pages(&mut self, pages: &Pages) {
        let pages = common(pages, &self.own);
        if self.has_file_pages && !pages.is_empty() && pages::renew(&pages) {
            if let Some(Exposure { backing: Some(backing), moved, .. }) =
                self.exposure.as_deref_mut()
            {
                backing.discard(&pages);
                moved.remove(pages);
            }
        } else {
            self.exposure.take_if(|exposure| exposure.backing.is_none());
        }
    }

    /// Zeroes it, without touching pages that were never moved.
    pub fn clear(&mut self) {
        let whole = self.room.start..self.room.start + self.len;
        let Some(Exposure { backing, moved, .. }) = self.exposure.as_deref() else { return };
        let untouched = if backing.is_some() { within(&whole) } else { 0..0 };
        let mut renewed = RangeSet::new();
        renewed.extend(moved.gaps(&untouched).filter(pages::renew));
        renewed.gaps(&whole).for_each(|rest| pages::zero(&rest));
    }

    /// Hands it back to glibc, as ordinary memory.
    pub fn release(self) {
        // A mapping of its own goes whole, and holds glibc's header until then.
        let is_ordinary = self.has_own_mapping || !self.has_file_pages || pages::renew(&self.own);
        if let Some(backing) = self.exposure.as_ref().and_then(|exposure| exposure.backing.as_ref())
        {
            backing.discard(&within(&self.room));
        }
        if is_ordinary {
            next!(c"free", self.room.start);
        }
    }
}
