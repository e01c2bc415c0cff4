//! Whether offloading a call pays. Only what every rank knows may count here.

use crate::communicators::Communicator;
use crate::lifecycle::Layer;
use dpucoll_common::types::Kind;

/// Within a node, the host MPI finishes a smaller message before the agent has woken.
const SMALLEST_ON_ONE_NODE: u64 = 256 << 10;
/// A blocking call has nothing to overlap, so it gains only where the agent's one pass beats the host
/// MPI's several: in large reductions.
const SMALLEST_BLOCKING: u64 = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Mode {
    Auto,
    Always,
    Never,
}

/// Why a call stays with the host MPI.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Reason {
    #[strum(to_string = "offload is off")]
    Off,
    #[strum(to_string = "the agent has no such collective")]
    Collective,
    #[strum(to_string = "an intercommunicator, or processes of another job")]
    Communicator,
    #[strum(to_string = "a user op")]
    UserOp,
    #[strum(to_string = "the agent has no such op on this datatype")]
    Datatype,
    #[strum(to_string = "an invalid argument")]
    Invalid,
    #[strum(to_string = "a communicator of one")]
    Alone,
    #[strum(to_string = "one node, whose memory is faster than its DPU")]
    OneNode,
    #[strum(to_string = "too small to gain within one node")]
    Small,
    #[strum(to_string = "blocking, with nothing to gain")]
    Blocking,
}

#[inline(always)]
pub fn may_block(kind: Kind, bytes: impl FnOnce() -> u64) -> bool {
    kind == Kind::Allreduce && bytes() >= SMALLEST_BLOCKING
}

/// `bytes` is the whole message, or zero where only some ranks know it.
pub fn weigh(
    layer: &Layer,
    communicator: &Communicator,
    (kind, is_blocking): (Kind, bool),
    bytes: u64,
) -> Result<(), Reason> {
    match communicator.nodes {
        _ if layer.mode == Mode::Always => Ok(()),
        1 if layer.has_remote_agents => Err(Reason::OneNode),
        1 if bytes < SMALLEST_ON_ONE_NODE => Err(Reason::Small),
        _ if is_blocking && !may_block(kind, || bytes) => Err(Reason::Blocking),
        _ => Ok(()),
    }
}
