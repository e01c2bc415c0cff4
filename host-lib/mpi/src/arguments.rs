//! One call's arguments, and which of them count on this rank.

use crate::abi::{ABI, Word, load};
use crate::datatypes;
use crate::policy::Reason;
use dpucoll::DataType;
use dpucoll_common::call::Call;
use dpucoll_common::types::{Kind, Rank};
use smallvec::{SmallVec, smallvec};

/// The type of a function's counts and displacements.
#[derive(Clone, Copy)]
pub enum Width {
    Int,
    Large,
}

impl Width {
    fn value(self, argument: Word) -> i64 {
        match self {
            Self::Int => (argument as i32).into(),
            Self::Large => argument as i64,
        }
    }

    fn at(self, array: Word, index: usize) -> i64 {
        match self {
            Self::Int => load::<i32>(array, index).into(),
            Self::Large => load(array, index),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Shape {
    /// One block of this count.
    One(Word),
    /// A block of this count for each rank.
    Each(Word),
    /// Counts and displacements.
    Listed(Word, Word),
    /// Counts of blocks that follow each other.
    Packed(Word),
    /// One block, of this rank's among the counts.
    Own(Word),
}

/// A buffer, its blocks and its datatype.
#[derive(Clone, Copy)]
pub struct Side(pub Word, pub Shape, pub Word);

/// The displacement and the count of each part of a buffer.
pub type Pieces = SmallVec<[(i64, u64); 1]>;

pub struct Arguments {
    pub kind: Kind,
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
    pub fn call(&self) -> Call {
        Call { root: Rank(self.root as u32), ..Call::new(self.kind, DataType::U8, 0) }
    }

    pub fn significant(&self, rank: u32, size: u32) -> Result<Sides, Reason> {
        let Some([send, receive]) = self.sides else {
            return Ok(Sides::Apart { input: None, output: None });
        };
        let is_in_place = |side: Side| side.0 == ABI.in_place;
        let sides = match (self.kind, self.call().uses(Rank(rank))) {
            (Kind::Broadcast, (true, _)) => Sides::InPlace(send),
            (Kind::Scatter | Kind::Scatterv, (true, _)) if is_in_place(receive) => {
                Sides::InPlace(send)
            }
            (Kind::ReduceScatter | Kind::ReduceScatterv, _) if is_in_place(send) => {
                Sides::InPlace(Side(receive.0, send.1, send.2))
            }
            (_, (true, true)) if is_in_place(send) => Sides::InPlace(receive),
            (_, (sends, receives)) => {
                Sides::Apart { input: sends.then_some(send), output: receives.then_some(receive) }
            }
        };
        let is_valid = (self.root as u32) < size && !sides.all().any(is_in_place);
        is_valid.then_some(sides).ok_or(Reason::Invalid)
    }

    pub fn pieces(&self, Side(_, shape, _): Side, rank: u32, size: u32) -> Result<Pieces, Reason> {
        let count = |count: i64| u64::try_from(count).map_err(|_| Reason::Invalid);
        let (width, ranks) = (self.width, 0..size as usize);
        match shape {
            Shape::Listed(0, _) | Shape::Listed(_, 0) | Shape::Packed(0) | Shape::Own(0) => {
                Err(Reason::Invalid)
            }
            Shape::One(one) => Ok(smallvec![(0, count(width.value(one))?)]),
            Shape::Each(each) => {
                Ok(smallvec![(0, count(width.value(each))?.saturating_mul(size.into()))])
            }
            Shape::Own(counts) => Ok(smallvec![(0, count(width.at(counts, rank as usize))?)]),
            Shape::Listed(counts, places) => ranks
                .map(|peer| Ok((width.at(places, peer), count(width.at(counts, peer))?)))
                .collect(),
            Shape::Packed(counts) => {
                let mut end = 0i64;
                let piece = |own: i64| {
                    let start = end;
                    end = end.saturating_add(own);
                    Ok((start, count(own)?))
                };
                ranks.map(|peer| width.at(counts, peer)).map(piece).collect()
            }
        }
    }

    /// For a call whose ranks all receive one block.
    #[inline(always)]
    pub fn bytes_in_one_block(&self) -> u64 {
        let Some([_, Side(_, Shape::One(count), datatype)]) = self.sides else { return 0 };
        datatypes::size(datatype).unwrap_or(0).saturating_mul(self.width.value(count).max(0) as u64)
    }

    /// Bytes in the whole message, which are the same on every rank; or zero where they are not known to all.
    pub fn bytes(&self, sides: Sides, rank: u32, size: u32) -> Result<u64, Reason> {
        let is_divided = |side: &Side| !matches!(side.1, Shape::One(_) | Shape::Own(_));
        let Some(side) =
            sides.all().max_by_key(is_divided).filter(|_| !self.kind.has_private_counts())
        else {
            return Ok(0);
        };
        let blocks = if matches!(self.kind, Kind::Gather | Kind::Scatter) && !is_divided(&side) {
            size.into()
        } else {
            1
        };
        let count = self
            .pieces(side, rank, size)?
            .iter()
            .fold(0u64, |total, piece| total.saturating_add(piece.1));
        Ok(if count == 0 {
            0
        } else {
            count.saturating_mul(blocks).saturating_mul(datatypes::size(side.2)?)
        })
    }
}

impl Sides {
    pub fn all(self) -> impl Iterator<Item = Side> {
        let sides = match self {
            Self::Apart { input, output } => [input, output],
            Self::InPlace(side) => [Some(side), None],
        };
        sides.into_iter().flatten()
    }
}
