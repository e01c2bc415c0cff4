//! `dpucoll tune`: races this layer against the host MPI, and writes down where it wins.
#![allow(unsafe_code)]

use crate::call::Name;
use crate::choice::policy::POLICY;
use crate::choice::table::{self, Bytes, Row, Sizes, Table};
use crate::host::{self, ABI, SUCCESS, Word, array, errors, invoke, library, out};
use crate::job::JOB;
use crate::job::communicators::{self, Layout};
use dpucoll::{ErrorKind, Result};
use dpucoll_common::error::Context;
use dpucoll_common::variables::complain;
use dpucoll_common::{ensure, error};
use std::collections::BTreeMap;
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const SIZES: [u64; 9] =
    [64, 1 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20];
/// For all layouts. A size that would not fit is left out, and goes as the last one that did.
const BUDGET: Duration = Duration::from_secs(45);
const WARM_UPS: usize = 2;
/// The most of the host MPI's time that counts as a win. A non-blocking call also gains its overlap.
const MARGINS: [f64; 2] = [0.9, 1.03];

/// Open MPI 4's `MPI_Ibcast` recurses for each segment, and at 64 MiB can overflow a usual stack.
const STACK_BYTES: usize = 256 << 20;

/// MPI's function, and the collectives that go as it does.
const RACES: [(&str, &[Name]); 9] = [
    ("Allreduce", &[Name::Allreduce]),
    ("Reduce", &[Name::Reduce]),
    ("Bcast", &[Name::Broadcast]),
    ("Allgather", &[Name::Allgather, Name::Allgatherv]),
    ("Alltoall", &[Name::Alltoall, Name::Alltoallv, Name::Alltoallw]),
    ("Reduce_scatter_block", &[Name::ReduceScatter, Name::ReduceScatterv]),
    ("Gather", &[Name::Gather, Name::Gatherv]),
    ("Scatter", &[Name::Scatter, Name::Scatterv]),
    ("Scan", &[Name::Scan, Name::Exscan]),
];

/// This layer's function, and the host MPI's.
fn contenders(name: &str) -> [Option<Word>; 2] {
    [library::own_function(&format!("PMPI_{name}")), library::function(name)]
}

/// One contender's buffers, so that neither inherits the other's cache misses.
struct Track {
    communicator: Word,
    input: Vec<f32>,
    output: Vec<f32>,
}

impl Track {
    fn arguments(&mut self, function: &str, request: Word) -> [Word; 10] {
        let float = ABI.family.predefined(("float", 0x4c00_040a, 0x210));
        let sum = ABI.family.predefined(("op_sum", 0x5800_0003, 0x21));
        let (from, to, all) = (array(&mut self.input), array(&mut self.output), self.input.len());
        let each = all / host::place(self.communicator).1 as usize;
        let own: &[Word] = match function {
            "Allreduce" | "Scan" => &[from, to, all, float, sum],
            "Reduce" => &[from, to, all, float, sum, 0],
            "Bcast" => &[from, all, float, 0],
            "Reduce_scatter_block" => &[from, to, each, float, sum],
            "Gather" | "Scatter" => &[from, each, float, to, each, float, 0],
            _ => &[from, each, float, to, each, float],
        };
        let mut words = own.iter().copied().chain([self.communicator, request]);
        std::array::from_fn(|_| words.next().unwrap_or(0))
    }

    /// In nanoseconds.
    fn time(&mut self, function: &str, [call, wait]: [Option<Word>; 2], round: usize) -> i64 {
        self.input.fill(round as f32);
        let mut request: Word = 0;
        let arguments = self.arguments(function, out(&mut request));
        host!("Barrier", ABI.world);
        let since = Instant::now();
        if invoke(call, arguments) == SUCCESS && wait.is_some() {
            invoke(wait, [out(&mut request), ABI.no_status]);
        }
        // A program reads its result, and pays for the cache misses that the call has left.
        std::hint::black_box(self.output.iter().fold(0, |bits, value| bits | value.to_bits()));
        let time = since.elapsed();
        host!("Barrier", ABI.world);
        time.as_nanos() as i64
    }
}

/// Our time as a share of the host MPI's: medians of the slowest rank, taken in turns.
fn race(tracks: &mut [Track; 2], function: &str, is_blocking: bool) -> f64 {
    let name = if is_blocking { function.into() } else { format!("I{}", function.to_lowercase()) };
    let (calls, waits) =
        (contenders(&name), if is_blocking { [None; 2] } else { contenders("Wait") });
    let rounds = ((8 << 20) / tracks[0].input.len()).clamp(3, 31) | 1;
    let mut times = vec![[0i64; 2]; WARM_UPS + rounds];
    for (round, times) in times.iter_mut().enumerate() {
        for side in 0..if round == 0 { 1 } else { 2 } {
            times[side] = tracks[side].time(function, [calls[side], waits[side]], round);
        }
    }
    slowest(times.as_flattened_mut());
    let median = |side: usize| {
        let mut own: Vec<_> = times[WARM_UPS..].iter().map(|times| times[side]).collect();
        *own.select_nth_unstable(rounds / 2).1 as f64
    };
    median(0) / median(1)
}

fn slowest(times: &mut [i64]) {
    host!("Allreduce", ABI.in_place, array(times), times.len(), ABI.int64, ABI.max, ABI.world);
}

/// The longest run of sizes that won, or the later of two such.
fn winning(ratios: &[f64], margin: f64) -> Option<Sizes> {
    let measured: Vec<_> =
        SIZES.into_iter().zip(ratios.iter().map(|ratio| *ratio <= margin)).collect();
    let run =
        measured.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1).max_by_key(|run| run.len())?;
    let (first, last) = (run.first()?.0, run.last()?.0);
    let from = if first == SIZES[0] { 0 } else { first };
    Some(Sizes { from, until: (last != measured.last()?.0).then_some(2 * last) })
}

/// Also returns what to show.
fn measure(communicator: Word, layout: Layout, budget: Duration) -> (Row, String) {
    let (since, mut ratios) = (Instant::now(), BTreeMap::<_, Vec<f64>>::new());
    for bytes in SIZES {
        let (started, count) = (since.elapsed(), bytes as usize / 4);
        let mut tracks = [(); 2].map(|()| Track {
            communicator,
            input: vec![1.0; count],
            output: vec![1.0; count],
        });
        for (index, (function, _)) in RACES.iter().enumerate() {
            for form in 0..2 {
                ratios.entry((form, index)).or_default().push(race(
                    &mut tracks,
                    function,
                    form == 0,
                ));
            }
        }
        let mut projected =
            [(since.elapsed() + 9 * (since.elapsed() - started) / 2).as_nanos() as i64];
        slowest(&mut projected);
        if projected[0] > budget.as_nanos() as i64 {
            break;
        }
    }
    let Layout { nodes, ranks_per_node } = layout;
    let mut row = Row { nodes, ranks_per_node, ..Row::default() };
    let mut text = format!(
        "Our time as a share of MPI's, with nodes = {nodes} and ranks_per_node = {ranks_per_node}\n{:28}",
        ""
    );
    text.extend(
        SIZES
            .iter()
            .take(ratios.values().map(Vec::len).max().unwrap_or(0))
            .map(|size| format!("{:>8}", Bytes(*size))),
    );
    for ((form, index), ratios) in ratios {
        let (names, sizes) = (RACES[index].1, winning(&ratios, MARGINS[form]));
        let entries = if form == 0 { &mut row.blocking } else { &mut row.nonblocking };
        let is_usable = |name: &&Name| form == 0 || name.has_common_size();
        entries.extend(names.iter().filter(is_usable).filter_map(|name| Some((*name, sizes?))));
        text += &format!("\n{:16}{:12}", names[0], ["blocking", "nonblocking"][form]);
        text.extend(ratios.iter().map(|ratio| format!("{ratio:8.2}")));
        text += &format!(
            "   {}",
            sizes.map_or("left to MPI".into(), |sizes| format!("offload {}", String::from(sizes)))
        );
    }
    (row, text + "\n\n")
}

fn tune() -> Result<()> {
    let no_agent =
        || error!(AgentUnavailable, "there is nothing to race, since not every rank has its agent");
    let (job, policy) =
        JOB.get().filter(|job| job.agent.is_ok()).zip(POLICY.get()).ok_or_else(no_agent)?;
    let (rank, size) = host::place(ABI.world);
    ensure!(
        size > 1,
        InvalidArgument,
        "run it under your launcher, as in `mpirun -n 4 dpucoll tune`"
    );
    let file = table::own_file()
        .ok_or_else(|| error!(InvalidArgument, "there is no home folder; pass --output"))?;
    policy.is_racing.store(true, Relaxed);

    let layout = |handle| {
        communicators::find(handle)
            .map(|known| known.layout())
            .map_err(|reason| error!(LimitReached, "{reason}"))
    };
    let (world, mut node) = (layout(ABI.world)?, 0);
    let mut tracks = vec![(ABI.world, world)];
    if world.nodes > 1 && world.ranks_per_node > 1 && world.nodes * world.ranks_per_node == size {
        invoke(
            contenders("Comm_split")[0],
            [ABI.world, job.first_on_node(rank), 0, out(&mut node)],
        );
        tracks.push((node, layout(node)?));
    }
    let mut rows = Vec::new();
    for (communicator, layout) in &tracks {
        let (row, text) = measure(*communicator, *layout, BUDGET / tracks.len() as u32);
        let _ = std::io::stdout().write_all(if rank == 0 { text.as_bytes() } else { &[] });
        rows.push(row);
    }
    if rank > 0 {
        return Ok(());
    }
    let mut table =
        if file.exists() { Table::parse(&table::read(&file)?)? } else { Table::empty() };
    rows.into_iter().for_each(|row| table.insert(row));
    let context = format!("cannot write {}", file.display());
    let text = toml::to_string(&table).or_fail(ErrorKind::System, &context)?;
    let written = file
        .parent()
        .map_or(Ok(()), std::fs::create_dir_all)
        .and_then(|()| std::fs::write(&file, text));
    written.or_fail(ErrorKind::System, &context)?;
    let _ = writeln!(std::io::stdout(), "Wrote {}", file.display());
    Ok(())
}

/// The `dpucoll` command calls this once it has loaded the user's MPI. It returns the exit status.
#[unsafe(no_mangle)]
extern "C" fn dpucoll_mpi_tune() -> i32 {
    let run = || {
        table::IS_BEING_MADE.store(true, Relaxed);
        invoke(contenders("Init")[0], [0, 0]);
        let outcome = tune().inspect_err(|error| complain(format_args!("dpucoll: {error}")));
        invoke(contenders("Finalize")[0], []);
        outcome.is_err().into()
    };
    let thread =
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || errors::contain(run));
    thread
        .inspect_err(|error| complain(format_args!("dpucoll: {error}")))
        .map_or(1, |thread| thread.join().unwrap_or(1))
}
