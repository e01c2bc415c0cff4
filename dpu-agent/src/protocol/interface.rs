//! What goes into the protocol, and what comes out.

use super::group::Group;
pub use super::session_id::SessionId;
use super::status::Record;
use crate::schedule::Program;
use crate::wire::{Credential, Header, Message, Notice, Offer, Peer, Subject, TeamKey};
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::{INLINE_BYTES, OperationId};
use dpucoll_common::rounds::Latency;
use dpucoll_common::team::JoinRequest;
use dpucoll_common::types::Kind;
use dpucoll_common::{Error, ErrorKind, Result};
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A host's descriptor, from when it is accepted until it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId {
    pub session: SessionId,
    pub slot: u32,
}

/// A session's own number for one of its teams.
pub type TeamHandle = u32;

pub type OperationKey = (TeamKey, OperationId);

/// The agent's settings that the protocol goes by.
pub struct Config {
    pub address: Peer,
    /// It works for teams that have no rank here: it is an aggregator, or a card.
    pub is_helper: bool,
    /// Its own helper or, for an aggregator, the one above it.
    pub offer: Option<Offer>,
    pub rack: Option<String>,
    pub chunk_bytes: usize,
    pub shards: u8,
    pub teams_per_session: usize,
    pub aggregated_teams: usize,
    pub join_timeout: Duration,
    /// How much of one session's small operations may be under way without credit.
    pub early_bytes: u64,
    /// A random number, from which the teams that meet here are numbered.
    pub first_serial: u64,
}

/// One rank's operation, checked.
pub struct Post {
    pub request: RequestId,
    pub id: OperationId,
    pub call: Call,
    /// Whether the agent maps its input, and its output.
    pub mapped: [bool; 2],
    /// In its larger buffer.
    pub bytes: u64,
    pub timeout: Option<Duration>,
    /// Its timeout runs only while a rank is missing, and starts anew when a collective finishes.
    pub is_patient: bool,
    /// Its input is the sum of all the local ranks', and the others post nothing.
    pub is_for_node: bool,
    /// It has no buffers, since another rank of the node posts their sum.
    pub is_bystander: bool,
    /// When nothing on the host's side held it back any more.
    pub arrived: Instant,
}

/// A rank's own count of its ordinary operations, since those that its node engine ran never came here.
#[derive(Clone, Copy)]
pub struct OwnCount {
    pub made: u64,
    pub first_unfinished: Option<u64>,
}

/// An operation in which a rank waits in its node engine.
pub struct Stall {
    pub sequence: u64,
    pub collective: Option<Kind>,
    pub bytes: u64,
    pub waited: Duration,
    /// A bit for each local member that it waits for, in rank order.
    pub missing: [u8; INLINE_BYTES],
    /// Set if it is not of this team, but of one that its ranks keep to themselves.
    pub communicator: Option<Arc<str>>,
}

pub enum Question {
    AwaitTeam,
    Abort,
    Rename(Arc<str>),
    /// With the first rank that the answer covers.
    Shrink(u64, OwnCount),
    Stalled(Stall),
    /// A stall has ended well.
    Resumed(Stall),
    /// With the timeout, if that is why.
    GiveUp(Stall, Option<Duration>),
    /// With the tag.
    Probe(u64),
    /// An operation that failed its checks. The other ranks would wait for it for ever.
    Invalid(Error),
}

/// What the data path says of an operation. Any but `Broke` is its last word.
pub enum Progress {
    Finished,
    Broke(Error),
    /// It was cancelled, and nothing touches its buffers any more.
    Drained,
}

pub enum Event {
    Opened {
        session: SessionId,
        host: String,
    },
    /// A team with an id of its own comes with its credential.
    Join {
        session: SessionId,
        handle: TeamHandle,
        request: Result<Box<(JoinRequest, Credential)>>,
    },
    Leave {
        session: SessionId,
        handle: TeamHandle,
    },
    Ask {
        request: RequestId,
        handle: TeamHandle,
        question: Question,
    },
    Post {
        handle: TeamHandle,
        post: Post,
    },
    /// An operation waits for its trigger or its chain. It comes again as `Released`.
    Held {
        request: RequestId,
        handle: TeamHandle,
        id: OperationId,
    },
    /// With the outcome of what it waited for.
    Released(Post, Result<()>),
    /// `how` completes "rank 3 …".
    Closed {
        session: SessionId,
        how: String,
    },
    Frame(Message),
    Connected(Peer, Latency),
    LinkLost(Peer, Error),
    /// A dial has failed for these teams.
    Unreachable(Peer, Vec<TeamKey>, Error),
    Progress(OperationKey, Progress),
    /// For one of a team's agents, which may be this one.
    Tell(TeamKey, Peer, Box<Notice>),
    /// No team forms from now on.
    Draining,
    /// About ten times a second.
    Tick,
}

/// What a team knows of a peer that it dials.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Expectation {
    /// It has known the team.
    Member,
    /// It runs, but its ranks may not have joined yet.
    Running,
    /// It may not have started yet.
    Starting,
}

/// Where an operation stands among those of its team that move by credit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precedence {
    First,
    Following,
    /// It may finish the chunks that it has, and start no more.
    Waiting,
}

/// How far an operation may go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// Some rank may not have posted it. It cannot finish, and only an early one moves.
    Unagreed,
    /// It is early on every node.
    Free,
    /// Receivers give credit.
    Credited(Precedence),
}

pub struct Start {
    pub key: OperationKey,
    pub group: Arc<Group>,
    pub program: Arc<Program>,
    /// The local ranks', in rank order.
    pub requests: SmallVec<[RequestId; 4]>,
    /// All its chunks start at once, and are sent without waiting for credit.
    pub is_early: bool,
    pub pace: Pace,
    /// If it is divided among shards, which make connections of their own.
    pub credential: Option<Credential>,
}

pub enum Reply {
    /// An operation's result is in its output.
    Done,
    Bytes(Vec<u8>),
    Failed(Error),
}

pub type Body = SmallVec<[u8; 48]>;

pub enum Effect {
    /// The request's buffers are its host's again.
    Reply(RequestId, Reply),
    /// A held operation need not wait for its trigger any more.
    Release(RequestId),
    Connect {
        peer: Peer,
        team: TeamKey,
        credential: Credential,
        expectation: Expectation,
    },
    /// If the peer is still being dialled, the team no longer cares, and its frames are dropped.
    Withdraw(Peer, TeamKey),
    /// To a peer that is neither connected nor being dialled, nothing is sent.
    Send(Peer, Header, Body),
    Start(Start),
    Pace(OperationKey, Pace),
    /// A small chunk, for an operation that has started.
    Chunk(Message),
    Cancel(OperationKey),
    News(News),
}

/// For logs and metrics.
#[allow(clippy::large_enum_variant, reason = "the large one comes with every operation")]
pub enum News {
    Finished(Record),
    /// One rank has waited long in an operation that the ranks did themselves.
    Waited(Record),
    /// The sessions of a team's ranks here.
    Formed(Vec<SessionId>),
    Inquiry {
        team: TeamKey,
        from: Peer,
        number: u64,
        subject: Subject,
    },
    Answer {
        from: Peer,
        number: u64,
        answer: serde_json::Value,
    },
    TeamFailed(Arc<str>, Error),
    Refused(ErrorKind),
    NoHelper(Peer, Error),
    UnknownNotice(Peer),
}

pub type Effects = VecDeque<Effect>;
