//! `dpucoll plan`

use crate::units;
use crate::workload::Workload;
use anyhow::{Result, ensure};
use dpucoll::Block;
use dpucoll_agent::schedule::cost::{Hardware, predict};
use dpucoll_agent::schedule::{Topology, Tuning};
use dpucoll_common::call::Call;
use dpucoll_common::limits::MAX_RANKS;
use dpucoll_common::types::Rank;
use serde_json::json;
use std::io::Write;
use std::time::Duration;

/// The defaults are a BlueField-3's data-sheet figures.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    workload: Workload,
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..=16384))]
    nodes: u32,
    /// Ranks behind each DPU
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=256))]
    ranks_per_node: u32,
    #[arg(long, value_parser = units::rate, default_value = "400gbit")]
    link_rate: f64,
    /// One way, from agent to agent
    #[arg(long, value_parser = humantime::parse_duration, default_value = "3us")]
    latency: Duration,
    /// Each way, between a host and its DPU
    #[arg(long, value_parser = units::rate, default_value = "63GB/s")]
    pcie_rate: f64,
    #[arg(long, value_parser = humantime::parse_duration, default_value = "1us")]
    pcie_latency: Duration,
    #[arg(long, value_parser = units::rate, default_value = "89.6GB/s")]
    dpu_memory_rate: f64,
    /// For the estimate without offload
    #[arg(long, value_parser = units::rate, default_value = "200GB/s")]
    host_memory_rate: f64,
    /// With an aggregator that keeps up with every link, as a switch does
    #[arg(long)]
    aggregator: bool,
    /// Print a line of JSON for each size
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let Arguments { workload, nodes, link_rate, .. } = arguments;
    workload.check()?;
    let ranks = nodes * arguments.ranks_per_node;
    ensure!(ranks <= MAX_RANKS, "a team has at most {MAX_RANKS} ranks, not {ranks}");
    let (topology, tuning) = (
        Topology::blocks(ranks, *nodes),
        Tuning {
            chunk_bytes: Tuning::DEFAULT_CHUNK_BYTES,
            overrides: workload.overrides().parse()?,
        },
    );
    let host = Hardware {
        link_rate: *link_rate,
        link_latency: arguments.latency.as_secs_f64(),
        pcie: None,
        memory_rate: arguments.host_memory_rate,
    };
    let dpu = Hardware {
        pcie: Some((arguments.pcie_rate, arguments.pcie_latency.as_secs_f64())),
        memory_rate: arguments.dpu_memory_rate,
        ..host
    };

    let mut out = std::io::stdout();
    if !arguments.json {
        writeln!(
            out,
            "# {}, {ranks} ranks on {nodes} nodes. Simulated: nothing was run.",
            workload.collective
        )?;
        writeln!(
            out,
            "{:>12}  {:<24} {:>12} {:>8} {:>6} {:>12}  offload",
            "size", "algorithm", "time us", "limit", "peers", "on host us"
        )?;
    }
    for count in workload.counts(ranks) {
        let mut call =
            Call { op: workload.op, ..Call::new(workload.collective, workload.dtype, count) };
        let (blocks, (lists_input, lists_output)) =
            (Block::packed((0..ranks).map(|_| count)), call.lists(Rank(0)));
        call.input_blocks = lists_input.then(|| blocks[..].into());
        call.output_blocks = lists_output.then(|| blocks[..].into());
        let extent = call.check(Rank(0), ranks)?;
        let bytes = extent.input.max(extent.output);
        let [offloaded, on_host] = predict(&topology, &tuning, &call, [dpu, host]);
        let (time_us, host_us) = (offloaded.seconds * 1e6, on_host.seconds * 1e6);
        let loses = time_us > 1.1 * host_us;
        if arguments.json {
            let line = json!({
                "collective": workload.collective, "ranks": ranks, "nodes": nodes, "bytes": bytes, "algorithm": offloaded.algorithm,
                "time_us": time_us, "limit": offloaded.limit, "connections": offloaded.connections, "host_time_us": host_us, "offload_loses": loses,
            });
            writeln!(out, "{line}")?;
        } else {
            let verdict = if loses {
                format!("loses {:.1} us", time_us - host_us)
            } else {
                "keeps up".into()
            };
            let (size, algorithm, limit, peers) = (
                units::show_size(bytes),
                offloaded.algorithm,
                offloaded.limit,
                offloaded.connections,
            );
            writeln!(
                out,
                "{size:>12}  {algorithm:<24} {time_us:>12.1} {limit:>8} {peers:>6} {host_us:>12.1}  {verdict}"
            )?;
        }
    }
    Ok(())
}
