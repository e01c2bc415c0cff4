//! Protection domains and registered memory.

use super::Remote;
use super::device::{Device, created};
use crate::error::Context;
use crate::memory::{Mapping, Window};
use crate::{ErrorKind, Result, error, lock};
use ibverbs_sys::{self as ffi, ibv_access_flags as Flags};
use rustix::mm::{Advice, madvise};
use rustix::process::{Resource, getrlimit};
use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};

/// What the other end of a connection may do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Nothing,
    /// The memory itself may be read-only.
    ReadConstant,
    Read,
    ReadWrite,
    /// Like `Nothing`, for receives: their completions promise that earlier writes have landed.
    Messages,
    /// Like `ReadWrite`, for memory with words that say that earlier writes have landed.
    Signals,
}

impl Access {
    pub(super) fn flags(self) -> u32 {
        let (local, read, write) = (
            Flags::IBV_ACCESS_LOCAL_WRITE.0,
            Flags::IBV_ACCESS_REMOTE_READ.0,
            Flags::IBV_ACCESS_REMOTE_WRITE.0,
        );
        match self {
            Self::Nothing | Self::Messages => local,
            Self::ReadConstant => read,
            Self::Read => local | read,
            Self::ReadWrite | Self::Signals => local | read | write,
        }
    }

    /// Writes of mere data may pass each other, which some hosts need for their full bandwidth. A device that lacks
    /// the flag ignores it.
    fn region_flags(self) -> u32 {
        match self {
            Self::Messages | Self::Signals => self.flags(),
            _ => self.flags() | Flags::IBV_ACCESS_RELAXED_ORDERING.0,
        }
    }
}

/// Keys work only on the connections of their own domain.
pub struct Domain {
    pub(super) raw: *mut ffi::ibv_pd,
    pub device: Arc<Device>,
}

/// Registered memory. Its keys die with it.
pub struct Region {
    raw: *mut ffi::ibv_mr,
    pub(super) local_key: u32,
    pub remote: Remote,
    domain: Arc<Domain>,
}

// SAFETY: libibverbs allows domains and regions to be used from any thread.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}
// SAFETY: as above.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

/// A window, and the region that it lies in.
#[derive(Clone)]
pub struct Local {
    pub(super) region: Arc<Region>,
    pub(super) window: Window,
}

/// Adds the usual cause to a refusal.
pub(super) fn explain(doing: std::fmt::Arguments<'_>, cause: &io::Error) -> crate::Error {
    match (cause.raw_os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN), Some(limit)) => error!(
            LimitReached,
            "cannot {doing}: the memlock limit is {} KiB; raise it with `ulimit -l unlimited`, or LimitMEMLOCK=infinity in a service",
            limit >> 10
        ),
        (Some(libc::EFAULT), _) => {
            error!(
                MemoryAccess,
                "cannot {doing}: it is not all mapped with the access needed, or it is a writable mapping of a file, \
                 which Linux does not pin; use anonymous memory"
            )
        }
        _ => error!(System, "cannot {doing}: {cause}"),
    }
}

/// On demand, a device finds a bad address only in the middle of a transfer, and that ends the connection.
fn is_reachable(address: usize, bytes: usize, access: Access) -> bool {
    let start = address - address % rustix::param::page_size();
    let advice = if access == Access::ReadConstant {
        Advice::LinuxPopulateRead
    } else {
        Advice::LinuxPopulateWrite
    };
    let len = bytes.saturating_add(address - start);
    // SAFETY: this only faults the pages in.
    unsafe { madvise(std::ptr::with_exposed_provenance_mut(start), len, advice) }.is_ok()
}

impl Domain {
    pub fn new(device: Arc<Device>) -> Result<Arc<Self>> {
        // SAFETY: the context is live.
        let raw = created(unsafe { ffi::ibv_alloc_pd(device.context) })
            .or_fail(ErrorKind::System, "cannot create a protection domain")?;
        Ok(Arc::new(Self { raw, device }))
    }

    /// Registers a program's memory: on demand where the device can, which costs less than pinning it.
    ///
    /// # Safety
    /// The memory may be read and written as `access` says, at any time until the region is dropped.
    pub unsafe fn register(
        self: &Arc<Self>,
        address: usize,
        bytes: usize,
        access: Access,
    ) -> Result<Region> {
        let (range, flags) = ([address, bytes], access.region_flags());
        // SAFETY: by this function's contract.
        unsafe {
            if self.device.pages_on_demand
                && is_reachable(address, bytes, access)
                && let Ok(region) = self.register_with(range, flags | Flags::IBV_ACCESS_ON_DEMAND.0)
            {
                super::extended::prefetch(&*region.raw, access != Access::ReadConstant);
                return Ok(region);
            }
            self.register_with(range, flags)
        }
    }

    /// Pins it, since it is used again and again.
    pub fn register_mapping(self: &Arc<Self>, mapping: &Mapping, access: Access) -> Result<Region> {
        // SAFETY: a mapping is memory that others may touch at any time. Once it is unmapped, the device goes on
        // using the pages that it has pinned.
        unsafe {
            self.register_with(
                [mapping.as_ptr().expose_provenance(), mapping.len()],
                access.region_flags(),
            )
        }
    }

    /// # Safety
    /// As for `register`.
    unsafe fn register_with(
        self: &Arc<Self>,
        [address, bytes]: [usize; 2],
        flags: u32,
    ) -> Result<Region> {
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the kernel checks the range, and a region that was created can be read.
        unsafe {
            let raw = created(ffi::ibv_reg_mr_iova2(self.raw, start, bytes, address as u64, flags))
                .map_err(|cause| {
                    explain(format_args!("register {bytes} bytes at {address:#x}"), &cause)
                })?;
            let remote = Remote { address: address as u64, key: (*raw).rkey };
            Ok(Region { raw, local_key: (*raw).lkey, remote, domain: self.clone() })
        }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if self.device.is_ours() {
            // SAFETY: everything made in the domain held it, and has gone.
            unsafe { ffi::ibv_dealloc_pd(self.raw) };
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.domain.device.is_ours() {
            // SAFETY: work that uses the region holds it.
            unsafe { ffi::ibv_dereg_mr(self.raw) };
        }
    }
}

impl Local {
    pub(super) fn of(domain: &Arc<Domain>, memory: Mapping, access: Access) -> Result<Self> {
        Ok(Self {
            region: Arc::new(domain.register_mapping(&memory, access)?),
            window: memory.into(),
        })
    }

    pub(super) fn part(&self, offset: usize, len: usize) -> Self {
        Self { region: self.region.clone(), window: self.window.part(offset, len) }
    }

    pub(super) fn entry(&self) -> ffi::ibv_sge {
        ffi::ibv_sge {
            addr: self.window.as_ptr().expose_provenance() as u64,
            length: self.window.len() as u32,
            lkey: self.region.local_key,
        }
    }

    pub fn remote(&self) -> Remote {
        Remote { address: self.window.as_ptr().addr() as u64, key: self.region.remote.key }
    }
}

type Registered = (Weak<Mapping>, Arc<Region>);

/// Registers the agent's mappings as they are first used. It goes by identity, never by address.
pub struct Registry {
    pub domain: Arc<Domain>,
    access: Access,
    regions: Mutex<HashMap<usize, Registered>>,
}

impl Registry {
    pub fn new(device: Arc<Device>, access: Access) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { domain: Domain::new(device)?, access, regions: Mutex::default() }))
    }

    pub fn local(&self, window: Window) -> Result<Local> {
        // The weak reference keeps this number from being reused.
        let identity = Arc::as_ptr(window.mapping()).addr();
        if let Some((_, region)) = lock(&self.regions).get(&identity) {
            return Ok(Local { region: region.clone(), window });
        }
        self.sweep();
        let region = Arc::new(self.domain.register_mapping(window.mapping(), self.access)?);
        lock(&self.regions).insert(identity, (Arc::downgrade(window.mapping()), region.clone()));
        Ok(Local { region, window })
    }

    /// Unpins the mappings that have gone.
    pub fn sweep(&self) {
        lock(&self.regions).retain(|_, (mapping, _)| mapping.strong_count() > 0);
    }
}
