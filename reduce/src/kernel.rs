//! The one loop behind every reduction and copy, compiled for each instruction set.
//!
//! A tile of each input is folded in registers and stored to each output, so every byte is touched once. The
//! compiler vectorises the tile, and no instruction set changes the order of combining, or so the bits.

#![allow(unsafe_code)]

use super::arithmetic::{BitOr, Combine, Context, Stored};
use super::{Form, Stage};
use dpucoll_common::memory::Window;
use smallvec::SmallVec;
use std::sync::LazyLock;

const TILE: usize = 32;
/// For what is left after the last whole tile.
const SMALL_TILE: usize = 4;

/// The vector instructions that a kernel uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Instructions {
    /// SSE2, or NEON.
    Baseline,
    Avx2,
    Avx512,
}

impl Instructions {
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<Instructions> = LazyLock::new(|| {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
                // The Xeons that lack VBMI2 slow their clocks for AVX-512, and the program with them.
                let has_wide = is_x86_feature_detected!("avx512vbmi2")
                    && is_x86_feature_detected!("avx512vl")
                    && is_x86_feature_detected!("avx512dq");
                return if has_wide { Instructions::Avx512 } else { Instructions::Avx2 };
            }
            Instructions::Baseline
        });
        *BEST
    }
}

/// What one run of a kernel works on.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    /// At least one.
    pub inputs: &'a [*const u8],
    pub outputs: &'a [*mut u8],
    /// This many of the outputs will not be read soon, and are written past the cache.
    pub streamed: usize,
    pub count: usize,
}

type Loop = unsafe fn(&Operands<'_>, Context);

#[derive(Clone, Copy)]
pub struct Kernel {
    choose: fn(Instructions) -> Loop,
    run: Loop,
    input_width: usize,
    output_width: usize,
    context: Context,
}

impl Kernel {
    /// Reads `S`, accumulates as `A` with `C`, and writes `D`. Any bits must be a valid `S`.
    pub(super) fn new<S: Stored<A>, A: Copy, D: Stored<A>, C: Combine<A>>(
        ranks: u32,
        stage: Stage,
    ) -> Self {
        Self::of::<S, D>(vectorised::<S, A, D, C, TILE>, context(ranks, stage))
    }

    /// For an operator that does not vectorise.
    pub(super) fn scalar<T: Copy, C: Combine<T>>(ranks: u32, stage: Stage) -> Self {
        Self::of::<T, T>(|_| baseline::<T, T, T, C, SMALL_TILE>, context(ranks, stage))
    }

    /// Copies one input to every output.
    #[inline]
    pub fn copy() -> Self {
        let context = Context { ranks: 1, first: true, last: true, slack: 0.0 };
        Self::of::<u8, u8>(vectorised::<u8, u8, u8, BitOr, 128>, context)
    }

    #[inline]
    fn of<S, D>(choose: fn(Instructions) -> Loop, context: Context) -> Self {
        let run = choose(Instructions::best());
        Self { choose, run, input_width: size_of::<S>(), output_width: size_of::<D>(), context }
    }

    pub(super) fn with_slack(self, slack: f32) -> Self {
        Self { context: Context { slack, ..self.context }, ..self }
    }

    /// The same with other instructions, if this processor has them.
    pub fn using(self, instructions: Instructions) -> Option<Self> {
        (instructions <= Instructions::best())
            .then(|| Self { run: (self.choose)(instructions), ..self })
    }

    /// Combines the inputs in order, over as many elements as every window holds. An output may be
    /// one of the inputs. The first `streamed` outputs will not be read soon, and bypass the cache.
    pub fn apply(&self, inputs: &[Window], outputs: &[Window], streamed: usize) {
        let shortest =
            |windows: &[Window], width| windows.iter().map(Window::len).min().unwrap_or(0) / width;
        let count = shortest(inputs, self.input_width).min(shortest(outputs, self.output_width));
        let inputs: SmallVec<[_; 16]> =
            inputs.iter().map(|window| window.as_ptr().cast_const()).collect();
        let outputs: SmallVec<[_; 16]> = outputs.iter().map(Window::as_ptr).collect();
        // SAFETY: every window holds `count` values.
        unsafe { self.run(&Operands { inputs: &inputs, outputs: &outputs, streamed, count }) }
    }

    /// It goes from the first value to the last, so an output may also start before an input that it overlaps.
    ///
    /// # Safety
    /// Every input and output must hold `count` values.
    #[inline]
    pub unsafe fn run(&self, operands: &Operands<'_>) {
        // SAFETY: the caller vouches for the operands, and `run` was chosen for this processor.
        unsafe { (self.run)(operands, self.context) }
    }
}

fn context(ranks: u32, stage: Stage) -> Context {
    Context {
        ranks,
        first: stage.from == Form::Element,
        last: stage.to == Form::Element,
        slack: 0.0,
    }
}

fn vectorised<S: Stored<A>, A: Copy, D: Stored<A>, C: Combine<A>, const N: usize>(
    instructions: Instructions,
) -> Loop {
    match instructions {
        #[cfg(target_arch = "x86_64")]
        Instructions::Avx2 => x86::avx2::<S, A, D, C, N>,
        #[cfg(target_arch = "x86_64")]
        Instructions::Avx512 => x86::avx512::<S, A, D, C, N>,
        _ => baseline::<S, A, D, C, N>,
    }
}

/// Combines the `N` values at `index` of every input.
#[inline(always)]
unsafe fn fold<S: Stored<A>, A: Copy, D: Stored<A>, C: Combine<A>, const N: usize>(
    inputs: &[*const u8],
    index: usize,
    context: Context,
) -> [D; N] {
    // SAFETY: the caller keeps the tile inside every input, and any bits are a valid `S`.
    let tile = |input: *const u8| unsafe {
        input.cast::<S>().add(index).cast::<[S; N]>().read_unaligned()
    };
    let mut total = S::widen(tile(inputs[0]));
    for value in &mut total {
        *value = C::prepare(*value, context);
    }
    for input in &inputs[1..] {
        let values = S::widen(tile(*input));
        for i in 0..N {
            total[i] = C::combine_in(total[i], C::prepare(values[i], context), context);
        }
    }
    for value in &mut total {
        *value = C::finish(*value, context);
    }
    D::narrow(total)
}

/// Combines the values from `start` to `end`, `N` at a time, and returns how far that came.
/// `stream` stores a tile past the cache, or returns false.
#[inline(always)]
unsafe fn tiles<S: Stored<A>, A: Copy, D: Stored<A>, C: Combine<A>, const N: usize>(
    operands: &Operands<'_>,
    context: Context,
    range: std::ops::Range<usize>,
    stream: impl Fn(*mut [D; N], &[D; N]) -> bool,
) -> usize {
    let Operands { inputs, outputs, streamed, .. } = *operands;
    let mut index = range.start;
    while index + N <= range.end {
        // SAFETY: the caller guarantees the range behind every pointer, and the tile lies within it.
        unsafe {
            let result = fold::<S, A, D, C, N>(inputs, index, context);
            for (position, output) in outputs.iter().enumerate() {
                let place = output.cast::<D>().add(index).cast::<[D; N]>();
                if position >= streamed || !stream(place, &result) {
                    place.write_unaligned(result);
                }
            }
        }
        index += N;
    }
    index
}

/// `stream` is as for [`tiles`].
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn sweep<S: Stored<A>, A: Copy, D: Stored<A>, C: Combine<A>, const N: usize>(
    operands: &Operands<'_>,
    context: Context,
    stream: impl Fn(*mut [D; N], &[D; N]) -> bool,
) {
    const CACHE_LINE_BYTES: usize = 64;
    /// In a shorter output, the values before its first whole cache line would cost more than they save.
    const ALIGNED_FROM_BYTES: usize = 4096;
    let Operands { outputs, streamed, count, .. } = *operands;
    // malloc's memory starts in the middle of a cache line, where every other vector would span two.
    let to_line = outputs.first().map_or(0, |output| output.align_offset(CACHE_LINE_BYTES));
    let aligns = to_line % size_of::<D>() == 0 && count * size_of::<D>() >= ALIGNED_FROM_BYTES;
    let head = if aligns { to_line / size_of::<D>() } else { 0 };
    // SAFETY: the caller guarantees `count` values behind every pointer, and no range goes beyond.
    unsafe {
        let done = tiles::<S, A, D, C, 1>(operands, context, 0..head, |_, _| false);
        let done = match (operands.inputs, outputs, streamed) {
            // The commonest cases keep their addresses in registers. Apart from `stream`, all store whole vectors.
            (&[a, b], &[to], 0) if const { C::IS_COMMON && size_of::<S>() > 1 } => {
                let pair = Operands { inputs: &[a, b], outputs: &[to], streamed: 0, count };
                tiles::<S, A, D, C, N>(&pair, context, done..count, |_, _| false)
            }
            (&[a, b], &[to, also], 0) if const { C::IS_COMMON && size_of::<S>() > 1 } => {
                let pair = Operands { inputs: &[a, b], outputs: &[to, also], streamed: 0, count };
                tiles::<S, A, D, C, N>(&pair, context, done..count, |_, _| false)
            }
            (.., 0) => tiles::<S, A, D, C, N>(operands, context, done..count, |_, _| false),
            _ => tiles::<S, A, D, C, N>(operands, context, done..count, stream),
        };
        let done = match const { C::IS_COMMON } {
            true => tiles::<S, A, D, C, SMALL_TILE>(operands, context, done..count, |_, _| false),
            false => done,
        };
        tiles::<S, A, D, C, 1>(operands, context, done..count, |_, _| false);
    }
}

unsafe fn baseline<S: Stored<A>, A: Copy, D: Stored<A>, C: Combine<A>, const N: usize>(
    operands: &Operands<'_>,
    context: Context,
) {
    // SAFETY: the caller guarantees `count` values behind every pointer.
    unsafe {
        let done = tiles::<S, A, D, C, N>(operands, context, 0..operands.count, |_, _| false);
        tiles::<S, A, D, C, 1>(operands, context, done..operands.count, |_, _| false);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Combine, Context, Operands, Stored, sweep};
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    /// 16 bytes at a time, since that is all the alignment that malloc gives.
    #[inline(always)]
    fn stream<T>(place: *mut T, tile: &T) -> bool {
        let (place, vectors) =
            (place.cast::<__m128i>(), std::ptr::from_ref(tile).cast::<__m128i>());
        if place.is_aligned() {
            for i in 0..size_of::<T>() / size_of::<__m128i>() {
                // SAFETY: `place` is aligned and holds a tile, which is a whole number of vectors.
                unsafe { _mm_stream_si128(place.add(i), vectors.add(i).read_unaligned()) };
            }
        }
        place.is_aligned()
    }

    macro_rules! compiled_for {
        ($name:ident, $features:literal) => {
            #[target_feature(enable = $features)]
            pub unsafe fn $name<
                S: Stored<A>,
                A: Copy,
                D: Stored<A>,
                C: Combine<A>,
                const N: usize,
            >(
                operands: &Operands<'_>,
                context: Context,
            ) {
                // SAFETY: the caller's guarantee is `sweep`'s.
                unsafe { sweep::<S, A, D, C, N>(operands, context, stream) };
                if operands.streamed > 0 {
                    // Streaming stores are weakly ordered; without this the completion could overtake them.
                    _mm_sfence();
                }
            }
        };
    }
    compiled_for!(avx2, "avx2,f16c");
    compiled_for!(avx512, "avx512f,avx512bw,avx512dq,avx512vl,f16c");
}
