//! The exchange in PMI-1's lines of text. The conversation stays open until the process exits, since an
//! MPI that starts later goes on with it.
#![allow(unsafe_code)]

use super::KEY;
use dpucoll_common::launcher::{Placement, variable};
use dpucoll_common::lock;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Mutex;

struct Conversation(BufReader<File>);

/// With the process that began it.
static UNFINISHED: Mutex<Option<(Conversation, u32)>> = Mutex::new(None);

impl Conversation {
    /// The value of a field in the next line.
    fn hear(&mut self, field: &str) -> Option<String> {
        let mut line = String::new();
        self.0.read_line(&mut line).ok()?;
        line.split_whitespace().find_map(|word| word.strip_prefix(field)).map(String::from)
    }

    fn ask(&mut self, command: &str, field: &str) -> Option<String> {
        let line = format!("cmd={command}\n");
        rustix::net::send(self.0.get_ref(), line.as_bytes(), rustix::net::SendFlags::NOSIGNAL)
            .ok()?;
        self.hear(field)
    }

    /// Also returns the job's size.
    fn open(placement: &Placement) -> Option<(Self, u32)> {
        if let Some(socket) = variable("PMI_FD") {
            // SAFETY: the launcher left this descriptor open; if it has been closed, copying it fails.
            let socket = unsafe { BorrowedFd::borrow_raw(socket.parse::<u16>().ok()?.into()) };
            return Some((
                Self(BufReader::new(socket.try_clone_to_owned().ok()?.into())),
                placement.size?,
            ));
        }
        let socket = OwnedFd::from(TcpStream::connect(variable("PMI_PORT")?).ok()?);
        let mut conversation = Self(BufReader::new(socket.into()));
        conversation.ask(&format!("initack pmiid={}", placement.rank), "cmd=initack")?;
        let size = conversation.hear("size=")?.parse().ok()?;
        conversation.hear("rank=").and(conversation.hear("debug="))?;
        Some((conversation, size))
    }
}

pub fn exchange(placement: &Placement, own: &str) -> Option<(String, u32)> {
    let (mut conversation, size) = Conversation::open(placement)?;
    conversation.ask("init pmi_version=1 pmi_subversion=1", "rc=0")?;
    let job = conversation.ask("get_my_kvsname", "kvsname=")?;
    let place = format!("kvsname={job} key={}", KEY.to_str().ok()?);
    if placement.rank == 0 {
        conversation.ask(&format!("put {place} value={own}"), "rc=0")?;
    }
    conversation.ask("barrier_in", "cmd=barrier_out")?;
    let text = conversation.ask(&format!("get {place}"), "value=")?;
    *lock(&UNFINISHED) = Some((conversation, std::process::id()));
    // SAFETY: the handler only uses a static of this library, and runs before that is unloaded.
    unsafe { libc::atexit(finish) };
    Some((text, size))
}

/// A launcher takes a process that exits in mid-conversation to have crashed.
extern "C" fn finish() {
    if let Some((mut conversation, process)) = lock(&UNFINISHED).take()
        && process == std::process::id()
        && super::mpich::Running::find().is_none()
    {
        conversation.ask("finalize", "cmd=");
    }
}
