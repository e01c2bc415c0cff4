//! The link to an agent on another computer. A descriptor is one RDMA send; the agent does the rest.
#![allow(unsafe_code)]

use super::{Guard, Link};
use crate::connection::Connection;
use dpucoll_common::board::{Board, Geometry};
use dpucoll_common::control::{Reply, Request};
use dpucoll_common::descriptor::{Area, Descriptor, Space};
use dpucoll_common::memory::{Mapping, Words};
use dpucoll_common::rdma::{self, Access, Bell, Device, Domain, Event, Region, Selection, Shape};
use dpucoll_common::{Result, error, lock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

const SHAPE: Shape =
    Shape { depth: 256, message_bytes: size_of::<Descriptor>(), access: Access::ReadWrite };

pub struct VerbsLink {
    /// `None` once it has been severed.
    pair: Mutex<Option<rdma::Connection<()>>>,
    bell: Arc<Bell>,
    domain: Arc<Domain>,
    _board_region: Region,
    board: Board<Words>,
    control: Arc<Connection>,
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
        pair.arm();
        if !pair.poll(|event| has_arrived |= matches!(event, Event::Finished(())))? {
            let _ = poll(
                &mut [PollFd::new(pair.bell(), PollFlags::IN)],
                Some(&Timespec { tv_sec: 1, tv_nsec: 0 }),
            );
            pair.bell().answer();
        }
    }
    Ok(())
}

impl VerbsLink {
    pub fn open(control: Arc<Connection>, selection: &Selection) -> Result<Self> {
        let local = rustix::net::getsockname(&control.socket)
            .ok()
            .and_then(|address| SocketAddr::try_from(address).ok());
        let ports = rdma::survey()?;
        let place = selection.choose(&ports, local.map(|address| address.ip()))?;
        let domain = Domain::new(Device::open(&place.0.device)?)?;
        let mapping = Mapping::anonymous(Geometry::REMOTE.bytes())?;
        let region = domain.register_mapping(&mapping, Access::ReadWrite)?;
        let mut pair = rdma::Connection::new(&domain, place, SHAPE)?;
        let (Reply::OpenedRemote { endpoint }, _) = control
            .ask(&Request::OpenRemote { endpoint: pair.endpoint(), board: region.remote }, &[])?
        else {
            return Err(control.unexpected());
        };
        pair.connect(&endpoint)?;
        try_path(&mut pair)?;
        control.ask(&Request::Ready, &[])?;
        let board = Board::new(Words(Arc::new(mapping)), Geometry::REMOTE)?;
        Ok(Self {
            bell: pair.bell().clone(),
            pair: Mutex::new(Some(pair)),
            domain,
            _board_region: region,
            board,
            control,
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
        outcome.inspect_err(|_| {
            _ = rustix::net::shutdown(&self.control.socket, rustix::net::Shutdown::Both)
        })
    }
}

impl Link for VerbsLink {
    fn board(&self) -> &Board<Words> {
        &self.board
    }

    fn push(&self, descriptor: &Descriptor) -> Result<bool> {
        self.with_pair(|pair| {
            pair.poll(|_| ())?;
            let has_room = pair.can_send(true);
            if has_room {
                pair.send(bytemuck::bytes_of(descriptor), 0, None);
            }
            pair.ring().map(|_| has_room)
        })
    }

    fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// The agent sends an empty message after completions, for as long as it has credit.
    fn arm(&self) {
        let _ = self.with_pair(|pair| {
            pair.arm();
            pair.poll(|_| ()).and_then(|_| pair.ring())
        });
    }

    fn answer_bell(&self) {
        self.bell.answer();
    }

    fn sever(&self) {
        lock(&self.pair).take();
    }

    fn allocate(&self, bytes: usize) -> Result<(Arc<Mapping>, Area, Guard)> {
        let mapping = Mapping::anonymous(bytes)?;
        mapping.prefer_huge_pages();
        let region = self.domain.register_mapping(&mapping, Access::ReadWrite)?;
        Ok((Arc::new(mapping), area(&region, bytes), Box::new(region)))
    }

    fn expose(
        &self,
        address: usize,
        bytes: usize,
        is_written: bool,
    ) -> Result<(Area, Option<Guard>)> {
        // SAFETY: the caller lends this memory to the agent for as long as it keeps the guard.
        let region = unsafe {
            self.domain.register(
                address,
                bytes,
                if is_written { Access::ReadWrite } else { Access::ReadConstant },
            )
        }?;
        Ok((area(&region, bytes), Some(Box::new(region))))
    }
}
