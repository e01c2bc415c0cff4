//! One call's arguments, and which of them count on this rank. No other is ever read.

use super::{Name, Reason, datatypes};
use crate::host::{ABI, Array, Handles, Word};
use dpucoll::DataType;
use dpucoll_common::call::Call;
use dpucoll_common::types::{Kind, Rank};
use smallvec::{SmallVec, smallvec};

/// The type of a function's counts and displacements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Int,
    Large,
}

impl Width {
    #[inline(always)]
    pub fn value(self, argument: Word) -> i64 {
        match self {
            Self::Int => (argument as i32).into(),
            Self::Large => argument as i64,
        }
    }
}

/// A list of the program's, with an entry for each peer.
#[derive(Clone, Copy)]
pub enum List {
    Ints(Array<i32>),
    Large(Array<i64>),
}

impl List {
    /// # Safety
    /// The program must have passed it to the MPI call that is under way, on a communicator with so many peers.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub unsafe fn new(width: Width, start: Word, peers: usize) -> Self {
        // SAFETY: by this function's contract.
        unsafe {
            match width {
                Width::Int => Self::Ints(Array::new(start, peers)),
                Width::Large => Self::Large(Array::new(start, peers)),
            }
        }
    }

    #[inline(always)]
    pub fn at(self, peer: usize) -> i64 {
        match self {
            Self::Ints(ints) => ints.get(peer).unwrap_or(0).into(),
            Self::Large(large) => large.get(peer).unwrap_or(0),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// One block of this count.
    One(Word),
    /// A block of this count for each peer.
    Each(Word),
    /// Counts and displacements.
    Listed(Word, Word),
    /// Counts, and displacements in bytes. The side's datatype is an array of them.
    Typed(Word, Word),
    /// Counts of blocks that follow each other.
    Packed(Word),
    /// One block, of this rank's among the counts.
    Own(Word),
}

/// A buffer, its blocks and its datatype.
#[derive(Clone, Copy)]
pub struct Side(pub Word, pub Shape, pub Word);

/// A part of a buffer. The datatype of an empty one means nothing.
#[derive(Clone, Copy)]
pub struct Piece {
    pub address: Word,
    pub count: u64,
    pub datatype: Word,
    /// Of data.
    pub bytes: u64,
}

pub type Pieces = SmallVec<[Piece; 1]>;

pub struct Arguments {
    pub name: Name,
    pub width: Width,
    /// The sending side, then the receiving one.
    pub sides: Option<[Side; 2]>,
    pub op: Word,
    pub root: Word,
}

/// The sides that count on this rank.
#[derive(Clone, Copy)]
pub enum Sides {
    Apart { input: Option<Side>, output: Option<Side> },
    InPlace(Side),
}

impl Arguments {
    pub fn call(&self, kind: Kind) -> Call {
        Call { root: Rank(self.root as u32), ..Call::new(kind, DataType::U8, 0) }
    }

    /// On an intracommunicator.
    pub fn significant(&self, rank: u32, size: u32) -> Result<Sides, Reason> {
        let Some([send, receive]) = self.sides else {
            return Ok(Sides::Apart { input: None, output: None });
        };
        let is_in_place = |side: Side| side.0 == ABI.in_place;
        let apart = |(sends, receives): (bool, bool)| Sides::Apart {
            input: sends.then_some(send),
            output: receives.then_some(receive),
        };
        let sides = match self.name.kind().map(|kind| (kind, self.call(kind).uses(Rank(rank)))) {
            None => apart((true, true)),
            Some((Kind::Broadcast, (true, _))) => Sides::InPlace(send),
            Some((Kind::Scatter | Kind::Scatterv, (true, _))) if is_in_place(receive) => {
                Sides::InPlace(send)
            }
            Some((Kind::ReduceScatter | Kind::ReduceScatterv, _)) if is_in_place(send) => {
                Sides::InPlace(Side(receive.0, send.1, send.2))
            }
            Some((Kind::Exscan, (_, false))) if is_in_place(send) => {
                Sides::Apart { input: Some(receive), output: None }
            }
            Some((_, (true, true))) if is_in_place(send) => Sides::InPlace(receive),
            Some((_, uses)) => apart(uses),
        };
        let is_valid = (self.root as u32) < size && !sides.all().any(is_in_place);
        is_valid.then_some(sides).ok_or(Reason::Invalid)
    }

    /// One piece, or one for each of `peers` where the side lists them.
    pub fn pieces(
        &self,
        Side(buffer, shape, datatype): Side,
        rank: u32,
        peers: usize,
    ) -> Result<Pieces, Reason> {
        let piece = |offset: i64, count: i64, datatype| {
            let count = u64::try_from(count).map_err(|_| Reason::Invalid)?;
            let bytes =
                if count == 0 { 0 } else { count.saturating_mul(datatypes::size(datatype)?) };
            Ok(Piece {
                address: buffer.wrapping_add_signed(offset as isize),
                count,
                datatype,
                bytes,
            })
        };
        let placed = |place: i64, count| {
            let unplaced: Piece = piece(0, count, datatype)?;
            let offset = if unplaced.bytes == 0 {
                0
            } else {
                place.wrapping_mul(datatypes::extent(datatype))
            };
            Ok(Piece { address: buffer.wrapping_add_signed(offset as isize), ..unplaced })
        };
        let (width, is_to_neighbours) = (self.width, self.name.kind().is_none());
        #[allow(unsafe_code)]
        // SAFETY: a side is as the program has passed it to MPI, so its lists have an entry for each peer.
        let (list, datatypes) = unsafe {
            let list = |width, start| List::new(width, start, peers);
            (list, Handles::new(if let Shape::Typed(..) = shape { datatype } else { 0 }, peers))
        };
        match shape {
            Shape::One(count) => Ok(smallvec![piece(0, width.value(count), datatype)?]),
            _ if peers == 0 => Ok(Pieces::new()),
            Shape::Listed(0, _)
            | Shape::Listed(_, 0)
            | Shape::Typed(0, _)
            | Shape::Typed(_, 0)
            | Shape::Packed(0)
            | Shape::Own(0) => Err(Reason::Invalid),
            Shape::Each(each) if is_to_neighbours => {
                let each = width.value(each);
                (0..peers as i64).map(|peer| placed(peer.wrapping_mul(each), each)).collect()
            }
            Shape::Each(each) => {
                Ok(smallvec![piece(0, width.value(each).saturating_mul(peers as i64), datatype)?])
            }
            Shape::Own(counts) => {
                Ok(smallvec![piece(0, list(width, counts).at(rank as usize), datatype)?])
            }
            Shape::Listed(counts, places) => (0..peers)
                .map(|peer| placed(list(width, places).at(peer), list(width, counts).at(peer)))
                .collect(),
            Shape::Typed(..) if datatype == 0 => Err(Reason::Invalid),
            Shape::Typed(counts, places) => {
                let of_places = if is_to_neighbours { Width::Large } else { width };
                let typed = |peer| {
                    piece(
                        list(of_places, places).at(peer),
                        list(width, counts).at(peer),
                        datatypes.at(peer),
                    )
                };
                (0..peers).map(typed).collect()
            }
            Shape::Packed(counts) => {
                let mut end = 0i64;
                let next = |own: i64| {
                    let start = end;
                    end = end.saturating_add(own);
                    placed(start, own)
                };
                (0..peers).map(|peer| list(width, counts).at(peer)).map(next).collect()
            }
        }
    }

    /// Bytes in the larger buffer of the rank where that is largest, as far as this rank knows.
    /// `peers` counts those of its input, and of its output.
    pub fn bytes(&self, sides: Sides, rank: u32, peers: [usize; 2]) -> Result<u64, Reason> {
        let mut most = 0;
        for (side, peers) in sides.all().zip(peers) {
            let is_one_of_many =
                matches!((self.name, side.1), (Name::Gather | Name::Scatter, Shape::One(_)));
            let total = self.side_bytes(side, rank, peers)?;
            most = total.saturating_mul(if is_one_of_many { peers as u64 } else { 1 }).max(most);
        }
        Ok(most)
    }

    /// Most calls are too small to offload, so this asks MPI as little as it can.
    #[inline(always)]
    fn side_bytes(&self, side: Side, rank: u32, peers: usize) -> Result<u64, Reason> {
        let count = match side.1 {
            Shape::One(count) => self.width.value(count),
            Shape::Each(each) => self.width.value(each).saturating_mul(peers as i64),
            Shape::Listed(counts @ 1.., _) | Shape::Packed(counts @ 1..) => {
                #[allow(unsafe_code)]
                // SAFETY: a side is as the program has passed it to MPI.
                let counts = unsafe { List::new(self.width, counts, peers) };
                (0..peers).map(|peer| counts.at(peer)).fold(0, i64::saturating_add)
            }
            _ => {
                let pieces = self.pieces(side, rank, peers)?;
                return Ok(pieces.iter().map(|piece| piece.bytes).fold(0, u64::saturating_add));
            }
        };
        match u64::try_from(count).map_err(|_| Reason::Invalid)? {
            0 => Ok(0),
            count => Ok(count.saturating_mul(datatypes::size(side.2)?)),
        }
    }
}

impl Sides {
    /// The input comes first.
    pub fn all(self) -> impl Iterator<Item = Side> {
        let sides = match self {
            Self::Apart { input, output } => [input, output],
            Self::InPlace(side) => [Some(side), None],
        };
        sides.into_iter().flatten()
    }
}
