//! What agents send each other: a fixed little-endian header, and a body.

use super::names::{Peer, TeamKey};
use bytemuck::{Pod, Zeroable};
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::{Result, ensure};

/// The largest body. It holds the largest chunk, or the roster of the largest team.
const MAX_BODY_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum FrameKind {
    Heartbeat = 1,
    /// A notice, as JSON.
    Notice = 2,
    /// One round of an operation's agreement.
    Signature = 3,
    /// A signature, and the counts that the sender's ranks have for the receiver's.
    Counts = 4,
    /// The receiver has room for every chunk up to `position`.
    Credit = 5,
    /// A small chunk, sent without credit.
    Eager = 6,
    /// A chunk that goes straight to where the receiver has made room for it.
    Bulk = 7,
    /// Why the sender is dropping a TCP connection, as text.
    LastWords = 8,
}

/// A chunk of a flow. Every node starts an operation's chunks in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct Position {
    pub chunk: u64,
    pub flow: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    kind: u32,
    pub len: u32,
    pub team: TeamKey,
    pub operation: OperationId,
    pub position: Position,
}

pub const HEADER_BYTES: usize = size_of::<Header>();
const _: () = assert!(HEADER_BYTES == 64);

impl Header {
    pub fn new(kind: FrameKind, team: TeamKey) -> Self {
        Self { kind: kind as u32, team, ..Self::zeroed() }
    }

    /// Reads a header that came off the wire. A frame that only a later version knows counts as a heartbeat.
    pub fn parse(bytes: &[u8; HEADER_BYTES]) -> Result<(Self, FrameKind)> {
        let header: Self = bytemuck::pod_read_unaligned(bytes);
        let kind = FrameKind::from_repr(header.kind).unwrap_or(FrameKind::Heartbeat);
        let len = header.len as usize;
        ensure!(
            len <= MAX_BODY_BYTES,
            Protocol,
            "a frame of {len} bytes is over the limit of {MAX_BODY_BYTES}"
        );
        Ok((header, kind))
    }
}

/// A frame of any kind but bulk, as received.
#[derive(Debug)]
pub struct Message {
    pub peer: Peer,
    pub kind: FrameKind,
    pub header: Header,
    pub body: Vec<u8>,
}
