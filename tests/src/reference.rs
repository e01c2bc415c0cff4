//! What a reduction must give, worked out an element at a time in wider arithmetic. It shares no
//! code with the agent's kernels.

use dpucoll::DataType::{self, *};
use dpucoll::{F8E4M3, F8E5M2, Op, bf16, f16};
use fastrand::Rng;
use smallvec::SmallVec;

/// The types of a located pair's value and index.
fn pair(dtype: DataType) -> Option<(DataType, DataType)> {
    match dtype {
        F32Loc => Some((F32, I32)),
        I32Loc => Some((I32, I32)),
        F64Loc => Some((F64, I64)),
        I64Loc => Some((I64, I64)),
        _ => None,
    }
}

/// The most that one rounding changes a value by, relatively. `None` for integers.
fn roundoff(dtype: DataType) -> Option<f64> {
    let bits = match dtype {
        E5m2 => 3,
        E4m3 => 4,
        Bf16 => 8,
        F16 => 11,
        F32 => 24,
        F64 => 53,
        _ => return None,
    };
    Some(1.0 / (1u64 << bits) as f64)
}

fn float_bytes(dtype: DataType, value: f64) -> SmallVec<[u8; 8]> {
    let bits = match dtype {
        E4m3 if value.is_nan() => 0x7f,
        E5m2 if value.is_nan() => 0x7e,
        E5m2 if value == f64::INFINITY => 0x7c,
        E5m2 if value == f64::NEG_INFINITY => 0xfc,
        E4m3 => F8E4M3::from_f64(value).to_bits().into(),
        E5m2 => F8E5M2::from_f64(value).to_bits().into(),
        F16 => f16::from_f64(value).to_bits().into(),
        Bf16 => bf16::from_f64(value).to_bits().into(),
        F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    };
    SmallVec::from_buf_and_len(bits.to_le_bytes(), dtype.size())
}

fn float(dtype: DataType, bytes: &[u8]) -> f64 {
    match dtype {
        E4m3 => F8E4M3::from_bits(bytes[0]).to_f64(),
        E5m2 => f16::from_bits(u16::from(bytes[0]) << 8).to_f64(),
        F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f64(),
        Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f64(),
        F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
        _ => bytemuck::pod_read_unaligned(bytes),
    }
}

fn integer(dtype: DataType, bytes: &[u8]) -> i128 {
    let is_negative = matches!(dtype, I8 | I16 | I32 | I64) && bytes[bytes.len() - 1] >= 0x80;
    let mut wide = [if is_negative { 0xff } else { 0 }; 16];
    wide[..bytes.len()].copy_from_slice(bytes);
    i128::from_le_bytes(wide)
}

/// Random elements: fractions, with some NaNs, infinities and signed zeros; or any integers, with
/// some zeros and extremes.
pub fn random(dtype: DataType, count: usize, rng: &mut Rng) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(count * dtype.size());
    (0..count).for_each(|index| push_random(dtype, index, rng, &mut bytes));
    bytes
}

fn push_random(dtype: DataType, index: usize, rng: &mut Rng, bytes: &mut Vec<u8>) {
    if let Some((value, place)) = pair(dtype) {
        push_random(value, index, rng, bytes);
        return push_random(place, 0, rng, bytes);
    }
    // At these places all ranks draw from a few values, so that they tie.
    let is_narrow = index % 7 == 3;
    let sign = if rng.bool() { 1.0 } else { -1.0 };
    if roundoff(dtype).is_some() {
        let value = match rng.u8(..40) {
            _ if is_narrow => 0.0,
            0 => f64::from_bits(f64::NAN.to_bits() | rng.u64(..1 << 51)),
            1 if dtype != E4m3 => f64::INFINITY,
            2 => 0.0,
            _ => 0.5 + 1.5 * rng.f64(),
        };
        return bytes.extend_from_slice(&float_bytes(dtype, value.copysign(sign)));
    }
    let top = 1u64 << (8 * dtype.size() - 1);
    let value = if is_narrow || rng.u8(..8) == 0 {
        [0, 1, top, top - 1, u64::MAX][rng.usize(..5)]
    } else {
        rng.u64(..)
    };
    bytes.extend(&value.to_le_bytes()[..dtype.size()]);
}

/// Whether `got` is the reduction of one element of each rank.
pub fn is_reduction(dtype: DataType, op: Op, operands: &[&[u8]], got: &[u8]) -> bool {
    if let Some((value, index)) = pair(dtype) {
        return is_located(value, index, op, operands, got);
    }
    match roundoff(dtype) {
        Some(roundoff) => is_float_reduction(dtype, roundoff, op, operands, got),
        None => reduce_integers(op, operands.iter().map(|bytes| integer(dtype, bytes)))
            .to_le_bytes()
            .starts_with(got),
    }
}

fn reduce_integers(op: Op, mut all: impl ExactSizeIterator<Item = i128>) -> i128 {
    let ranks = all.len() as i128;
    match op {
        Op::Sum => all.sum(),
        Op::Product => all.fold(1, i128::wrapping_mul),
        Op::Min => all.min().unwrap(),
        Op::Max => all.max().unwrap(),
        Op::Average => all.sum::<i128>() / ranks,
        Op::LogicalAnd => all.all(|value| value != 0).into(),
        Op::LogicalOr => all.any(|value| value != 0).into(),
        Op::LogicalXor => all.filter(|value| *value != 0).count() as i128 % 2,
        Op::BitAnd => all.fold(-1, |a, b| a & b),
        Op::BitOr => all.fold(0, |a, b| a | b),
        Op::BitXor => all.fold(0, |a, b| a ^ b),
        _ => unreachable!("{op} on integers"),
    }
}

fn is_float_reduction(
    dtype: DataType,
    roundoff: f64,
    op: Op,
    operands: &[&[u8]],
    got: &[u8],
) -> bool {
    let (all, ranks) = (operands.iter().map(|bytes| float(dtype, bytes)), operands.len() as f64);
    let magnitude: f64 = all.clone().map(f64::abs).sum();
    // A narrower float rounds at most twice, beside the far smaller error of its f32 sums.
    let roundings = if dtype.size() == 1 {
        2.01 + roundoff
    } else if dtype.size() == 2 {
        2.01
    } else {
        2.0 * ranks
    };
    let (exact, slack) = match op {
        _ if all.clone().any(f64::is_nan) => (f64::NAN, 0.0),
        Op::Min => (all.min_by(f64::total_cmp).unwrap(), 0.0),
        Op::Max => (all.max_by(f64::total_cmp).unwrap(), 0.0),
        Op::Sum => (all.reduce(|a, b| a + b).unwrap(), roundings * magnitude),
        Op::Average => (all.reduce(|a, b| a + b).unwrap() / ranks, roundings * magnitude / ranks),
        _ => (all.clone().product(), 2.0 * ranks * all.product::<f64>().abs()),
    };
    match exact {
        _ if exact.is_nan() => *got == *float_bytes(dtype, f64::from_bits(0x7ff8 << 48)),
        _ if exact.is_infinite() || slack == 0.0 => *got == *float_bytes(dtype, exact),
        _ => (float(dtype, got) - exact).abs() <= slack * roundoff,
    }
}

fn is_located(value: DataType, index: DataType, op: Op, operands: &[&[u8]], got: &[u8]) -> bool {
    let (values, indices): (SmallVec<[_; 16]>, SmallVec<[_; 16]>) =
        operands.iter().map(|bytes| bytes.split_at(value.size())).unzip();
    let (best, place) = got.split_at(value.size());
    let is_nan = |bytes| roundoff(value).is_some() && float(value, bytes).is_nan();
    let holders = values
        .iter()
        .zip(indices)
        .filter(|(own, _)| **own == best || (is_nan(own) && is_nan(best)));
    is_reduction(value, if op == Op::MinLoc { Op::Min } else { Op::Max }, &values, best)
        && holders.map(|(_, place)| integer(index, place)).min() == Some(integer(index, place))
}
