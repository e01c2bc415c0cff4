//! The values that `perf` sends, and those that must come back. They repeat with a prime period,
//! and are whole numbers chosen so that no order of reduction rounds.

use dpucoll::{DataType, F8E4M3, F8E5M2, Op, bf16, f16};

const PERIOD: usize = 1021;

/// One period of elements, twice over, so that any rotation is one slice.
pub struct Pattern {
    bytes: Vec<u8>,
    width: usize,
}

#[derive(Clone, Copy)]
pub struct Values {
    pub dtype: DataType,
    /// `None` for a collective that only moves data.
    pub op: Option<Op>,
    pub ranks: u32,
    /// How many ranks, from the first, this rank's result combines.
    pub operands: u32,
    pub is_compressed: bool,
}

impl Values {
    /// Rank `rank`'s element `k`, as its type holds it.
    fn input(&self, rank: u32, k: usize) -> i128 {
        let (k, ranks) = (k as i128, i128::from(self.ranks));
        let turn = (k + i128::from(rank)) % ranks;
        let is_half = matches!(self.dtype, DataType::F16 | DataType::Bf16);
        let is_tiny = matches!(self.dtype, DataType::E4m3 | DataType::E5m2);
        let value = match self.op {
            Some(Op::Sum) if is_tiny || self.is_compressed => i128::from(turn < 4) << (k % 2),
            Some(Op::Product) if is_tiny => 1 << if turn < 2 { k % 3 } else { 0 },
            Some(Op::Average) if is_tiny => 1 << (k % 3),
            _ if is_tiny => (k + 37 * i128::from(rank)) % 7,
            Some(Op::Product) => {
                if turn < 2 {
                    2 + k % 7
                } else {
                    1
                }
            }
            Some(Op::Average) => {
                if turn == 0 {
                    ranks << (k % 3)
                } else {
                    0
                }
            }
            Some(Op::Sum) if is_half => {
                if turn < 4 {
                    1 + k % 61
                } else {
                    0
                }
            }
            Some(Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor) => (k >> (rank % 8) & 1) * 3,
            _ => (k + 37 * i128::from(rank)) % if is_half { 251 } else { PERIOD as i128 },
        };
        match self.dtype {
            DataType::U8 => (value as u8).into(),
            DataType::I8 => (value as i8).into(),
            _ => value,
        }
    }

    /// The reduction of element `k`, and for minloc and maxloc the rank that it came from.
    fn reduced(&self, k: usize) -> (i128, u32) {
        let all = (0..self.operands).map(|rank| self.input(rank, k));
        let best = |sign: i128| {
            all.clone()
                .zip(0..)
                .min_by_key(|(value, rank)| (sign * value, *rank))
                .unwrap_or_default()
        };
        let true_count = all.clone().filter(|value| *value != 0).count() as u32;
        let value = match self.op {
            Some(Op::Min | Op::MinLoc) => return best(1),
            Some(Op::Max | Op::MaxLoc) => return best(-1),
            Some(Op::Product) => all.product(),
            Some(Op::Average) => all.sum::<i128>() / i128::from(self.ranks),
            Some(Op::LogicalAnd) => (true_count == self.operands).into(),
            Some(Op::LogicalOr) => (true_count > 0).into(),
            Some(Op::LogicalXor) => (true_count % 2).into(),
            Some(Op::BitAnd) => all.fold(-1, |a, b| a & b),
            Some(Op::BitOr) => all.fold(0, |a, b| a | b),
            Some(Op::BitXor) => all.fold(0, |a, b| a ^ b),
            _ => all.sum(),
        };
        (value, 0)
    }

    /// What `source` sends, or with `None` the reduction of what all ranks send.
    pub fn pattern(&self, source: Option<u32>) -> Pattern {
        let encode = |k| {
            let (value, index) =
                source.map_or_else(|| self.reduced(k), |rank| (self.input(rank, k), rank));
            let value = match self.dtype {
                DataType::E4m3 => F8E4M3::from_f64(value as f64).to_bits().into(),
                DataType::E5m2 => F8E5M2::from_f64(value as f64).to_bits().into(),
                DataType::F16 => f16::from_f64(value as f64).to_bits().into(),
                DataType::Bf16 => bf16::from_f64(value as f64).to_bits().into(),
                DataType::F32 | DataType::F32Loc => (value as f32).to_bits().into(),
                DataType::F64 | DataType::F64Loc => (value as f64).to_bits().into(),
                _ => value,
            };
            let index = if self.dtype.supports(Op::MinLoc) {
                i128::from(index) << (4 * self.dtype.size())
            } else {
                0
            };
            (value | index).to_le_bytes().into_iter().take(self.dtype.size())
        };
        Pattern {
            bytes: (0..PERIOD).flat_map(encode).collect::<Vec<_>>().repeat(2),
            width: self.dtype.size(),
        }
    }
}

impl Pattern {
    fn from(&self, first: u64) -> &[u8] {
        &self.bytes[first as usize % PERIOD * self.width..][..PERIOD * self.width]
    }

    pub fn fill(&self, buffer: &mut [u8], first: u64) {
        let period = self.from(first);
        buffer
            .chunks_mut(period.len())
            .for_each(|part| part.copy_from_slice(&period[..part.len()]));
    }

    pub fn count_wrong(&self, buffer: &[u8], first: u64) -> u64 {
        let period = self.from(first);
        let wrong = |part: &[u8]| {
            part.chunks(self.width)
                .zip(period.chunks(self.width))
                .filter(|(got, wanted)| got != wanted)
                .count() as u64
        };
        buffer.chunks(period.len()).filter(|part| **part != period[..part.len()]).map(wrong).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_or_stale_element_is_counted() {
        let pattern = Values {
            dtype: DataType::F32,
            op: Some(Op::Sum),
            ranks: 3,
            operands: 3,
            is_compressed: false,
        }
        .pattern(None);
        let mut buffer = vec![0; 4 * 5000];
        pattern.fill(&mut buffer, 7);
        assert_eq!(buffer[..4], (7.0f32 + 44.0 + 81.0).to_le_bytes());
        assert_eq!((pattern.count_wrong(&buffer, 7), pattern.count_wrong(&buffer, 8)), (0, 5000));
        buffer[4 * 4999] ^= 1;
        assert_eq!(pattern.count_wrong(&buffer, 7), 1);
    }
}
