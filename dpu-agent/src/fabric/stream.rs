//! The bytes of a TCP link, in the clear or through TLS.

use dpucoll_common::line::Line;
use dpucoll_common::memory::{Part, Window, gather, send_parts, set_low_water};
use std::io;
use std::os::fd::AsFd;

/// What TLS takes at once.
const PLAINTEXT_BYTES: usize = 60 << 10;

pub struct Stream {
    pub line: Line,
    /// A host may write to a window at any time, so TLS gets a copy.
    plaintext: Vec<u8>,
}

impl Stream {
    pub fn new(line: Line) -> io::Result<Self> {
        let socket = socket2::SockRef::from(&line);
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        // Keeps bulk data out of the kernel's queue, where messages could not overtake it.
        socket.set_tcp_notsent_lowat(512 << 10)?;
        // BBR misjudges a link that is full both ways, and leaves some of it idle. Anyone may ask for Reno.
        if socket.tcp_congestion()?.starts_with(b"bbr") {
            socket.set_tcp_congestion(b"reno")?;
        }
        Ok(Self { line, plaintext: Vec::new() })
    }

    /// Returns how much of the parts it has taken.
    pub fn write(&mut self, parts: &[Part<'_>]) -> io::Result<usize> {
        if !self.line.is_encrypted() {
            return send_parts(self.line.as_fd(), parts);
        }
        self.line.flush()?;
        gather(parts, PLAINTEXT_BYTES, &mut self.plaintext);
        // The next call meets any error again.
        self.line.send(&self.plaintext, &[]).inspect(|_| _ = self.line.flush())
    }

    pub fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.line.read(into)
    }

    /// Reads into `window` after its first `filled` bytes, and perhaps on into `after`.
    pub fn read_into(
        &mut self,
        window: &Window,
        filled: usize,
        after: &mut [u8],
    ) -> io::Result<usize> {
        if !self.line.is_encrypted() {
            return window.receive(filled, self.line.as_fd(), after);
        }
        let rest = window.part(filled, 16 << 10);
        self.plaintext.resize(rest.len(), 0);
        let read = self.line.read(&mut self.plaintext)?;
        rest.write(&self.plaintext[..read]);
        Ok(read)
    }

    /// Has the socket wake its thread only once it holds this much. With TLS some may have been read already.
    pub fn wake_at(&self, bytes: usize) -> bool {
        !self.line.is_encrypted() && set_low_water(self.line.as_fd(), bytes).is_ok()
    }
}
