//! Runs a codec over windows, compiled for each instruction set.

#![allow(unsafe_code)]

use super::codec::{BLOCK, Bf16, Codec, Fp8};
use bytemuck::Zeroable;
use dpucoll_common::memory::Window;
use dpucoll_common::types::Wire;

pub fn packed_bytes(wire: Wire, count: usize) -> usize {
    if wire == Wire::Fp8 { Fp8::bytes(count) } else { Bf16::bytes(count) }
}

/// `values` are `f32`.
pub fn pack(wire: Wire, values: &Window, packed: &Window) {
    vectorised(
        #[inline(always)]
        || {
            if wire == Wire::Fp8 {
                pack_with::<Fp8>(values, packed)
            } else {
                pack_with::<Bf16>(values, packed)
            }
        },
    )
}

pub fn unpack(wire: Wire, packed: &Window, outputs: &[Window]) {
    for values in outputs {
        vectorised(
            #[inline(always)]
            || match wire {
                Wire::Fp8 => unpack_with::<Fp8>(packed, values),
                _ => unpack_with::<Bf16>(packed, values),
            },
        )
    }
}

fn vectorised(work: impl Fn()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(work: impl Fn()) {
            work()
        }
        // SAFETY: the processor has it.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// How many whole blocks both windows hold, and what is left of each.
fn divide<C: Codec>(values: &Window, packed: &Window) -> (usize, [Window; 2]) {
    let blocks = (values.len() / (4 * BLOCK)).min(packed.len() / size_of::<C::Packed>());
    let rest = |window: &Window, block: usize| window.part(blocks * block, block);
    (blocks, [rest(values, 4 * BLOCK), rest(packed, size_of::<C::Packed>())])
}

#[inline(always)]
fn pack_with<C: Codec>(values: &Window, packed: &Window) {
    let (blocks, [last_values, last_packed]) = divide::<C>(values, packed);
    let (from, to) = (values.as_ptr().cast::<[f32; BLOCK]>(), packed.as_ptr().cast::<C::Packed>());
    for block in 0..blocks {
        // SAFETY: both windows hold the block, and any bits are valid.
        unsafe { to.add(block).write_unaligned(C::pack(from.add(block).read_unaligned())) };
    }
    let mut padded = [0.0; BLOCK];
    last_values.read(bytemuck::bytes_of_mut(&mut padded));
    last_packed.write(bytemuck::bytes_of(&C::pack(padded)));
}

#[inline(always)]
fn unpack_with<C: Codec>(packed: &Window, values: &Window) {
    let (blocks, [last_values, last_packed]) = divide::<C>(values, packed);
    let (from, to) = (packed.as_ptr().cast::<C::Packed>(), values.as_ptr().cast::<[f32; BLOCK]>());
    for block in 0..blocks {
        // SAFETY: as in `pack_with`.
        unsafe { to.add(block).write_unaligned(C::unpack(from.add(block).read_unaligned())) };
    }
    let mut padded = C::Packed::zeroed();
    last_packed.read(bytemuck::bytes_of_mut(&mut padded));
    last_values.write(bytemuck::bytes_of(&C::unpack(padded)));
}
