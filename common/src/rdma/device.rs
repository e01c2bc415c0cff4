//! Finding and opening devices.
//!
//! The `ibverbs` crate opens only a device whose port 1 is up, and keeps its context to itself. So it
//! lists the devices and decodes their GIDs, and the raw bindings do the rest.

use super::{Gid, GidKind, Port};
use crate::error::Context;
use crate::{ErrorKind, Result};
use ibverbs_sys as ffi;
use std::ffi::CStr;
use std::io;
use std::sync::Arc;

pub struct Device {
    pub(super) context: *mut ffi::ibv_context,
    pub(super) limits: ffi::ibv_device_attr,
    pub name: String,
    process: u32,
}

// SAFETY: libibverbs allows a context to be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

pub(super) fn created<T>(object: *mut T) -> io::Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(object) }
}

pub(super) fn done(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status.abs())) }
}

/// Every port of every device.
pub fn survey() -> Result<Vec<Port>> {
    // Listing fails where the kernel has no RDMA at all.
    let Ok(devices) = ibverbs::devices() else { return Ok(Vec::new()) };
    let ports = devices
        .iter()
        .filter_map(|device| device.name())
        .map(|name| Device::open(&name.to_string_lossy())?.ports());
    Ok(ports.collect::<Result<Vec<_>>>()?.concat())
}

impl Device {
    pub fn open(name: &str) -> Result<Arc<Self>> {
        // SAFETY: the list holds `count` devices, and one that is open outlives it.
        let context = unsafe {
            // Before Linux 5.9 a fork would take pinned pages from the parent. The cure leaves the
            // child without them, so it is used only there.
            if ffi::ibv_is_fork_initialized() == ffi::IBV_FORK_DISABLED {
                ffi::ibv_fork_init();
            }
            let mut count = 0;
            created(ffi::ibv_get_device_list(&mut count)).and_then(|list| {
                let is_it = |device: &*mut _| {
                    CStr::from_ptr(ffi::ibv_get_device_name(*device)).to_bytes() == name.as_bytes()
                };
                let device = (0..count as usize).map(|index| *list.add(index)).find(is_it);
                let context = device.map_or(Err(io::ErrorKind::NotFound.into()), |device| {
                    created(ffi::ibv_open_device(device))
                });
                ffi::ibv_free_device_list(list);
                context
            })
        };
        let context = context.or_fail(
            ErrorKind::System,
            format_args!("cannot open {name}; check the permissions in /dev/infiniband"),
        )?;
        let mut device = Self {
            context,
            limits: Default::default(),
            name: name.into(),
            process: std::process::id(),
        };
        // SAFETY: both pointers are live.
        done(unsafe { ffi::ibv_query_device(context, &mut device.limits) })
            .or_fail(ErrorKind::System, format_args!("cannot query {name}"))?;
        Ok(Arc::new(device))
    }

    fn ports(&self) -> Result<Vec<Port>> {
        let mut table = vec![ffi::ibv_gid_entry::default(); 1024];
        // SAFETY: the table has the room that is stated.
        let count = unsafe {
            ffi::_ibv_query_gid_table(
                self.context,
                table.as_mut_ptr(),
                table.len(),
                0,
                size_of::<ffi::ibv_gid_entry>(),
            )
        };
        table.truncate(count.max(0) as usize);
        let gid = |entry: ibverbs::GidEntry| {
            let kind = match entry.gid_type {
                ffi::IBV_GID_TYPE_IB => GidKind::InfiniBand,
                ffi::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                _ => GidKind::RoceV2,
            };
            let address =
                u128::from(entry.gid.subnet_prefix()) << 64 | u128::from(entry.gid.interface_id());
            Some(Gid { index: entry.gid_index.try_into().ok()?, address: address.into(), kind })
        };
        let port = |number: u8| {
            let mut state = ffi::ibv_port_attr::default();
            // SAFETY: this call fills a prefix of the structure.
            done(unsafe { ffi::ibv_query_port(self.context, number, (&raw mut state).cast()) })
                .or_fail(
                    ErrorKind::System,
                    format_args!("cannot query {} port {number}", self.name),
                )?;
            let gids = table
                .iter()
                .filter(|entry| entry.port_num == u32::from(number))
                .filter_map(|entry| gid((*entry).into()))
                .collect();
            Ok(Port {
                device: self.name.clone(),
                number,
                is_active: state.state == ffi::ibv_port_state::IBV_PORT_ACTIVE,
                lid: state.lid,
                mtu: state.active_mtu,
                gids,
            })
        };
        (1..=self.limits.phys_port_cnt).map(port).collect()
    }

    /// A forked child shares the device's objects, and must not destroy them.
    pub(super) fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: everything made from the context held this device, and has gone.
            unsafe { ffi::ibv_close_device(self.context) };
        }
    }
}
