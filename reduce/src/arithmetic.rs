//! What each operator does to one pair of values, written without branches so that it vectorises.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use std::cmp::Ordering;
use std::ops;

/// What a kernel knows beyond its operands.
#[derive(Clone, Copy)]
pub struct Context {
    pub ranks: u32,
    /// The operands are ranks' inputs.
    pub first: bool,
    /// The result is the operation's.
    pub last: bool,
    /// The share of their size by which compression may have changed the operands.
    pub slack: f32,
}

/// An operator on accumulators of type `A`.
pub trait Combine<A> {
    /// It is used enough to be worth the time that more variants of its loop take to compile.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    const IS_COMMON: bool = false;

    #[inline(always)]
    fn prepare(value: A, _: Context) -> A {
        value
    }

    fn combine(a: A, b: A) -> A;

    #[inline(always)]
    fn combine_in(a: A, b: A, _: Context) -> A {
        Self::combine(a, b)
    }

    #[inline(always)]
    fn finish(value: A, _: Context) -> A {
        value
    }
}

/// A type in memory whose values are accumulated as `A`.
pub trait Stored<A>: Copy {
    fn widen<const N: usize>(values: [Self; N]) -> [A; N];
    fn narrow<const N: usize>(values: [A; N]) -> [Self; N];
}

impl<T: Copy> Stored<T> for T {
    #[inline(always)]
    fn widen<const N: usize>(values: [T; N]) -> [T; N] {
        values
    }

    #[inline(always)]
    fn narrow<const N: usize>(values: [T; N]) -> [T; N] {
        values
    }
}

/// `array::map` is not always inlined, and would then lose the caller's vector instructions.
#[inline(always)]
pub fn each<T: Copy, U: Copy + Default, const N: usize>(
    values: [T; N],
    convert: impl Fn(T) -> U,
) -> [U; N] {
    let mut converted = [U::default(); N];
    for i in 0..N {
        converted[i] = convert(values[i]);
    }
    converted
}

macro_rules! stored_as {
    ($($narrow:ty => $wide:ty),*) => {$(
        impl Stored<$wide> for $narrow {
            #[inline(always)]
            fn widen<const N: usize>(values: [Self; N]) -> [$wide; N] {
                each(values, <$wide>::from)
            }

            #[inline(always)]
            fn narrow<const N: usize>(values: [$wide; N]) -> [Self; N] {
                each(values, |value| value as Self)
            }
        }
    )*};
}
stored_as!(u8 => i32, i8 => i32, u16 => i64, i16 => i64, u32 => i64, i32 => i64, u64 => i128, i64 => i128);

impl Stored<f32> for f16 {
    #[inline(always)]
    fn widen<const N: usize>(values: [f16; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        values.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn narrow<const N: usize>(values: [f32; N]) -> [f16; N] {
        let mut narrow = [f16::ZERO; N];
        narrow.convert_from_f32_slice(&values);
        narrow
    }
}

impl Stored<f32> for bf16 {
    #[inline(always)]
    fn widen<const N: usize>(values: [bf16; N]) -> [f32; N] {
        each(values, |value| f32::from_bits(u32::from(value.to_bits()) << 16))
    }

    /// Rounds to nearest, ties to even. NaNs are canonical by now, so none can carry into infinity.
    #[inline(always)]
    fn narrow<const N: usize>(values: [f32; N]) -> [bf16; N] {
        each(values, |value| {
            let bits = value.to_bits();
            bf16::from_bits((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
        })
    }
}

pub trait Integer:
    Copy
    + Ord
    + Default
    + From<bool>
    + ops::Div<Output = Self>
    + ops::BitAnd<Output = Self>
    + ops::BitOr<Output = Self>
    + ops::BitXor<Output = Self>
{
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    #[inline(always)]
    fn is_true(self) -> bool {
        self != Self::default()
    }
}

/// A value that minloc and maxloc can order.
pub trait Ranked: Copy {
    /// `Less` if `self` wins.
    fn contest(self, other: Self, greatest: bool) -> Ordering;
    fn canonical(self) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Integer for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
        }

        impl Ranked for $type {
            fn contest(self, other: Self, greatest: bool) -> Ordering {
                if greatest { other.cmp(&self) } else { self.cmp(&other) }
            }

            fn canonical(self) -> Self {
                self
            }
        }
    )*};
}
integers!(u8, i8, u16, i16, u32, i32, u64, i64, i128);

pub trait Float:
    Ranked + ops::Add<Output = Self> + ops::Mul<Output = Self> + ops::Neg<Output = Self>
{
    fn over(self, ranks: u32) -> Self;
    fn least(self, other: Self) -> Self;
}

macro_rules! floats {
    ($($type:ty: $nan:literal),*) => {$(
        impl Float for $type {
            #[inline(always)]
            fn over(self, ranks: u32) -> Self {
                self / ranks as Self
            }

            /// The two comparisons differ only for zeros and NaNs. Joining their bits then gives −0
            /// and a NaN.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let one_way = if self < other { self } else { other };
                let other_way = if other < self { other } else { self };
                Self::from_bits(one_way.to_bits() | other_way.to_bits())
            }
        }

        impl Ranked for $type {
            fn contest(self, other: Self, greatest: bool) -> Ordering {
                match (self.is_nan(), other.is_nan()) {
                    (false, false) if greatest => other.total_cmp(&self),
                    (false, false) => self.total_cmp(&other),
                    (ours, theirs) => theirs.cmp(&ours),
                }
            }

            /// Chooses between integers, since a compiler may take any NaN for any other.
            #[inline(always)]
            fn canonical(self) -> Self {
                Self::from_bits(if self.is_nan() { $nan } else { self.to_bits() })
            }
        }
    )*};
}
floats!(f32: 0x7fc0_0000, f64: 0x7ff8_0000_0000_0000);

macro_rules! operators {
    ($bound:ident, $is_common:literal, |$value:ident| $finish:expr; $($name:ident = |$a:ident, $b:ident| $combine:expr;)*) => {$(
        pub struct $name;

        impl<T: $bound> Combine<T> for $name {
            const IS_COMMON: bool = $is_common;

            #[inline(always)]
            fn combine($a: T, $b: T) -> T {
                $combine
            }

            #[inline(always)]
            fn finish($value: T, _: Context) -> T {
                $finish
            }
        }
    )*};
}

operators! { Integer, true, |value| value;
    WrappingSum = |a, b| a.plus(b);
}

operators! { Integer, false, |value| value;
    WrappingProduct = |a, b| a.times(b);
    Least = |a, b| a.min(b);
    Greatest = |a, b| a.max(b);
    BitAnd = |a, b| a & b;
    BitOr = |a, b| a | b;
    BitXor = |a, b| a ^ b;
}

operators! { Integer, false, |value| value.is_true().into();
    All = |a, b| (a.is_true() & b.is_true()).into();
    Any = |a, b| a | b;
    Parity = |a, b| (a.is_true() ^ b.is_true()).into();
}

operators! { Float, true, |value| value.canonical();
    FloatSum = |a, b| a + b;
}

operators! { Float, false, |value| value.canonical();
    FloatProduct = |a, b| a * b;
    FloatMin = |a, b| a.least(b);
    FloatMax = |a, b| -(-a).least(-b);
}

pub struct FloatMean;

impl<T: Float> Combine<T> for FloatMean {
    #[inline(always)]
    fn prepare(value: T, context: Context) -> T {
        if context.first { value.over(context.ranks) } else { value }
    }

    #[inline(always)]
    fn combine(a: T, b: T) -> T {
        a + b
    }

    #[inline(always)]
    fn finish(value: T, _: Context) -> T {
        value.canonical()
    }
}

/// A sum or a mean of values that compression has rounded. One that overflows by no more than that could explain
/// is the largest finite value.
pub struct Rounded<C>(C);

impl<C: Combine<f32>> Combine<f32> for Rounded<C> {
    #[inline(always)]
    fn prepare(value: f32, context: Context) -> f32 {
        C::prepare(value, context)
    }

    #[inline(always)]
    fn combine(a: f32, b: f32) -> f32 {
        C::combine(a, b)
    }

    #[inline(always)]
    fn combine_in(a: f32, b: f32, context: Context) -> f32 {
        let (sum, half) = (a + b, (0.5 * a + 0.5 * b).abs());
        let is_spurious =
            (sum.abs() == f32::INFINITY) & (half <= 0.5 * f32::MAX * (1.0 + context.slack));
        if is_spurious { f32::MAX.copysign(sum) } else { sum }
    }

    #[inline(always)]
    fn finish(value: f32, context: Context) -> f32 {
        C::finish(value, context)
    }
}

/// Sums in a type that is wide enough for the largest team, and divides at the end.
pub struct ExactMean;

impl<T: Integer + From<i32>> Combine<T> for ExactMean {
    #[inline(always)]
    fn combine(a: T, b: T) -> T {
        a.plus(b)
    }

    #[inline(always)]
    fn finish(value: T, context: Context) -> T {
        if context.last { value / T::from(context.ranks as i32) } else { value }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Located<T, I> {
    value: T,
    index: I,
}

pub struct Locate<const GREATEST: bool>;

impl<T: Ranked, I: Integer, const GREATEST: bool> Combine<Located<T, I>> for Locate<GREATEST> {
    fn combine(a: Located<T, I>, b: Located<T, I>) -> Located<T, I> {
        if a.value.contest(b.value, GREATEST).then(a.index.cmp(&b.index)).is_le() { a } else { b }
    }

    fn finish(best: Located<T, I>, _: Context) -> Located<T, I> {
        Located { value: best.value.canonical(), ..best }
    }
}
