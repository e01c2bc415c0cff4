//! One rank's buffers for one collective and size, and what they must hold afterwards.

#![allow(unsafe_code)]

use super::gpu::{Cuda, Gpu, OpenCl};
use super::pattern::{Pattern, Values};
use super::{Arguments, Memory};
use crate::workload::Workload;
use anyhow::Result;
use dpucoll::device::Stream;
use dpucoll::raw::Operation;
use dpucoll::{Block, Collective, DataType, Session, Team, Wire};
use dpucoll_common::types::Kind;
use std::ops::DerefMut;

const ROOT: u32 = 0;

/// A run of the output, with its pattern and the element of the source's input that it starts at.
struct Expected(Block, Pattern, u64);

/// The device that the buffers are on. The case's own then only mirror them.
struct OnGpu {
    /// `None` if the copies are made by hand.
    stream: Option<Stream>,
    gpu: Box<dyn Gpu>,
    call: (Collective, DataType, [dpucoll::device::Memory; 2]),
}

pub struct Case {
    operation: Operation,
    on_gpu: Option<OnGpu>,
    input: Box<dyn DerefMut<Target = [u8]>>,
    output: Box<dyn DerefMut<Target = [u8]>>,
    own: Pattern,
    expected: Vec<Expected>,
    width: usize,
    /// The larger buffer's size on the rank where it is largest.
    pub bytes: u64,
}

impl Case {
    pub fn new(session: &Session, team: &Team, arguments: &Arguments, count: u64) -> Result<Self> {
        let Arguments { ref workload, memory, wire, .. } = *arguments;
        let Workload { collective: kind, dtype, op, .. } = *workload;
        let (rank, ranks) = (team.rank(), team.size());
        let operands = if kind.scans() { rank + u32::from(kind == Kind::Scan) } else { ranks };
        let is_compressed = wire != Wire::Exact;
        let values =
            Values { dtype, op: kind.reduces().then_some(op), ranks, operands, is_compressed };
        // In the v forms, neighbours' blocks are half and one and a half times the mean.
        let is_uneven = kind.to_string().ends_with('v');
        let share = |turn: u32| match turn % ranks {
            turn if !is_uneven || (turn + 1 == ranks && turn % 2 == 0) => count,
            turn if turn % 2 == 0 => count - count / 2,
            _ => count + count / 2,
        };
        let blocks_of = |shift: u32| Block::packed((0..ranks).map(|peer| share(peer + shift)));
        let (blocks, total, whole) =
            (blocks_of(0), count * u64::from(ranks), Block { offset: 0, count });
        let own = blocks[rank as usize];
        let front = Block { offset: 0, ..own };
        let at_root = |len: u64| if rank == ROOT { len } else { 0 };
        let from_each = |blocks: &[Block], start: &dyn Fn(u32) -> u64| -> Vec<_> {
            (0..ranks).map(|peer| (blocks[peer as usize], Some(peer), start(peer))).collect()
        };

        let (input_len, mut runs) = match kind {
            Kind::Exscan if rank == 0 => (count, vec![]),
            Kind::Allreduce | Kind::Reduce | Kind::Scan | Kind::Exscan => {
                (count, vec![(whole, None, 0)])
            }
            Kind::Broadcast => (at_root(count), vec![(whole, Some(ROOT), 0)]),
            Kind::Allgather | Kind::Allgatherv | Kind::Gather | Kind::Gatherv => {
                (own.count, from_each(&blocks, &|_| 0))
            }
            Kind::Alltoall | Kind::Alltoallv => {
                (total, from_each(&blocks_of(rank), &|peer| blocks_of(peer)[rank as usize].offset))
            }
            Kind::ReduceScatter | Kind::ReduceScatterv => (total, vec![(front, None, own.offset)]),
            Kind::Scatter | Kind::Scatterv => {
                (at_root(total), vec![(front, Some(ROOT), own.offset)])
            }
            _ => (0, vec![]),
        };
        // As with MPI, a broadcast's root has one buffer.
        let is_source = kind == Kind::Broadcast && rank == ROOT;
        if is_source
            || (matches!(kind, Kind::Reduce | Kind::Gather | Kind::Gatherv) && rank != ROOT)
        {
            runs.clear();
        }
        let collective = match kind {
            Kind::Allreduce => Collective::allreduce(op),
            Kind::Allgather => Collective::allgather(),
            Kind::Allgatherv => Collective::allgatherv(&blocks),
            Kind::Alltoall => Collective::alltoall(),
            Kind::Alltoallv => Collective::alltoallv(&blocks_of(rank), &blocks_of(rank)),
            Kind::Broadcast => Collective::broadcast(ROOT),
            Kind::Gather => Collective::gather(ROOT),
            Kind::Gatherv => Collective::gatherv(ROOT, &blocks),
            Kind::Reduce => Collective::reduce(op, ROOT),
            Kind::ReduceScatter => Collective::reduce_scatter(op),
            Kind::ReduceScatterv => Collective::reduce_scatterv(
                op,
                &blocks.iter().map(|block| block.count).collect::<Vec<_>>(),
            ),
            Kind::Scan => Collective::scan(op),
            Kind::Exscan => Collective::exscan(op),
            Kind::Scatter => Collective::scatter(ROOT),
            Kind::Scatterv => Collective::scatterv(ROOT, &blocks),
            _ => Collective::barrier(),
        }
        .wire(wire);

        let (width, output_len) =
            (dtype.size(), runs.iter().map(|(block, ..)| block.count).sum::<u64>() as usize);
        let (mut input, mut output) = (
            allocate(session, memory, input_len as usize * width)?,
            allocate(session, memory, output_len * width)?,
        );
        let gpu: Option<Box<dyn Gpu>> = match memory {
            Memory::Opencl => Some(Box::new(OpenCl::new([input.len(), output.len()])?)),
            Memory::Cuda => Some(Box::new(Cuda::new([input.len(), output.len()])?)),
            Memory::Library | Memory::Heap => None,
        };
        let on_gpu = gpu.map(|gpu| -> Result<_> {
            let source = gpu.memory(0, input_len as usize);
            let sides = [source, if is_source { source } else { gpu.memory(1, output_len) }];
            let stream = (!arguments.copy_by_hand).then(|| gpu.stream()).transpose()?;
            Ok(OnGpu { stream, gpu, call: (collective.clone(), dtype, sides) })
        });
        let on_gpu = on_gpu.transpose()?;
        let operation = match Operation::new(collective, dtype) {
            operation if is_source => operation.in_place(input.as_mut_ptr(), input_len as usize),
            operation => operation
                .input(input.as_ptr(), input_len as usize)
                .output(output.as_mut_ptr(), output_len),
        };
        let expected = runs
            .into_iter()
            .map(|(block, source, start)| Expected(block, values.pattern(source), start))
            .collect();
        let bytes = width as u64 * if workload.is_divided() { total } else { count };
        Ok(Self {
            operation,
            on_gpu,
            input,
            output,
            own: values.pattern(Some(rank)),
            expected,
            width,
            bytes,
        })
    }

    /// Each round has other values, so that a stale result is a wrong one.
    pub fn fill(&mut self, round: u64) -> Result<()> {
        self.own.fill(&mut self.input, round);
        let on_gpu = self.on_gpu.as_mut().filter(|_| !self.input.is_empty());
        on_gpu.map_or(Ok(()), |on| on.gpu.write(0, &self.input))
    }

    /// Posts the operation, does `meanwhile`, and waits.
    pub fn run(&mut self, team: &Team, meanwhile: impl FnOnce()) -> Result<()> {
        if let Some(OnGpu { stream: Some(stream), gpu, call: (collective, dtype, sides) }) =
            &mut self.on_gpu
        {
            // SAFETY: the buffers are the device's, and outlive the stream.
            let request = unsafe { stream.enqueue(team, collective.clone(), *dtype, *sides) }?;
            meanwhile();
            gpu.finish()?;
            return Ok(request.wait()?);
        }
        if let Some(on) = self.on_gpu.as_ref().filter(|_| !self.input.is_empty()) {
            on.gpu.read(0, &mut self.input)?;
        }
        // SAFETY: the buffers are `self`'s, which stays borrowed until the wait has returned.
        let request = unsafe { self.operation.post(team) }?;
        meanwhile();
        request.wait()?;
        let on_gpu = self.on_gpu.as_mut().filter(|_| !self.output.is_empty());
        on_gpu.map_or(Ok(()), |on| on.gpu.write(1, &self.output))
    }

    pub fn count_wrong(&mut self, round: u64) -> Result<u64> {
        if let Some(on) = self.on_gpu.as_ref().filter(|_| !self.output.is_empty()) {
            on.gpu.read(1, &mut self.output)?;
        }
        let wrong = |Expected(block, pattern, start): &Expected| {
            pattern.count_wrong(
                &self.output[block.offset as usize * self.width..]
                    [..block.count as usize * self.width],
                start + round,
            )
        };
        Ok(self.expected.iter().map(wrong).sum())
    }
}

fn allocate(
    session: &Session,
    memory: Memory,
    bytes: usize,
) -> Result<Box<dyn DerefMut<Target = [u8]>>> {
    let mut buffer: Box<dyn DerefMut<Target = [u8]>> = match memory {
        Memory::Library | Memory::Opencl | Memory::Cuda => Box::new(session.alloc::<u8>(bytes)?),
        Memory::Heap => {
            let no_room =
                |()| dpucoll_common::error!(LimitReached, "cannot allocate {bytes} bytes");
            Box::new(bytemuck::try_zeroed_vec::<u8>(bytes).map_err(no_room)?)
        }
    };
    buffer.fill(0xff);
    Ok(buffer)
}
