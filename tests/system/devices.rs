//! Collectives on OpenCL buffers, which PoCL provides.
#![allow(unsafe_code)]

use crate::command_line::dpucoll;
use dpucoll::device::{Memory, Stream};
use dpucoll::{Collective, DataType, ErrorKind, Op, Request};
use dpucoll_tests::case::{Case, Kind, collectives};
use dpucoll_tests::cluster::{Cluster, Rank};
use dpucoll_tests::process::{assert_says, eventually, failure, success};
use fastrand::Rng;
use opencl3::command_queue::{CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, Device, get_all_devices};
use opencl3::event::{CL_COMPLETE, Event, create_user_event, set_user_event_status};
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::types::CL_NON_BLOCKING;
use rustix::process::Signal;

/// Each side starts this far into its buffer.
const OFFSET: usize = 48;

struct Gpu {
    stream: Stream,
    queue: CommandQueue,
    context: Context,
}

/// A collective between a write of its buffers and a read of its output, all behind a gate.
struct Gated {
    gate: Event,
    read: Event,
    request: Request<()>,
    written: [Vec<u8>; 2],
    output: Vec<u8>,
}

impl Gpu {
    fn new(properties: u64) -> Self {
        static FIRST_CALL: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        let device =
            *FIRST_CALL.get_or_init(|| get_all_devices(CL_DEVICE_TYPE_ALL).unwrap()[0] as usize);
        let context = Context::from_device(&Device::new(device as _)).unwrap();
        let queue = CommandQueue::create_default(&context, properties).unwrap();
        // SAFETY: it is a queue.
        Self { stream: unsafe { Stream::opencl(queue.get()) }.unwrap(), queue, context }
    }

    fn buffer(&self, bytes: usize) -> Buffer<u8> {
        // SAFETY: no host memory is involved.
        unsafe { Buffer::create(&self.context, CL_MEM_READ_WRITE, bytes, std::ptr::null_mut()) }
            .unwrap()
    }

    fn enqueue(&mut self, rank: &Rank, case: &Case, input: &[u8]) -> Gated {
        let (index, gate) =
            (rank.team.rank() as usize, Event::new(create_user_event(self.context.get()).unwrap()));
        let written =
            [input, &case.initial_output(index, input)].map(|bytes| [&[0; OFFSET], bytes].concat());
        let mut buffers = written.each_ref().map(|bytes| self.buffer(bytes.len()));
        let mut output = vec![0; written[1].len()];
        let sides = [usize::from(case.is_in_place(index)), 1].map(|side| {
            Memory::opencl(
                buffers[side].get(),
                OFFSET,
                (written[side].len() - OFFSET) / case.dtype.size(),
            )
        });
        // SAFETY: the result keeps the host's memory, and OpenCL keeps the buffers.
        unsafe {
            for (buffer, bytes) in buffers.iter_mut().zip(&written) {
                self.queue
                    .enqueue_write_buffer(buffer, CL_NON_BLOCKING, 0, bytes, &[gate.get()])
                    .unwrap();
            }
            let request =
                self.stream.enqueue(&rank.team, case.collective(index), case.dtype, sides).unwrap();
            let read = self
                .queue
                .enqueue_read_buffer(&buffers[1], CL_NON_BLOCKING, 0, &mut output, &[])
                .unwrap();
            self.queue.flush().unwrap();
            Gated { gate, read, request, written, output }
        }
    }
}

impl Gated {
    fn open(&self) {
        set_user_event_status(self.gate.get(), CL_COMPLETE).unwrap();
    }

    fn has_passed(&self) -> bool {
        self.read.command_execution_status().unwrap().0 == CL_COMPLETE
    }
}

#[test]
#[ignore = "it needs PoCL; tests/run --all runs it"]
fn every_collective_runs_in_its_queues_order_with_no_call_by_the_host() {
    let cluster = Cluster::new(2, &[]);
    let (ranks, mut rng) = (cluster.team(&[0, 1, 0]), Rng::with_seed(18));
    let mut gpus = [0, 0, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE].map(Gpu::new);
    for (kind, count) in
        collectives().flat_map(|kind| [0, 7, 3001, 3001, 330_001].map(|count| (kind, count)))
    {
        let mut case = Case::random(kind, 3, count, &mut rng);
        if count > 5000 {
            // More pieces than slots.
            let count =
                if matches!(kind, Kind::Allreduce | Kind::Broadcast) { 2 * count } else { count };
            case = Case { dtype: DataType::I64Loc, op: Op::MaxLoc, count, ..case };
        }
        let inputs = case.inputs();
        let all: Vec<_> =
            (0..3).map(|rank| gpus[rank].enqueue(&ranks[rank], &case, &inputs[rank])).collect();
        all[1..].iter().for_each(Gated::open);
        assert!(!all.iter().any(|gated| gated.has_passed() || gated.request.test()));
        all[0].open();
        for (rank, gated) in all.into_iter().enumerate() {
            gated.read.wait().unwrap();
            assert_eq!(case.fault(&inputs, rank, &gated.output[OFFSET..]), None);
            assert_eq!(gated.output[..OFFSET], gated.written[1][..OFFSET]);
            gated.request.wait().unwrap();
        }
    }
}

#[test]
#[ignore = "it needs PoCL; tests/run --all runs it"]
fn a_failed_team_or_a_dead_agent_releases_the_queue_and_is_reported() {
    let cluster = Cluster::new(1, &[]);
    let case = Case::new(Kind::Allreduce, 2, 3_000_000);
    for kind in [ErrorKind::Aborted, ErrorKind::AgentUnavailable] {
        let (ranks, mut gpu) = (cluster.team(&[0, 0]), Gpu::new(0));
        let gated = gpu.enqueue(&ranks[0], &case, &vec![0; 4 * case.count]);
        gated.open();
        eventually("it waits", || cluster.agents[0].status().to_string().contains("allreduce"));
        assert!(!gated.has_passed());
        match kind {
            ErrorKind::Aborted => ranks[1].team.abort().unwrap(),
            _ => cluster.agents[0].process.signal(Signal::KILL),
        }
        eventually("the queue goes on", || gated.has_passed());
        assert_eq!(gated.request.wait().unwrap_err().error().kind(), kind);
    }
}

#[test]
#[ignore = "it needs PoCL; tests/run --all runs it"]
fn a_buffer_that_is_too_short_is_refused_and_posts_nothing() {
    let cluster = Cluster::new(1, &[]);
    let (rank, mut gpu) = (&cluster.team(&[0])[0], Gpu::new(0));
    let buffer = gpu.buffer(400);
    let mut sum = |len| {
        let sides = [Memory::opencl(buffer.get(), 4, len); 2];
        // SAFETY: it is a buffer.
        unsafe {
            gpu.stream.enqueue(&rank.team, Collective::allreduce(Op::Sum), DataType::F32, sides)
        }
    };
    assert_says(sum(100).unwrap_err().to_string(), &["404 bytes of a buffer that has 400"]);
    sum(99).unwrap().wait().unwrap();
    for kind in ["broadcast", "alltoallv"] {
        success(&mut dpucoll(&format!(
            "perf {kind} -n 2 --memory opencl --sizes 1M --iterations 1"
        )));
    }
}

#[test]
fn cuda_is_refused_without_its_setting() {
    assert_says(
        failure(&mut dpucoll("perf allreduce -n 1 --memory cuda")),
        &["has not run on a GPU", "DPUCOLL_CUDA=1"],
    );
}
