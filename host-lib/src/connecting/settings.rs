//! How a host finds its agent: the environment, and then `/etc/dpucoll/host.toml`.

use config::{Config, File, FileFormat};
use dpucoll_common::auth::Secret;
use dpucoll_common::control::SYSTEM_SOCKET;
use dpucoll_common::error::{Context, without_excerpt};
use dpucoll_common::launcher::{Placement, variable};
use dpucoll_common::{ErrorKind, Result, rdma, values};
use serde::Deserialize;
use std::path::Path;

const DEFAULT_FILE: &str = "/etc/dpucoll/host.toml";

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HostSettings {
    /// Local ranks take these in turn.
    pub agents: Vec<String>,
    pub secret: Option<Secret>,
    /// The fabric address of the agent where jobs on several machines meet.
    pub rendezvous: Option<String>,
    /// Over RDMA, a smaller buffer in unregistered memory is copied and not registered.
    #[serde(deserialize_with = "values::size")]
    pub copy_below: usize,
    pub rdma: rdma::Settings,
}

impl Default for HostSettings {
    fn default() -> Self {
        let (agents, secret, rendezvous, rdma) = Default::default();
        Self { agents, secret, rendezvous, copy_below: 64 << 10, rdma }
    }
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
            let mut sources = Config::builder()
                .add_source(File::from_str(&text, FileFormat::Toml))
                .set_override_option("agents", variable("DPUCOLL_AGENT").map(|agent| vec![agent]))?
                .set_override_option("secret", variable("DPUCOLL_HOST__SECRET"))?
                .set_override_option("rendezvous", variable("DPUCOLL_RENDEZVOUS"))?
                .set_override_option("copy_below", variable("DPUCOLL_COPY_BELOW"))?;
            for key in rdma::Settings::KEYS {
                let value = variable(&format!("DPUCOLL_RDMA__{}", key.to_uppercase()));
                sources = sources.set_override_option(format!("rdma.{key}"), value)?;
            }
            sources.build()?.try_deserialize()
        };
        let settings: Self =
            load().map_err(without_excerpt).or_fail(ErrorKind::InvalidArgument, &context)?;
        settings.rdma.check().map_err(|error| error.within(context)).map(|()| settings)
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
