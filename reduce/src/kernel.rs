//! The one loop behind every reduction and copy, compiled for each instruction set.
//!
//! A tile of each input is folded in registers and stored to each output, so every byte is touched
//! once. The compiler vectorises the tile: AVX2 where the processor has it, else SSE2 or NEON.

#![allow(unsafe_code)]

use super::arithmetic::{BitOr, Combine, Context, Stored};
use super::{Form, Stage};
use dpucoll_common::memory::Window;
use smallvec::SmallVec;

const TILE: usize = 32;
const CACHE_LINE_BYTES: usize = 64;
/// A processor fetches ahead only within a page, so taking turns among several keeps more of memory busy.
const PAGES_AT_ONCE: usize = 4;
const PAGE_BYTES: usize = 4096;

struct Operands<'a> {
    inputs: &'a [*const u8],
    outputs: &'a [*mut u8],
    /// This many of the outputs are written past the cache.
    streamed: usize,
    count: usize,
    context: Context,
}

#[derive(Clone, Copy)]
pub struct Kernel {
    run: unsafe fn(&Operands<'_>),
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
        Self::with_tile::<S, A, D, C, TILE>(context(ranks, stage))
    }

    /// For an operator that does not vectorise. Four values of four bytes or more are whole vectors.
    pub(super) fn scalar<T: Copy, C: Combine<T>>(ranks: u32, stage: Stage) -> Self {
        Self::with_tile::<T, T, T, C, 4>(context(ranks, stage))
    }

    /// Copies one input to every output.
    pub fn copy() -> Self {
        Self::with_tile::<u8, u8, u8, BitOr, 128>(Context { ranks: 1, first: true, last: true })
    }

    fn with_tile<S: Stored<A>, A: Copy, D: Stored<A>, C: Combine<A>, const N: usize>(
        context: Context,
    ) -> Self {
        let run: unsafe fn(&Operands<'_>) = baseline::<S, A, D, C, N>;
        #[cfg(target_arch = "x86_64")]
        let run = if avx2::available() { avx2::run::<S, A, D, C, N> } else { run };
        Self { run, input_width: size_of::<S>(), output_width: size_of::<D>(), context }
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
        let operands =
            Operands { inputs: &inputs, outputs: &outputs, streamed, count, context: self.context };
        // SAFETY: every window holds `count` values, and `run` was chosen for this processor.
        unsafe { (self.run)(&operands) }
    }
}

fn context(ranks: u32, stage: Stage) -> Context {
    Context { ranks, first: stage.from == Form::Element, last: stage.to == Form::Element }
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
            total[i] = C::combine(total[i], C::prepare(values[i], context));
        }
    }
    for value in &mut total {
        *value = C::finish(*value, context);
    }
    D::narrow(total)
}

/// Which tile has its turn, when those of [`PAGES_AT_ONCE`] pages alternate.
#[inline(always)]
fn alternated(turn: usize, tiles_per_page: usize) -> usize {
    let within = turn % (PAGES_AT_ONCE * tiles_per_page);
    turn - within + within % PAGES_AT_ONCE * tiles_per_page + within / PAGES_AT_ONCE
}

/// `stream` stores a tile past the cache, or returns false.
#[inline(always)]
unsafe fn sweep<S: Stored<A>, A: Copy, D: Stored<A>, C: Combine<A>, const N: usize>(
    operands: &Operands<'_>,
    stream: impl Fn(*mut [D; N], &[D; N]) -> bool,
) {
    let Operands { inputs, outputs, streamed, count, context } = *operands;
    // malloc's memory starts in the middle of a cache line, where every other vector would span two.
    let to_line = outputs.first().map_or(0, |output| output.align_offset(CACHE_LINE_BYTES));
    let head = if to_line % size_of::<D>() == 0 { count.min(to_line / size_of::<D>()) } else { 0 };
    let (tiles, tiles_per_page) = ((count - head) / N, (PAGE_BYTES / size_of::<[S; N]>()).max(1));
    let tail = head + tiles * N;
    // A line that is left half written would go to memory twice.
    let fills_lines = |output: &*mut u8| {
        (output.addr() + head * size_of::<D>()).is_multiple_of(CACHE_LINE_BYTES)
            && size_of::<[D; N]>().is_multiple_of(CACHE_LINE_BYTES)
    };
    let alternates = streamed > 0 && outputs.iter().take(streamed).all(fills_lines);
    let alternating = if alternates { tiles - tiles % (PAGES_AT_ONCE * tiles_per_page) } else { 0 };
    // SAFETY: the caller guarantees `count` values behind every pointer; tiles stay below `count`.
    unsafe {
        for turn in 0..tiles {
            let tile = if turn < alternating { alternated(turn, tiles_per_page) } else { turn };
            let index = head + tile * N;
            let result = fold::<S, A, D, C, N>(inputs, index, context);
            for (position, output) in outputs.iter().enumerate() {
                let place = output.cast::<D>().add(index).cast::<[D; N]>();
                if position >= streamed || !stream(place, &result) {
                    place.write_unaligned(result);
                }
            }
        }
        for index in (0..head).chain(tail..count) {
            let [result] = fold::<S, A, D, C, 1>(inputs, index, context);
            outputs.iter().for_each(|output| output.cast::<D>().add(index).write_unaligned(result));
        }
    }
}

unsafe fn baseline<S: Stored<A>, A: Copy, D: Stored<A>, C: Combine<A>, const N: usize>(
    operands: &Operands<'_>,
) {
    // SAFETY: the caller's guarantee is `sweep`'s.
    unsafe { sweep::<S, A, D, C, N>(operands, |_, _| false) }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use super::{Combine, Operands, Stored, sweep};
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    pub fn available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }

    #[target_feature(enable = "avx2,f16c")]
    pub unsafe fn run<S: Stored<A>, A: Copy, D: Stored<A>, C: Combine<A>, const N: usize>(
        operands: &Operands<'_>,
    ) {
        let stream = |place: *mut [D; N], tile: &[D; N]| {
            // 16 bytes at a time, since that is all the alignment that malloc gives.
            let (place, vectors) = (place.cast::<__m128i>(), tile.as_ptr().cast::<__m128i>());
            if place.is_aligned() {
                for i in 0..size_of::<[D; N]>() / size_of::<__m128i>() {
                    // SAFETY: `place` is aligned and holds a tile, which is a whole number of vectors.
                    unsafe { _mm_stream_si128(place.add(i), vectors.add(i).read_unaligned()) };
                }
            }
            place.is_aligned()
        };
        if operands.streamed == 0 {
            // SAFETY: the caller's guarantee is `sweep`'s. Apart from `stream`, it uses whole vectors.
            return unsafe {
                sweep::<S, A, D, C, N>(&Operands { streamed: 0, ..*operands }, |_, _| false)
            };
        }
        // SAFETY: the caller's guarantee is `sweep`'s.
        unsafe { sweep::<S, A, D, C, N>(operands, stream) };
        // Streaming stores are weakly ordered; without this the completion could overtake them.
        _mm_sfence();
    }
}
