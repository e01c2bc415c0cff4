//! `dpucoll doctor`

mod checks;
mod gauges;
mod qualify;

use crate::launch::{self, Layout};
use anyhow::Result;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Arguments {
    /// Under your launcher: check every collective, stop the ranks, time the links, and write a report
    #[arg(long)]
    qualify: bool,
    /// Where the report goes
    #[arg(
        long,
        short,
        value_name = "FILE",
        requires = "qualify",
        default_value = "dpucoll-qualify.txt"
    )]
    output: PathBuf,
    #[command(flatten)]
    layout: Layout,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.qualify {
        return launch::as_ranks(&arguments.layout, &[], || qualify::rank(&arguments.output));
    }
    anyhow::ensure!(arguments.layout.ranks.is_none(), "-n needs --qualify");
    let findings = checks::examine()?;
    write!(std::io::stdout(), "{findings}")?;
    Ok(if findings.has_fault() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
