//! `dpucoll tune`: races this layer against the host MPI, and writes down where it wins.
#![allow(unsafe_code)]

mod race;
mod verdict;

use crate::choice::policy::{POLICY, Policy};
use crate::choice::table::{self, Bytes, Row, Table};
use crate::host::{self, ABI, Word, errors, invoke, out};
use crate::job::communicators::{self, Layout};
use crate::job::{JOB, Job};
use dpucoll::{ErrorKind, Result};
use dpucoll_common::error::Context;
use dpucoll_common::variables::complain;
use dpucoll_common::{ensure, error};
use race::{COLLECTIVES, Collective, Track, contenders, slowest};
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use verdict::Cell;

const SIZES: [u64; 10] =
    [64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20];
/// Each goes over every cell, so that a noisy moment spoils one figure of a cell at most.
const PASSES: u32 = 7;
/// For all layouts. A size that would not fit is left out, and stays as it is.
const BUDGET: Duration = Duration::from_secs(45);

/// Open MPI 4's `MPI_Ibcast` recurses for each segment, and can overflow a usual stack.
const STACK_BYTES: usize = 256 << 20;

/// One collective in one form, at each size.
struct Line {
    collective: &'static Collective,
    is_blocking: bool,
    cells: [Cell; SIZES.len()],
}

/// With what jobs do today.
fn lines(job: &Job, policy: &Policy, communicator: Word) -> Vec<Line> {
    policy.is_racing.store(false, Relaxed);
    let mut lines = Vec::new();
    for is_blocking in [true, false] {
        for collective in &COLLECTIVES {
            let cell = |bytes| Cell {
                bytes,
                is_offloaded_today: collective.is_offloaded(
                    job,
                    policy,
                    communicator,
                    is_blocking,
                    bytes,
                ),
                can_overlap: !is_blocking,
                ratios: Vec::new(),
            };
            lines.push(Line { collective, is_blocking, cells: SIZES.map(cell) });
        }
    }
    policy.is_racing.store(true, Relaxed);
    lines
}

fn measure(lines: &mut [Line], communicator: Word, budget: Duration) {
    let (since, mut sizes) = (Instant::now(), SIZES.len());
    for pass in 0..PASSES {
        for (index, bytes) in SIZES.into_iter().enumerate() {
            if index == sizes {
                break;
            }
            let (started, mut track) = (Instant::now(), Track::new(communicator, bytes));
            for line in &mut *lines {
                line.cells[index].ratios.push(track.race(line.collective, line.is_blocking));
            }
            if pass == 0 && slowest(since.elapsed() + 4 * started.elapsed()) > budget / PASSES {
                sizes = index + 1;
            }
        }
    }
}

/// Also returns what to show.
fn conclude(lines: &[Line], Layout { nodes, ranks_per_node }: Layout) -> (Row, String) {
    let mut row = Row { nodes, ranks_per_node, ..Row::default() };
    let mut text = format!(
        "Our time as a share of MPI's, with nodes = {nodes} and ranks_per_node = {ranks_per_node}. \
         A star marks a change from what jobs do today.\n{:28}",
        ""
    );
    text.extend(SIZES.map(|size| format!("{:>7} ", Bytes(size))));
    for Line { collective, is_blocking, cells } in lines {
        let (entries, form) = match is_blocking {
            true => (&mut row.blocking, "blocking"),
            false => (&mut row.nonblocking, "nonblocking"),
        };
        text += &format!("\n{:16}{form:12}", collective.names[0]);
        let choices = verdict::choices(cells);
        for (cell, offloads) in cells.iter().zip(&choices) {
            let mark = if *offloads == cell.is_offloaded_today { ' ' } else { '*' };
            text +=
                &cell.median().map_or(format!("{:8}", ""), |ratio| format!("{ratio:7.2}{mark}"));
        }
        let Some(sizes) = verdict::sizes(cells, &choices) else {
            text += "  left to MPI";
            continue;
        };
        let names = collective.names.iter().filter(|name| *is_blocking || name.has_common_size());
        entries.extend(names.map(|name| (*name, sizes.clone())));
        text += &format!("  offload {}", String::from(sizes));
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

    let layout = |handle| {
        communicators::find(handle)
            .map(|known| known.layout())
            .map_err(|reason| error!(LimitReached, "{reason}"))
    };
    let (world, mut node) = (layout(ABI.world)?, 0);
    let mut tracks = vec![(ABI.world, world)];
    if world.nodes > 1 && world.ranks_per_node > 1 && world.nodes * world.ranks_per_node == size {
        // SAFETY: these are its arguments.
        unsafe {
            invoke(
                contenders("Comm_split")[0],
                [ABI.world, job.first_on_node(rank), 0, out(&mut node)],
            )
        };
        tracks.push((node, layout(node)?));
    }
    let mut rows = Vec::new();
    for (communicator, layout) in &tracks {
        let mut lines = lines(job, policy, *communicator);
        measure(&mut lines, *communicator, BUDGET / tracks.len() as u32);
        let (row, text) = conclude(&lines, *layout);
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
        // SAFETY: it takes two null pointers.
        unsafe { invoke(contenders("Init")[0], [0, 0]) };
        let outcome = tune().inspect_err(|error| complain(format_args!("dpucoll: {error}")));
        // SAFETY: it takes nothing.
        unsafe { invoke(contenders("Finalize")[0], []) };
        outcome.is_err().into()
    };
    let thread =
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || errors::contain(run));
    thread
        .inspect_err(|error| complain(format_args!("dpucoll: {error}")))
        .map_or(1, |thread| thread.join().unwrap_or(1))
}
