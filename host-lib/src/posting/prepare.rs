//! Checks an operation, and turns it into a descriptor that can be posted any number of times.

use crate::link::Guard;
use crate::memory::copies::Copied;
use crate::memory::vouched::{Lent, Vouched};
use crate::posting::operation::{Operation, Slice};
use crate::posting::queue::Queue;
use dpucoll_common::call::{Block, Call, Extent};
use dpucoll_common::descriptor::{Area, Descriptor, INLINE_BYTES, Lane, Space};
use dpucoll_common::types::{Kind, Rank, Wire};
use dpucoll_common::{Result, ensure};
use dpucoll_reduce::FloatModes;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// What an operation needs to know of its team.
pub struct Target<'a> {
    pub queue: &'a Queue,
    pub name: &'a str,
    pub handle: u32,
    pub rank: Rank,
    pub size: u32,
    pub ordinary_lane: Lane,
    pub timeout: Option<Duration>,
    pub wire: Wire,
}

#[derive(Clone)]
pub struct Prepared {
    pub descriptor: Descriptor,
    pub call: Call,
    pub bytes: u64,
    /// The addresses that the agent may write.
    pub written: Range<usize>,
    copied_input: Copied,
    pub copied_output: Copied,
    /// Registrations and the side area. `None` costs no allocation.
    pub guards: Option<Arc<[Guard]>>,
}

/// When an operation's buffers hold what it works on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    AtPosting,
    /// It is persistent, so they do at each start.
    AtEachStart,
    /// It is chained or triggered, so nothing can travel in its descriptor or completion.
    Later,
}

#[derive(Clone, Copy, Default)]
struct Access {
    is_written: bool,
    /// From posting to completion, nothing else may write any byte from the buffer's first to its last.
    is_owned: bool,
}

struct Areas<'a> {
    queue: &'a Queue,
    guards: Vec<Guard>,
}

impl Areas<'_> {
    fn of(&mut self, lent: Lent, access: Access) -> Result<Area> {
        let (address, bytes) = (lent.address(), lent.bytes());
        let Queue { allocator, link, .. } = self.queue;
        if bytes == 0 {
            return Ok(Area::default());
        }
        if let Some(area) = allocator.find(address, bytes)? {
            return Ok(area);
        }
        let (area, guard) = link.expose(lent, access.is_written)?;
        self.guards.extend(guard);
        Ok(area)
    }

    /// Registered memory to use in place of a buffer that would cost more to register.
    fn stand_in(&mut self, lent: Lent, access: Access) -> Result<Option<(Area, Copied)>> {
        let (Queue { allocator, link, .. }, address, len) =
            (self.queue, lent.address(), lent.bytes());
        if !(access.is_owned && (1..link.copy_below()).contains(&len))
            || allocator.find(address, len)?.is_some()
        {
            return Ok(None);
        }
        let space = allocator.allocate_scratch(&**link, len)?;
        let found = (space.area, Copied { lent, stand_in: Some(space.window.clone()) });
        self.guards.push(Box::new(space));
        Ok(Some(found))
    }

    fn side(&mut self, call: &Call) -> Result<Area> {
        let lists = [&call.input_blocks, &call.output_blocks];
        let blocks: Vec<_> =
            lists.into_iter().flatten().flat_map(|blocks| blocks.iter().copied()).collect();
        if blocks.is_empty() {
            return Ok(Area::default());
        }
        let side = self.queue.side_area(bytemuck::cast_slice(&blocks))?;
        let area = side.area;
        self.guards.push(Box::new(side));
        Ok(area)
    }
}

/// The call that `rank` makes, and the buffers that it uses.
pub fn interpret(
    operation: &Operation,
    rank: Rank,
    size: u32,
) -> Result<(Call, Extent, [Slice; 2])> {
    let Operation { collective, dtype, input, output, in_place, .. } = operation;
    let mut call = Call {
        op: collective.op,
        root: Rank(collective.root),
        wire: collective.wire.unwrap_or_default(),
        ..Call::new(collective.kind, *dtype, 0)
    };
    let (lists_input, lists_output) = call.lists(rank);
    call.input_blocks = collective.input_blocks.clone().filter(|_| lists_input);
    call.output_blocks = collective.output_blocks.clone().filter(|_| lists_output);

    let (input, output) = (if *in_place { *output } else { *input }, *output);
    let own_offset = |block: Block| (block.offset as usize).wrapping_mul(dtype.size());
    call.in_place = call.uses(rank) == (true, true) && *in_place;
    let mut extent = call.fit(rank, size, [input.len, output.len])?;
    let overlaps = extent.input > 0
        && extent.output > 0
        && (input.address.wrapping_sub(output.address) < extent.output as usize
            || output.address.wrapping_sub(input.address) < extent.input as usize);
    if overlaps {
        // As in NCCL, passing the right part of one buffer as the other means in place.
        let offset = input.address.wrapping_sub(output.address);
        let is_own_output_block = offset == own_offset(call.output_block(rank));
        let is_own_input_block = offset.wrapping_neg() == own_offset(call.input_block(rank));
        let (is_allowed, becomes_in_place) = match call.kind {
            Kind::Allgather | Kind::Allgatherv | Kind::Gather | Kind::Gatherv => {
                (is_own_output_block, true)
            }
            // Only this rank's result lands there, and only after that block has been read.
            Kind::ReduceScatter | Kind::ReduceScatterv | Kind::Scatter | Kind::Scatterv => {
                (is_own_input_block, false)
            }
            Kind::Alltoallv if blocks_are_apart(&call, [input, output]) => (true, false),
            _ => (offset == 0, true),
        };
        ensure!(is_allowed, InvalidArgument, "the input and the output overlap");
        call.in_place = becomes_in_place;
        extent = call.check(rank, size)?;
    }
    let is_null = |slice: Slice, bytes| slice.address == 0 && bytes > 0;
    ensure!(
        !is_null(input, extent.input) && !is_null(output, extent.output),
        InvalidArgument,
        "a buffer is a null pointer"
    );
    Ok((call, extent, [input, output]))
}

/// Whether an alltoallv's input and output only interleave.
fn blocks_are_apart(call: &Call, [input, output]: [Slice; 2]) -> bool {
    let width = call.dtype.size() as u64;
    let sides = [(&call.input_blocks, input, 0), (&call.output_blocks, output, 1)];
    let mut ranges = Vec::new();
    for (blocks, slice, side) in sides {
        let blocks = blocks.iter().flat_map(|blocks| blocks.iter()).filter(|block| block.count > 0);
        ranges.extend(blocks.map(|block| {
            ((slice.address as u64).wrapping_add(block.offset * width), block.count * width, side)
        }));
    }
    ranges.sort_unstable();
    let mut ends = [0; 2];
    ranges.into_iter().all(|(start, len, side): (_, _, usize)| {
        ends[side] = ends[side].max(start.saturating_add(len));
        start >= ends[1 - side]
    })
}

impl Target<'_> {
    /// The call, how much of each buffer it covers, and the input and the output.
    pub fn check(&self, operation: &Operation) -> Result<(Call, Extent, [Slice; 2])> {
        self.queue.connection.owner.check()?;
        let (mut call, extent, [input, output]) = interpret(operation, self.rank, self.size)?;
        if operation.collective.wire.is_none() && call.is_compressible() {
            call.wire = self.wire;
        }
        Ok((call, extent, [input, output]))
    }
}

impl Prepared {
    pub fn new(team: &Target<'_>, operation: Vouched<'_>, timing: Timing) -> Result<Self> {
        Self::build(team, operation, timing).map_err(|error| {
            error.within(format_args!("{} on team {:?}", operation.collective.kind, team.name))
        })
    }

    fn build(team: &Target<'_>, operation: Vouched<'_>, timing: Timing) -> Result<Self> {
        let (queue, rank, collective) = (team.queue, team.rank, &operation.collective);
        let (call, mut extent, [input, output]) = team.check(&operation)?;
        let mut descriptor = Descriptor::operate(team.handle, &call);
        if operation.is_bystander {
            descriptor.flags |= Descriptor::BYSTANDER;
            extent = Extent { input: 0, output: 0 };
        }
        let tag = collective.tag.wrapping_add(team.ordinary_lane.tag);
        descriptor.id.lane = match call.kind {
            Kind::Send => Lane { tag, sender: rank, receiver: call.root },
            Kind::Receive => Lane { tag, sender: call.root, receiver: rank },
            _ => team.ordinary_lane,
        };
        descriptor.hints = collective.hints;
        let timeout = collective.timeout.or(team.timeout);
        descriptor.timeout_ms =
            timeout.map_or(0, |timeout| timeout.as_millis().clamp(1, u32::MAX.into()) as u32);

        let mut areas = Areas { queue, guards: Vec::new() };
        let has_lists = call.input_blocks.is_some() || call.output_blocks.is_some();
        let may_inline = timing != Timing::Later && operation.trigger.is_none() && !has_lists;
        let fits = |bytes| may_inline && (1..=INLINE_BYTES as u64).contains(&bytes);
        let is_written = !(call.in_place
            && matches!(call.kind, Kind::Broadcast | Kind::Scatter | Kind::Scatterv));
        let starts_now = timing == Timing::AtPosting && operation.trigger.is_none();
        let access = |is_written, bytes, blocks: Option<&Arc<[Block]>>| {
            let covered =
                |blocks: &Arc<[Block]>| Block::cover(blocks, bytes / call.dtype.size() as u64);
            Access { is_written, is_owned: starts_now && blocks.is_none_or(covered) }
        };
        let written = if is_written {
            output.address..output.address.saturating_add(extent.output as usize)
        } else {
            0..0
        };
        let (mut copied_input, mut copied_output) = (Copied::default(), Copied::default());
        let blocks =
            call.output_blocks.as_ref().or(call.input_blocks.as_ref().filter(|_| call.in_place));
        let of_output = access(is_written, extent.output, blocks);
        // A registered output is written directly, so that it fills with no help from the host.
        let is_inline = fits(extent.output)
            && operation.signal.is_none()
            && queue.allocator.find(output.address, extent.output as usize)?.is_none();
        let (input, output) = (
            operation.lend(input.address, extent.input)?,
            operation.lend(output.address, extent.output)?,
        );
        let inline = |lent: Lent| {
            (Area::new(Space::Inline, 0, 0, lent.bytes() as u64), Copied { lent, stand_in: None })
        };
        let copy = match is_inline {
            true => Some(inline(output)),
            // Any other result must arrive while the rank is frozen.
            false if is_written && !operation.is_awaited => None,
            false => areas.stand_in(output, of_output)?,
        };
        if let Some((area, copied)) = copy {
            descriptor.output = area;
            copied_input = if call.in_place { copied.clone() } else { copied_input };
            copied_output = if is_written { copied } else { copied_output };
        } else {
            descriptor.output = areas.of(output, of_output)?;
        }
        let of_input = access(false, extent.input, call.input_blocks.as_ref());
        let copy = match fits(extent.input) {
            true => Some(inline(input)),
            false => areas.stand_in(input, of_input)?,
        };
        match copy {
            Some(copy) => (descriptor.input, copied_input) = copy,
            None => descriptor.input = areas.of(input, of_input)?,
        }
        descriptor.side = areas.side(&call)?;
        if let Some((word, value)) = operation.trigger {
            ensure!(
                word != 0 && word.is_multiple_of(8),
                InvalidArgument,
                "the trigger is not an aligned 64-bit word"
            );
            (descriptor.trigger, descriptor.trigger_value) =
                (areas.of(operation.lend(word, 8)?, Access::default())?, value);
        }
        if let Some((word, value)) = operation.signal {
            descriptor.flags |= Descriptor::FOR_NODE;
            (descriptor.trigger, descriptor.trigger_value) = (
                areas.of(operation.lend(word, 8)?, Access { is_written: true, is_owned: false })?,
                value,
            );
        }
        let guards = (!areas.guards.is_empty()).then(|| areas.guards.into());
        Ok(Self {
            descriptor,
            call,
            bytes: extent.input.max(extent.output),
            written,
            copied_input,
            copied_output,
            guards,
        })
    }

    /// The descriptor, with the input and the caller's modes as they are now.
    pub fn snapshot(&self) -> Descriptor {
        let mut descriptor = self.descriptor;
        descriptor.float_modes = FloatModes::current().bits();
        self.copied_input.deposit(&mut descriptor.inline);
        descriptor
    }
}
