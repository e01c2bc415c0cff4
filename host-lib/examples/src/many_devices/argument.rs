//! A kernel's arguments, and how each travels.

use bytemuck::Pod;
use dpucoll::{DataType, Element, Op};

/// Only rank 0's arrays count; other ranks may pass empty ones.
pub struct Argument<'a>(pub(crate) Role<'a>);

pub(crate) enum Role<'a> {
    Value(Vec<u8>),
    Broadcast(&'a [u8]),
    Scatter(&'a [u8]),
    Gather(&'a mut [u8]),
    Reduce(&'a mut [u8], Op, DataType),
}

impl<'a> Argument<'a> {
    /// A scalar, which every rank passes.
    pub fn value(value: impl Pod) -> Self {
        Self(Role::Value(bytemuck::bytes_of(&value).into()))
    }

    /// An input that any work-item may read.
    pub fn broadcast<T: Pod>(array: &'a [T]) -> Self {
        Self(Role::Broadcast(bytemuck::cast_slice(array)))
    }

    /// An input with an equal run of elements for each index of the range's last dimension.
    pub fn scatter<T: Pod>(array: &'a [T]) -> Self {
        Self(Role::Scatter(bytemuck::cast_slice(array)))
    }

    /// An output that is divided in the same way.
    pub fn gather<T: Pod>(array: &'a mut [T]) -> Self {
        Self(Role::Gather(bytemuck::cast_slice_mut(array)))
    }

    /// An array that work-items update atomically with `op`: a sum, minimum, maximum or bitwise operation.
    pub fn reduce<T: Pod + Element>(array: &'a mut [T], op: Op) -> Self {
        Self(Role::Reduce(bytemuck::cast_slice_mut(array), op, T::TYPE))
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.0 {
            Role::Value(bytes) => bytes,
            Role::Broadcast(bytes) | Role::Scatter(bytes) => bytes,
            Role::Gather(bytes) | Role::Reduce(bytes, ..) => bytes,
        }
    }
}
