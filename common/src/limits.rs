//! Bounds on everything that is read from a ring or a socket.

/// Ranks in one team.
pub const MAX_RANKS: u32 = 1 << 17;
/// Bytes in a team's name.
pub const MAX_NAME_BYTES: usize = 128;
/// Bytes in an agent's `host:port`.
pub const MAX_ADDRESS_BYTES: usize = 261;
/// Operations that one session may have posted and not yet collected.
pub const MAX_IN_FLIGHT: u32 = 16384;
/// A session's completion slots. Those beyond its operations' let it abort, or ask, with all of them in flight.
pub const SLOTS: u32 = MAX_IN_FLIGHT + 256;
/// Entries in a request ring.
pub const MAX_RING_ENTRIES: u32 = 4096;
/// Bytes in a control message that an agent reads.
pub const MAX_REQUEST_BYTES: usize = 16 << 10;
/// Bytes in an agent's reply, which may hold a whole trace.
pub const MAX_REPLY_BYTES: usize = 64 << 20;
/// Bytes in a descriptor's side area: two lists with a block for each rank.
pub const MAX_SIDE_BYTES: u64 = 2 * 16 * MAX_RANKS as u64;
/// Bytes in one buffer. Sums of a few such lengths cannot overflow.
pub const MAX_BUFFER_BYTES: u64 = 1 << 48;
