//! `dpucoll_args`, which may come from an older or a newer header.

use crate::{given, list};
use bytemuck::{Pod, Zeroable};
use dpucoll::device::Memory;
use dpucoll::raw::Operation;
use dpucoll::{Block, Collective, DataType, Op, Result, Team, Wire};
use dpucoll_common::call::Call;
use dpucoll_common::types::{Kind, Rank};
use dpucoll_common::{ensure, error};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::time::Duration;

const IN_PLACE: u32 = 1;
/// The structure's size in the first release, and one that no release will reach.
const SIZES: std::ops::RangeInclusive<usize> = 104..=4096;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Args {
    size: usize,
    collective: i32,
    dtype: i32,
    op: i32,
    root: u32,
    flags: u32,
    timeout_ms: u32,
    input: usize,
    input_count: usize,
    output: usize,
    output_count: usize,
    input_blocks: usize,
    output_blocks: usize,
    tag: u64,
    trigger: usize,
    trigger_value: u64,
    reserved: u32,
    wire: i32,
    input_offset: usize,
    output_offset: usize,
}

fn named<T>(code: i32, from: fn(u8) -> Option<T>, what: &str) -> Result<T> {
    code.try_into()
        .ok()
        .and_then(from)
        .ok_or_else(|| error!(InvalidArgument, "there is no {what} {code}"))
}

/// `args` must be null or as the header describes it.
unsafe fn read(args: *const Args) -> Result<Args> {
    // SAFETY: the structure starts with its size.
    let size = *given(unsafe { args.cast::<usize>().as_ref() }, "args")?;
    ensure!(
        SIZES.contains(&size),
        InvalidArgument,
        "args.size is {size}; start from dpucoll_args_new()"
    );
    // SAFETY: it has that many bytes.
    let bytes = unsafe { std::slice::from_raw_parts(args.cast::<u8>(), size) };
    let (known, newer) = bytes.split_at(size.min(size_of::<Args>()));
    let mut args = Args::zeroed();
    bytemuck::bytes_of_mut(&mut args)[..known.len()].copy_from_slice(known);
    let is_understood =
        newer.iter().all(|byte| *byte == 0) && args.flags & !IN_PLACE == 0 && args.reserved == 0;
    ensure!(
        is_understood,
        InvalidArgument,
        "args sets a field or flag that this library does not know; upgrade it"
    );
    Ok(args)
}

/// `None` for the team's.
pub fn wire(code: i32) -> Result<Option<Wire>> {
    let from = |code: u8| Wire::from_repr(code - 1);
    (code != 0).then(|| named(code, from, "wire")).transpose()
}

/// The lists in `args` must be as the header describes them.
unsafe fn collective(team: &Team, args: &Args) -> Result<(Collective, DataType)> {
    let kind = named(args.collective, Kind::from_repr, "collective")?;
    let call = Call { root: Rank(args.root), ..Call::new(kind, DataType::U8, 0) };
    let (lists_input, lists_output) = call.lists(Rank(team.rank()));
    // SAFETY: a list that this rank's call uses has a block for each rank.
    let blocks = |(address, is_used): (usize, bool)| unsafe {
        list::<Block>(
            with_exposed_provenance(if is_used { address } else { 0 }),
            team.size() as usize,
        )
    };
    let lists = [(args.input_blocks, lists_input), (args.output_blocks, lists_output)].map(blocks);
    let mut collective = Collective::from_parts(
        kind,
        named(args.op, Op::from_repr, "operator")?,
        args.root,
        args.tag,
        lists,
    );
    if args.timeout_ms > 0 {
        collective = collective.timeout(Duration::from_millis(args.timeout_ms.into()));
    }
    let collective = wire(args.wire)?.into_iter().fold(collective, Collective::wire);
    Ok((collective, named(args.dtype, DataType::from_repr, "type")?))
}

/// `args` must be null or as the header describes it.
pub unsafe fn on_device(
    team: &Team,
    args: *const Args,
) -> Result<(Collective, DataType, [Memory; 2])> {
    // SAFETY: by this function's contract.
    let (args, (collective, dtype)) =
        unsafe { read(args).and_then(|args| Ok((args, collective(team, &args)?))) }?;
    ensure!(args.trigger == 0, InvalidArgument, "a stream is its own trigger");
    let memory =
        |handle, offset, len| Memory::opencl(with_exposed_provenance_mut(handle), offset, len);
    let output = memory(args.output, args.output_offset, args.output_count);
    let input = memory(args.input, args.input_offset, args.input_count);
    Ok((collective, dtype, [if args.flags == IN_PLACE { output } else { input }, output]))
}

/// `args` must be null or as the header describes it.
pub unsafe fn operation(team: &Team, args: *const Args) -> Result<Operation> {
    // SAFETY: by this function's contract.
    let (args, (collective, dtype)) =
        unsafe { read(args).and_then(|args| Ok((args, collective(team, &args)?))) }?;
    ensure!(
        args.input_offset | args.output_offset == 0,
        InvalidArgument,
        "offsets are only for a stream"
    );
    let mut operation = Operation::new(collective, dtype);
    if args.trigger != 0 {
        operation = operation.trigger(with_exposed_provenance(args.trigger), args.trigger_value);
    }
    let output = with_exposed_provenance_mut(args.output);
    Ok(match args.flags {
        IN_PLACE => operation.in_place(output, args.output_count),
        _ => operation
            .input(with_exposed_provenance(args.input), args.input_count)
            .output(output, args.output_count),
    })
}
