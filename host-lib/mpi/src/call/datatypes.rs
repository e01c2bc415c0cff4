//! What an MPI datatype is made of, and whether its data is one run of bytes.

use super::Reason;
use super::elements::{self, Class, LONG_DOUBLE, Reduction};
use crate::host::abi::Combiner::{self, *};
use crate::host::{ABI, SUCCESS, Word, array, out};
use dpucoll::DataType;

/// Past this many types within one, it counts as having gaps and as of no one element.
const MAX_PARTS: u32 = 1 << 12;
const MAX_DEPTH: u32 = 64;

/// Bytes of data in one.
#[inline]
pub fn size(datatype: Word) -> Result<u64, Reason> {
    plain_size(datatype).map_or_else(|| ask_size(datatype), Ok)
}

/// The size of a predefined type that has no gaps, which no call can change.
#[inline]
pub fn plain_size(datatype: Word) -> Option<u64> {
    let named = elements::named(datatype)?;
    *named.plain_size.get_or_init(|| {
        let bytes = ask_size(datatype).ok().filter(|bytes| *bytes > 0)?;
        (ask_extent(datatype) == bytes as i64).then_some(bytes)
    })
}

fn ask_size(datatype: Word) -> Result<u64, Reason> {
    let mut size = -1i64;
    if ![0, ABI.no_datatype].contains(&ABI.handle(datatype)) {
        host!("Type_size_x", datatype, out(&mut size));
    }
    size.try_into().map_err(|_| Reason::Invalid)
}

/// Bytes from one to the next.
pub fn extent(datatype: Word) -> i64 {
    plain_size(datatype).map_or_else(|| ask_extent(datatype), |bytes| bytes as i64)
}

fn ask_extent(datatype: Word) -> i64 {
    let (mut start, mut extent) = (0i64, 0i64);
    host!("Type_get_extent_x", datatype, out(&mut start), out(&mut extent));
    extent
}

/// Where its data starts, and how far that reaches.
pub fn true_extent(datatype: Word) -> (i64, i64) {
    if let Some(bytes) = plain_size(datatype) {
        return (0, bytes as i64);
    }
    let (mut start, mut extent) = (0i64, 0i64);
    host!("Type_get_true_extent_x", datatype, out(&mut start), out(&mut extent));
    (start, extent)
}

/// How a datatype was made, and how many ints, addresses, large counts and types that took.
struct Envelope {
    combiner: Option<Combiner>,
    counts: [usize; 4],
    /// Where there are large counts, only the calls for them accept every type.
    has_large_counts: bool,
}

fn envelope(datatype: Word) -> Envelope {
    let (mut counts, mut combiner) = ([0usize; 4], -1i32);
    let [ints, addresses, large, types] = counts.each_mut().map(out);
    let has_large_counts =
        host!("Type_get_envelope_c", datatype, ints, addresses, large, types, out(&mut combiner))
            == SUCCESS;
    if !has_large_counts {
        host!("Type_get_envelope", datatype, ints, addresses, types, out(&mut combiner));
    }
    Envelope { combiner: ABI.combiner(combiner), counts, has_large_counts }
}

fn is_predefined(combiner: Option<Combiner>) -> bool {
    matches!(combiner, Some(Named | F90Real | F90Complex | F90Integer | ValueIndex))
}

/// A constructor's arguments.
struct Contents {
    combiner: Option<Combiner>,
    /// In the order in which it took them.
    numbers: Vec<i64>,
    types: Vec<Word>,
}

impl Contents {
    fn of(datatype: Word) -> Self {
        let Envelope { combiner, counts: [i, a, l, t], has_large_counts } = envelope(datatype);
        if combiner == Some(Named) {
            return Self { combiner, numbers: Vec::new(), types: Vec::new() };
        }
        let (mut ints, mut wide, mut handles) = (vec![0i32; i], vec![0i64; a + l], vec![0usize; t]);
        let (numbers, addresses, types) = (array(&mut ints), array(&mut wide), array(&mut handles));
        match has_large_counts {
            true => host!(
                "Type_get_contents_c",
                datatype,
                i,
                a,
                l,
                t,
                numbers,
                addresses,
                addresses + 8 * a,
                types
            ),
            false => host!("Type_get_contents", datatype, i, a, t, numbers, addresses, types),
        };
        #[allow(unsafe_code)]
        // SAFETY: `handles` has room for so many of any MPI's.
        let types = unsafe { crate::host::Handles::new(types, t) };
        Self {
            combiner,
            numbers: ints.into_iter().map(i64::from).chain(wide).collect(),
            types: (0..t).map(|index| types.at(index)).collect(),
        }
    }

    /// Each block's place in bytes, count and type; or for a vector those of its first two.
    fn blocks(&self) -> Option<Vec<(i64, i64, Word)>> {
        let (&first, combiner) = (self.types.first()?, self.combiner?);
        let unit =
            if matches!(combiner, Vector | Indexed | IndexedBlock) { extent(first) } else { 1 };
        let block = |place: i64, count, datatype| (place.wrapping_mul(unit), count, datatype);
        Some(match (combiner, &self.numbers[..]) {
            (Dup | Resized, _) => vec![(0, 1, first)],
            (Contiguous, &[count]) => vec![(0, count, first)],
            (Vector | Hvector, &[count, each, stride]) => {
                (0..count.min(2)).map(|index| block(index * stride, each, first)).collect()
            }
            (IndexedBlock | HindexedBlock, [_, each, places @ ..]) => {
                places.iter().map(|place| block(*place, *each, first)).collect()
            }
            (Indexed | Hindexed | Struct, [_, lists @ ..]) => {
                let (counts, places) = lists.split_at(lists.len() / 2);
                let typed = counts.iter().zip(places).zip(self.types.iter().cycle());
                typed.map(|((count, place), datatype)| block(*place, *count, *datatype)).collect()
            }
            // These visit their elements in rising order, so the caller's test for gaps is enough.
            (Subarray | Darray, _) => vec![(0, 2, first)],
            _ => return None,
        })
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        for part in self.types.iter_mut().filter(|part| !is_predefined(envelope(**part).combiner)) {
            host!("Type_free", out(part));
        }
    }
}

/// Limits the work on one datatype, which may be a graph that is far larger as a tree.
struct Walk(u32);

impl Walk {
    fn enter(&mut self, datatype: Word, depth: u32) -> Option<Contents> {
        self.0 = self.0.checked_sub(1).filter(|_| depth < MAX_DEPTH)?;
        Some(Contents::of(datatype))
    }

    fn run(&mut self, datatype: Word, count: u64, depth: u32) -> Option<i64> {
        let (bytes, (start, reach)) = (size(datatype).ok()? as i64, true_extent(datatype));
        if !(reach == bytes && (count <= 1 || extent(datatype) == bytes)) {
            return None;
        }
        if elements::class_of(datatype).is_some() {
            return Some(start);
        }
        let (contents, mut end) = (self.enter(datatype, depth)?, None);
        let blocks =
            if is_predefined(contents.combiner) { Vec::new() } else { contents.blocks()? };
        for (place, count, part) in blocks {
            let bytes = (size(part).ok()? as i64).checked_mul(count)?;
            if bytes > 0 {
                let from = place.checked_add(self.run(part, count as u64, depth + 1)?)?;
                if end.replace(from.checked_add(bytes)?).is_some_and(|end| end != from) {
                    return None;
                }
            }
        }
        Some(start)
    }

    /// The class and size of the one predefined type that it is made of.
    fn leaf(&mut self, datatype: Word, depth: u32) -> Option<(Class, u64)> {
        if let Some(class) = elements::class_of(datatype) {
            return Some((class, size(datatype).ok()?));
        }
        let contents = self.enter(datatype, depth)?;
        // Up to 18 digits, a kind of 16 bytes is C's long double.
        let widest =
            if contents.numbers.first() <= Some(&18) { LONG_DOUBLE } else { DataType::F128 };
        let class = match contents.combiner? {
            F90Integer => Class::Signed,
            F90Real => Class::Real(widest),
            F90Complex => Class::Complex(widest),
            ValueIndex => return None,
            _ => {
                let leaves = contents.types.iter().map(|part| self.leaf(*part, depth + 1));
                return leaves.reduce(|a, b| a.filter(|_| a == b))?;
            }
        };
        Some((class, size(datatype).ok()?))
    }
}

/// If `count` of them are one run of bytes, in order: where that starts.
pub fn run(datatype: Word, count: u64) -> Option<i64> {
    plain_size(datatype).map(|_| 0).or_else(|| Walk(MAX_PARTS).run(datatype, count, 0))
}

pub fn reduction(datatype: Word, op: Word) -> Result<Reduction, Reason> {
    size(datatype)?;
    let op = elements::operator(op)?;
    let leaf = Walk(MAX_PARTS).leaf(datatype, 0);
    leaf.and_then(|(class, bytes)| Reduction::new(class, bytes, op)).ok_or(Reason::Datatype)
}
