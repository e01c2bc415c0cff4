//! The agent's settings: a TOML file, overridden by `DPUCOLL_SECTION__KEY` variables.

use crate::wire::{Offer, ShardId, Transport, Tuning};
use anyhow::{Context, Result, ensure};
use config::{Config, Environment, File, FileFormat};
use dpucoll_common::auth::Secret;
use dpucoll_common::control::{HostAddress, SYSTEM_SOCKET};
use dpucoll_common::error::without_excerpt;
use dpucoll_common::limits::{MAX_IN_FLIGHT, MAX_RING_ENTRIES};
use dpucoll_common::team::check_address;
use dpucoll_common::values;
use serde::Deserialize;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

/// In the secrets of the samples and the manual.
const PLACEHOLDERS: [&str; 2] = ["at least 16", "random text"];

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "values::named")]
    pub role: Role,
    pub tls: bool,
    pub show_all_jobs: bool,
    pub host: Host,
    pub fabric: Fabric,
    pub rdma: dpucoll_common::rdma::Settings,
    pub http: Http,
    pub engine: Engine,
    pub limits: Limits,
    pub log: Log,
}

#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[default]
    Node,
    Aggregator,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Host {
    pub listen: String,
    pub secret: Option<Secret>,
    #[serde(deserialize_with = "values::mode")]
    pub socket_mode: u32,
    #[serde(deserialize_with = "values::whole")]
    pub ring_entries: u32,
    pub cross_memory_attach: bool,
    pub emulate_dpu_seed: Option<u64>,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            listen: SYSTEM_SOCKET.into(),
            secret: None,
            socket_mode: 0o666,
            ring_entries: 256,
            cross_memory_attach: true,
            emulate_dpu_seed: None,
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fabric {
    pub listen: String,
    pub advertise: Option<String>,
    #[serde(deserialize_with = "values::named")]
    pub transport: Transport,
    pub aggregator: Option<String>,
    pub card: Option<String>,
    pub rack: Option<String>,
    pub secret: Option<Secret>,
    #[serde(deserialize_with = "values::duration")]
    pub timeout: Duration,
    /// One way. Otherwise it is measured.
    #[serde(deserialize_with = "values::some_duration")]
    pub latency: Option<Duration>,
}

impl Fabric {
    pub fn offer(&self) -> Option<Offer> {
        let aggregator = self.aggregator.as_deref().map(|own| Offer::Aggregator(own.into()));
        aggregator.or_else(|| Some(Offer::Card(self.card.as_deref()?.into())))
    }
}

impl Default for Fabric {
    fn default() -> Self {
        Self {
            listen: "127.0.0.1:7460".into(),
            advertise: None,
            transport: Transport::Tcp,
            aggregator: None,
            card: None,
            rack: None,
            secret: None,
            timeout: Duration::from_secs(8),
            latency: None,
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Http {
    /// `host:port`, or `off`.
    pub listen: String,
}

impl Default for Http {
    fn default() -> Self {
        Self { listen: "127.0.0.1:9460".into() }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Engine {
    #[serde(deserialize_with = "values::whole")]
    pub threads: usize,
    #[serde(deserialize_with = "values::some_whole")]
    shards: Option<usize>,
    #[serde(deserialize_with = "values::size")]
    pub chunk_size: usize,
    #[serde(deserialize_with = "values::size")]
    pub pool_size: usize,
    #[serde(deserialize_with = "values::duration")]
    pub spin: Duration,
}

impl Default for Engine {
    fn default() -> Self {
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4));
        Self {
            threads,
            shards: None,
            chunk_size: Tuning::DEFAULT_CHUNK_BYTES,
            pool_size: 32 << 20,
            spin: Duration::from_micros(50),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(deserialize_with = "values::whole")]
    pub sessions: usize,
    #[serde(deserialize_with = "values::whole")]
    pub sessions_per_user: usize,
    #[serde(deserialize_with = "values::whole")]
    pub teams_per_session: usize,
    #[serde(deserialize_with = "values::whole")]
    pub operations_per_session: usize,
    #[serde(deserialize_with = "values::whole")]
    pub aggregated_teams: usize,
    #[serde(deserialize_with = "values::size")]
    pub registered_per_session: usize,
    /// In bytes per second.
    #[serde(deserialize_with = "values::some_rate")]
    pub fabric_rate_per_user: Option<f64>,
    #[serde(deserialize_with = "values::duration")]
    pub join_timeout: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub drain_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            sessions: 1024,
            sessions_per_user: 512,
            teams_per_session: 16384,
            aggregated_teams: 256,
            operations_per_session: MAX_IN_FLIGHT as usize,
            registered_per_session: 64 << 30,
            fabric_rate_per_user: None,
            join_timeout: Duration::from_secs(600),
            drain_timeout: Duration::from_secs(20),
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub level: String,
    #[serde(deserialize_with = "values::named")]
    pub format: LogFormat,
}

impl Default for Log {
    fn default() -> Self {
        Self { level: "info".into(), format: LogFormat::Text }
    }
}

impl Settings {
    pub fn load(file: Option<&Path>) -> Result<Self> {
        // Hosts' variables share the prefix, and have no section.
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        let variables = std::env::vars_os().filter_map(text).filter(|(name, _)| {
            name.contains("__")
                || ["DPUCOLL_ROLE", "DPUCOLL_TLS", "DPUCOLL_SHOW_ALL_JOBS"].contains(&name.as_str())
        });
        let environment = Environment::with_prefix("DPUCOLL")
            .prefix_separator("_")
            .separator("__")
            .ignore_empty(true);
        let load = || {
            let mut sources = Config::builder();
            if let Some(file) = file {
                sources = sources
                    .add_source(File::from_str(&std::fs::read_to_string(file)?, FileFormat::Toml));
            }
            let mut settings: Self = sources
                .add_source(environment.source(Some(variables.collect())))
                .build()
                .map_err(|error| anyhow::anyhow!(without_excerpt(error)))?
                .try_deserialize()?;
            if let Some(kept) = file.map(|file| file.with_file_name("fabric.secret"))
                && settings.fabric.secret.is_none()
                && kept.exists()
            {
                let text = std::fs::read_to_string(&kept)
                    .with_context(|| format!("cannot read {}", kept.display()))?;
                settings.fabric.secret = Some(Secret(text.trim().into()));
            }
            // Ranks on an aggregator's machine must not take it for their agent.
            if settings.role == Role::Aggregator && settings.host.listen == SYSTEM_SOCKET {
                settings.host.listen = format!("@dpucoll-aggregator-{}", std::process::id());
            }
            if settings.http.listen.trim().eq_ignore_ascii_case("off") {
                settings.http.listen = "off".into();
            }
            // With no port, it is the one that is listened on.
            if let Some(host) =
                settings.fabric.advertise.as_mut().filter(|host| !host.contains(':'))
            {
                host.push_str(":0");
            }
            settings.rdma.timeout.get_or_insert(settings.fabric.timeout);
            settings.check().map(|()| settings)
        };
        load().with_context(|| match file {
            Some(file) => format!("bad settings in {} or the environment", file.display()),
            None => "bad settings in the environment".into(),
        })
    }

    /// What is allowed, and almost surely a mistake.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = dpucoll_common::variables::unread();
        for (key, secret) in
            [("host.secret", &self.host.secret), ("fabric.secret", &self.fabric.secret)]
        {
            if secret
                .as_ref()
                .is_some_and(|secret| PLACEHOLDERS.iter().any(|words| secret.0.contains(words)))
            {
                warnings.push(format!(
                    "{key} is a placeholder that anyone can read; use `openssl rand -hex 32`"
                ));
            }
        }
        let advertised =
            self.fabric.advertise.iter().filter_map(|own| own.parse::<SocketAddr>().ok());
        warnings.extend(advertised.filter(|own| own.ip().is_unspecified()).map(|own| {
            format!(
                "fabric.advertise is {}, at which no other machine can reach this one; unset it",
                own.ip()
            )
        }));
        warnings
    }

    /// Its hosts are other computers.
    pub fn is_on_card(&self) -> bool {
        matches!(self.host.listen.parse(), Ok(HostAddress::Remote(_)))
    }

    /// An agent that serves many jobs keeps large transfers away from its main thread and its main connections,
    /// where they would hold up other jobs' small operations.
    pub fn serve_many_jobs(&mut self) {
        if self.shards() == 0 && self.role == Role::Node {
            self.engine
                .shards
                .get_or_insert((self.engine.threads / 2).clamp(1, ShardId::MOST.into()));
        }
    }

    /// A card's cores are the agent's, and a host's are mostly its ranks'.
    pub fn shards(&self) -> u8 {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let shards = self.engine.shards.unwrap_or_else(|| match &self.fabric.card {
            _ if self.is_on_card() => cores() - 1,
            Some(_) => (cores() / 4).min(16),
            None => 0,
        });
        shards.min(ShardId::MOST.into()) as u8
    }

    pub fn uses_rdma(&self) -> bool {
        self.fabric.transport == Transport::Verbs || self.is_on_card()
    }

    fn check(&self) -> Result<()> {
        let Self { host, fabric, http, engine, limits, log, .. } = self;
        let address: HostAddress = host.listen.parse().context("host.listen")?;
        ensure!(!host.listen.is_empty(), "host.listen: expected a socket's path or host:port");
        ensure!(
            matches!(address, HostAddress::Local(_)) || host.secret.is_some(),
            "host.listen is host:port, so host.secret must be set"
        );
        for (key, secret) in [("host.secret", &host.secret), ("fabric.secret", &fabric.secret)] {
            ensure!(
                secret.as_ref().is_none_or(|secret| secret.0.len() >= 16),
                "{key}: expected at least 16 characters"
            );
        }
        let same_secret = host
            .secret
            .as_ref()
            .zip(fabric.secret.as_ref())
            .is_some_and(|(host, fabric)| host.0 == fabric.0);
        ensure!(!same_secret, "fabric.secret must differ from host.secret, which hosts hold");
        check_address(&fabric.listen).context("fabric.listen")?;
        fabric.advertise.as_deref().map(check_address).transpose().context("fabric.advertise")?;
        fabric.aggregator.as_deref().map(check_address).transpose().context("fabric.aggregator")?;
        if let Some(card) = &fabric.card {
            check_address(card).context("fabric.card")?;
            ensure!(fabric.aggregator.is_none(), "set fabric.card or fabric.aggregator, not both");
            ensure!(
                fabric.secret.is_some(),
                "fabric.card needs fabric.secret, since cards call hosts"
            );
        }
        within("fabric.rack, in bytes", fabric.rack.as_ref().map_or(1, String::len), 1..=256)?;
        if http.listen != "off" {
            check_address(&http.listen).context("http.listen (or \"off\")")?;
        }
        let levels = ["off", "error", "warn", "info", "debug", "trace"];
        ensure!(
            levels.contains(&log.level.to_lowercase().as_str()),
            "log.level: expected one of {}, found {:?}",
            levels.join(", "),
            log.level
        );

        let seconds = Duration::from_secs;
        within("host.ring_entries", host.ring_entries, 1..=MAX_RING_ENTRIES)?;
        within("fabric.timeout", fabric.timeout, seconds(1)..=seconds(3600))?;
        self.rdma.check()?;
        within("engine.threads", engine.threads, 1..=64)?;
        within("engine.shards", engine.shards.unwrap_or(0), 0..=ShardId::MOST.into())?;
        within("engine.chunk_size", engine.chunk_size, Tuning::CHUNK_BYTES)?;
        within("engine.pool_size", engine.pool_size, 4 << 10..=16 << 30)?;
        within("engine.spin", engine.spin, Duration::ZERO..=seconds(3600))?;
        within("limits.sessions", limits.sessions, 1..=1 << 16)?;
        within("limits.sessions_per_user", limits.sessions_per_user, 1..=1 << 16)?;
        within("limits.teams_per_session", limits.teams_per_session, 1..=1 << 20)?;
        within(
            "limits.operations_per_session",
            limits.operations_per_session,
            1..=MAX_IN_FLIGHT as usize,
        )?;
        within("limits.aggregated_teams", limits.aggregated_teams, 0..=1 << 16)?;
        within("limits.join_timeout", limits.join_timeout, seconds(1)..=seconds(86400))?;
        within("limits.drain_timeout", limits.drain_timeout, Duration::ZERO..=seconds(86400))
    }
}

fn within<T: PartialOrd + Debug>(key: &str, value: T, range: RangeInclusive<T>) -> Result<()> {
    ensure!(
        range.contains(&value),
        "{key}: expected {:?} to {:?}, found {value:?}",
        range.start(),
        range.end()
    );
    Ok(())
}
