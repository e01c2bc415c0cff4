//! Tells systemd how the agent is. Without systemd, each call does nothing.

use crate::driver::{Command, Handle};
use dpucoll_common::launcher::variable;
use sd_notify::{NotifyState, notify};

/// Reports readiness, and then feeds the watchdog for as long as the driver and its shards go round their loops.
pub async fn attend(driver: Handle) {
    let _ = notify(false, &[NotifyState::Ready]);
    // The crate would not take a successor for the process that is watched.
    let period = variable("WATCHDOG_USEC").and_then(|micros| micros.parse::<u64>().ok());
    while let Some(micros) = period {
        if driver.ask(Command::Ping).await == Ok(true) {
            let _ = notify(false, &[NotifyState::Watchdog]);
        }
        tokio::time::sleep(std::time::Duration::from_micros(micros / 4)).await;
    }
}

pub fn stopping() {
    let _ = notify(false, &[NotifyState::Stopping]);
}

pub fn hand_over(successor: u32) {
    let _ = notify(false, &[NotifyState::MainPid(successor)]);
}
