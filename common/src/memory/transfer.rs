//! System calls that move a window's bytes to and from sockets and other processes.

use super::Window;
use libc::iovec;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

/// Bytes to send, from a slice or a window.
#[repr(transparent)]
pub struct Part<'a>(iovec, PhantomData<&'a [u8]>);

impl<'a> Part<'a> {
    pub fn of_slice(bytes: &'a [u8]) -> Self {
        Self(
            iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() },
            PhantomData,
        )
    }

    pub fn of_window(window: &'a Window, skip: usize) -> Self {
        Self(window.rest(skip), PhantomData)
    }
}

/// Replaces `bytes` with the first `most` of the parts'.
pub fn gather(parts: &[Part<'_>], most: usize, bytes: &mut Vec<u8>) {
    bytes.clear();
    bytes.reserve(most);
    for Part(part, _) in parts {
        let len = part.iov_len.min(most - bytes.len());
        // SAFETY: the part is live memory, and the room has been reserved.
        unsafe {
            bytes.as_mut_ptr().add(bytes.len()).copy_from(part.iov_base.cast(), len);
            bytes.set_len(bytes.len() + len);
        }
    }
}

fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Sends as much as the socket takes without blocking.
pub fn send_parts(socket: BorrowedFd<'_>, parts: &[Part<'_>]) -> io::Result<usize> {
    // SAFETY: a zeroed header is valid, each part is an iovec of live memory, and it is only read.
    checked(unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        message.msg_iov = parts.as_ptr().cast_mut().cast();
        message.msg_iovlen = parts.len();
        libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL)
    })
}

/// Makes a socket count as readable only once it holds this much.
pub fn set_low_water(socket: BorrowedFd<'_>, bytes: usize) -> io::Result<usize> {
    let value = bytes as libc::c_int;
    // SAFETY: the option's value is an int, which is only read.
    checked(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_RCVLOWAT,
            (&raw const value).cast(),
            4,
        )
    } as isize)
}

impl Window {
    fn rest(&self, skip: usize) -> iovec {
        let skip = skip.min(self.len);
        iovec { iov_base: self.as_ptr().wrapping_add(skip).cast(), iov_len: self.len - skip }
    }

    /// Reads from a socket into this window from `skip` on, and then into `overflow`.
    pub fn receive(
        &self,
        skip: usize,
        socket: BorrowedFd<'_>,
        overflow: &mut [u8],
    ) -> io::Result<usize> {
        let parts = [
            self.rest(skip),
            iovec { iov_base: overflow.as_mut_ptr().cast(), iov_len: overflow.len() },
        ];
        // SAFETY: both ranges are live and writable.
        checked(unsafe { libc::readv(socket.as_raw_fd(), parts.as_ptr(), 2) })
    }
}

/// A way into another process's ordinary memory.
#[derive(Debug)]
pub enum ProcessMemory {
    /// Cross-memory attach, by process id.
    Attached(libc::pid_t),
    /// The `/proc/self/mem` that the process opened and passed to us.
    File(OwnedFd),
}

impl ProcessMemory {
    pub fn read(&self, address: u64, into: &Window) -> io::Result<()> {
        // SAFETY: the local range is a live window; the kernel checks the remote one.
        in_full(address, into, |local, remote| unsafe {
            match self {
                Self::Attached(pid) => libc::process_vm_readv(*pid, &local, 1, &remote, 1, 0),
                Self::File(file) => {
                    libc::preadv(file.as_raw_fd(), &local, 1, remote.iov_base as i64)
                }
            }
        })
    }

    pub fn write(&self, address: u64, from: &Window) -> io::Result<()> {
        // SAFETY: as in `read`.
        in_full(address, from, |local, remote| unsafe {
            match self {
                Self::Attached(pid) => libc::process_vm_writev(*pid, &local, 1, &remote, 1, 0),
                Self::File(file) => {
                    libc::pwritev(file.as_raw_fd(), &local, 1, remote.iov_base as i64)
                }
            }
        })
    }
}

fn in_full(address: u64, window: &Window, step: impl Fn(iovec, iovec) -> isize) -> io::Result<()> {
    let mut done = 0;
    while done < window.len {
        let local = window.rest(done);
        let remote = iovec { iov_base: address.wrapping_add(done as u64) as *mut _, ..local };
        match checked(step(local, remote)) {
            Ok(0) => return Err(io::Error::from_raw_os_error(libc::ESRCH)),
            Ok(moved) => done += moved,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
