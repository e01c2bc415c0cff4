//! The numbers that only MPI reduces: complex ones, and floats that this processor may not have.

use super::arithmetic::{Combine, Context, Float, Ranked};
use rustc_apfloat::{Float as Format, ieee};
use std::cmp::Ordering;
use std::marker::PhantomData;
use std::ops::{Add, Mul, Neg};

/// A float of format `F` in the low bits of a `B`, computed in software so that any agent gives the same bits.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Soft<F, B>(B, PhantomData<F>);

pub type Half = Soft<ieee::Half, u16>;
pub type Extended = Soft<ieee::X87DoubleExtended, u128>;
pub type Quad = Soft<ieee::Quad, u128>;

pub trait Bits: Copy + Default + Into<u128> + TryFrom<u128> {}
impl Bits for u16 {}
impl Bits for u128 {}

impl<F: Format, B: Bits> Soft<F, B> {
    fn new(value: F) -> Self {
        Self(value.to_bits().try_into().unwrap_or_default(), PhantomData)
    }

    /// Bits beyond the format's are padding.
    fn value(self) -> F {
        F::from_bits(self.0.into() & u128::MAX >> (128 - F::BITS))
    }
}

impl<F: Format, B: Bits> Add for Soft<F, B> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::new((self.value() + other.value()).value)
    }
}

impl<F: Format, B: Bits> Mul for Soft<F, B> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Self::new((self.value() * other.value()).value)
    }
}

impl<F: Format, B: Bits> Neg for Soft<F, B> {
    type Output = Self;

    fn neg(self) -> Self {
        Self::new(-self.value())
    }
}

impl<F: Format, B: Bits> Ranked for Soft<F, B> {
    fn contest(self, other: Self, greatest: bool) -> Ordering {
        let (own, theirs) = (self.value(), other.value());
        let Some(order) = own.partial_cmp(&theirs) else {
            return theirs.is_nan().cmp(&own.is_nan());
        };
        let order = order.then(theirs.is_negative().cmp(&own.is_negative()));
        if greatest { order.reverse() } else { order }
    }

    fn canonical(self) -> Self {
        Self::new(if self.value().is_nan() { F::NAN } else { self.value() })
    }
}

impl<F: Format, B: Bits> Float for Soft<F, B> {
    fn over(self, ranks: u32) -> Self {
        Self::new((self.value() / F::from_u128(ranks.into()).value).value)
    }

    fn least(self, other: Self) -> Self {
        if self.contest(other, false).is_le() { self } else { other }
    }
}

/// Of pairs of a real and an imaginary part.
pub struct ComplexProduct;

impl<T: Float> Combine<[T; 2]> for ComplexProduct {
    fn combine([a, b]: [T; 2], [c, d]: [T; 2]) -> [T; 2] {
        [a * c + -(b * d), a * d + b * c]
    }

    fn finish(value: [T; 2], _: Context) -> [T; 2] {
        value.map(Ranked::canonical)
    }
}
