use super::*;
use bytemuck::Pod;
use dpucoll_common::memory::{Mapping, Window};
use std::io::Write;
use strum::VariantArray;

const WHOLE: Stage = Stage { from: Form::Element, to: Form::Element };
/// Two tiles and a tail.
const COUNT: usize = 67;

/// Reduces one value from each rank, repeated, into a streamed and an unaligned output.
fn reduced<T: Pod>(dtype: DataType, op: Op, values: &[T]) -> Vec<u8> {
    let bytes = COUNT * size_of::<T>();
    let window = |offset| Window::from(Mapping::anonymous(bytes + 1).unwrap()).part(offset, bytes);
    let inputs: Vec<_> = values.iter().map(|_| window(1)).collect();
    for (input, value) in inputs.iter().zip(values) {
        input.write(bytemuck::cast_slice(&[*value; COUNT]));
    }
    let outputs = [window(0), window(1)];
    let reducer = Reducer { dtype, op, ranks: values.len() as u32, wide: false, wire: Wire::Exact };
    reducer.kernel(WHOLE).unwrap().apply(&inputs, &outputs, 2);
    let mut all = Vec::new();
    outputs.iter().for_each(|output| output.append_to(&mut all));
    let first = all[..size_of::<T>()].to_vec();
    assert_eq!(all, first.repeat(2 * COUNT), "{dtype} {op}: tiles and tail differ");
    first
}

fn check<T: Pod>(dtype: DataType, op: Op, values: &[T], expected: T) {
    assert_eq!(reduced(dtype, op, values), bytemuck::bytes_of(&expected), "{dtype} {op}");
}

#[test]
fn a_kernel_exists_exactly_where_the_operator_is_defined() {
    for &dtype in DataType::VARIANTS {
        for &op in Op::VARIANTS {
            let reducer = Reducer { dtype, op, ranks: 2, wide: true, wire: Wire::Exact };
            assert_eq!(reducer.kernel(WHOLE).is_some(), dtype.supports(op), "{dtype} {op}");
        }
    }
}

#[test]
fn nan_wins_and_is_canonical() {
    let odd_nan = f32::from_bits(0xffc1_2345);
    for op in [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average] {
        check(DataType::F32, op, &[1.0, odd_nan, -2.0], f32::from_bits(0x7fc0_0000));
        check(DataType::F16, op, &[0xfe01u16, 0x3c00], 0x7e00);
        check(DataType::Bf16, op, &[0x3f80u16, 0xffff], 0x7fc0);
    }
    check(
        DataType::F64,
        Op::Sum,
        &[f64::INFINITY, f64::NEG_INFINITY],
        f64::from_bits(0x7ff8 << 48),
    );
}

#[test]
fn negative_zero_is_less_than_zero() {
    for zeros in [[0.0f32, -0.0], [-0.0, 0.0]] {
        check(DataType::F32, Op::Min, &zeros, -0.0);
        check(DataType::F32, Op::Max, &zeros, 0.0);
    }
}

#[test]
fn integers_wrap_but_their_average_is_exact() {
    check(DataType::U8, Op::Sum, &[200u8, 200], 144);
    check(DataType::U8, Op::Average, &[200u8, 201], 200);
    check(DataType::I8, Op::Average, &[-128i8, -127], -127);
    check(DataType::U64, Op::Average, &[u64::MAX, u64::MAX - 2], u64::MAX - 1);
    check(DataType::I32, Op::LogicalOr, &[0, -7], 1);
}

#[test]
fn halves_accumulate_in_f32_and_averages_scale_first() {
    check(DataType::F16, Op::Sum, &[2048.0, 1.0, 1.0].map(f16::from_f32), f16::from_f32(2050.0));
    check(DataType::Bf16, Op::Sum, &[256.0, 1.0, 1.0].map(bf16::from_f32), bf16::from_f32(258.0));
    check(DataType::F32, Op::Average, &[f32::MAX, f32::MAX], f32::MAX);
}

#[test]
fn a_tie_goes_to_the_lowest_index() {
    check(DataType::I32Loc, Op::MaxLoc, &[[5, 9], [5, 2], [4, 0]], [5, 2]);
    check(DataType::I64Loc, Op::MinLoc, &[[5i64, 9], [-1, 7], [-1, 8]], [-1, 7]);
}

#[test]
fn long_doubles_keep_their_last_bit_and_ignore_their_padding() {
    let (one, epsilon) = (0x3fff_8000_0000_0000_0000u128, 0x3fc0_8000_0000_0000_0000);
    check(DataType::F80, Op::Sum, &[one | 0xdead << 100, epsilon], one + 1);
    check(DataType::F80, Op::Max, &[1 << 79, 0u128], 0);
    check(DataType::F128, Op::Sum, &[0x3fffu128 << 112, 0x3f8f << 112], 0x3fff << 112 | 1);
    check(DataType::F128, Op::Min, &[0, u128::MAX], 0x7fff8 << 108);
}

#[test]
fn complex_numbers_multiply_as_such() {
    check(DataType::F64Complex, Op::Product, &[[1.0f64, 2.0], [3.0, 4.0]], [-5.0, 10.0]);
    check(DataType::F16Complex, Op::Product, &[[0, 0x3c00u16]; 2], [0xbc00, 0]);
}

#[test]
fn a_streamed_sum_of_many_pages_has_every_element_in_its_place() {
    for (count, offsets) in [(20_011, [16, 16]), (8192, [0, 0]), (20_011, [16, 32])] {
        let numbers = |factor: u32| (0..count).map(|index| index * factor).collect::<Vec<_>>();
        let bytes = 4 * count as usize;
        let window = |at| Window::from(Mapping::anonymous(bytes + at).unwrap()).part(at, bytes);
        let (inputs, outputs) = (offsets.map(window), offsets.map(window));
        inputs[0].write(bytemuck::cast_slice(&numbers(1)));
        inputs[1].write(bytemuck::cast_slice(&numbers(2)));
        let reducer =
            Reducer { dtype: DataType::U32, op: Op::Sum, ranks: 2, wide: false, wire: Wire::Exact };
        reducer.kernel(WHOLE).unwrap().apply(&inputs, &outputs, 2);
        for output in outputs {
            let mut got = Vec::new();
            output.append_to(&mut got);
            assert!(got == bytemuck::cast_slice::<_, u8>(&numbers(3)), "{count} at {offsets:?}");
        }
    }
}

#[test]
fn eight_bit_floats_round_to_the_nearest_and_ties_to_even() {
    fn check_all<T: Stored<f32>>(from_bits: fn(u8) -> T, most: u8, largest: f32, least: f32) {
        let value = |code| T::widen([from_bits(code)])[0];
        let rounded = |exact: f32| T::widen(T::narrow([exact]))[0];
        assert_eq!(
            [value(0), value(1), value(most), value(most | 0x80)],
            [0.0, least, largest, -largest]
        );
        for code in 0..most {
            let (low, high) = (value(code), value(code + 1));
            let (middle, even) = (low.midpoint(high), if code % 2 == 0 { low } else { high });
            let near = [low, middle.next_down(), middle, middle.next_up(), -high];
            assert_eq!(near.map(rounded), [low, low, even, high, -high]);
        }
        assert!(rounded(f32::NAN).is_nan());
    }
    check_all(minifloat::E4m3::from_bits, 0x7e, 448.0, 0.5f32.powi(9));
    check_all(minifloat::E5m2::from_bits, 0x7b, 57344.0, 0.5f32.powi(16));
    check(DataType::E4m3, Op::Sum, &[0x7eu8, 0x7e], 0x7e);
    check(DataType::E5m2, Op::Sum, &[0x7bu8, 0x7b], 0x7c);
}

/// The processor's own instruction sets, each against the baseline, on random bits at every alignment.
#[test]
fn every_instruction_set_gives_the_same_bits() {
    const BYTES: usize = 5 << 10;
    let mut state = 1u64;
    let mut random = || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (state >> 56) as u8
    };
    let window = |offset| Window::from(Mapping::anonymous(BYTES + 64).unwrap()).part(offset, BYTES);
    let inputs = [0, 16, 3].map(window);
    inputs.iter().for_each(|input| input.write(&[(); BYTES].map(|()| random())));
    for instructions in [Instructions::Avx2, Instructions::Avx512] {
        if instructions > Instructions::best() {
            writeln!(std::io::stderr(), "SKIPPED {instructions:?}: this processor lacks it")
                .unwrap();
            continue;
        }
        let pairs =
            DataType::VARIANTS.iter().flat_map(|dtype| Op::VARIANTS.iter().map(|op| (*dtype, *op)));
        for (dtype, op) in pairs.filter(|(dtype, op)| dtype.supports(*op)) {
            for (ranks, offset, streamed) in [(2, 16, 0), (2, 0, 1), (3, 1, 0), (3, 48, 1)] {
                let reducer = Reducer { dtype, op, ranks, wide: false, wire: Wire::Exact };
                let [plain, wide] = [Instructions::Baseline, instructions].map(|instructions| {
                    let (output, mut bits) = ([window(offset)], Vec::new());
                    let kernel = reducer.kernel(WHOLE).unwrap().using(instructions).unwrap();
                    kernel.apply(&inputs[..ranks as usize], &output, streamed);
                    output[0].append_to(&mut bits);
                    bits
                });
                assert!(plain == wide, "{dtype} {op} of {ranks} with {instructions:?}");
            }
        }
    }
}

#[test]
#[allow(unsafe_code)]
fn a_copy_writes_its_bytes_and_no_others() {
    let source: Vec<_> = (0..5000).map(|index| (index % 251 + 1) as u8).collect();
    for (bytes, streams) in
        [0, 1, 1023, 1024, 1025, 4097].into_iter().flat_map(|n| [(n, false), (n, true)])
    {
        for start in (0..65).step_by(if cfg!(miri) { 21 } else { 1 }) {
            let (mut room, mut expected) = ([0; 5000], [0; 5000]);
            expected[start..][..bytes].copy_from_slice(&source[7..][..bytes]);
            // SAFETY: both ranges were just indexed.
            unsafe { copy(source[7..].as_ptr(), room[start..].as_mut_ptr(), bytes, streams) };
            assert!(room == expected, "{bytes} bytes at {start}");
        }
    }
}

#[test]
fn float_modes_apply_to_the_work_and_end_with_it() {
    let [round_up, flush] = [0b0100, 0b1001].map(FloatModes::of_bits);
    round_up.apply_to(|| check(DataType::F32, Op::Sum, &[1.0f32, 1e-20], 1f32.next_up()));
    flush.apply_to(|| check(DataType::F32, Op::Sum, &[1u32, 1], 0));
    check(DataType::F32, Op::Sum, &[1.0f32, 1e-20], 1.0);
    check(DataType::F32, Op::Sum, &[1u32, 1], 2);
}
