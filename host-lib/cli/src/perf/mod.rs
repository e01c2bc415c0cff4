//! `dpucoll perf`

mod case;
mod gpu;
mod measure;
mod pattern;

use crate::launch::{self, Layout};
use crate::units::{one_of, show_size};
use crate::workload::Workload;
use anyhow::Result;
use dpucoll::{Session, Wire};
pub use measure::Bench;
use measure::Figures;
use serde_json::json;
use std::io::Write;
use std::process::ExitCode;
use strum::VariantArray;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Memory {
    /// Registered buffers
    Library,
    /// Ordinary memory
    Heap,
    /// OpenCL buffers
    Opencl,
    /// CUDA memory, with DPUCOLL_CUDA=1
    Cuda,
}

#[derive(clap::Parser)]
pub struct Arguments {
    #[command(flatten)]
    pub workload: Workload,
    #[command(flatten)]
    layout: Layout,
    #[arg(long, value_enum, default_value = "library")]
    memory: Memory,
    /// How f32 travels between nodes, in a sum or an average
    #[arg(long, value_parser = one_of(Wire::VARIANTS.iter().copied()), default_value = "exact")]
    wire: Wire,
    /// For comparison: copy a device's buffers out, run the collective, and copy them back
    #[arg(long, hide = true)]
    copy_by_hand: bool,
    /// Timed runs of each size [default: more for smaller sizes]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    iterations: Option<u32>,
    /// Also time posting, this many steps of arithmetic, and waiting, as total_us
    #[arg(long, value_name = "STEPS", requires = "json")]
    compute: Option<u64>,
    /// Print a line of JSON for each size
    #[arg(long)]
    json: bool,
}

impl Arguments {
    /// As if they followed `dpucoll perf`.
    pub fn of(words: &[&str]) -> Result<Self> {
        Ok(clap::Parser::try_parse_from([&["perf"], words].concat())?)
    }
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    arguments.workload.check()?;
    let variables = [("DPUCOLL_ALGORITHM", arguments.workload.overrides())];
    launch::as_ranks(&arguments.layout, &variables, || rank(&arguments))
}

fn rank(arguments: &Arguments) -> Result<ExitCode> {
    let (workload, session) = (&arguments.workload, Session::connect()?);
    let bench = Bench::new(session, None)?;
    let (ranks, nodes, prints) = (bench.team.size(), bench.team.nodes()?, bench.team.rank() == 0);
    let mut out = std::io::stdout();
    if prints && !arguments.json {
        let op =
            if workload.collective.reduces() { format!(" {}", workload.op) } else { String::new() };
        let memory = match arguments.memory {
            Memory::Library => "library buffers",
            Memory::Heap => "heap memory",
            Memory::Opencl => "OpenCL buffers",
            Memory::Cuda => "CUDA memory",
        };
        let op =
            if arguments.wire == Wire::Exact { op } else { format!("{op} as {}", arguments.wire) };
        writeln!(
            out,
            "# {} of {}{op}, {ranks} ranks on {nodes} nodes, {memory}",
            workload.collective, workload.dtype
        )?;
        writeln!(
            out,
            "# Medians of the slowest rank. Agent CPU is the mean of all agents' together."
        )?;
        writeln!(
            out,
            "{:>10} {:>12} {:>11} {:>12} {:>13} {:>10} {:>6}  algorithm",
            "size", "time us", "busbw GB/s", "host CPU us", "agent CPU us", "overlap %", "wrong"
        )?;
    }
    let mut is_right = true;
    for count in workload.counts(ranks) {
        let Figures {
            bytes,
            algorithm,
            time_us,
            host_cpu_us,
            agent_cpu_us,
            exposed_us,
            total_us,
            wrong,
        } = bench.measure(arguments, count)?;
        let (busbw, overlap) = (
            workload.bus_bandwidth(bytes, ranks, time_us / 1e6),
            (100.0 * (1.0 - exposed_us / time_us)).max(0.0),
        );
        is_right &= wrong == 0;
        if prints && arguments.json {
            let round = |value: f64| (value * 1e3).round() / 1e3;
            let mut line = json!({
                "collective": workload.collective, "ranks": ranks, "nodes": nodes, "bytes": bytes, "dtype": workload.dtype.to_string(),
                "op": workload.op.to_string(), "algorithm": algorithm, "time_us": round(time_us), "busbw_gbps": busbw, "host_cpu_us": round(host_cpu_us),
                "agent_cpu_us": round(agent_cpu_us), "exposed_us": round(exposed_us), "overlap_pct": round(overlap), "wrong": wrong,
            });
            total_us.into_iter().for_each(|total| line["total_us"] = round(total).into());
            writeln!(out, "{line}")?;
        } else if prints {
            let size = show_size(bytes);
            writeln!(
                out,
                "{size:>10} {time_us:>12.1} {busbw:>11.2} {host_cpu_us:>12.1} {agent_cpu_us:>13.1} {overlap:>10.1} {wrong:>6}  {algorithm}"
            )?;
        }
    }
    Ok(if is_right { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
