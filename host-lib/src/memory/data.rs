//! What can be passed to an operation.

use crate::posting::operation::Operation;
use crate::{Buffer, Collective, DataType};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

pub(crate) mod sealed {
    use super::{Collective, Element, Operation};

    pub trait Sealed {}

    /// Elements that stay where they are when `Self` moves.
    pub trait Source {
        type Element: Element;
        fn elements(&self) -> &[Self::Element];
    }

    pub trait Sink: Source {
        fn elements_mut(&mut self) -> &mut [Self::Element];
    }

    pub trait Describe {
        fn describe(&mut self, collective: Collective) -> Operation;
    }
}
use sealed::{Describe, Sealed, Sink, Source};

/// A type that collectives move and reduce.
pub trait Element: Sealed + Copy + Send + Sync + 'static {
    /// Its name at run time.
    const TYPE: DataType;
}

/// A value and where it was found, for [`Op::MinLoc`](crate::Op) and [`Op::MaxLoc`](crate::Op).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Located<T, I> {
    /// What is compared.
    pub value: T,
    /// What comes along with it.
    pub index: I,
}

macro_rules! elements {
    ($($type:ty = $name:ident),*) => {$(
        impl Sealed for $type {}
        impl Element for $type {
            const TYPE: DataType = DataType::$name;
        }
    )*};
}
elements!(u8 = U8, i8 = I8, u16 = U16, i16 = I16, u32 = U32, i32 = I32, u64 = U64, i64 = I64);
elements!(F8E4M3 = E4m3, F8E5M2 = E5m2, f16 = F16, bf16 = Bf16, f32 = F32, f64 = F64);
elements!(Located<f32, i32> = F32Loc, Located<i32, i32> = I32Loc, Located<f64, i64> = F64Loc, Located<i64, i64> = I64Loc);

/// An operation's buffers. Their lengths give its counts.
///
/// | Pass | For |
/// |---|---|
/// | `(input, output)` | Out of place. A side that this rank does not use is ignored. |
/// | one buffer | In place, as MPI defines it; or the one side that this rank uses. |
/// | `&[T]` | A rank that has only an input. |
/// | `()` | A barrier. |
///
/// A buffer is a [`Buffer`], a `Vec`, or a reference to either, to a slice or to an array.
pub trait Data: Describe {}
impl<D: Describe> Data for D {}

/// [`Data`] that borrows nothing, so that an operation can keep it: a [`Buffer`], a `Vec`, a pair
/// of those, or `()`.
pub trait Owned: Data + Send + 'static {
    /// `&mut [T]`, or a pair of them.
    type Slices<'a>;

    #[doc(hidden)]
    fn slices(&mut self) -> Self::Slices<'_>;
}

macro_rules! sources {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Element, $($generics)*> Source for $type {
            type Element = T;
            fn elements(&self) -> &[T] {
                &self[..]
            }
        }
    )*};
}

macro_rules! sinks {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        sources!([$($generics)*] $type);
        impl<T: Element, $($generics)*> Sink for $type {
            fn elements_mut(&mut self) -> &mut [T] {
                &mut self[..]
            }
        }
    )*};
}
sources!([] &[T], [] &Vec<T>, [] &Buffer<T>, [const N: usize] &[T; N]);
sinks!([] Vec<T>, [] Buffer<T>, [] &mut [T], [] &mut Vec<T>, [] &mut Buffer<T>, [const N: usize] &mut [T; N]);

impl Describe for () {
    fn describe(&mut self, collective: Collective) -> Operation {
        Operation::new(collective, DataType::U8)
    }
}

impl<M: Sink> Describe for M {
    fn describe(&mut self, collective: Collective) -> Operation {
        let buffer = self.elements_mut();
        Operation::new(collective, M::Element::TYPE)
            .in_place(buffer.as_mut_ptr().cast(), buffer.len())
    }
}

impl<T: Element> Describe for &[T] {
    fn describe(&mut self, collective: Collective) -> Operation {
        Operation::new(collective, T::TYPE).input(self.as_ptr().cast(), self.len())
    }
}

impl<I: Source, O: Sink<Element = I::Element>> Describe for (I, O) {
    fn describe(&mut self, collective: Collective) -> Operation {
        let output = self.1.elements_mut();
        self.0.elements().describe(collective).output(output.as_mut_ptr().cast(), output.len())
    }
}

impl Owned for () {
    type Slices<'a> = ();
    fn slices(&mut self) {}
}

impl<M: Sink + Send + 'static> Owned for M {
    type Slices<'a> = &'a mut [M::Element];
    fn slices(&mut self) -> Self::Slices<'_> {
        self.elements_mut()
    }
}

impl<I: Sink + Send + 'static, O: Sink<Element = I::Element> + Send + 'static> Owned for (I, O) {
    type Slices<'a> = (&'a mut [I::Element], &'a mut [I::Element]);
    fn slices(&mut self) -> Self::Slices<'_> {
        (self.0.elements_mut(), self.1.elements_mut())
    }
}
