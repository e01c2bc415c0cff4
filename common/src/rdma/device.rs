//! Opening devices, and learning that one has failed.

use super::{Candidate, Gid, Port, Settings};
use crate::error::Context;
use crate::{Error, ErrorKind, Result, error, lock};
use ibverbs_sys as ffi;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::{BTreeMap, HashSet};
use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

/// `IBV_QPF_GRH_REQUIRED`, which the bindings lack. Virtual functions on InfiniBand have it.
const GRH_REQUIRED: u8 = 1;
const FULL_MEMBER: u16 = 0x8000;

/// A device that has not said by then that a queue pair has stopped is taken never to say so.
const LAST_RECEIVE_WITHIN: Duration = Duration::from_millis(100);
const MOST_NOTICES: usize = 256;

/// Asynchronous events that one thread has taken, and another may be looking for.
#[derive(Default)]
struct Events {
    /// Queue pairs that will take no more from their shared receive queue.
    stopped: HashSet<u32>,
    /// `None` until a queue pair has ended.
    says_when_stopped: Option<bool>,
    notices: Vec<String>,
}

pub struct Device {
    pub(super) context: *mut ffi::ibv_context,
    pub(super) limits: ffi::ibv_device_attr,
    pub name: String,
    /// Set by `check`, and then nothing works on it any more.
    pub fault: Arc<OnceLock<Error>>,
    pub(super) pages_on_demand: bool,
    events: Mutex<Events>,
    entry_in_sys: PathBuf,
    process: u32,
}

// SAFETY: libibverbs allows a context to be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// One end of a connection: an open device, its port, and how packets leave it.
#[derive(Clone)]
pub struct OpenPort {
    pub device: Arc<Device>,
    pub port: Port,
    pub gid: Gid,
    /// As libibverbs numbers it.
    pub mtu: u32,
    pub(super) lid: u16,
    pub(super) needs_global_header: bool,
    pub(super) partition_index: u16,
    pub(super) settings: Settings,
}

pub(super) fn created<T>(object: *mut T) -> io::Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(object) }
}

pub(super) fn done(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status.abs())) }
}

/// Whether a forked child goes without registered pages. Before Linux 5.12 that is the only way for the parent
/// to keep them.
pub fn hides_pages_from_children() -> bool {
    // SAFETY: it only reads the library's state.
    unsafe { ffi::ibv_is_fork_initialized() != ffi::IBV_FORK_UNNEEDED }
}

/// The devices that are open, by name.
#[derive(Default)]
pub struct Devices(BTreeMap<String, Arc<Device>>);

impl Devices {
    pub fn open(&mut self, settings: &Settings, (port, gid): Candidate<'_>) -> Result<OpenPort> {
        let known = self.0.get(&port.device).cloned();
        let place =
            known.map_or_else(|| Device::open(&port.device), Ok)?.place(settings, port, gid)?;
        self.0.insert(port.device.clone(), place.device.clone());
        Ok(place)
    }

    /// Opens the first that can be opened. The error is the first one's.
    pub fn open_first(
        &mut self,
        settings: &Settings,
        candidates: &[Candidate<'_>],
        mut skipped: impl FnMut(&Error),
    ) -> Result<OpenPort> {
        let mut errors = Vec::new();
        let mut attempts = candidates.iter().map(|candidate| self.open(settings, *candidate));
        let place = attempts.find_map(|attempt| attempt.map_err(|error| errors.push(error)).ok());
        errors.iter().filter(|_| place.is_some()).for_each(&mut skipped);
        let none = || error!(System, "there is no RDMA device");
        place.ok_or_else(|| errors.into_iter().next().unwrap_or_else(none))
    }

    pub fn paths(&self) -> Vec<String> {
        self.0.values().map(|device| device.paths()).collect()
    }

    /// Lets go of those that have failed, and says why. `notice` hears of lesser events.
    pub fn check(&mut self, mut notice: impl FnMut(&str, &str)) -> Vec<Error> {
        let mut faults = Vec::new();
        self.0.retain(|name, device| {
            device.check(|event| notice(name, event)).map_err(|fault| faults.push(fault)).is_ok()
        });
        faults
    }
}

impl Device {
    fn open(name: &str) -> Result<Arc<Self>> {
        // SAFETY: the list holds `count` devices, and one that is open outlives it.
        let context = unsafe {
            if hides_pages_from_children() {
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
            format_args!(
                "cannot open {name}; check that ib_uverbs is loaded, that ibverbs-providers is installed, \
                 and the permissions in /dev/infiniband"
            ),
        )?;
        // SAFETY: an open context keeps its device, whose path ends in a zero.
        let path = unsafe { CStr::from_ptr((*(*context).device).dev_path.as_ptr()) };
        let mut device = Self {
            context,
            limits: Default::default(),
            name: name.into(),
            fault: Arc::default(),
            // SAFETY: it has just been opened.
            pages_on_demand: unsafe { super::extended::pages_on_demand(context) },
            events: Mutex::default(),
            entry_in_sys: path.to_string_lossy().as_ref().into(),
            process: std::process::id(),
        };
        // SAFETY: both pointers are live, and the context keeps its descriptor open.
        unsafe {
            done(ffi::ibv_query_device(context, &mut device.limits))
                .and_then(|()| {
                    Ok(rustix::io::ioctl_fionbio(
                        BorrowedFd::borrow_raw((*context).async_fd),
                        true,
                    )?)
                })
                .or_fail(ErrorKind::System, format_args!("cannot query {name}"))?;
        }
        Ok(Arc::new(device))
    }

    fn place(self: Arc<Self>, settings: &Settings, port: &Port, gid: Gid) -> Result<OpenPort> {
        let mut state = ffi::ibv_port_attr::default();
        // SAFETY: this call fills a prefix of the structure, which includes the flags.
        done(unsafe { ffi::ibv_query_port(self.context, port.number, (&raw mut state).cast()) })
            .or_fail(ErrorKind::System, format_args!("cannot query {port}"))?;
        let index_of = |key: u16| {
            // SAFETY: the context is live.
            u16::try_from(unsafe {
                ffi::ibv_get_pkey_index(self.context, port.number, key.to_be())
            })
            .ok()
        };
        let partition_index = settings.partition_key.map_or(Ok(0), |key| {
            index_of(key | FULL_MEMBER).or_else(|| index_of(key & !FULL_MEMBER)).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "{port} is not in partition {key:#06x} (rdma.partition_key)"
                )
            })
        })?;
        Ok(OpenPort {
            device: self,
            port: port.clone(),
            gid,
            mtu: state.active_mtu,
            lid: state.lid,
            needs_global_header: state.flags & GRH_REQUIRED != 0,
            partition_index,
            settings: settings.clone(),
        })
    }

    fn fail(&self, how: &str) {
        let _ = self.fault.set(error!(NodeLost, "the RDMA device {} has {how}", self.name));
    }

    /// A queue pair's errors also show in its completions.
    fn take_events(&self, events: &mut Events) {
        let mut event = ffi::ibv_async_event::default();
        // SAFETY: the context is live.
        while unsafe { ffi::ibv_get_async_event(self.context, &mut event) } == 0 {
            // SAFETY: its name is a constant.
            let name = unsafe { CStr::from_ptr(ffi::ibv_event_type_str(event.event_type)) }
                .to_string_lossy();
            match event.event_type {
                ffi::IBV_EVENT_DEVICE_FATAL | ffi::IBV_EVENT_CQ_ERR | ffi::IBV_EVENT_SRQ_ERR => {
                    self.fail(&format!("failed: {name}"))
                }
                ffi::IBV_EVENT_QP_LAST_WQE_REACHED => {
                    // SAFETY: the event is of a queue pair, which cannot be destroyed until it is acknowledged.
                    events.stopped.insert(unsafe { (*event.element.qp).qp_num });
                    events.says_when_stopped = Some(true);
                }
                ffi::IBV_EVENT_COMM_EST => {}
                _ if events.notices.len() < MOST_NOTICES => events.notices.push(name.into()),
                _ => {}
            }
            // SAFETY: it has just been taken.
            unsafe { ffi::ibv_ack_async_event(&mut event) };
        }
    }

    /// Gives `notice` its lesser events.
    pub fn check(&self, notice: impl FnMut(&str)) -> Result<()> {
        let events = &mut *lock(&self.events);
        self.take_events(events);
        std::mem::take(&mut events.notices).iter().map(String::as_str).for_each(notice);
        // A driver that cannot take a device from its users sends no event, and waits for them to close it.
        if !self.entry_in_sys.exists() {
            self.fail("been removed");
        }
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    /// For a queue pair in the error state: waits until every receive that it has taken from its shared queue has
    /// completed. Returns false if the device does not say so.
    pub(super) fn await_last_receive(&self, queue_pair: u32) -> bool {
        let (since, events) = (Instant::now(), &mut *lock(&self.events));
        loop {
            self.take_events(events);
            if events.stopped.remove(&queue_pair) {
                return true;
            } else if events.says_when_stopped == Some(false) || self.fault.get().is_some() {
                return false;
            } else if since.elapsed() > LAST_RECEIVE_WITHIN {
                events.says_when_stopped.get_or_insert(false);
                return false;
            }
            // SAFETY: the context keeps its descriptor open.
            let file = unsafe { BorrowedFd::borrow_raw((*self.context).async_fd) };
            let _ = poll(
                &mut [PollFd::new(&file, PollFlags::IN)],
                Some(&Timespec { tv_sec: 0, tv_nsec: 10_000_000 }),
            );
        }
    }

    pub(super) fn interrupt_vectors(&self) -> usize {
        // SAFETY: the context is live.
        unsafe { (*self.context).num_comp_vectors }.max(1) as usize
    }

    /// Which of the paths that differ between cards this one takes.
    pub fn paths(&self) -> String {
        let memory = if self.pages_on_demand { "paged on demand and prefetched" } else { "pinned" };
        let last_receive = match lock(&self.events).says_when_stopped {
            None => "not tried",
            Some(true) => "reported",
            Some(false) => "not reported",
        };
        let (name, vectors) = (&self.name, self.interrupt_vectors());
        format!(
            "{name}: programs' memory is {memory}; data asks for relaxed ordering; {vectors} interrupt vectors; \
             a queue pair's last receive is {last_receive}"
        )
    }

    /// A forked child shares the device's objects, and must not destroy them.
    pub(super) fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }

    pub(super) fn operations(&self) -> &ffi::ibv_context_ops {
        // SAFETY: the context lives as long as `self`.
        unsafe { &(*self.context).ops }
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
