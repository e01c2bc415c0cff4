//! How a host finds its agent: the environment, and then `/etc/dpucoll/host.toml`.

use config::{Config, File, FileFormat};
use dpucoll_common::auth::Secret;
use dpucoll_common::control::SYSTEM_SOCKET;
use dpucoll_common::error::{Context, without_excerpt};
use dpucoll_common::launcher::{Placement, variable};
use dpucoll_common::{ErrorKind, Result};
use serde::Deserialize;
use std::path::Path;

const DEFAULT_FILE: &str = "/etc/dpucoll/host.toml";

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HostSettings {
    /// Local ranks take these in turn.
    pub agents: Vec<String>,
    pub secret: Option<Secret>,
    /// The fabric address of the agent where jobs on several machines meet.
    pub rendezvous: Option<String>,
    pub rdma: dpucoll_common::rdma::Selection,
}

impl HostSettings {
    pub fn load() -> Result<Self> {
        let file = variable("DPUCOLL_HOST_CONFIG")
            .or(Path::new(DEFAULT_FILE).exists().then(|| DEFAULT_FILE.into()));
        let context = format!("bad settings in {}", file.as_deref().unwrap_or("the environment"));
        let text = file
            .map_or(Ok(String::new()), std::fs::read_to_string)
            .or_fail(ErrorKind::InvalidArgument, &context)?;
        let load = || {
            Config::builder()
                .add_source(File::from_str(&text, FileFormat::Toml))
                .set_override_option("agents", variable("DPUCOLL_AGENT").map(|agent| vec![agent]))?
                .set_override_option("secret", variable("DPUCOLL_HOST__SECRET"))?
                .set_override_option("rendezvous", variable("DPUCOLL_RENDEZVOUS"))?
                .set_override_option("rdma.device", variable("DPUCOLL_RDMA__DEVICE"))?
                .set_override_option("rdma.port", variable("DPUCOLL_RDMA__PORT"))?
                .set_override_option("rdma.gid_index", variable("DPUCOLL_RDMA__GID_INDEX"))?
                .build()?
                .try_deserialize()
        };
        load().map_err(without_excerpt).or_fail(ErrorKind::InvalidArgument, context)
    }

    /// This rank's agent, if any is set or the system's is running.
    pub fn agent(&self) -> Result<Option<String>> {
        let placement = if self.agents.len() > 1 { Placement::from_environment()? } else { None };
        let local_rank = placement.map_or(0, |placement| placement.local_rank as usize);
        let chosen =
            local_rank.checked_rem(self.agents.len()).map(|index| self.agents[index].clone());
        Ok(chosen.or(Path::new(SYSTEM_SOCKET).exists().then(|| SYSTEM_SOCKET.into())))
    }
}
