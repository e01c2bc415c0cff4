//! How a node's ranks come to hold one segment, with no file, no right over each other, and no help from the agent.
//!
//! The first to bind an abstract socket, whose name only they know, makes the segment and passes it to each process
//! of its user that connects. No step waits. Ranks in different network namespaces never meet, and use the agent.

use super::segment::Segment;
use crate::Session;
use dpucoll_common::auth::Key;
use dpucoll_common::control::peer_credentials;
use dpucoll_common::line::Line;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

enum State {
    Apart,
    Serving { listener: OwnedFd, file: OwnedFd, unserved: u32 },
    Asking(Line),
    Over,
}

/// One rank's part in it.
pub struct Sharing {
    name: String,
    place: u32,
    places: u32,
    state: State,
    segment: Option<Arc<Segment>>,
    /// The session whose agent is to reach the segment too.
    session: Option<Session>,
}

fn is_own_user(socket: &OwnedFd) -> bool {
    peer_credentials(socket.as_fd())
        .is_ok_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

impl Sharing {
    /// If every rank makes this many steps, with a barrier between each two, it is over.
    pub const STEPS: usize = 4;

    /// `secret` is the same on the node's `places` ranks, each of which has another `place`.
    pub fn new(secret: Key, place: u32, places: u32) -> Self {
        let name =
            format!("dpucoll-node-{:032x}", u128::from_le_bytes(secret.derive("meeting", &[]).0));
        Self { name, place, places, state: State::Apart, segment: None, session: None }
    }

    /// For a job whose ranks will [pool](super::Pool) their calls.
    pub fn with_agent(self, session: Session) -> Self {
        Self { session: Some(session), ..self }
    }

    fn open(&mut self, file: &OwnedFd) -> Option<()> {
        let segment = self.segment.insert(Segment::open(file, self.place, self.places).ok()?);
        if let Some(queue) = self.session.as_ref().map(Session::queue) {
            // Without this, the agent reaches it as it does any other memory.
            let _ = queue.allocator.register_shared(&*queue.link, file.as_fd(), segment.pools());
        }
        Some(())
    }

    /// Set once this rank has it, which may be before the others do.
    pub fn segment(&self) -> Option<&Arc<Segment>> {
        self.segment.as_ref()
    }

    /// Whether a further step would change nothing.
    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Over)
    }

    /// Does what can be done now. After an error this rank goes without the segment.
    pub fn step(&mut self) {
        self.state = match std::mem::replace(&mut self.state, State::Over) {
            State::Apart => self.bind_or_connect(),
            State::Serving { listener, file, unserved } => Some(serve(listener, file, unserved)),
            State::Asking(line) => self.receive(line),
            State::Over => None,
        }
        .unwrap_or(State::Over);
    }

    fn bind_or_connect(&mut self) -> Option<State> {
        let address = SocketAddrUnix::new_abstract_name(self.name.as_bytes()).ok()?;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None).ok()?;
        if net::bind(&socket, &address).is_ok() {
            net::listen(&socket, self.places as i32).ok()?;
            let file = Segment::create(self.places).ok()?;
            self.open(&file)?;
            return Some(State::Serving { listener: socket, file, unserved: self.places - 1 });
        }
        if net::connect(&socket, &address).is_err() {
            return Some(State::Apart);
        }
        is_own_user(&socket).then(|| State::Asking(socket.into()))
    }

    fn receive(&mut self, line: Line) -> Option<State> {
        let mut files = Vec::new();
        if let Err(error) = line.receive(&mut [0], &mut files) {
            return (error.kind() == std::io::ErrorKind::WouldBlock).then_some(State::Asking(line));
        }
        self.open(files.first()?);
        None
    }
}

fn serve(listener: OwnedFd, file: OwnedFd, mut unserved: u32) -> State {
    while unserved > 0 {
        let Ok(socket) = net::accept_with(&listener, FLAGS) else {
            return State::Serving { listener, file, unserved };
        };
        if is_own_user(&socket) && Line::from(socket).send(&[0], &[file.as_fd()]).is_ok() {
            unserved -= 1;
        }
    }
    State::Over
}
