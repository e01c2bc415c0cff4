//! Logs go to standard error.

use crate::settings::{Log, LogFormat};
use std::io::IsTerminal;
use tracing_subscriber::EnvFilter;

pub fn start(settings: &Log) {
    let logger = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(&settings.level))
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false);
    match settings.format {
        LogFormat::Json => logger.json().init(),
        // journald adds the time itself.
        LogFormat::Text if std::env::var_os("JOURNAL_STREAM").is_some() => {
            logger.without_time().init()
        }
        LogFormat::Text => logger.init(),
    }
}
