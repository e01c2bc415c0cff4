//! Times a collective as a program meets it. A step writes the whole input, makes the call and reads the whole result;
//! the call's cost is that less a step with no call, so it counts the cache misses that the call leaves behind.

use crate::call::arguments::{Arguments, Shape, Side, Width};
use crate::call::{Form, Name};
use crate::choice::policy::Policy;
use crate::host::{self, ABI, SUCCESS, Word, array, invoke, library, out};
use crate::job::Job;
use std::time::{Duration, Instant};

/// About how long a batch of steps takes.
const BATCH: Duration = Duration::from_millis(2);

pub struct Collective {
    function: &'static str,
    /// It, and those that go as it does.
    pub names: &'static [Name],
    /// Whether the input, and the output, have a block for each rank.
    has_blocks: [bool; 2],
}

pub static COLLECTIVES: [Collective; 9] = [
    Collective::new("Allreduce", &[Name::Allreduce], [false, false]),
    Collective::new("Reduce", &[Name::Reduce], [false, false]),
    Collective::new("Bcast", &[Name::Broadcast], [false, false]),
    Collective::new("Allgather", &[Name::Allgather, Name::Allgatherv], [false, true]),
    Collective::new("Alltoall", &[Name::Alltoall, Name::Alltoallv, Name::Alltoallw], [true, true]),
    Collective::new(
        "Reduce_scatter_block",
        &[Name::ReduceScatter, Name::ReduceScatterv],
        [true, false],
    ),
    Collective::new("Gather", &[Name::Gather, Name::Gatherv], [false, true]),
    Collective::new("Scatter", &[Name::Scatter, Name::Scatterv], [true, false]),
    Collective::new("Scan", &[Name::Scan, Name::Exscan], [false, false]),
];

/// This layer's function, and the host MPI's.
pub fn contenders(name: &str) -> [Option<Word>; 2] {
    [library::own_function(&format!("PMPI_{name}")), library::function(name)]
}

/// The most of any rank.
pub fn slowest(time: Duration) -> Duration {
    let mut nanos = time.as_nanos() as u64;
    host!("Allreduce", ABI.in_place, out(&mut nanos), 1, ABI.int64, ABI.max, ABI.world);
    Duration::from_nanos(nanos)
}

fn float_and_sum() -> [Word; 2] {
    [("float", 0x4c00_040a, 0x210), ("op_sum", 0x5800_0003, 0x21)]
        .map(|name| ABI.family.predefined(name))
}

impl Collective {
    const fn new(function: &'static str, names: &'static [Name], has_blocks: [bool; 2]) -> Self {
        Self { function, names, has_blocks }
    }

    /// The count that the call takes, for so many bytes in its larger buffer.
    fn count(&self, communicator: Word, bytes: u64) -> usize {
        let blocks = if self.has_blocks.contains(&true) { host::place(communicator).1 } else { 1 };
        bytes as usize / size_of::<f32>() / blocks as usize
    }

    pub fn is_offloaded(
        &self,
        job: &Job,
        policy: &Policy,
        communicator: Word,
        is_blocking: bool,
        bytes: u64,
    ) -> bool {
        let ([float, sum], count) = (float_and_sum(), self.count(communicator, bytes));
        let (mut buffer, mut request) = (vec![0u8; bytes as usize], 0 as Word);
        let shape = |has_blocks| if has_blocks { Shape::Each(count) } else { Shape::One(count) };
        let sides = Some(
            self.has_blocks.map(|has_blocks| Side(array(&mut buffer), shape(has_blocks), float)),
        );
        let arguments =
            Arguments { name: self.names[0], width: Width::Int, sides, op: sum, root: 0 };
        // SAFETY: there is room for one handle.
        let place = unsafe { host::Handles::new(out(&mut request), 1) };
        let form = if is_blocking { Form::Blocking } else { Form::Immediate(place) };
        policy.assess(job, &arguments, form, communicator).is_ok_and(|(_, saving)| saving.is_some())
    }
}

/// The buffers for one size.
pub struct Track {
    communicator: Word,
    input: Vec<f32>,
    output: Vec<f32>,
}

impl Track {
    pub fn new(communicator: Word, bytes: u64) -> Self {
        let buffer = || vec![1.0; bytes as usize / size_of::<f32>()];
        Self { communicator, input: buffer(), output: buffer() }
    }

    /// Our cost as a share of the host MPI's.
    pub fn race(&mut self, collective: &Collective, is_blocking: bool) -> f64 {
        let (calls, waits) = match is_blocking {
            true => (contenders(collective.function), [None; 2]),
            false => (
                contenders(&format!("I{}", collective.function.to_lowercase())),
                contenders("Wait"),
            ),
        };
        let [ours, hosts] = [0, 1].map(|side| {
            let first = self.step_time(collective, calls[side], waits[side], 1);
            let steps = BATCH.div_duration_f64(first).clamp(1.0, 1000.0) as u32;
            let whole = self.step_time(collective, calls[side], waits[side], steps);
            // Noise must not make a call free.
            whole.saturating_sub(self.step_time(collective, None, None, steps)).max(whole / 10)
        });
        ours.div_duration_f64(hosts)
    }

    /// Of the slowest rank.
    fn step_time(
        &mut self,
        collective: &Collective,
        call: Option<Word>,
        wait: Option<Word>,
        steps: u32,
    ) -> Duration {
        let mut request: Word = 0;
        let arguments = self.arguments(collective, out(&mut request));
        let count = collective.count(self.communicator, size_of_val(&*self.input) as u64);
        let [written, read] = collective
            .has_blocks
            .map(|has_blocks| if has_blocks { self.input.len() } else { count });
        let is_idle_in_broadcast =
            collective.function == "Bcast" && host::place(self.communicator).0 > 0;
        host!("Barrier", ABI.world);
        let since = Instant::now();
        for step in 0..steps {
            if !is_idle_in_broadcast {
                std::hint::black_box(&mut self.input[..written]).fill(step as f32);
            }
            // SAFETY: they are the collective's functions, and its arguments cover no more than the buffers.
            unsafe {
                if call.is_some() && invoke(call, arguments) == SUCCESS && wait.is_some() {
                    invoke(wait, [out(&mut request), ABI.no_status]);
                }
            }
            let result = std::hint::black_box(if collective.function == "Bcast" {
                &self.input
            } else {
                &self.output
            });
            std::hint::black_box(
                result[..read].iter().fold(0, |bits, value| bits | value.to_bits()),
            );
        }
        slowest(since.elapsed() / steps)
    }

    fn arguments(&mut self, collective: &Collective, request: Word) -> [Word; 10] {
        let [float, sum] = float_and_sum();
        let count = collective.count(self.communicator, size_of_val(&*self.input) as u64);
        let (from, to) = (array(&mut self.input), array(&mut self.output));
        let own: &[Word] = match collective.function {
            "Allreduce" | "Scan" | "Reduce_scatter_block" => &[from, to, count, float, sum],
            "Reduce" => &[from, to, count, float, sum, 0],
            "Bcast" => &[from, count, float, 0],
            "Gather" | "Scatter" => &[from, count, float, to, count, float, 0],
            _ => &[from, count, float, to, count, float],
        };
        let mut words = own.iter().copied().chain([self.communicator, request]);
        std::array::from_fn(|_| words.next().unwrap_or(0))
    }
}
