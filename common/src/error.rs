//! The one error type, which travels from the agent to the caller unchanged.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The result of a dpucoll call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of an [`Error`]. The numbers are the C API's status codes.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::FromRepr,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[repr(u16)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or setting is wrong.
    InvalidArgument = 1,
    /// This rank's agent cannot be reached, or has ended.
    AgentUnavailable = 2,
    /// Two ranks made calls that disagree.
    Mismatch = 3,
    /// A member of the team died or left.
    RankLost = 4,
    /// Another node's agent died, or the link to it failed.
    NodeLost = 5,
    /// The operation's time ran out.
    TimedOut = 6,
    /// A member aborted the team.
    Aborted = 7,
    /// A stated limit or quota was reached.
    LimitReached = 8,
    /// The agent could not read or write a buffer.
    MemoryAccess = 9,
    /// A secret, token or permission was refused.
    Denied = 10,
    /// The other side broke the protocol, or speaks another version.
    Protocol = 11,
    /// The operating system or the RDMA device refused a request.
    #[serde(other)]
    System = 12,
}

impl ErrorKind {
    #[doc(hidden)]
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into(), rank: None }
    }
}

/// What went wrong, to whom, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    rank: Option<u32>,
}

impl Error {
    /// The cause, for programs to act on.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The team's rank that is at fault, where there is one.
    pub fn rank(&self) -> Option<u32> {
        self.rank
    }

    #[doc(hidden)]
    pub fn blaming(self, rank: u32) -> Self {
        Self { rank: Some(rank), ..self }
    }

    #[doc(hidden)]
    pub fn within(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Turns another library's error into ours.
pub trait Context<T> {
    fn or_fail(self, kind: ErrorKind, doing: impl fmt::Display) -> Result<T>;
}

impl<T, E: fmt::Display> Context<T> for Result<T, E> {
    fn or_fail(self, kind: ErrorKind, doing: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| kind.because(format!("{doing}: {cause}")))
    }
}

/// A TOML error without the line that it quotes, which may hold a secret.
pub fn without_excerpt(error: impl fmt::Display) -> String {
    let is_excerpt = |line: &str| {
        line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()).starts_with('|')
    };
    error.to_string().lines().filter(|line| !is_excerpt(line)).collect::<Vec<_>>().join(": ")
}

/// Makes an [`Error`] of the named kind from a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($text:tt)+) => { $crate::ErrorKind::$kind.because(format!($($text)+)) };
}

/// Returns an [`Error`] of the named kind unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($text:tt)+) => {
        if !$condition {
            return Err($crate::error!($kind, $($text)+).into());
        }
    };
}
