//! What a host posts, and what it gets back.

use crate::call::{Block, Call};
use crate::types::{DataType, Kind, Op, Rank, Wire};
use crate::{Error, ErrorKind, Result, ensure, error};
use bytemuck::{Pod, Zeroable};

/// The largest payload that travels in a descriptor or a completion.
pub const INLINE_BYTES: usize = 64;

pub const SURVIVORS_PER_ANSWER: usize = 3840;

/// What a descriptor asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Verb {
    Operate = 1,
    /// Binds a new handle to the team that the side area describes.
    Join = 2,
    /// Completes once the team has formed, with its node count, its serial and its last algorithm's name.
    AwaitTeam = 3,
    /// Gives up the handle once its operations have finished.
    Leave = 4,
    Abort = 5,
    /// Completes once the survivors have agreed, with their completed operations and then a bit for
    /// each of [`SURVIVORS_PER_ANSWER`] ranks from `count` on. The sequence says how many ordinary operations the
    /// rank has made, and the trigger's value is one more than the first that the node engine did not finish.
    Shrink = 6,
    /// Completes, with its rank, once a sender waits for this rank's receive with the lane's tag.
    Probe = 7,
    /// The rank has waited `after` milliseconds in the node engine, for the local members whose bits are set in
    /// `inline`. It fails if one of them has gone, or the team has failed. Otherwise it completes with the
    /// first ranks, on any node, that are known to have died. A side area names an MPI communicator.
    Stalled = 8,
    /// Like `Stalled`, and fails the team: for such a loss or, with none, for the timeout.
    GiveUp = 9,
    /// The side area is the name under which the agent is to show the team.
    Rename = 10,
    /// Like `Stalled`, for a wait that has ended well.
    Resumed = 11,
}

/// Where the bytes of an [`Area`] are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum Space {
    Absent = 0,
    /// In the descriptor, or in the completion.
    Inline = 1,
    /// At offset `address` of the sealed memory file `key`.
    Shared = 2,
    /// At `address` in the connected process.
    Process = 3,
    /// At `address` under the RDMA key `key`.
    Remote = 4,
}

/// A range of host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Area {
    /// A shared mapping's number, or the key on the first RDMA port.
    pub key: u32,
    /// On the second RDMA port, or zero.
    pub second_key: u32,
    pub address: u64,
    /// The length, with the [`Space`] in the top byte.
    extent: u64,
}

impl Area {
    const MOST_BYTES: u64 = u64::MAX >> 8;

    pub fn new(space: Space, key: u32, address: u64, bytes: u64) -> Self {
        Self {
            key,
            second_key: 0,
            address,
            extent: (space as u64) << 56 | bytes.min(Self::MOST_BYTES),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.extent & Self::MOST_BYTES
    }

    /// Another range of the same memory.
    pub fn with_range(self, address: u64, bytes: u64) -> Self {
        Self {
            address,
            extent: self.extent & !Self::MOST_BYTES | bytes.min(Self::MOST_BYTES),
            ..self
        }
    }

    pub fn space(&self) -> Result<Space> {
        let number = (self.extent >> 56) as u32;
        Space::from_repr(number).ok_or_else(|| error!(Protocol, "unknown kind of memory {number}"))
    }
}

/// A sequence of operations that match each other in order.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Pod,
    Zeroable,
    serde::Serialize,
    serde::Deserialize,
)]
#[repr(C)]
pub struct Lane {
    pub tag: u64,
    pub sender: Rank,
    pub receiver: Rank,
}

impl Lane {
    const EVERYONE: Rank = Rank(u32::MAX);
    pub const ORDINARY: Self = Self::collective(0);

    /// Lane 0 is shared by ordinary collectives; each persistent one has its own.
    pub const fn collective(tag: u64) -> Self {
        Self { tag, sender: Self::EVERYONE, receiver: Self::EVERYONE }
    }

    pub fn is_collective(&self) -> bool {
        *self == Self::collective(self.tag)
    }
}

/// Names an operation within its team.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Pod,
    Zeroable,
    serde::Serialize,
    serde::Deserialize,
)]
#[repr(C)]
pub struct OperationId {
    pub lane: Lane,
    pub sequence: u64,
}

/// Where a completion goes, and the value that tells it from the slot's earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Receipt {
    pub slot: u32,
    pub serial: u32,
}

/// One entry of the request ring. Unused bytes are zero, so that later versions can use them.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Descriptor {
    pub verb: u8,
    pub kind: u8,
    pub dtype: u8,
    pub op: u8,
    pub flags: u32,
    pub receipt: Receipt,
    /// The session's handle for the team.
    pub team: u32,
    pub root: Rank,
    pub id: OperationId,
    pub count: u64,
    pub input: Area,
    pub output: Area,
    /// The input's blocks and then the output's, or a request to join.
    pub side: Area,
    /// The operation starts once this word is at least `trigger_value`.
    pub trigger: Area,
    pub trigger_value: u64,
    /// With [`Self::CHAINED`], the slot of the operation that must finish first.
    pub after: u32,
    /// Zero for none.
    pub timeout_ms: u32,
    /// The rounding and flush modes of the thread that made the call.
    pub float_modes: u8,
    pub unused: [u8; 15],
    /// Unlike flags, those that an agent does not know are ignored.
    pub hints: u64,
    pub inline: [u8; INLINE_BYTES],
}

const _: () = assert!(size_of::<Descriptor>() == 256);

impl Descriptor {
    pub const IN_PLACE: u32 = 1;
    pub const CHAINED: u32 = 2;
    /// An allreduce whose input is the sum of all the team's ranks on the node, which post nothing. It has no
    /// trigger: the agent sets that word to the value at the end or, if the operation has failed, to one more.
    pub const FOR_NODE: u32 = 4;
    /// An allreduce with no buffers. The node's ranks have combined their inputs, and one of them posts the sum.
    pub const BYSTANDER: u32 = 8;
    /// The flags' second byte is the [`Wire`].
    const WIRE: u32 = 0xff00;
    /// A hint: unless the result is inline, the completion holds the operation's time in nanoseconds.
    pub const TIMED: u64 = 1;
    /// A hint: the timeout runs only while a rank is missing, and starts anew when a collective finishes.
    pub const PATIENT: u64 = 2;
    /// The hints' high half is how many microseconds the host has waited for operations since its last descriptor.
    pub const WAITED_SHIFT: u32 = 32;

    pub fn new(verb: Verb, team: u32) -> Self {
        Self { verb: verb as u8, team, ..Self::zeroed() }
    }

    pub fn operate(team: u32, call: &Call) -> Self {
        Self {
            kind: call.kind as u8,
            dtype: call.dtype as u8,
            op: call.op as u8,
            flags: (call.wire as u32) << 8 | if call.in_place { Self::IN_PLACE } else { 0 },
            root: call.root,
            count: call.count,
            ..Self::new(Verb::Operate, team)
        }
    }

    /// Reads the call back, from this descriptor and a copy of its side area.
    pub fn call(&self, side: &[u8], rank: Rank, size: u32) -> Result<Call> {
        let unknown =
            |what, code| error!(Protocol, "this agent knows no {what} {code}; upgrade it");
        let known_flags = self.flags
            & !(Self::IN_PLACE | Self::CHAINED | Self::FOR_NODE | Self::BYSTANDER | Self::WIRE)
            == 0;
        ensure!(
            known_flags,
            Protocol,
            "this agent does not know flags {:#x}; upgrade it",
            self.flags
        );
        let kind = Kind::from_repr(self.kind).ok_or_else(|| unknown("collective", self.kind))?;
        let dtype = DataType::from_repr(self.dtype).ok_or_else(|| unknown("type", self.dtype))?;
        let mut call = Call::new(kind, dtype, self.count);
        call.op = Op::from_repr(self.op).ok_or_else(|| unknown("operator", self.op))?;
        let wire = (self.flags >> 8) as u8;
        call.wire = Wire::from_repr(wire).ok_or_else(|| unknown("compression", wire))?;
        call.root = self.root;
        call.in_place = self.flags & Self::IN_PLACE != 0;

        let (input, output) = call.lists(rank);
        let list_bytes = size as usize * size_of::<Block>();
        let expected = list_bytes * (usize::from(input) + usize::from(output));
        ensure!(
            side.len() == expected,
            Protocol,
            "expected {expected} bytes of counts, not {}",
            side.len()
        );
        let list = |bytes: &[u8]| bytemuck::pod_collect_to_vec::<u8, Block>(bytes).into();
        call.input_blocks = input.then(|| list(&side[..list_bytes]));
        call.output_blocks = output.then(|| list(&side[expected - list_bytes..]));
        Ok(call)
    }
}

/// The outcome of a descriptor: a small result or an error's text.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Completion {
    /// With the next two fields, the word that is written last.
    pub serial: u32,
    code: u16,
    len: u16,
    /// The rank at fault, plus one.
    blamed: u64,
    payload: [u8; 496],
}

const _: () = assert!(size_of::<Completion>() == 512);

impl Completion {
    const HEADER_BYTES: usize = 16;

    pub fn new(serial: u32, outcome: Result<&[u8], &Error>) -> Self {
        let mut completion = Self { serial, ..Self::zeroed() };
        let room = completion.payload.len();
        let text;
        let payload = match outcome {
            Ok(payload) => &payload[..payload.len().min(room)],
            Err(error) => {
                completion.code = error.kind() as u16;
                completion.blamed = error.rank().map_or(0, |rank| u64::from(rank) + 1);
                text = error.to_string();
                &text.as_bytes()[..text.floor_char_boundary(room)]
            }
        };
        completion.payload[..payload.len()].copy_from_slice(payload);
        completion.len = payload.len() as u16;
        completion
    }

    /// How many of this record's words carry anything.
    pub fn used_words(&self) -> usize {
        match self.code == 0 && self.len == 0 {
            true => 1,
            false => (Self::HEADER_BYTES + self.payload().len()).div_ceil(8),
        }
    }

    /// The most that `append_to` adds.
    pub const MESSAGE_BYTES: usize = 4 + size_of::<Self>();

    /// Adds it, with its slot, to an RDMA message.
    pub fn append_to(&self, slot: u32, message: &mut Vec<u8>) {
        message.extend(slot.to_le_bytes());
        message.extend(&bytemuck::bytes_of(self)[..8 * self.used_words()]);
    }

    /// Takes one, and its slot, from the front of a message.
    pub fn take_from(message: &mut &[u8]) -> Option<(u32, Self)> {
        let (slot, mut completion) = (message.split_off(..4)?, Self::zeroed());
        bytemuck::bytes_of_mut(&mut completion)[..8].copy_from_slice(message.get(..8)?);
        let bytes = message.split_off(..8 * completion.used_words())?;
        bytemuck::bytes_of_mut(&mut completion)[..bytes.len()].copy_from_slice(bytes);
        Some((bytemuck::pod_read_unaligned(slot), completion))
    }

    fn payload(&self) -> &[u8] {
        self.payload.get(..self.len.into()).unwrap_or(&self.payload)
    }

    pub fn outcome(&self) -> Result<&[u8]> {
        if self.code == 0 {
            return Ok(self.payload());
        }
        let kind = ErrorKind::from_repr(self.code).unwrap_or(ErrorKind::System);
        let error = kind.because(String::from_utf8_lossy(self.payload()));
        Err(match self.blamed.checked_sub(1) {
            Some(rank) => error.blaming(rank as u32),
            None => error,
        })
    }
}
