//! Frames over a TCP stream. Without TLS, bulk bodies go from and to their windows with no copy of ours.

use super::link::{Inbound, Link, check_backlog, closed_by_peer};
use super::stream::Stream;
use crate::transfer::{Finished, Readiness, WorkId};
use crate::wire::{FrameKind, HEADER_BYTES, Header, Message};
use dpucoll_common::error::Context;
use dpucoll_common::line::Line;
use dpucoll_common::memory::{Part, Window};
use dpucoll_common::{ErrorKind, Result, error};
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

/// Small, because a bulk body that is read ahead into it is copied twice.
const READ_AHEAD_BYTES: usize = 8 << 10;
/// A small operation's largest chunk.
const MESSAGE_READ_BYTES: usize = 64 << 10;
/// One turn moves no more than this each way, so that other work gets its turn.
const TURN_BYTES: usize = 1 << 20;

struct Bulk {
    header: Header,
    window: Window,
    work: WorkId,
}

enum Reading {
    Header,
    Message { message: Message, left: usize },
    Destination { window: Window, work: WorkId, filled: usize },
    Discarding { left: usize },
}

#[derive(PartialEq, Eq)]
enum Writing {
    Open,
    Blocked,
    Ended,
}

pub struct TcpLink {
    stream: Stream,
    messages: VecDeque<u8>,
    bulk: VecDeque<Bulk>,
    /// Bytes already sent of the first bulk frame.
    started: usize,
    writing: Writing,
    is_hanging_up: bool,
    reading: Reading,
    read_ahead: Box<[u8]>,
    unread: std::ops::Range<usize>,
    is_readable: bool,
    /// How many bytes must have arrived for the socket to wake the driver.
    low_water: usize,
}

impl TcpLink {
    pub fn new(line: Line) -> io::Result<Self> {
        Ok(Self {
            stream: Stream::new(line)?,
            messages: VecDeque::new(),
            bulk: VecDeque::new(),
            started: 0,
            writing: Writing::Open,
            is_hanging_up: false,
            reading: Reading::Header,
            read_ahead: vec![0; READ_AHEAD_BYTES].into(),
            unread: 0..0,
            is_readable: true,
            low_water: 1,
        })
    }

    fn has_output(&self) -> bool {
        !(self.messages.is_empty() && self.bulk.is_empty()) || self.stream.line.needs_flush()
    }

    /// Writes the rest of a started bulk frame, or else all messages and the next bulk frames.
    fn write_once(&mut self, finished: &mut Vec<Finished>) -> io::Result<usize> {
        let (messages, frames) = match self.started {
            0 => (&*self.messages.make_contiguous(), 4),
            _ => (&[][..], 1),
        };
        let mut parts = SmallVec::<[Part<'_>; 9]>::new();
        parts.push(Part::of_slice(messages));
        for frame in self.bulk.iter().take(frames) {
            parts.push(Part::of_slice(
                &bytemuck::bytes_of(&frame.header)[self.started.min(HEADER_BYTES)..],
            ));
            parts.push(Part::of_window(&frame.window, self.started.saturating_sub(HEADER_BYTES)));
        }
        let written = self.stream.write(&parts)?;
        let of_messages = written.min(messages.len());
        drop(parts);

        self.messages.drain(..of_messages);
        self.started += written - of_messages;
        while let Some(frame) =
            self.bulk.pop_front_if(|frame| self.started >= HEADER_BYTES + frame.window.len())
        {
            self.started -= HEADER_BYTES + frame.window.len();
            finished.push(Finished { work: frame.work, outcome: Ok(()) });
        }
        Ok(written)
    }

    fn read_once(&mut self) -> io::Result<usize> {
        self.read_ahead.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        if let Reading::Message { message, left } = &mut self.reading
            && *left > READ_AHEAD_BYTES
        {
            let start = message.body.len();
            message.body.resize(start + (*left).min(MESSAGE_READ_BYTES), 0);
            let read = self.stream.read(&mut message.body[start..]);
            message.body.truncate(start + read.as_ref().unwrap_or(&0));
            return read.inspect(|read| *left -= read);
        }
        let Reading::Destination { window, filled, .. } = &mut self.reading else {
            let read = self.stream.read(&mut self.read_ahead[self.unread.end..])?;
            self.unread.end += read;
            return Ok(read);
        };
        // Just the next header, so that the body behind it needs no copy either.
        let read = self.stream.read_into(window, *filled, &mut self.read_ahead[..HEADER_BYTES])?;
        let arrived = read.min(window.len() - *filled);
        *filled += arrived;
        self.unread.end = read - arrived;
        Ok(read)
    }

    /// Takes every frame, and part of a frame, out of what has been read.
    fn parse(&mut self, inbound: &mut Inbound<'_>) -> Result<()> {
        loop {
            let bytes = &self.read_ahead[self.unread.clone()];
            let (taken, left) = match &mut self.reading {
                Reading::Header => {
                    let Some(header) = bytes.first_chunk() else { return Ok(()) };
                    let (header, kind) = Header::parse(header)?;
                    self.reading = Reading::body_of(header, kind, inbound);
                    self.unread.start += HEADER_BYTES;
                    continue;
                }
                Reading::Message { message, left } => {
                    let taken = bytes.len().min(*left);
                    message.body.extend_from_slice(&bytes[..taken]);
                    *left -= taken;
                    (taken, *left)
                }
                Reading::Destination { window, filled, .. } => {
                    let rest = window.part(*filled, bytes.len());
                    rest.write(bytes);
                    *filled += rest.len();
                    (rest.len(), window.len() - *filled)
                }
                Reading::Discarding { left } => {
                    let taken = bytes.len().min(*left);
                    *left -= taken;
                    (taken, *left)
                }
            };
            self.unread.start += taken;
            if left > 0 {
                return Ok(());
            }
            match std::mem::replace(&mut self.reading, Reading::Header) {
                Reading::Message { message, .. } if message.kind == FrameKind::LastWords => {
                    self.writing = Writing::Ended;
                    return Err(closed_by_peer(&message.body));
                }
                Reading::Message { message, .. } => inbound.messages.push(message),
                Reading::Destination { work, .. } => {
                    inbound.finished.push(Finished { work, outcome: Ok(()) })
                }
                Reading::Header | Reading::Discarding { .. } => {}
            }
        }
    }
}

impl Reading {
    fn body_of(header: Header, kind: FrameKind, inbound: &mut Inbound<'_>) -> Self {
        let left = header.len as usize;
        match kind {
            FrameKind::Heartbeat => Self::Discarding { left },
            FrameKind::Bulk => match (inbound.destination_of)(inbound.peer, &header) {
                Some((window, work)) => Self::Destination { window, work, filled: 0 },
                None => Self::Discarding { left },
            },
            _ => Self::Message {
                message: Message { peer: inbound.peer.clone(), kind, header, body: Vec::new() },
                left,
            },
        }
    }
}

impl Link for TcpLink {
    fn wakeup_file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.stream.line.as_fd())
    }

    fn note_wakeup(&mut self) {
        self.is_readable = true;
        if self.writing == Writing::Blocked {
            self.writing = Writing::Open;
        }
    }

    fn arm(&mut self) -> Readiness {
        // One wake-up for the rest of a chunk, and not one for each packet.
        let wanted = match &self.reading {
            Reading::Destination { window, filled, .. } => {
                (window.len() - filled).clamp(1, 256 << 10)
            }
            _ => 1,
        };
        if wanted != self.low_water && self.stream.wake_at(wanted) {
            self.low_water = wanted;
        }
        let can_write = self.writing == Writing::Open && self.has_output();
        if self.is_readable || can_write { Readiness::Busy } else { Readiness::Armed }
    }

    fn is_streaming(&self) -> bool {
        self.writing == Writing::Blocked || matches!(self.reading, Reading::Destination { .. })
    }

    fn is_idle(&self) -> bool {
        let is_between_frames = matches!(self.reading, Reading::Header) && self.low_water == 1;
        is_between_frames && !(self.is_readable || self.has_output() || self.is_hanging_up)
    }

    fn send(&mut self, header: &Header, body: &[u8]) {
        self.messages.extend(bytemuck::bytes_of(header));
        self.messages.extend(body);
    }

    fn send_bulk(&mut self, header: &Header, window: Window, work: WorkId) {
        self.bulk.push_back(Bulk { header: *header, window, work });
    }

    fn flush(&mut self, finished: &mut Vec<Finished>) -> Result<usize> {
        check_backlog(self.messages.len())?;
        let mut total = 0;
        while self.writing == Writing::Open && self.has_output() && total < TURN_BYTES {
            match self.write_once(finished) {
                Ok(written) => total += written,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.writing = Writing::Blocked
                }
                // `receive` reports the break, after whatever the peer sent before it.
                Err(_) => (self.writing, self.is_readable) = (Writing::Ended, true),
            }
        }
        if self.is_hanging_up && self.writing == Writing::Open && !self.has_output() {
            self.writing = Writing::Ended;
            rustix::net::shutdown(&self.stream.line, rustix::net::Shutdown::Write)
                .or_fail(ErrorKind::NodeLost, "cannot hang up")?;
        }
        Ok(total)
    }

    fn receive(&mut self, inbound: &mut Inbound<'_>) -> Result<usize> {
        let mut total = 0;
        while self.is_readable && total < TURN_BYTES {
            match self.read_once() {
                Ok(0) => {
                    self.writing = Writing::Ended;
                    return Err(closed_by_peer(&[]));
                }
                Ok(read) => total += read,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_readable = false,
                Err(error) => return Err(error!(NodeLost, "{error}")),
            }
            self.parse(inbound)?;
        }
        Ok(total)
    }

    fn hang_up(&mut self) {
        self.is_hanging_up = true;
    }

    fn close(mut self: Box<Self>, why: &str) -> Vec<WorkId> {
        // No frame can come in the middle of another.
        if self.writing != Writing::Ended && self.started == 0 {
            let mut header = Header::new(FrameKind::LastWords, Default::default());
            header.len = why.len() as u32;
            self.send(&header, why.as_bytes());
            let _ = self.stream.write(&[Part::of_slice(self.messages.make_contiguous())]);
        }
        let destination = match self.reading {
            Reading::Destination { work, .. } => Some(work),
            _ => None,
        };
        self.bulk.iter().map(|frame| frame.work).chain(destination).collect()
    }
}
