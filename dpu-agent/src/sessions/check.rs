//! From a host's descriptor to a checked operation.

use super::memory::{Buffers, Memory, Word};
use crate::host::Region;
use crate::protocol::{Post, RequestId, Stall};
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::{Descriptor, Lane, Space};
use dpucoll_common::limits::MAX_NAME_BYTES;
use dpucoll_common::memory::Window;
use dpucoll_common::types::{Kind, Rank};
use dpucoll_common::{Result, ensure};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Up to this size, what a node sends does not depend on how many ranks it has.
const MOST_FOR_NODE_BYTES: u64 = 1 << 10;

/// What a host said of its place when it joined a team. The protocol holds it to that.
#[derive(Clone, Copy)]
pub struct Seat {
    pub rank: Rank,
    pub size: u32,
}

pub struct Checked {
    pub post: Post,
    pub buffers: Buffers,
    /// The result goes back in the completion.
    pub inline_output: Option<Window>,
    pub trigger: Option<Word>,
    /// Where the node's other ranks hear of its end.
    pub signal: Option<Word>,
}

pub fn operation(
    descriptor: &Descriptor,
    side: &[u8],
    request: RequestId,
    Seat { rank, size }: Seat,
    memory: &Memory<'_>,
    now: Instant,
) -> Result<Checked> {
    let call = descriptor.call(side, rank, size)?;
    let extent = call.check(rank, size)?;
    let (kind, bytes) = (call.kind, extent.input.max(extent.output));
    ensure!(
        is_on_its_lane(&call, rank, descriptor.id.lane),
        Protocol,
        "{kind} was posted on the wrong lane"
    );
    let is_bystander = descriptor.flags & Descriptor::BYSTANDER != 0;
    ensure!(
        !is_bystander || kind == Kind::Allreduce,
        Protocol,
        "only an allreduce can be combined on the host"
    );
    let input = memory.buffer(descriptor, false, if is_bystander { 0 } else { extent.input })?;
    let output = memory.buffer(descriptor, true, if is_bystander { 0 } else { extent.output })?;
    let inline_output = match &output {
        Region::Mapped(window) if descriptor.output.space()? == Space::Inline => {
            Some(window.clone())
        }
        _ => None,
    };
    let (word, is_for_node) =
        (memory.trigger(descriptor)?, descriptor.flags & Descriptor::FOR_NODE != 0);
    let (trigger, signal) = if is_for_node { (None, word) } else { (word, None) };
    let is_small_sum = kind == Kind::Allreduce && bytes <= MOST_FOR_NODE_BYTES;
    ensure!(!is_for_node || is_small_sum, Protocol, "only a small allreduce can stand for a node");
    let post = Post {
        request,
        id: descriptor.id,
        call,
        mapped: [&input, &output].map(|region| matches!(region, Region::Mapped(_))),
        bytes,
        timeout: timeout(descriptor),
        is_patient: descriptor.hints & Descriptor::PATIENT != 0,
        is_for_node,
        is_bystander,
        arrived: now,
    };
    let (session, float_modes) = (request.session, descriptor.float_modes);
    let buffers = Buffers { rank, session, input, output, bytes, float_modes };
    Ok(Checked { post, buffers, inline_output, trigger, signal })
}

pub fn timeout(descriptor: &Descriptor) -> Option<Duration> {
    (descriptor.timeout_ms > 0).then(|| Duration::from_millis(descriptor.timeout_ms.into()))
}

/// `None` if there is no side area.
pub fn name(side: Result<&[u8]>) -> Option<Arc<str>> {
    let name = side.ok().filter(|name| !name.is_empty())?;
    Some(String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).into())
}

pub fn stall(descriptor: &Descriptor, side: Result<&[u8]>) -> Stall {
    Stall {
        communicator: name(side),
        sequence: descriptor.id.sequence,
        collective: Kind::from_repr(descriptor.kind),
        bytes: descriptor.count,
        waited: Duration::from_millis(descriptor.after.into()),
        missing: descriptor.inline,
    }
}

fn is_on_its_lane(call: &Call, rank: Rank, lane: Lane) -> bool {
    match call.kind {
        Kind::Send => (lane.sender, lane.receiver) == (rank, call.root),
        Kind::Receive => (lane.sender, lane.receiver) == (call.root, rank),
        _ => lane.is_collective(),
    }
}
