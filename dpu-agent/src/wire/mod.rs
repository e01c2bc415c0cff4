//! The messages between agents, and their encoding. `docs/protocol.md` says what they mean.

mod frame;
mod handshake;
mod names;
mod notice;
mod runs;

pub use dpucoll_common::signature::Signature;
pub use frame::{FrameKind, HEADER_BYTES, Header, Message, Position};
pub use handshake::{Answer, Hello, Transport, VERSIONS};
pub use names::{Credential, NodeId, Peer, ShardId, TeamKey};
pub use notice::{
    Enrolment, Notice, Offer, Overrides, Roster, Shrink, Standing, Subject, Survivors, Tuning,
};
