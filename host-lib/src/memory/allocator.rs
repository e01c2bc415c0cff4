//! Registered memory: segments that the agent can reach, and allocations within them.

use crate::connecting::fork::Owner;
use crate::link::{Guard, Link};
use crate::memory::vouched::Lent;
use dpucoll_common::descriptor::Area;
use dpucoll_common::memory::{Mapping, Window};
use dpucoll_common::{Result, ensure, lock};
use range_alloc::RangeAllocator;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

/// Allocations up to the first size share segments of the second. Larger ones get their own.
const CLASSES: [(usize, usize); 2] = [(64 << 10, 256 << 10), (1 << 20, 4 << 20)];
/// A cache line on either architecture, and a whole number of vectors.
const ALIGNMENT: usize = 128;

struct Segment {
    area: Area,
    /// Dropped before the memory is unmapped.
    _guard: Option<Guard>,
    /// `None` for the caller's own memory.
    memory: Option<Window>,
    /// `None` for a segment that is not shared out.
    free: Option<RangeAllocator<usize>>,
}

/// Segments, by the address at which they start.
pub struct Allocator {
    segments: Mutex<BTreeMap<usize, Segment>>,
    owner: Owner,
    /// Segments up to this size are worth keeping when empty, since side areas and copies come and go all the time.
    kept_bytes: usize,
}

/// Goes back to its segment when dropped.
pub struct Allocation {
    allocator: Arc<Allocator>,
    segment: usize,
    range: Range<usize>,
    pub window: Window,
    pub area: Area,
}

fn part(area: &Area, offset: usize, len: usize) -> Area {
    area.with_range(area.address + offset as u64, len as u64)
}

impl Allocator {
    /// Buffers smaller than `copy_below` will be copied through it.
    pub fn new(owner: Owner, copy_below: usize) -> Arc<Self> {
        let kept_bytes = CLASSES[usize::from(copy_below > CLASSES[0].0)].1;
        Arc::new(Self { segments: Mutex::default(), owner, kept_bytes })
    }

    /// Zeroed memory.
    pub fn allocate(self: &Arc<Self>, link: &dyn Link, bytes: usize) -> Result<Allocation> {
        self.obtain(link, bytes, true)
    }

    /// Memory that may hold what an earlier allocation did.
    pub fn allocate_scratch(self: &Arc<Self>, link: &dyn Link, bytes: usize) -> Result<Allocation> {
        self.obtain(link, bytes, false)
    }

    fn obtain(self: &Arc<Self>, link: &dyn Link, bytes: usize, clears: bool) -> Result<Allocation> {
        self.owner.check()?;
        let padded = bytes.max(1).checked_next_multiple_of(ALIGNMENT).unwrap_or(bytes);
        let class = CLASSES.iter().find(|(most, _)| padded <= *most).map(|(_, segment)| *segment);
        let fits =
            |(start, segment): (&usize, &mut Segment)| self.take(*start, segment, padded, bytes);
        if let Some(allocation) = class.and_then(|_| lock(&self.segments).iter_mut().find_map(fits))
        {
            for offset in (0..if clears { bytes } else { 0 }).step_by(4096) {
                allocation.window.part(offset, 4096).write(&[0; 4096]);
            }
            return Ok(allocation);
        }
        let system = rustix::system::sysinfo();
        let memory = (system.totalram + system.totalswap).saturating_mul(system.mem_unit.into());
        ensure!(
            bytes as u64 <= memory,
            LimitReached,
            "cannot allocate {bytes} bytes on a machine that has {memory}"
        );
        let size = class.unwrap_or(padded);
        let (mapping, area, guard): (Arc<Mapping>, _, _) = link.allocate(size)?;
        let (start, memory) = (mapping.as_ptr().addr(), Window::whole(mapping));
        let mut free = class.map(|size| RangeAllocator::new(0..size));
        let range =
            free.as_mut().and_then(|free| free.allocate_range(padded).ok()).unwrap_or(0..padded);
        let window = memory.part(range.start, bytes);
        lock(&self.segments)
            .insert(start, Segment { area, _guard: Some(guard), memory: Some(memory), free });
        Ok(Allocation {
            allocator: self.clone(),
            segment: start,
            window,
            area: part(&area, range.start, bytes),
            range,
        })
    }

    fn take(
        self: &Arc<Self>,
        start: usize,
        segment: &mut Segment,
        padded: usize,
        bytes: usize,
    ) -> Option<Allocation> {
        let range = segment.free.as_mut()?.allocate_range(padded).ok()?;
        let (window, area) = (
            segment.memory.as_ref()?.part(range.start, bytes),
            part(&segment.area, range.start, bytes),
        );
        Some(Allocation { allocator: self.clone(), segment: start, range, window, area })
    }

    /// Keeps the caller's own memory within the agent's reach, until `forget`.
    pub fn register(&self, link: &dyn Link, memory: Lent) -> Result<()> {
        self.owner.check()?;
        let (area, guard) = link.expose(memory, true)?;
        self.insert(memory.address(), area, guard)
    }

    /// Keeps a part of a sealed memory file within the agent's reach, for as long as the session lasts.
    pub fn register_shared(
        &self,
        link: &dyn Link,
        file: BorrowedFd<'_>,
        part: Window,
    ) -> Result<()> {
        let (address, (area, guard)) = (part.as_ptr().addr(), link.share(file, &part)?);
        self.insert(address, area, Some(Box::new((guard, part))))
    }

    fn insert(&self, address: usize, area: Area, guard: Option<Guard>) -> Result<()> {
        let bytes = area.bytes() as usize;
        let mut segments = lock(&self.segments);
        let before_end = segments.range(..address.saturating_add(bytes.max(1))).next_back();
        let overlaps = before_end
            .is_some_and(|(start, segment)| start + segment.area.bytes().max(1) as usize > address);
        ensure!(
            !overlaps,
            InvalidArgument,
            "some of the {bytes} bytes at {address:#x} are registered already"
        );
        segments.insert(address, Segment { area, _guard: guard, memory: None, free: None });
        Ok(())
    }

    pub fn forget(&self, start: usize) {
        if self.owner.is_this_process() {
            let segment = lock(&self.segments).remove(&start);
            // Telling the agent may block, so the lock has been let go.
            drop(segment);
        }
    }

    /// The area for a range that lies wholly in one segment.
    pub fn find(&self, address: usize, bytes: usize) -> Result<Option<Area>> {
        let segments = lock(&self.segments);
        let Some((start, segment)) = segments.range(..=address).next_back() else {
            return Ok(None);
        };
        let (offset, size) = (address - start, segment.area.bytes() as usize);
        let is_inside = offset.saturating_add(bytes) <= size;
        let overruns = !is_inside && offset < size && segment.memory.is_some();
        ensure!(
            !overruns,
            InvalidArgument,
            "{bytes} bytes at offset {offset} lie outside a library buffer of {size}"
        );
        Ok(is_inside.then(|| part(&segment.area, offset, bytes)))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // In a forked child, another thread of the parent may have held the lock.
        if !self.allocator.owner.is_this_process() {
            return;
        }
        let mut segments = lock(&self.allocator.segments);
        if let Some(Segment { free: Some(free), area, .. }) = segments.get_mut(&self.segment) {
            free.free_range(self.range.clone());
            let is_kept = area.bytes() as usize <= self.allocator.kept_bytes;
            if !free.is_empty() || (is_kept && segments.len() < 64) {
                return;
            }
        }
        let segment = segments.remove(&self.segment);
        drop(segments);
        drop(segment);
    }
}
