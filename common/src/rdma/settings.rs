//! The settings `rdma.*`, which hosts and agents share.

use crate::{Result, ensure, values};
use serde::Deserialize;
use std::time::Duration;

/// Of hosts. An agent's is its `fabric.timeout`.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(8);
/// A device waits this long for an acknowledgement, times a power of two.
const TIMER_UNIT_SECONDS: f64 = 4.096e-6;

/// A device, port or GID that is not set is chosen.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Names, with commas between.
    pub device: Option<String>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    #[serde(deserialize_with = "values::whole")]
    pub traffic_class: u8,
    #[serde(deserialize_with = "values::whole")]
    pub service_level: u8,
    #[serde(deserialize_with = "values::some_key")]
    pub partition_key: Option<u16>,
    #[serde(deserialize_with = "values::some_duration")]
    pub timeout: Option<Duration>,
    #[serde(deserialize_with = "values::whole")]
    pub retries: u8,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            device: None,
            port: None,
            gid_index: None,
            traffic_class: 0,
            service_level: 0,
            partition_key: None,
            timeout: None,
            // Soft-RoCE takes 7 to mean for ever.
            retries: 6,
        }
    }
}

impl Settings {
    pub const KEYS: [&str; 8] = [
        "device",
        "port",
        "gid_index",
        "traffic_class",
        "service_level",
        "partition_key",
        "timeout",
        "retries",
    ];

    pub fn check(&self) -> Result<()> {
        let Self { service_level, retries, .. } = *self;
        ensure!(
            service_level <= 15,
            InvalidArgument,
            "rdma.service_level: expected 0 to 15, found {service_level}"
        );
        ensure!(retries <= 7, InvalidArgument, "rdma.retries: expected 0 to 7, found {retries}");
        ensure!(
            (1..=3_600_000).contains(&self.patience().as_millis()),
            InvalidArgument,
            "rdma.timeout: expected 1ms to 1h, found {:?}",
            self.patience()
        );
        Ok(())
    }

    pub fn device_names(&self) -> Vec<&str> {
        let names = self.device.iter().flat_map(|names| names.split(','));
        names.map(str::trim).filter(|name| !name.is_empty()).collect()
    }

    /// How long a link may be silent.
    pub fn patience(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    /// The power of two with which all tries together come nearest to the patience. Zero would mean for ever.
    pub fn timer_exponent(&self) -> u8 {
        let each = self.patience().as_secs_f64() / (f64::from(self.retries) + 1.0);
        (each / TIMER_UNIT_SECONDS).log2().round().clamp(1.0, 31.0) as u8
    }
}
