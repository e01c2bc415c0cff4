//! The link to an agent on this machine.

use super::{Guard, Link};
use crate::connecting::connection::Connection;
use crate::memory::valgrind;
use crate::memory::vouched::Lent;
use dpucoll_common::auth::Key;
use dpucoll_common::board::{Board, Geometry, Sleeper};
use dpucoll_common::control::{Reply, Request, bell};
use dpucoll_common::descriptor::{Area, Descriptor, Space};
use dpucoll_common::memory::{Mapping, Window, Words};
use dpucoll_common::{Result, lock};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub struct LocalLink {
    connection: Arc<Connection>,
    board: Board<Words>,
    position: Mutex<u64>,
    bell: OwnedFd,
    next_key: AtomicU32,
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
        let (Reply::OpenedLocal { can_attach }, files) = connection.ask(&request, &[])? else {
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
        let watch = || pidfd_open(getpid(), PidfdFlags::empty()).ok();
        let process = (!valgrind::is_running()).then(watch).flatten();
        let lent: Vec<_> =
            memory.iter().map(AsFd::as_fd).chain(process.iter().map(AsFd::as_fd)).collect();
        connection.ask(&Request::Ready, &lent)?;
        Ok(Self { connection, board, position: Mutex::new(0), bell, next_key: AtomicU32::new(1) })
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
        let mapping = Arc::new(mapping);
        let (area, guard) = self.share(file.as_fd(), &Window::whole(mapping.clone()))?;
        mapping.populate_with_huge_pages();
        Ok((mapping, area, guard))
    }

    fn share(&self, file: BorrowedFd<'_>, part: &Window) -> Result<(Area, Guard)> {
        let key = self.next_key.fetch_add(1, Relaxed);
        self.connection.ask(&Request::Share { key }, &[file])?;
        let offset = part.as_ptr().addr() - part.mapping().as_ptr().addr();
        let area = Area::new(Space::Shared, key, offset as u64, part.len() as u64);
        Ok((area, Box::new(Shared(self.connection.clone(), key))))
    }

    fn expose(&self, memory: Lent, _: bool) -> Result<(Area, Option<Guard>)> {
        Ok((Area::new(Space::Process, 0, memory.address() as u64, memory.bytes() as u64), None))
    }
}
