//! One host's state in the engine, and its operations before they meet the other ranks'.

use super::job::Seat;
use super::staging::Lease;
use super::{SessionId, Ticket};
use crate::host::{Direction, HostLink, Readiness, Region, Transfer};
use dpucoll_common::auth::Key;
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::{
    Area, Descriptor, Edges, INLINE_BYTES, OperationId, Receipt, Space,
};
use dpucoll_common::limits::MAX_IN_FLIGHT;
use dpucoll_common::memory::{Mapping, Window};
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, Result, ensure, error};
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

/// Each completion slot's private room: an inline input, an inline output and a trigger's value.
const CUBBY_BYTES: usize = 3 * INLINE_BYTES;

/// An edge is less than a page, and the engine's own thread copies it.
const MAX_EDGE_BYTES: u32 = 64 << 10;

/// Who is at the other end of a session.
#[derive(Clone, Debug)]
pub enum Host {
    Process(i32),
    #[cfg_attr(not(feature = "verbs"), expect(dead_code))]
    Remote(std::net::IpAddr),
}

impl std::fmt::Display for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Process(pid) => write!(f, "process {pid}"),
            Self::Remote(address) => write!(f, "a process on {address}"),
        }
    }
}

/// What a team handle stands for.
#[derive(Clone, Copy)]
pub struct Membership {
    pub team: Key,
    pub rank: Rank,
}

/// A descriptor that has been accepted, and will be completed.
#[derive(Clone, Copy)]
pub struct Debt {
    pub session: SessionId,
    pub receipt: Receipt,
}

pub struct Trigger {
    pub word: Region,
    pub value: u64,
    /// The host link is reading the word.
    pub is_polling: bool,
    pub next_poll: Instant,
}

/// One rank's operation, checked.
pub struct Post {
    pub debt: Debt,
    pub team: Key,
    pub id: OperationId,
    pub call: Call,
    pub seat: Seat,
    /// The result goes back in the completion.
    pub inline_output: Option<Window>,
    /// Parts of the result that must also be copied into the process.
    pub edges: Vec<(Window, Region)>,
    pub trigger: Option<Trigger>,
    /// The word through which the ranks may take the work for themselves.
    pub contest: Option<Trigger>,
    pub is_declined: bool,
    pub timeout: Option<Duration>,
    /// When nothing on the host's side held it back any more.
    pub arrived: Instant,
    pub bytes: u64,
    pub is_timed: bool,
    pub is_patient: bool,
}

pub enum Slot {
    Finished(Option<Box<Error>>),
    /// With the next operation of its chain.
    Pending(Option<Box<Post>>),
}

#[derive(PartialEq, Eq)]
pub enum SessionState {
    Open,
    /// It takes no more requests, and its operations are draining.
    Closed,
}

pub struct Session {
    pub link: Box<dyn HostLink>,
    pub host: Host,
    pub state: SessionState,
    /// A join that was refused leaves its error.
    pub teams: HashMap<u32, Result<Membership>>,
    pub slots: Vec<Slot>,
    pub pending: usize,
    pub registered_bytes: usize,
    /// A descriptor whose side area is being read. Later ones wait behind it.
    pub fetching: Option<(Descriptor, Lease)>,
    /// Posts that wait for their triggers, by slot.
    pub triggered: BTreeMap<u32, Post>,
    cubbies: Window,
    pub ended: Option<oneshot::Sender<()>>,
    /// The control plane still knows this session's id.
    pub is_held: bool,
}

impl Session {
    pub fn new(link: Box<dyn HostLink>, host: Host, ended: oneshot::Sender<()>) -> Result<Self> {
        Ok(Self {
            link,
            host,
            state: SessionState::Open,
            teams: HashMap::default(),
            slots: Vec::new(),
            pending: 0,
            registered_bytes: 0,
            fetching: None,
            triggered: BTreeMap::new(),
            cubbies: Mapping::anonymous(MAX_IN_FLIGHT as usize * CUBBY_BYTES)?.into(),
            ended: Some(ended),
            is_held: true,
        })
    }

    pub fn arm(&mut self) -> Readiness {
        if self.state == SessionState::Closed && self.pending == 0 {
            Readiness::Armed
        } else {
            self.link.arm()
        }
    }

    /// Takes a completion slot. An error here means that the host breaks the protocol.
    pub fn accept(&mut self, slot: u32) -> Result<()> {
        ensure!(slot < MAX_IN_FLIGHT, Protocol, "it named completion slot {slot}");
        if self.slots.len() <= slot as usize {
            self.slots.resize_with(slot as usize + 1, || Slot::Finished(None));
        }
        let state = &mut self.slots[slot as usize];
        ensure!(
            matches!(state, Slot::Finished(_)),
            Protocol,
            "it reused completion slot {slot} too soon"
        );
        *state = Slot::Pending(None);
        self.pending += 1;
        Ok(())
    }

    pub fn membership(&self, handle: u32) -> Result<Membership> {
        self.teams
            .get(&handle)
            .cloned()
            .unwrap_or_else(|| Err(error!(InvalidArgument, "this session is in no team {handle}")))
    }

    fn cubby(&self, slot: u32, third: usize, len: usize) -> Window {
        self.cubbies.part(slot as usize * CUBBY_BYTES + third * INLINE_BYTES, len)
    }

    /// Reads host memory now, or starts to and returns `None`.
    pub fn read(&mut self, region: &Region, window: Window, ticket: Ticket) -> Option<Result<()>> {
        let Region::Deferred(area) = *region else {
            return Some(region.copy(Direction::FromHost, 0, &window));
        };
        self.link.start(Transfer {
            direction: Direction::FromHost,
            area,
            offset: 0,
            window,
            ticket,
        });
        None
    }

    pub fn trigger_copy(&self, slot: u32) -> Window {
        self.cubby(slot, 2, 8)
    }

    /// Checks that `area` holds `needed` bytes of this session's own memory.
    pub fn region(&self, what: &str, area: &Area, needed: u64) -> Result<Region> {
        ensure!(
            needed <= area.len,
            InvalidArgument,
            "the {what} has {} bytes, and the call needs {needed}",
            area.len
        );
        match needed {
            0 => Ok(Region::Absent),
            _ => self.link.resolve(area).map_err(|error| error.within(format_args!("the {what}"))),
        }
    }

    /// Each of an output's edges, and its place in the process.
    pub fn edges(
        &self,
        output: &Region,
        Edges { address, lens }: Edges,
    ) -> Result<Vec<(Window, Region)>> {
        let edge = |(len, is_last): (u32, bool)| {
            let misfit = || error!(Protocol, "an edge of {len} bytes does not fit the output");
            let (Region::Mapped(output), ..=MAX_EDGE_BYTES) = (output, len) else {
                return Err(misfit());
            };
            let offset = if is_last { output.len().saturating_sub(len as usize) } else { 0 };
            let window = output.get(offset, len as usize).ok_or_else(misfit)?;
            let place =
                Area::new(Space::Process, 0, address.wrapping_add(offset as u64), len.into());
            Ok((window, self.region("output", &place, len.into())?))
        };
        lens.into_iter().zip([false, true]).filter(|(len, _)| *len > 0).map(edge).collect()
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
        let cubby = self.cubby(descriptor.receipt.slot, is_output.into(), needed as usize);
        cubby.write(&descriptor.inline);
        Ok(Region::Mapped(cubby))
    }
}
