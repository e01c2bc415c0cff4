//! Owned memory mappings: private ones, and sealed memory files that two processes share.

use crate::error::Context;
use crate::{ErrorKind, Result, ensure};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;

/// Large mappings start on this boundary, so that huge pages can back them where they have this
/// size. It is only a hint: nothing depends on any page size.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;
const MADV_COLLAPSE: libc::c_int = 25;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

#[derive(Debug)]
pub struct Mapping {
    start: *mut u8,
    len: usize,
    /// The address range that was reserved, which holds the mapping and its alignment gap.
    reserved: (*mut libc::c_void, usize),
}

// SAFETY: a mapping is plain memory that belongs to no thread, and gives out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed private memory, which costs nothing until it is touched.
    pub fn anonymous(len: usize) -> Result<Self> {
        Self::reserve(len, READ_WRITE)
    }

    /// Creates a sealed memory file, and maps it.
    pub fn create_shared(name: &str, len: usize) -> Result<(Self, OwnedFd)> {
        let file = sealed_file(name, len).or_fail(
            ErrorKind::System,
            format_args!("cannot create {len} bytes of shared memory"),
        )?;
        Ok((Self::open_shared(&file)?, file))
    }

    /// Maps another process's memory file. One that could shrink, or that lies on hugetlbfs where a
    /// fault can fail, would let its owner crash this process with SIGBUS.
    pub fn open_shared(file: impl AsFd) -> Result<Self> {
        let sealed =
            fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let ordinary = fs::fstatfs(&file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC);
        ensure!(sealed && ordinary, InvalidArgument, "shared memory must be a sealed memory file");
        let len = fs::fstat(&file).or_fail(ErrorKind::System, "cannot size shared memory")?.st_size
            as usize;
        let mapping = Self::reserve(len, ProtFlags::empty())?;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces part of a range that `mapping` has just reserved and nothing uses.
        unsafe { mm::mmap(mapping.start.cast(), len, READ_WRITE, flags, file, 0) }
            .or_fail(ErrorKind::System, format_args!("cannot map {len} bytes of shared memory"))?;
        Ok(mapping)
    }

    fn reserve(len: usize, protection: ProtFlags) -> Result<Self> {
        let alignment = if len >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 1 };
        let total = len.saturating_add(alignment);
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let base = unsafe { mm::mmap_anonymous(null_mut(), total, protection, MapFlags::PRIVATE) }
            .or_fail(ErrorKind::System, format_args!("cannot map {len} bytes"))?;
        let start = base.cast::<u8>().map_addr(|address| address.next_multiple_of(alignment));
        Ok(Self { start, len, reserved: (base, total) })
    }

    /// Asks for huge pages as private memory is touched. Refusal only costs speed.
    pub fn prefer_huge_pages(&self) {
        // SAFETY: the advice does not change the contents.
        let _ = unsafe { mm::madvise(self.start.cast(), self.len, Advice::LinuxHugepage) };
    }

    /// A forked child lacks it, and so must not drop it.
    pub fn keep_from_children(&self) {
        // SAFETY: the advice does not change the contents.
        let _ = unsafe { mm::madvise(self.start.cast(), self.len, Advice::LinuxDontFork) };
    }

    /// Backs a new shared mapping with huge pages now. Refusal only costs speed.
    pub fn populate_with_huge_pages(&self) {
        for offset in (0..self.len / HUGE_PAGE_BYTES).map(|page| page * HUGE_PAGE_BYTES) {
            // SAFETY: the byte is inside the mapping, and neither call changes the contents. The
            // kernel only collapses a range that holds at least one page.
            unsafe {
                self.start.add(offset).read_volatile();
                libc::madvise(self.start.add(offset).cast(), HUGE_PAGE_BYTES, MADV_COLLAPSE);
            }
        }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// A memory file that can never change size.
pub fn sealed_file(name: &str, len: usize) -> rustix::io::Result<OwnedFd> {
    // Past this limit, sizing the file would end the process.
    let most = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if most.is_some_and(|most| len as u64 > most) {
        return Err(rustix::io::Errno::FBIG);
    }
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every window onto it has gone.
        let _ = unsafe { mm::munmap(self.reserved.0, self.reserved.1) };
    }
}

/// A mapping seen as atomic words.
pub struct Words(pub std::sync::Arc<Mapping>);

impl Deref for Words {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: mappings are page-aligned, and atomics allow any bits and concurrent writers.
        unsafe { std::slice::from_raw_parts(self.0.start.cast(), self.0.len / 8) }
    }
}
