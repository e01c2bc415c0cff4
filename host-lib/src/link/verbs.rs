//! The link to an agent on another computer. A descriptor is one RDMA send; the agent does the rest.
#![allow(unsafe_code)]

use super::{Guard, Link};
use crate::connection::Connection;
use crate::fork::Withheld;
use crate::settings::HostSettings;
use dpucoll_common::board::{Board, Geometry};
use dpucoll_common::control::{Reply, Request};
use dpucoll_common::descriptor::{Area, Completion, Descriptor, Space};
use dpucoll_common::memory::{Mapping, Window, Words};
use dpucoll_common::rdma::{
    self, Access, Capacity, Devices, Domain, Event, Hub, Region, Route, Shape,
};
use dpucoll_common::{Error, Result, error, lock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock};

const SHAPE: Shape = Shape {
    depth: 256,
    slot_bytes: size_of::<Descriptor>(),
    inline_bytes: size_of::<Descriptor>() as u32,
    has_credits: true,
    access: Access::ReadWrite,
};
const CAPACITY: Capacity =
    Capacity { receives: 256, large_sends: 0, message_bytes: Completion::MESSAGE_BYTES };

pub struct VerbsLink {
    /// `None` once it has been severed.
    pair: Mutex<Option<rdma::Connection<()>>>,
    failure: OnceLock<Error>,
    hub: Arc<Hub>,
    board: Board<Words>,
    control: Arc<Connection>,
    copy_below: usize,
    hides_pages: bool,
}

fn area(region: &Region, bytes: usize) -> Area {
    Area::new(Space::Remote, region.remote.key, region.remote.address, bytes as u64)
}

/// Sends one message and waits for it, so that a wrong GID is found here and not by an operation.
fn try_path(pair: &mut rdma::Connection<()>) -> Result<()> {
    pair.send(&[], 0, Some(()));
    pair.ring()?;
    let mut has_arrived = false;
    while !has_arrived {
        pair.hub().arm();
        if !pair.poll(|event| has_arrived |= matches!(event, Event::Finished(())))? {
            let _ = poll(
                &mut [PollFd::new(pair.hub(), PollFlags::IN)],
                Some(&Timespec { tv_sec: 1, tv_nsec: 0 }),
            );
            pair.hub().answer();
        }
    }
    Ok(())
}

impl VerbsLink {
    pub fn open(control: Arc<Connection>, settings: &HostSettings) -> Result<Self> {
        let local = rustix::net::getsockname(&control.socket)
            .ok()
            .and_then(|address| SocketAddr::try_from(address).ok());
        let (ports, theirs) = (rdma::survey(), &control.welcome.gids);
        let route = Route { local: local.map(|address| address.ip()), theirs };
        let candidates = settings.rdma.candidates(&ports, route)?;
        // `dpucoll doctor` names the ports that are skipped.
        let place = Devices::default().open_first(&settings.rdma, &candidates, |_| ())?;
        let hub = Hub::new(Domain::new(place.device.clone())?, CAPACITY)?;
        let mapping = Mapping::anonymous(Geometry::REMOTE.bytes())?;
        let mut pair = rdma::Connection::new(&hub, &place, SHAPE)?;
        let (Reply::OpenedRemote { endpoint }, _) =
            control.ask(&Request::OpenRemote { endpoint: pair.endpoint() }, &[])?
        else {
            return Err(control.unexpected());
        };
        pair.connect(&endpoint)?;
        try_path(&mut pair)?;
        control.ask(&Request::Ready, &[])?;
        let board = Board::new(Words(Arc::new(mapping)), Geometry::REMOTE)?;
        Ok(Self {
            pair: Mutex::new(Some(pair)),
            failure: OnceLock::new(),
            hub,
            board,
            control,
            copy_below: settings.copy_below,
            hides_pages: rdma::hides_pages_from_children(),
        })
    }

    /// Puts the completions that have arrived on the board.
    fn receive(&self, pair: &mut rdma::Connection<()>) -> Result<bool> {
        pair.poll(|event| {
            let Event::Message { mut body, .. } = event else { return };
            while let Some((slot, completion)) = Completion::take_from(&mut body) {
                self.board.complete(slot, &completion);
            }
        })
    }

    /// A failure ends the session in the way that the agent's death does.
    fn with_pair<T>(
        &self,
        action: impl FnOnce(&mut rdma::Connection<()>) -> Result<T>,
    ) -> Result<T> {
        let outcome = lock(&self.pair)
            .as_mut()
            .map_or_else(|| Err(error!(AgentUnavailable, "the session has ended")), action);
        outcome.inspect_err(|error| {
            self.failure.get_or_init(|| error.clone());
            _ = rustix::net::shutdown(&self.control.socket, rustix::net::Shutdown::Both)
        })
    }
}

impl Link for VerbsLink {
    fn board(&self) -> &Board<Words> {
        &self.board
    }

    fn collect(&self) {
        // A forked child would take its parent's completions.
        if self.control.owner.is_this_process() {
            let _ = self.with_pair(|pair| self.receive(pair).and_then(|_| pair.ring()));
        }
    }

    fn push(&self, descriptor: &Descriptor) -> Result<bool> {
        self.with_pair(|pair| {
            self.receive(pair)?;
            let has_room = pair.can_send(true);
            if has_room {
                pair.send(bytemuck::bytes_of(descriptor), 0, None);
            }
            pair.ring().map(|_| has_room)
        })
    }

    fn bell(&self) -> BorrowedFd<'_> {
        self.hub.as_fd()
    }

    fn arm(&self) {
        self.hub.arm();
        self.collect();
    }

    fn answer_bell(&self) {
        self.hub.answer();
    }

    fn sever(&self) -> Option<Error> {
        let mut pair = lock(&self.pair);
        let _ = pair.take().map(|mut pair| self.receive(&mut pair));
        let own_device = self.hub.domain.device.check(|_| ()).err();
        own_device.or_else(|| self.control.last_words()).or(self.failure.get().cloned())
    }

    fn copy_below(&self) -> usize {
        self.copy_below
    }

    fn allocate(&self, bytes: usize) -> Result<(Arc<Mapping>, Area, Guard)> {
        let mapping = Mapping::anonymous(bytes)?;
        mapping.prefer_huge_pages();
        let region = self.hub.domain.register_mapping(&mapping, Access::ReadWrite)?;
        Ok((Arc::new(mapping), area(&region, bytes), Box::new(region)))
    }

    fn share(&self, _: BorrowedFd<'_>, part: &Window) -> Result<(Area, Guard)> {
        let (area, guard) = self.expose(part.as_ptr().expose_provenance(), part.len(), true)?;
        Ok((area, Box::new((guard, part.clone()))))
    }

    fn expose(
        &self,
        address: usize,
        bytes: usize,
        is_written: bool,
    ) -> Result<(Area, Option<Guard>)> {
        let withheld = self.hides_pages.then(Withheld::new);
        // SAFETY: the caller lends this memory to the agent for as long as it keeps the guard.
        let region = unsafe {
            self.hub.domain.register(
                address,
                bytes,
                if is_written { Access::ReadWrite } else { Access::ReadConstant },
            )
        }?;
        Ok((area(&region, bytes), Some(Box::new((region, withheld)))))
    }
}
