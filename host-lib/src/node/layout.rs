//! Where things lie in a segment, in bytes: a common part, and then an *area* for each rank of the node.
//!
//! Only what is used takes memory. An area is at most 2.6 MiB, whatever the messages and however many the teams.

pub const LINE: usize = 64;
/// Processors fetch lines in pairs, so what different ranks write lies this far apart.
const APART: usize = 2 * LINE;

/// As many as a descriptor has bits to name.
pub const MAX_RANKS: u32 = 512;
/// At one time, on one node.
pub const TEAMS: usize = 1024;

/// A flag is a cache line: three words, and room for a small piece.
pub const FLAG_HEADER: usize = 24;
pub const INLINE_BYTES: usize = LINE - FLAG_HEADER;
/// A rank reads a round's flags until two rounds later, and another may be one round ahead of it.
pub const FLAGS: usize = 4;
/// From a rank's flag to the group's flag that lies in its area.
pub const TO_GROUP: usize = FLAGS * LINE;

/// A room is staging for one blocking call. With several, threads do not wait for each other.
pub const ROOMS: usize = 3;
/// A piece is written a round before its flag, and read until three rounds after.
pub const PIECES: usize = 5;
pub const PIECE_BYTES: usize = 96 << 10;

/// A slot holds one call that has been posted: a flag and a piece for each rank.
pub const SLOTS: usize = 63;
pub const POSTED_BYTES: usize = 8 << 10;
/// How many of one team's calls may hold slots.
pub const GATES: usize = 48;

/// The words at the start of the common part, which its maker writes.
pub mod header {
    pub const PIECE_BYTES: usize = 0;
    pub const PULL_FROM: usize = 8;
}

/// For each team, its name and how many ranks hold it.
pub const NAMES: usize = APART;
const SLOT_USERS: usize = NAMES + 8 * TEAMS;
/// For each slot, what the agent reads and writes of a pooled call.
pub const POOLS: std::ops::Range<usize> = pooled(0)..pooled(SLOTS);
const ENTRIES: usize = POOLS.end;
const ENTRY_BYTES: usize = APART + 8 * GATES;
const COMMON_BYTES: usize = (ENTRIES + TEAMS * ENTRY_BYTES).next_multiple_of(64 << 10);

pub const POOLED_BYTES: usize = 1 << 10;

/// A slot's part of the pools. A small result shares the signal's cache line.
pub mod pooled {
    pub const SIGNAL: usize = 0;
    pub const RESULT: usize = 16;
    pub const SUM: usize = super::APART + super::POOLED_BYTES;
    pub const END: usize = SUM + super::POOLED_BYTES;
}

/// A team's words in the common part.
pub mod entry {
    pub const ATTENDANCE: usize = 0;
    /// One more than the first rank that failed.
    pub const FAILED: usize = 8;
    pub const SLEEPERS: usize = 16;
    pub const BELL: usize = 24;
    pub const GATES: usize = super::APART;
}

/// The words at the start of an area.
pub mod owner {
    pub const PID: usize = 0;
    /// A random word, and its address in the process, by which others know that the process id is that process.
    pub const PROOF: usize = 8;
    pub const PROOF_ADDRESS: usize = 16;
    pub const LOCALITY: usize = 24;
}

/// A row is a rank's part of a team: its flags, a group's, and how many rounds it is done with.
const ROWS: usize = APART;
const ROW_BYTES: usize = 2 * TO_GROUP + APART;
pub const ROW_FINISHED: usize = 2 * TO_GROUP;
const SLOT_PARTS: usize = ROWS + TEAMS * ROW_BYTES;
pub const SLOT_PIECE: usize = TO_GROUP + APART;
const SLOT_BYTES: usize = SLOT_PIECE + POSTED_BYTES;
/// Half a page off, since some processors copy slowly to just past the source's place within a page.
const ROOM_START: usize = (SLOT_PARTS + SLOTS * SLOT_BYTES).next_multiple_of(4096) + 2048;
pub const AREA_BYTES: usize = (ROOM_START + ROOMS * PIECES * PIECE_BYTES).next_multiple_of(4096);

// A flag says in 16 bits at which line its piece is.
const _: () = assert!(AREA_BYTES <= LINE << 16);

pub fn segment_bytes(places: u32) -> usize {
    area(places)
}

pub fn area(place: u32) -> usize {
    COMMON_BYTES + place as usize * AREA_BYTES
}

pub fn entry(team: usize) -> usize {
    ENTRIES + team * ENTRY_BYTES
}

pub fn slot_users(slot: usize) -> usize {
    SLOT_USERS + slot * APART
}

pub fn slot_arrivals(slot: usize) -> usize {
    slot_users(slot) + 8
}

pub const fn pooled(slot: usize) -> usize {
    SLOT_USERS + APART * SLOTS + slot * pooled::END
}

/// Within an area, as the next two are.
pub fn row(team: usize) -> usize {
    ROWS + team * ROW_BYTES
}

pub fn slot(slot: usize) -> usize {
    SLOT_PARTS + slot * SLOT_BYTES
}

pub fn room(room: usize) -> usize {
    ROOM_START + room * PIECES * PIECE_BYTES
}
