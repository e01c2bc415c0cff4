//! `dpucoll plan`

use crate::units;
use crate::workload::Workload;
use anyhow::{Result, ensure};
use dpucoll::Block;
use dpucoll::node::route::{Circumstances, combines_first, overlapping_pieces};
use dpucoll_agent::schedule::cost::{Prediction, predict};
use dpucoll_agent::schedule::{Hardware, Helpers, Placement, Processor, Topology, Tree, Tuning};
use dpucoll_agent::sim::timed::simulate;
use dpucoll_common::call::Call;
use dpucoll_common::limits::MAX_RANKS;
use dpucoll_common::types::{Kind, Rank};
use serde_json::json;
use std::io::Write;
use std::time::Duration;

/// Assumed for one of a card's cores, and measured on one of a Xeon's.
const THREAD_RATES: [f64; 2] = [10e9, 15e9];

/// The defaults are for a BlueField-3.
#[derive(clap::Parser)]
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
    /// Sustained. The default is 70% of the peak.
    #[arg(long, value_parser = units::rate, default_value = "63GB/s")]
    dpu_memory_rate: f64,
    /// Sustained
    #[arg(long, value_parser = units::rate, default_value = "200GB/s")]
    host_memory_rate: f64,
    /// That each agent divides an operation among
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u8).range(1..=32))]
    threads: u8,
    /// What a thread spends on one RDMA work request
    #[arg(long, value_parser = humantime::parse_duration, default_value = "500ns")]
    request_time: Duration,
    /// The hosts run no agent, so the cards do all the work
    #[arg(long)]
    no_host_agent: bool,
    /// The ranks wait in the call, so with no host agent they combine an allreduce themselves first
    #[arg(long)]
    blocking: bool,
    /// The blocking call is MPI's, in which the ranks' work overlaps the cards'
    #[arg(long, requires = "blocking")]
    mpi: bool,
    /// Run the real protocol and data path on a virtual clock. It is slower, and more exact.
    #[arg(long, conflicts_with = "aggregator")]
    simulate: bool,
    /// With an aggregator that keeps up with every link, as a switch does
    #[arg(long)]
    aggregator: bool,
    /// Print a line of JSON for each size
    #[arg(long)]
    json: bool,
}

impl Arguments {
    fn hardware(&self) -> Hardware {
        let [on_card, on_host] = THREAD_RATES;
        Hardware {
            link_rate: self.link_rate,
            link_latency: self.latency.as_secs_f64(),
            pcie_rate: self.pcie_rate,
            pcie_latency: self.pcie_latency.as_secs_f64(),
            host: Processor { memory_rate: self.host_memory_rate, thread_rate: on_host },
            card: Processor { memory_rate: self.dpu_memory_rate, thread_rate: on_card },
            threads: self.threads,
            request_time: self.request_time.as_secs_f64(),
        }
    }

    fn placement(&self) -> Placement {
        if self.no_host_agent { Placement::Card } else { Placement::HostAndCard }
    }

    fn predict(&self, call: &Call, placement: Placement) -> Result<Prediction> {
        let Self { nodes, ranks_per_node, .. } = *self;
        let own = Circumstances { blocks: self.blocking, is_at_hand: true, mapped_bytes: None };
        if placement != Placement::Card
            || nodes == 1
            || ranks_per_node == 1
            || !combines_first(call, nodes * ranks_per_node, own)
        {
            return self.predict_on(nodes, ranks_per_node, call, placement);
        }
        let pieces = if self.mpi { overlapping_pieces(call) } else { 1 };
        let piece = |kind| Call { op: call.op, ..Call::new(kind, call.dtype, call.count / pieces) };
        let mut prediction = self.predict_on(nodes, 1, &piece(Kind::Allreduce), placement)?;
        let mut by_ranks = 0.0;
        for kind in [Kind::Reduce, Kind::Broadcast] {
            by_ranks +=
                self.predict_on(1, ranks_per_node, &piece(kind), Placement::Library)?.seconds;
        }
        // The first piece takes both in turn, and each later one adds the slower.
        prediction.seconds += by_ranks + (pieces - 1) as f64 * by_ranks.max(prediction.seconds);
        Ok(prediction)
    }

    fn predict_on(
        &self,
        nodes: u32,
        ranks_per_node: u32,
        call: &Call,
        placement: Placement,
    ) -> Result<Prediction> {
        let helpers = match placement {
            _ if self.aggregator => Helpers::Aggregators(Tree::single(nodes)),
            Placement::HostAndCard => Helpers::Cards,
            _ => Helpers::None,
        };
        let topology = Topology::blocks(nodes * ranks_per_node, nodes).with_helpers(helpers);
        let (algorithms, shards) =
            (self.workload.overrides(), if self.threads > 1 { self.threads } else { 0 });
        let tuning = Tuning {
            chunk_bytes: Tuning::DEFAULT_CHUNK_BYTES,
            overrides: algorithms.parse()?,
            shards,
            latency: self.hardware().latency(),
        };
        let mut prediction = predict(&topology, &tuning, call, self.hardware(), placement);
        if self.simulate && placement != Placement::Library {
            let timing =
                simulate(&topology, &tuning, call, &algorithms, self.hardware(), placement)?;
            (prediction.seconds, prediction.connections) = (timing.seconds, timing.connections);
        }
        Ok(prediction)
    }
}

/// The time of the first size, for these words after `dpucoll plan`. The collective must have no lists.
pub fn expected_us(words: impl Iterator<Item = String>) -> Result<f64> {
    let arguments: Arguments =
        clap::Parser::try_parse_from(["plan".into()].into_iter().chain(words))?;
    let Arguments { workload, nodes, ranks_per_node, .. } = &arguments;
    let call =
        Call::new(workload.collective, workload.dtype, workload.counts(nodes * ranks_per_node)[0]);
    Ok(arguments.predict(&call, arguments.placement())?.seconds * 1e6)
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let Arguments { workload, nodes, .. } = arguments;
    workload.check()?;
    let ranks = nodes * arguments.ranks_per_node;
    ensure!(ranks <= MAX_RANKS, "a team has at most {MAX_RANKS} ranks, not {ranks}");
    let placement = arguments.placement();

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
        let (offloaded, on_host) =
            (arguments.predict(&call, placement)?, arguments.predict(&call, Placement::Library)?);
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
