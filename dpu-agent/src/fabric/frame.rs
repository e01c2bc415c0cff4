//! What agents send each other: a fixed little-endian header, and a body.

use crate::schedule::{NodeId, Tuning};
use bytemuck::{Pod, Zeroable};
use dpucoll_common::auth::Key;
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, Result, ensure, error};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The largest body. It holds the largest chunk, or the roster of the largest team.
pub const MAX_BODY_BYTES: usize = 8 << 20;

/// Another agent, named by the address that it advertises.
pub type Peer = Arc<str>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum FrameKind {
    Heartbeat = 1,
    /// A [`Notice`], as JSON.
    Notice = 2,
    /// One round of an operation's verdict.
    Signature = 3,
    /// A signature, and the counts that the sender's ranks have for the receiver's.
    Counts = 4,
    /// The receiver has room for every chunk up to `position`.
    Credit = 5,
    /// A small chunk, sent without credit.
    Eager = 6,
    /// A chunk that lands where the receiver has made room for it.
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
    /// Derived from the team's token, which is never sent.
    pub team: Key,
    pub operation: OperationId,
    pub position: Position,
}

pub const HEADER_BYTES: usize = size_of::<Header>();
const _: () = assert!(HEADER_BYTES == 64);

impl Header {
    pub fn new(kind: FrameKind, team: Key) -> Self {
        Self { kind: kind as u32, team, ..Self::zeroed() }
    }

    /// Reads a header that came off the wire.
    pub fn parse(bytes: &[u8; HEADER_BYTES]) -> Result<(Self, FrameKind)> {
        let header: Self = bytemuck::pod_read_unaligned(bytes);
        let kind = FrameKind::from_repr(header.kind)
            .ok_or_else(|| error!(Protocol, "unknown frame {}", header.kind))?;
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

/// Who is where in a team that has formed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roster {
    pub agents: Vec<Peer>,
    /// For each rank, its index in `agents`.
    pub agent_of: Vec<u32>,
    pub tuning: Tuning,
}

/// One rank's arrival at the agent where its team meets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Enrolment {
    pub rank: Rank,
    pub size: u32,
    pub tuning: Tuning,
    /// Why the rank cannot join after all, so that the others stop waiting for it.
    pub refusal: Option<Error>,
    #[serde(default)]
    pub is_lazy: bool,
}

/// News about a team.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    Enrol(Enrolment),
    /// To the meeting agent: the team cannot form.
    Abandon(Error),
    Formed(Roster),
    /// From the meeting agent: the team will not form.
    Refused(Error),
    /// The team has failed. The receiver tells its own neighbours.
    Failed(Error),
    /// A rank has died, having finished the ordinary operations before `sequence`.
    Doomed {
        sequence: u64,
        cause: Error,
    },
    /// The sender's ranks have all left, and it has forgotten the team.
    Retired(Error),
    /// Asks which of the receiver's ranks have not posted an operation.
    RollCall(OperationId),
    Absent(OperationId, Vec<Rank>),
    /// From the meeting agent to an aggregator, and its answer: whether it serves the team.
    Reserve(Roster),
    Reserved(bool),
    Shrink(Ballot),
}

/// Some of a team's ranks, and how many ordinary operations all of them completed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survivors {
    pub ranks: Vec<Rank>,
    pub completed: u64,
}

/// The three things that each node says, once each, as a team shrinks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Ballot {
    /// Its own survivors, and the nodes that it cannot reach.
    Vote(Survivors, Vec<NodeId>),
    Proposal(Survivors),
    Ready,
}
