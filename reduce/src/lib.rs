//! Reduction kernels: many inputs to many outputs in one pass. This library has no stable interface.
#![deny(clippy::unwrap_used, clippy::expect_used)]

mod arithmetic;
mod codec;
mod copy;
mod exotic;
mod float_modes;
mod kernel;
mod minifloat;
mod packing;

pub use copy::{copy, prefetch};
pub use float_modes::FloatModes;
pub use kernel::{Instructions, Kernel, Operands};
pub use packing::{pack, unpack};

use arithmetic::*;
use dpucoll_common::types::{DataType, Op, Wire};
use exotic::{ComplexProduct, Extended, Half, Quad};
use half::{bf16, f16};

/// How values are represented between steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// The caller's type: inputs and results.
    Element,
    /// The combination of some ranks' inputs.
    Partial,
    /// Either of them, compressed for the wire.
    Packed,
}

/// The forms that one reduce step takes and gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stage {
    pub from: Form,
    pub to: Form,
}

/// One operation's reduction.
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    pub dtype: DataType,
    pub op: Op,
    pub ranks: u32,
    /// Keeps narrower floats' partials in f32, for algorithms that combine them more than once.
    pub wide: bool,
    pub wire: Wire,
}

impl Reducer {
    pub fn bytes(&self, form: Form, count: usize) -> usize {
        match form {
            Form::Packed => packing::packed_bytes(self.wire, count),
            _ => count * self.width(form),
        }
    }

    /// Bytes in one value that is not packed.
    pub fn width(&self, form: Form) -> usize {
        use DataType::*;
        match (form, self.dtype, self.op) {
            (Form::Partial, E4m3 | E5m2 | F16 | Bf16, _) if self.wide => 4,
            // Divided by the ranks, an 8-bit float would be lost below its range.
            (Form::Partial, E4m3 | E5m2, Op::Average) => 4,
            (Form::Partial, U8 | I8, Op::Average) => 4,
            (Form::Partial, U16 | I16 | U32 | I32, Op::Average) => 8,
            (Form::Partial, U64 | I64, Op::Average) => 16,
            _ => self.dtype.size(),
        }
    }

    /// Whether one rank's input is a partial as it stands.
    pub fn input_is_partial(&self) -> bool {
        self.op != Op::Average && self.width(Form::Partial) == self.dtype.size()
    }

    /// `None` where the operator is not defined on the type.
    pub fn kernel(&self, stage: Stage) -> Option<Kernel> {
        use DataType::*;
        match self.dtype {
            U8 => self.integer::<u8, u8, i32>(stage),
            I8 => self.integer::<i8, u8, i32>(stage),
            U16 => self.integer::<u16, u16, i64>(stage),
            I16 => self.integer::<i16, u16, i64>(stage),
            U32 => self.integer::<u32, u32, i64>(stage),
            I32 => self.integer::<i32, u32, i64>(stage),
            U64 => self.integer::<u64, u64, i128>(stage),
            I64 => self.integer::<i64, u64, i128>(stage),
            E4m3 => self.narrow::<minifloat::E4m3>(stage),
            E5m2 => self.narrow::<minifloat::E5m2>(stage),
            F16 => self.narrow::<f16>(stage),
            Bf16 => self.narrow::<bf16>(stage),
            F32 if self.wire != Wire::Exact => self.rounded(stage),
            F32 => self.float::<f32, f32, f32>(stage),
            F64 => self.float::<f64, f64, f64>(stage),
            F32Loc => self.located::<f32, i32>(stage),
            I32Loc => self.located::<i32, i32>(stage),
            F64Loc => self.located::<f64, i64>(stage),
            I64Loc => self.located::<i64, i64>(stage),
            _ if !self.dtype.supports(self.op) => None,
            I128 => {
                Some(self.ordered::<i128, WrappingSum, WrappingProduct, Least, Greatest>(stage))
            }
            F80 => {
                Some(self.ordered::<Extended, FloatSum, FloatProduct, FloatMin, FloatMax>(stage))
            }
            F128 => Some(self.ordered::<Quad, FloatSum, FloatProduct, FloatMin, FloatMax>(stage)),
            F80Loc => self.located::<Extended, i128>(stage),
            F128Loc => self.located::<Quad, i128>(stage),
            F16Complex => Some(self.scalar::<[Half; 2], ComplexProduct>(stage)),
            F32Complex => Some(self.scalar::<[f32; 2], ComplexProduct>(stage)),
            F64Complex => Some(self.scalar::<[f64; 2], ComplexProduct>(stage)),
            F80Complex => Some(self.scalar::<[Extended; 2], ComplexProduct>(stage)),
            F128Complex => Some(self.scalar::<[Quad; 2], ComplexProduct>(stage)),
            _ => None,
        }
    }

    fn scalar<T: Copy, C: Combine<T>>(&self, stage: Stage) -> Kernel {
        Kernel::scalar::<T, C>(self.ranks, stage)
    }

    fn ordered<T: Copy, Sum: Combine<T>, Product: Combine<T>, Min: Combine<T>, Max: Combine<T>>(
        &self,
        stage: Stage,
    ) -> Kernel {
        match self.op {
            Op::Product => self.scalar::<T, Product>(stage),
            Op::Min => self.scalar::<T, Min>(stage),
            Op::Max => self.scalar::<T, Max>(stage),
            _ => self.scalar::<T, Sum>(stage),
        }
    }

    fn uniform<T: Copy, C: Combine<T>>(&self, stage: Stage) -> Kernel {
        Kernel::new::<T, T, T, C>(self.ranks, stage)
    }

    /// Where sign makes no difference, `T` shares the kernel of its unsigned twin `U`.
    fn integer<T, U, Wide>(&self, stage: Stage) -> Option<Kernel>
    where
        T: Integer + Stored<Wide>,
        U: Integer,
        Wide: Integer + From<i32>,
    {
        Some(match self.op {
            Op::Sum => self.uniform::<U, WrappingSum>(stage),
            Op::Product => self.uniform::<U, WrappingProduct>(stage),
            Op::Min => self.uniform::<T, Least>(stage),
            Op::Max => self.uniform::<T, Greatest>(stage),
            Op::LogicalAnd => self.uniform::<U, All>(stage),
            Op::LogicalOr => self.uniform::<U, Any>(stage),
            Op::LogicalXor => self.uniform::<U, Parity>(stage),
            Op::BitAnd => self.uniform::<U, BitAnd>(stage),
            Op::BitOr => self.uniform::<U, BitOr>(stage),
            Op::BitXor => self.uniform::<U, BitXor>(stage),
            Op::Average => match (stage.from, stage.to) {
                (Form::Element, Form::Element) => {
                    Kernel::new::<T, Wide, T, ExactMean>(self.ranks, stage)
                }
                (Form::Element, Form::Partial) => {
                    Kernel::new::<T, Wide, Wide, ExactMean>(self.ranks, stage)
                }
                (Form::Partial, Form::Element) => {
                    Kernel::new::<Wide, Wide, T, ExactMean>(self.ranks, stage)
                }
                _ => self.uniform::<Wide, ExactMean>(stage),
            },
            _ => return None,
        })
    }

    fn rounded(&self, stage: Stage) -> Option<Kernel> {
        let new = match self.op {
            Op::Sum => Kernel::new::<f32, f32, f32, Rounded<FloatSum>>,
            Op::Average => Kernel::new::<f32, f32, f32, Rounded<FloatMean>>,
            _ => return None,
        };
        // Only an algorithm that combines partials again rounds them again.
        let roundings = if self.wide { self.ranks.next_power_of_two().ilog2().max(1) } else { 1 };
        let unit: f32 = if self.wire == Wire::Fp8 { 1.0 / 16.0 } else { 1.0 / 256.0 };
        Some(new(self.ranks, stage).with_slack((1.0 + unit).powi(roundings as i32) - 1.0))
    }

    fn narrow<T: Stored<f32>>(&self, stage: Stage) -> Option<Kernel> {
        match (self.width(stage.from), self.width(stage.to)) {
            (..4, ..4) => self.float::<T, f32, T>(stage),
            (..4, _) => self.float::<T, f32, f32>(stage),
            (_, ..4) => self.float::<f32, f32, T>(stage),
            _ => self.float::<f32, f32, f32>(stage),
        }
    }

    fn float<S: Stored<A>, A: Float, D: Stored<A>>(&self, stage: Stage) -> Option<Kernel> {
        let new = match self.op {
            Op::Sum => Kernel::new::<S, A, D, FloatSum>,
            Op::Average => Kernel::new::<S, A, D, FloatMean>,
            Op::Product => Kernel::new::<S, A, D, FloatProduct>,
            Op::Min => Kernel::new::<S, A, D, FloatMin>,
            Op::Max => Kernel::new::<S, A, D, FloatMax>,
            _ => return None,
        };
        Some(new(self.ranks, stage))
    }

    fn located<T: Ranked, I: Integer>(&self, stage: Stage) -> Option<Kernel> {
        match self.op {
            Op::MinLoc => Some(self.scalar::<Located<T, I>, Locate<false>>(stage)),
            Op::MaxLoc => Some(self.scalar::<Located<T, I>, Locate<true>>(stage)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests;
