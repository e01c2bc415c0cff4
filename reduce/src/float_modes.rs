//! A thread's rounding and flush modes, which a reduction takes from its callers, whoever computes it.

#![allow(unsafe_code)]

use std::arch::asm;

/// From the lowest bit: read subnormals as zero, round down, round up, and flush results to zero. Both roundings
/// together are towards zero. So the bits of several callers can be joined, and 0 is IEEE's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FloatModes(u8);

/// Each mode's bit in the control register. Arm has one for both kinds of flushing.
#[cfg(target_arch = "x86_64")]
const PLACES: [u32; 4] = [6, 13, 14, 15];
#[cfg(target_arch = "aarch64")]
const PLACES: [u32; 4] = [24, 23, 22, 24];

#[inline]
fn read_control() -> u64 {
    let mut control = 0u64;
    // SAFETY: this only reads the register.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", in(reg) &raw mut control, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", inout(reg) control, options(nomem, nostack, preserves_flags));
    }
    control
}

fn write_control(control: u64) {
    // SAFETY: the value was read from the register, and differs only in the modes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("ldmxcsr [{}]", in(reg) &raw const control, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("msr fpcr, {}", in(reg) control, options(nostack));
    }
}

impl FloatModes {
    const ALL: Self = Self(0xf);

    #[inline]
    pub fn current() -> Self {
        let control = read_control();
        Self((0..4).fold(0, |bits, mode| bits | ((control >> PLACES[mode]) as u8 & 1) << mode))
    }

    #[inline]
    pub fn of_bits(bits: u8) -> Self {
        Self(bits & Self::ALL.0)
    }

    #[inline]
    pub fn bits(self) -> u8 {
        self.0
    }

    fn as_control(self) -> u64 {
        (0..4).fold(0, |control, mode| control | u64::from(self.0 >> mode & 1) << PLACES[mode])
    }

    /// `work` must reach its arithmetic through a kernel, so that the compiler cannot move it out.
    #[inline]
    pub fn apply_to<T>(self, work: impl FnOnce() -> T) -> T {
        let before = (self != Self::current()).then(read_control);
        before
            .inspect(|before| write_control(before & !Self::ALL.as_control() | self.as_control()));
        let outcome = work();
        before.inspect(|before| write_control(*before));
        outcome
    }
}
