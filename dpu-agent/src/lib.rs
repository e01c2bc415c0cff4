//! The dpucoll agent. This library exists for the `dpucoll` command and has no stable interface.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::print_stdout, clippy::print_stderr)]

mod control;
mod datapath;
mod driver;
mod fabric;
mod host;
pub mod parsers;
mod protocol;
pub mod schedule;
mod sessions;
mod settings;
pub mod sim;
mod telemetry;
mod transfer;
mod wire;

pub use control::Survey;
pub use protocol::{JobStatus, Status};
pub use telemetry::diagnosis;

use dpucoll_common::variables::complain;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use settings::Settings;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

const DEFAULT_CONFIG: &str = "/etc/dpucoll/agent.toml";

/// Runs collectives for the ranks of one node.
#[derive(clap::Parser)]
#[command(name = "dpucoll-agent", version)]
pub struct Arguments {
    /// Settings file [default: /etc/dpucoll/agent.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check the settings, print them and exit
    #[arg(long)]
    check_config: bool,
    /// Serve one job: exit once this process, and any other that asks to keep the agent, has ended
    #[arg(long, hide = true, value_name = "PID")]
    keeper: Option<i32>,
}

pub fn main(arguments: Arguments) -> ExitCode {
    match run(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            complain(format_args!("dpucoll-agent: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn run(Arguments { config, check_config, keeper }: Arguments) -> anyhow::Result<()> {
    if control::succession::detach()? {
        return Ok(());
    }
    let default =
        Some(PathBuf::from(DEFAULT_CONFIG)).filter(|path| keeper.is_none() && path.exists());
    let mut settings = Settings::load(config.or(default).as_deref())?;
    if check_config {
        settings
            .warnings()
            .iter()
            .for_each(|warning| complain(format_args!("dpucoll-agent: {warning}")));
        // A reader such as `head` may have seen enough.
        let _ = writeln!(std::io::stdout(), "{settings:#?}");
        return Ok(());
    }
    telemetry::logs::start(&settings.log);
    if keeper.is_none() {
        settings.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        settings.serve_many_jobs();
    }
    // With one thread gone, hosts would wait for ever. With the process gone, they get an error.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    for resource in [Resource::Nofile, Resource::Memlock, Resource::Fsize] {
        let most = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: most, maximum: most });
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(control::serve(settings, keeper));
    // Sockets close with the process: only then has every thread stopped touching hosts' memory.
    std::mem::forget(runtime);
    served
}
