//! The link to an agent on another computer. A descriptor is one RDMA send; the agent does the rest.
#![allow(unsafe_code)]

use super::{Guard, Link};
use crate::connecting::connection::Connection;
use crate::connecting::fork::Withheld;
use crate::connecting::settings::HostSettings;
use crate::memory::vouched::Lent;
use dpucoll_common::board::{Board, Geometry};
use dpucoll_common::control::{self, RemoteEnds, Reply, Request};
use dpucoll_common::descriptor::{Area, Completion, Descriptor, Space};
use dpucoll_common::memory::{Mapping, Window, Words};
use dpucoll_common::rdma::{
    self, Access, Bell, Bond, Capacity, Devices, Domain, Event, Hub, OpenPort, Queues, Region,
    Registry, Route, Shape, Way,
};
use dpucoll_common::{Error, Result, error, lock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

const SHAPE: Shape = Shape {
    depth: 256,
    slot_bytes: size_of::<Descriptor>(),
    inline_bytes: size_of::<Descriptor>() as u32,
    has_credits: true,
    access: Access::ReadWrite,
};
/// The other end of a shard's queue pair, which only answers.
const PASSIVE: Shape = Shape {
    depth: 1,
    slot_bytes: 8,
    inline_bytes: 0,
    has_credits: false,
    access: Access::ReadWrite,
};
const CAPACITY: Capacity = Capacity {
    receives: 256,
    large_sends: 0,
    message_bytes: Completion::MESSAGE_BYTES,
    sends: SHAPE.depth + 256,
};

struct Pairs {
    bond: Bond<()>,
    of_shards: Vec<rdma::Connection<()>>,
}

pub struct VerbsLink {
    /// `None` once it has been severed.
    pairs: Mutex<Option<Pairs>>,
    failure: OnceLock<Error>,
    bell: Bell,
    /// By port.
    domains: Vec<Arc<Domain>>,
    round_time: Option<Duration>,
    board: Board<Words>,
    control: Arc<Connection>,
    copy_below: usize,
    hides_pages: bool,
}

/// Sends one message and waits for it, so that a wrong GID is found here and not by an operation.
fn try_path(bond: &mut Bond<()>, bell: &Bell) -> Result<()> {
    bond.send(&[], 0, Some(()));
    let mut has_arrived = false;
    loop {
        bond.tend(Instant::now());
        bond.arm();
        bond.poll(|event| has_arrived |= matches!(event, Event::Finished(())))?;
        bond.ring()?;
        if has_arrived {
            return Ok(());
        }
        let _ = poll(
            &mut [PollFd::new(bell, PollFlags::IN)],
            Some(&Timespec { tv_sec: 0, tv_nsec: 250_000_000 }),
        );
        bond.answer_bell();
    }
}

/// The first port that leads to the agent, and a second if both have one.
fn ways(control: &Connection, settings: &rdma::Settings) -> Result<(Way, Option<Way>)> {
    let local = rustix::net::getsockname(&control.socket)
        .ok()
        .and_then(|address| SocketAddr::try_from(address).ok());
    let (ports, theirs, mut devices) = (rdma::survey(), &control.welcome.gids, Devices::default());
    let candidates =
        settings.candidates(&ports, Route { local: local.map(|address| address.ip()), theirs })?;
    // `dpucoll doctor` names the ports that are skipped.
    let first = devices.open_first(settings, &candidates, |_| ())?;
    let second = settings.second(&ports, &first.port, theirs).filter(|_| theirs.len() > 1);
    let way = |place: OpenPort| {
        let registry = Registry::new(place.device.clone(), Access::Nothing)?;
        let hub = Hub::new(registry.domain.clone(), CAPACITY, rustix::thread::sched_getcpu())?;
        Ok(Way { place, queues: Arc::new(Queues { hub, registry }) })
    };
    Ok((
        way(first)?,
        second.and_then(|candidate| devices.open(settings, candidate).and_then(way).ok()),
    ))
}

impl VerbsLink {
    pub fn open(control: Arc<Connection>, settings: &HostSettings) -> Result<Self> {
        let (first, second) = ways(&control, &settings.rdma)?;
        let passive = |_| rdma::Connection::new(&first.queues.hub, &first.place, PASSIVE);
        let mut of_shards = (0..control.welcome.shards).map(passive).collect::<Result<Vec<_>>>()?;
        let (mut bond, main) = Bond::new(first, second, SHAPE, false)?;
        let own =
            RemoteEnds { main, shards: of_shards.iter().map(rdma::Connection::endpoint).collect() };
        let (Reply::OpenedRemote(theirs), _) =
            control.ask(&Request::OpenRemote(Box::new(own)), &[])?
        else {
            return Err(control.unexpected());
        };
        bond.connect(theirs.main)?;
        of_shards
            .iter_mut()
            .zip(&theirs.shards)
            .try_for_each(|(own, theirs)| own.connect(theirs))?;
        let bell = bond.bell()?;
        try_path(&mut bond, &bell)?;
        control.ask(&Request::Ready, &[])?;
        if bond.round_time().is_some() {
            let _ = control::bear_silence(&control.socket);
        }
        Ok(Self {
            failure: OnceLock::new(),
            bell,
            domains: bond.ways().map(|(_, way)| way.queues.registry.domain.clone()).collect(),
            round_time: bond.round_time(),
            pairs: Mutex::new(Some(Pairs { bond, of_shards })),
            board: Board::new(
                Words(Arc::new(Mapping::anonymous(Geometry::REMOTE.bytes())?)),
                Geometry::REMOTE,
            )?,
            control,
            copy_below: settings.copy_below,
            hides_pages: rdma::hides_pages_from_children(),
        })
    }

    /// Puts the completions that have arrived on the board.
    fn receive(&self, Pairs { bond, of_shards }: &mut Pairs) -> Result<()> {
        if self.round_time.is_some() && bond.tend(Instant::now()) {
            // A device that has gone then fails its own rail.
            self.domains.iter().for_each(|domain| _ = domain.device.check(|_| ()));
        }
        bond.poll(|event| {
            let Event::Message { mut body, .. } = event else { return };
            while let Some((slot, completion)) = Completion::take_from(&mut body) {
                self.board.complete(slot, &completion);
            }
        })?;
        if !bond.has_first_pair() {
            of_shards.clear();
        }
        Ok(())
    }

    /// A failure ends the session in the way that the agent's death does.
    fn with_pairs<T>(&self, action: impl FnOnce(&mut Pairs) -> Result<T>) -> Result<T> {
        let outcome = lock(&self.pairs)
            .as_mut()
            .map_or_else(|| Err(error!(AgentUnavailable, "the session has ended")), action);
        outcome.inspect_err(|error| {
            self.failure.get_or_init(|| error.clone());
            _ = rustix::net::shutdown(&self.control.socket, rustix::net::Shutdown::Both)
        })
    }

    /// Registers memory on each port whose device is still there.
    fn on_each_port(
        &self,
        bytes: usize,
        register: impl Fn(&Arc<Domain>) -> Result<Region>,
    ) -> Result<(Area, Guard)> {
        let (mut area, mut regions) = (Area::new(Space::Remote, 0, 0, bytes as u64), [None, None]);
        for (port, domain) in
            self.domains.iter().enumerate().filter(|(_, own)| own.device.fault.get().is_none())
        {
            let remote = regions[port].insert(register(domain)?).remote;
            area.address = remote.address;
            *(if port == 0 { &mut area.key } else { &mut area.second_key }) = remote.key;
        }
        Ok((area, Box::new(regions)))
    }

    fn lend(&self, memory: Lent, access: Access) -> Result<(Area, Guard)> {
        let withheld = self.hides_pages.then(Withheld::new);
        let (area, regions) = self.on_each_port(memory.bytes(), |domain| {
            // SAFETY: the memory has been lent for as long as the guard is kept.
            unsafe { domain.register(memory.address(), memory.bytes(), access) }
        })?;
        Ok((area, Box::new((regions, withheld))))
    }
}

impl Link for VerbsLink {
    fn board(&self) -> &Board<Words> {
        &self.board
    }

    fn collect(&self) {
        // A forked child would take its parent's completions.
        if self.control.owner.is_this_process() {
            let _ = self.with_pairs(|pairs| self.receive(pairs).and_then(|()| pairs.bond.ring()));
        }
    }

    fn push(&self, descriptor: &Descriptor) -> Result<bool> {
        self.with_pairs(|pairs| {
            self.receive(pairs)?;
            let has_room = pairs.bond.can_send();
            if has_room {
                pairs.bond.send(bytemuck::bytes_of(descriptor), 0, None);
            }
            pairs.bond.ring().map(|_| has_room)
        })
    }

    fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    fn longest_sleep(&self) -> Option<Duration> {
        self.round_time
    }

    fn arm(&self) {
        lock(&self.pairs).iter().for_each(|pairs| pairs.bond.arm());
        self.collect();
    }

    fn answer_bell(&self) {
        lock(&self.pairs).iter().for_each(|pairs| pairs.bond.answer_bell());
    }

    fn sever(&self) -> Option<Error> {
        let mut held = lock(&self.pairs);
        let _ = held.take().map(|mut pairs| self.receive(&mut pairs));
        let own_device = self.domains.iter().find_map(|domain| domain.device.check(|_| ()).err());
        own_device.or_else(|| self.control.last_words()).or(self.failure.get().cloned())
    }

    fn rdma_paths(&self) -> Vec<String> {
        let mut all: Vec<_> = self.domains.iter().map(|domain| domain.device.paths()).collect();
        all.extend(lock(&self.pairs).as_ref().map(|Pairs { bond, of_shards }| {
            format!(
                "{} of {} ports are up; {} shards have their own queue pair",
                bond.ports_up(),
                self.domains.len(),
                of_shards.len()
            )
        }));
        all
    }

    fn copy_below(&self) -> usize {
        self.copy_below
    }

    fn allocate(&self, bytes: usize) -> Result<(Arc<Mapping>, Area, Guard)> {
        let mapping = Mapping::anonymous(bytes)?;
        mapping.prefer_huge_pages();
        let (area, guard) = self
            .on_each_port(bytes, |domain| domain.register_mapping(&mapping, Access::ReadWrite))?;
        Ok((Arc::new(mapping), area, guard))
    }

    fn share(&self, _: BorrowedFd<'_>, part: &Window) -> Result<(Area, Guard)> {
        // SAFETY: the guard keeps the window.
        let memory = unsafe { Lent::new(part.as_ptr().expose_provenance(), part.len()) };
        let (area, guard) = self.lend(memory, Access::Signals)?;
        Ok((area, Box::new((guard, part.clone()))))
    }

    fn expose(&self, memory: Lent, is_written: bool) -> Result<(Area, Option<Guard>)> {
        let access = if is_written { Access::ReadWrite } else { Access::ReadConstant };
        self.lend(memory, access).map(|(area, guard)| (area, Some(guard)))
    }
}
