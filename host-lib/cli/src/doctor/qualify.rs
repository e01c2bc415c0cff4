//! `dpucoll doctor --qualify`: one rank's part. Rank 0 writes the report as it goes, so that a failure leaves one.

use super::{checks, gauges};
use crate::perf::{self, Bench};
use crate::plan;
use crate::units::show_size;
use anyhow::{Context, Result, ensure};
use dpucoll::{Collective, Op, Session, Team};
use dpucoll_common::types::Kind;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;
use strum::VariantArray;

/// No operation of a working cluster takes this long.
const PATIENCE: Duration = Duration::from_secs(120);
const CHECKED_SIZES: &str = "8,4K,256K";
const TIMED_SIZES: [&str; 5] = ["8", "4K", "64K", "1M", "16M"];
const FROZEN_BYTES: usize = 1 << 20;
/// For each rank's account of its host.
const ACCOUNT_BYTES: usize = 8 << 10;

/// Only rank 0 has a file.
struct Report(Option<File>);

impl Report {
    fn say(&mut self, text: impl std::fmt::Display) -> Result<()> {
        if let Some(file) = &mut self.0 {
            writeln!(file, "{text}")?;
            writeln!(std::io::stdout(), "{text}")?;
        }
        Ok(())
    }
}

struct Trial {
    session: Session,
    bench: Bench,
    report: Report,
}

pub fn rank(path: &Path) -> Result<ExitCode> {
    let findings = checks::examine()?;
    let session = Session::connect().with_context(|| findings.to_string())?;
    let bench = Bench::new(session.clone(), Some(PATIENCE))?;
    let create = || File::create(path).with_context(|| format!("cannot write {}", path.display()));
    let report = Report((bench.team.rank() == 0).then(create).transpose()?);
    let mut trial = Trial { session, bench, report };
    let outcome = trial.run(&findings);
    let verdict =
        outcome.as_ref().map_or_else(|error| format!("FAILED: {error:#}"), |()| "PASSED".into());
    trial.report.say(format_args!(
        "\n{verdict}. This report is in {}, and holds no secret.",
        path.display()
    ))?;
    // A launcher may end rank 0 as soon as another rank has failed.
    let _ = trial.bench.team.run(Collective::barrier(), ());
    outcome.map(|()| ExitCode::SUCCESS)
}

fn text_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

impl Trial {
    fn team(&self) -> &Team {
        &self.bench.team
    }

    fn run(&mut self, findings: &checks::Findings) -> Result<()> {
        let (ranks, nodes, version) =
            (self.team().size(), self.team().nodes()?, env!("CARGO_PKG_VERSION"));
        self.report.say(format_args!("dpucoll {version}: {ranks} ranks on {nodes} nodes"))?;
        let far = self.describe_hosts(findings)?;
        ensure!(self.count(findings.has_fault())? == 0, "a host has a fault");
        self.check_collectives()?;
        let measured = self.measure_links(far)?;
        let seconds = self.time_allreduce(&measured)?;
        self.freeze(Duration::from_secs_f64(1.0 + 2.0 * seconds))?;
        self.describe_paths()
    }

    /// It comes last, since some are known only once they have been taken.
    fn describe_paths(&mut self) -> Result<()> {
        if self.team().rank() > 0 {
            return Ok(());
        }
        let of_agent = Session::connect()?.welcome().rdma_paths.clone();
        for (whose, paths) in
            [("rank 0's host", self.session.rdma_paths()), ("its agent", of_agent)]
        {
            if !paths.is_empty() {
                self.report
                    .say(format_args!("\nThe RDMA paths of {whose}\n  {}", paths.join("\n  ")))?;
            }
        }
        Ok(())
    }

    /// On how many ranks it holds.
    fn count(&self, holds: bool) -> Result<u32> {
        let mut count = [u32::from(holds)];
        self.team().run(Collective::allreduce(Op::Sum), &mut count)?;
        Ok(count[0])
    }

    /// Returns the first rank whose agent is not rank 0's.
    fn describe_hosts(&mut self, findings: &checks::Findings) -> Result<Option<u32>> {
        let (system, agent) = (rustix::system::uname(), &self.session.welcome().fabric_address);
        let [name, kernel, machine] = [system.nodename(), system.release(), system.machine()]
            .map(|text| text.to_string_lossy());
        let mut own =
            format!("{agent}: {name}, Linux {kernel} on {machine}\n{findings}").into_bytes();
        own.resize(ACCOUNT_BYTES, 0);
        let is_root = self.team().rank() == 0;
        let mut all =
            vec![0; if is_root { ACCOUNT_BYTES * self.team().size() as usize } else { 0 }];
        self.team().run(Collective::gather(0), (&own, &mut all))?;
        let mut accounts: Vec<_> = all.chunks(ACCOUNT_BYTES).map(text_of).collect();
        let is_far = |account: &String| !account.starts_with(&format!("{agent}: "));
        let mut far = [accounts.iter().position(is_far).unwrap_or(0) as u32];
        accounts.sort();
        accounts.dedup();
        for account in accounts {
            self.report.say(format_args!("\nA host of the agent at {}", account.trim_end()))?;
        }
        self.team().run(Collective::broadcast(0), &mut far)?;
        Ok(Some(far[0]).filter(|far| *far > 0))
    }

    fn check_collectives(&mut self) -> Result<()> {
        self.report.say(format_args!(
            "\nResults at {CHECKED_SIZES}, in library buffers and ordinary memory"
        ))?;
        for kind in Kind::VARIANTS.iter().filter(|kind| !kind.is_point_to_point()) {
            let mut wrong = 0;
            for memory in ["library", "heap"] {
                let words = [&kind.to_string(), "--sizes", CHECKED_SIZES, "--memory", memory];
                wrong += self
                    .bench
                    .check(&perf::Arguments::of(&words)?)
                    .with_context(|| kind.to_string())?;
            }
            ensure!(wrong == 0, "{kind} gave {wrong} wrong elements");
            self.report.say(format_args!("ok    {kind}"))?;
        }
        Ok(())
    }

    /// Returns the figures as arguments of `plan`.
    fn measure_links(&mut self, far: Option<u32>) -> Result<Vec<String>> {
        let (is_first, is_on_card) = (self.team().rank() == 0, self.session.is_remote());
        let host = is_first.then(|| gauges::host_link(&self.session)).transpose()?;
        let copy_below =
            (is_first && is_on_card).then(|| gauges::copy_below(&self.session)).transpose()?;
        let fabric = far.map(|far| gauges::fabric(&self.session, self.team(), far)).transpose()?;
        self.team().run(Collective::barrier(), ())?;
        let Some(host) = host else { return Ok(Vec::new()) };

        let time = |seconds: f64| format!("{:.0}ns", seconds.max(1e-7) * 1e9);
        let rate = |rate: f64| format!("{:.0}MB/s", (rate / 1e6).max(1.0));
        let mut words = Vec::new();
        if is_on_card {
            words.extend([
                "--pcie-latency".into(),
                time(host.latency),
                "--pcie-rate".into(),
                rate(host.rate),
            ]);
        }
        if let Some(fabric) = fabric {
            // A card's message crosses to the host three times for the input, and three for the result.
            let latency = fabric.latency - host.latency * if is_on_card { 6.0 } else { 2.0 };
            let latency = latency.max(host.latency.min(fabric.latency));
            words.extend([
                "--latency".into(),
                time(latency),
                "--link-rate".into(),
                rate(fabric.rate),
            ]);
        }
        let figures = self.layout().into_iter().chain(words.clone()).collect::<Vec<_>>().join(" ");
        self.report.say(format_args!(
            "\nTo predict other sizes and clusters:\n  dpucoll plan allreduce {figures}"
        ))?;
        if let Some(bytes) = copy_below {
            self.report.say(format_args!(
                "For host.toml:\n  copy_below = {:?}",
                show_size(bytes as u64)
            ))?;
        }
        Ok(words)
    }

    fn layout(&self) -> Vec<String> {
        let nodes = self.team().nodes().unwrap_or(1);
        let each = self.team().size().div_ceil(nodes);
        let mut words = vec![format!("--nodes={nodes}"), format!("--ranks-per-node={each}")];
        if self.session.is_remote() {
            words.push("--no-host-agent".into());
        }
        words
    }

    /// Returns the largest size's time, in seconds.
    fn time_allreduce(&mut self, measured: &[String]) -> Result<f64> {
        self.report.say("\nAllreduce of f32, beside what plan expects of a BlueField-3 and of the figures above")?;
        self.report.say(format_args!(
            "{:>10} {:>12} {:>11} {:>14} {:>14}",
            "size", "time us", "busbw GB/s", "BlueField-3 us", "these links us"
        ))?;
        let mut seconds = 0.0;
        for size in TIMED_SIZES {
            // A slow cluster is still judged in minutes.
            let runs = if seconds > 0.02 { "1" } else { "15" };
            let arguments =
                perf::Arguments::of(&["allreduce", "--sizes", size, "--iterations", runs])?;
            let ranks = self.team().size();
            let figures = self.bench.measure(&arguments, arguments.workload.counts(ranks)[0])?;
            ensure!(
                figures.wrong == 0,
                "allreduce of {size} gave {} wrong elements",
                figures.wrong
            );
            seconds = figures.time_us / 1e6;
            let expected = |links: &[String]| {
                let workload = ["allreduce", "--sizes", size].map(String::from);
                plan::expected_us(workload.into_iter().chain(self.layout()).chain(links.to_vec()))
            };
            let (by_default, by_links) = (expected(&[])?, expected(measured)?);
            self.report.say(format_args!(
                "{:>10} {:>12.1} {:>11.3} {by_default:>14.1} {by_links:>14.1}",
                show_size(figures.bytes),
                figures.time_us,
                arguments.workload.bus_bandwidth(figures.bytes, ranks, seconds),
            ))?;
        }
        Ok(seconds)
    }

    /// Each rank posts and is stopped. The operation must be over when it is next seen.
    fn freeze(&mut self, time: Duration) -> Result<()> {
        let (team, len) = (self.team().clone(), FROZEN_BYTES / 4);
        let mut buffer = self.session.alloc::<u32>(len)?;
        buffer.iter_mut().zip(0..).for_each(|(value, index)| *value = index + team.rank());
        team.run(Collective::barrier(), ())?;
        let request = team.post(Collective::allreduce(Op::Max), buffer)?;
        let script = "kill -STOP $PPID && sleep $0; kill -CONT $PPID";
        let stopped =
            Command::new("sh").args(["-c", script, &format!("{:.1}", time.as_secs_f64())]).status();
        ensure!(stopped.context("cannot run sh")?.success(), "cannot stop this rank");
        let was_over = request.test();
        let is_right =
            request.wait()?.iter().zip(0..).all(|(value, index)| *value == index + team.size() - 1);
        ensure!(self.count(!is_right)? == 0, "an allreduce of stopped ranks gave a wrong result");
        let late = self.count(!was_over)?;
        ensure!(
            late == 0,
            "an allreduce had not finished on {late} ranks that were stopped for {time:.1?}"
        );
        self.report.say(format_args!(
            "\nok    an allreduce finished while every rank was stopped for {time:.1?}"
        ))
    }
}
