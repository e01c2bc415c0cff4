//! The link to an agent on this machine.

use super::{Guard, Link};
use crate::connection::Connection;
use dpucoll_common::auth::Key;
use dpucoll_common::board::{Board, Geometry, Sleeper};
use dpucoll_common::control::{Reply, Request, bell};
use dpucoll_common::descriptor::{Area, Descriptor, Space};
use dpucoll_common::memory::{HUGE_PAGE_BYTES, Mapping, Words, collapse};
use dpucoll_common::{Result, lock};
use foldhash::HashMap;
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

/// The agent copies a quarter faster from huge pages. Moving a buffer onto them costs one copy, so only
/// one that is used again and again is moved.
const USES_BEFORE_COLLAPSE: u32 = 3;

pub struct LocalLink {
    connection: Arc<Connection>,
    board: Board<Words>,
    position: Mutex<u64>,
    bell: OwnedFd,
    last_key: Mutex<u32>,
    writes_edges: bool,
    /// How often each large ordinary buffer has been used. It is only a hint, so it may be stale.
    uses: Mutex<HashMap<(usize, usize), u32>>,
}

/// Takes a buffer back from the agent when dropped.
struct Shared(Arc<Connection>, u32);

impl Drop for Shared {
    fn drop(&mut self) {
        self.0.tell(&Request::Unshare { key: self.1 });
    }
}

impl LocalLink {
    pub fn open(connection: Arc<Connection>) -> Result<Self> {
        let probe = Key::random()?;
        let request = Request::OpenLocal {
            probe_address: std::ptr::from_ref(&probe).expose_provenance() as u64,
            probe,
        };
        let (Reply::OpenedLocal { can_attach, writes_edges }, files) =
            connection.ask(&request, &[])?
        else {
            return Err(connection.unexpected());
        };
        let [board, bell] = <[OwnedFd; 2]>::try_from(files).map_err(|_| connection.unexpected())?;
        let board = Board::new(
            Words(Arc::new(Mapping::open_shared(board)?)),
            Geometry::new(connection.welcome.ring_entries),
        )?;
        // Without it, library buffers still work, and the agent explains why others do not.
        let memory = (!can_attach)
            .then(|| File::options().read(true).write(true).open("/proc/self/mem").ok())
            .flatten();
        // An agent outside this PID namespace's ancestry has no other way to watch the process.
        let process = pidfd_open(getpid(), PidfdFlags::empty()).ok();
        let lent: Vec<_> =
            memory.iter().map(AsFd::as_fd).chain(process.iter().map(AsFd::as_fd)).collect();
        connection.ask(&Request::Ready, &lent)?;
        Ok(Self {
            writes_edges: writes_edges && (can_attach || memory.is_some()),
            connection,
            board,
            position: Mutex::new(0),
            bell,
            last_key: Mutex::new(0),
            uses: Mutex::default(),
        })
    }

    fn count_use(&self, address: usize, bytes: usize) -> u32 {
        let mut uses = lock(&self.uses);
        if uses.len() >= 4096 {
            uses.clear();
        }
        *uses
            .entry((address, bytes))
            .and_modify(|count| *count = count.saturating_add(1))
            .or_insert(1)
    }
}

impl Link for LocalLink {
    fn board(&self) -> &Board<Words> {
        &self.board
    }

    fn push(&self, descriptor: &Descriptor) -> Result<bool> {
        let was_pushed = self.board.push(&mut lock(&self.position), descriptor);
        if self.board.must_wake(Sleeper::Agent) {
            bell::ring(&self.bell);
        }
        Ok(was_pushed)
    }

    fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    fn arm(&self) {
        self.board.announce_sleep(Sleeper::Host);
    }

    fn answer_bell(&self) {
        bell::silence(&self.bell);
    }

    /// A local agent closes its sockets only once it has stopped.
    fn allocate(&self, bytes: usize) -> Result<(Arc<Mapping>, Area, Guard)> {
        let (mapping, file) = Mapping::create_shared("dpucoll-buffer", bytes)?;
        let (area, guard) = self.share(file.as_fd())?;
        mapping.populate_with_huge_pages();
        Ok((Arc::new(mapping), Area { len: bytes as u64, ..area }, guard))
    }

    fn share(&self, file: BorrowedFd<'_>) -> Result<(Area, Guard)> {
        let key = {
            let mut last = lock(&self.last_key);
            *last = last.wrapping_add(1);
            *last
        };
        self.connection.ask(&Request::Share { key }, &[file])?;
        Ok((Area::new(Space::Shared, key, 0, 0), Box::new(Shared(self.connection.clone(), key))))
    }

    fn writes_edges(&self) -> bool {
        self.writes_edges
    }

    fn expose(&self, address: usize, bytes: usize, _: bool) -> Result<(Area, Option<Guard>)> {
        if bytes >= 2 * HUGE_PAGE_BYTES && self.count_use(address, bytes) == USES_BEFORE_COLLAPSE {
            collapse(address..address.saturating_add(bytes));
        }
        Ok((Area::new(Space::Process, 0, address as u64, bytes as u64), None))
    }
}
