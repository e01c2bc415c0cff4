//! 8-bit floats. Conversions round to nearest, ties to even, and have no branches so that they vectorise.

use super::arithmetic::{Stored, each};

const SIGN: u32 = 1 << 31;

/// With this many bits of mantissa, and the rest of seven for the exponent.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Minifloat<const MANTISSA: u32>(u8);

pub type E4m3 = Minifloat<3>;
pub type E5m2 = Minifloat<2>;

impl<const MANTISSA: u32> Minifloat<MANTISSA> {
    const DROPPED: u32 = 23 - MANTISSA;
    /// From its exponent to `f32`'s.
    const REBIAS: u32 = (127 - ((1 << (6 - MANTISSA)) - 1)) << 23;
    const LEAST_NORMAL: u32 = Self::REBIAS + (1 << 23);
    /// An `f32` whose last place is its least subnormal.
    const RULER: f32 = f32::from_bits(Self::LEAST_NORMAL + (Self::DROPPED << 23));

    #[cfg(test)]
    pub fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// The code of a magnitude, as if the exponent had no upper end.
    #[inline(always)]
    pub fn code_of(magnitude: f32) -> u32 {
        let bits = magnitude.to_bits();
        let half = (1 << (Self::DROPPED - 1)) - 1 + (bits >> Self::DROPPED & 1);
        let normal = bits.wrapping_add(half).wrapping_sub(Self::REBIAS) >> Self::DROPPED;
        let subnormal = (magnitude + Self::RULER).to_bits().wrapping_sub(Self::RULER.to_bits());
        if (bits as i32) < Self::LEAST_NORMAL as i32 { subnormal } else { normal }
    }

    /// Takes every code for a finite number.
    #[inline(always)]
    pub fn magnitude_of(code: u32) -> f32 {
        let normal = f32::from_bits((code << Self::DROPPED) + Self::REBIAS);
        let subnormal = f32::from_bits(Self::RULER.to_bits() + code) - Self::RULER;
        if (code as i32) < 1 << MANTISSA { subnormal } else { normal }
    }
}

#[inline(always)]
pub fn with_sign_of_code(magnitude: f32, byte: u8) -> f32 {
    f32::from_bits(magnitude.to_bits() | (u32::from(byte) << 24 & SIGN))
}

#[inline(always)]
pub fn with_sign_of(code: u32, value: f32) -> u8 {
    (code | (value.to_bits() & SIGN) >> 24) as u8
}

impl Stored<f32> for E4m3 {
    #[inline(always)]
    fn widen<const N: usize>(values: [Self; N]) -> [f32; N] {
        each(values, |Self(byte)| {
            let code = u32::from(byte & 0x7f);
            with_sign_of_code(if code == 0x7f { f32::NAN } else { Self::magnitude_of(code) }, byte)
        })
    }

    #[inline(always)]
    fn narrow<const N: usize>(values: [f32; N]) -> [Self; N] {
        each(values, |value| {
            let code = if value.is_nan() { 0x7f } else { Self::code_of(value.abs()).min(0x7e) };
            Self(with_sign_of(code, value))
        })
    }
}

impl Stored<f32> for E5m2 {
    #[inline(always)]
    fn widen<const N: usize>(values: [Self; N]) -> [f32; N] {
        each(values, |Self(byte)| {
            let code = u32::from(byte & 0x7f);
            let special = if code == 0x7c { f32::INFINITY } else { f32::NAN };
            with_sign_of_code(if code >= 0x7c { special } else { Self::magnitude_of(code) }, byte)
        })
    }

    #[inline(always)]
    fn narrow<const N: usize>(values: [f32; N]) -> [Self; N] {
        each(values, |value| {
            let code = if value.is_nan() { 0x7e } else { Self::code_of(value.abs()).min(0x7c) };
            Self(with_sign_of(code, value))
        })
    }
}
