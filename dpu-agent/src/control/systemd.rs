//! Tells systemd how the agent is. Without systemd, each call does nothing.

use crate::driver::{Command, Handle};
use sd_notify::{NotifyState, notify};

/// Reports readiness, and then feeds the watchdog for as long as the driver goes round its loop and
/// its workers finish their jobs.
pub async fn attend(driver: Handle) {
    let _ = notify(false, &[NotifyState::Ready]);
    let mut micros = 0;
    while sd_notify::watchdog_enabled(false, &mut micros) {
        if driver.ask(Command::Ping).await == Ok(true) {
            let _ = notify(false, &[NotifyState::Watchdog]);
        }
        tokio::time::sleep(std::time::Duration::from_micros(micros / 4)).await;
    }
}

pub fn stopping() {
    let _ = notify(false, &[NotifyState::Stopping]);
}
