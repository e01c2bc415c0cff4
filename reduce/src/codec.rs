//! What `f32` becomes on a compressed wire, a block at a time. A finite value stays finite, and NaN and the
//! infinities stay what they are and spoil no neighbour.

use super::arithmetic::each;
use super::minifloat::{E4m3, with_sign_of, with_sign_of_code};

pub const BLOCK: usize = 32;

pub trait Codec {
    /// Any start of it that leaves out only whole values is a shorter block.
    type Packed: bytemuck::Pod;

    fn bytes(count: usize) -> usize;
    fn pack(values: [f32; BLOCK]) -> Self::Packed;
    fn unpack(packed: Self::Packed) -> [f32; BLOCK];
}

pub struct Bf16;

impl Codec for Bf16 {
    type Packed = [u16; BLOCK];

    fn bytes(count: usize) -> usize {
        2 * count
    }

    #[inline(always)]
    fn pack(values: [f32; BLOCK]) -> [u16; BLOCK] {
        each(values, |value| {
            let (bits, magnitude) = (value.to_bits(), value.abs().to_bits());
            let rounded = (magnitude + 0x7fff + (bits >> 16 & 1)) >> 16;
            let code = rounded.min(0x7f7f + u32::from(value.is_infinite())) | (bits >> 16 & 0x8000);
            (if value.is_nan() { 0x7fc0 } else { code }) as u16
        })
    }

    #[inline(always)]
    fn unpack(packed: [u16; BLOCK]) -> [f32; BLOCK] {
        each(packed, |code| f32::from_bits(u32::from(code) << 16))
    }
}

/// A power of two, and then e4m3 values. The largest finite one is scaled to between 128 and 256, which leaves
/// a code free for infinity.
pub struct Fp8;

const INFINITE: u32 = 0x7e;
const NOT_A_NUMBER: u32 = 0x7f;

/// That of 128, as an `f32` stores it.
const SCALED_EXPONENT: i32 = 134;

/// As two factors, since it may lie outside the range of one.
#[inline(always)]
fn power_of_two(exponent: i32) -> [f32; 2] {
    [exponent / 2, exponent - exponent / 2].map(|part| f32::from_bits(((127 + part) as u32) << 23))
}

impl Codec for Fp8 {
    type Packed = [u8; 1 + BLOCK];

    fn bytes(count: usize) -> usize {
        count + count.div_ceil(BLOCK)
    }

    #[inline(always)]
    fn pack(values: [f32; BLOCK]) -> Self::Packed {
        let mut largest = 1;
        for value in values {
            let exponent = value.to_bits() >> 23 & 0xff;
            largest = largest.max(if exponent == 0xff { 0 } else { exponent });
        }
        // At the top of `f32`, 256 would be infinity.
        let ([first, second], most) =
            (power_of_two(SCALED_EXPONENT - largest as i32), 0x78 - u32::from(largest == 254));
        let mut packed = [largest as u8; 1 + BLOCK];
        packed[1..].copy_from_slice(&each(values, |value| {
            let finite = E4m3::code_of(value.abs() * first * second).min(most);
            let code = with_sign_of(if value.is_infinite() { INFINITE } else { finite }, value);
            if value.is_nan() { NOT_A_NUMBER as u8 } else { code }
        }));
        packed
    }

    #[inline(always)]
    fn unpack([largest, codes @ ..]: Self::Packed) -> [f32; BLOCK] {
        let [first, second] = power_of_two(i32::from(largest) - SCALED_EXPONENT);
        each(codes, |byte| {
            let code = u32::from(byte & 0x7f);
            let special = if code == INFINITE { f32::INFINITY } else { f32::NAN };
            let magnitude =
                if code >= INFINITE { special } else { E4m3::magnitude_of(code) * first * second };
            with_sign_of_code(magnitude, byte)
        })
    }
}
