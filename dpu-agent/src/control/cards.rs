//! The RDMA devices that the agent has open, what it keeps on each, and their health.

use crate::fabric::VerbsLink;
use crate::settings::Settings;
use crate::wire::ShardId;
use dpucoll_common::memory::Mapping;
use dpucoll_common::rdma::{
    self, Access, Devices, Domain, Gid, Hub, OpenPort, Queues, Registry, Route,
};
use dpucoll_common::{Error, Result, lock};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use tokio::sync::watch;

const CHECK_EVERY: Duration = Duration::from_millis(200);
/// A large team's connections come together, and share one survey.
const SURVEY_LASTS: Duration = Duration::from_secs(1);

pub struct Cards {
    settings: rdma::Settings,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    devices: Devices,
    ports: Vec<rdma::Port>,
    surveyed: Option<Instant>,
    /// By device, and by shard so that none waits for another. Hosts' connections, under `None`, are in a domain
    /// in which no memory can be reached from outside.
    registries: HashMap<(String, Option<ShardId>), Arc<Registry>>,
    shared: HashMap<(String, ShardId), Weak<Queues>>,
}

impl State {
    fn refresh(&mut self) -> &mut Self {
        if self.surveyed.is_none_or(|at| at.elapsed() > SURVEY_LASTS) {
            (self.ports, self.surveyed) = (rdma::survey(), Some(Instant::now()));
        }
        self
    }
}

impl Cards {
    /// Finds at the start what would otherwise fail the first job.
    pub fn open(settings: &Settings) -> Result<Arc<Self>> {
        let cards = Self { settings: settings.rdma.clone(), state: Mutex::default() };
        let pool = Mapping::anonymous(settings.engine.pool_size)?;
        pool.prefer_huge_pages();
        let place = cards.first(Route::default())?;
        Domain::new(place.device)?.register_mapping(&pool, Access::Nothing)?;
        Ok(Arc::new(cards))
    }

    /// Of the ports that may be used.
    pub fn gids(&self) -> Vec<Gid> {
        let mut state = lock(&self.state);
        let all = self.settings.candidates(&state.refresh().ports, Route::default());
        all.into_iter().flatten().map(|(_, gid)| gid).collect()
    }

    pub fn paths(&self) -> Vec<String> {
        let mut all = lock(&self.state).devices.paths();
        all.push(format!("{} ports may be used", self.gids().len()));
        all
    }

    pub fn first(&self, route: Route<'_>) -> Result<OpenPort> {
        let mut state = lock(&self.state);
        let State { devices, ports, .. } = state.refresh();
        let skipped =
            |cause: &Error| tracing::warn!(cause = ?cause.to_string(), "a port is skipped");
        devices.open_first(&self.settings, &self.settings.candidates(ports, route)?, skipped)
    }

    pub fn second(&self, first: &OpenPort, theirs: &[Gid]) -> Option<OpenPort> {
        let State { devices, ports, .. } = &mut *lock(&self.state);
        devices.open(&self.settings, self.settings.second(ports, &first.port, theirs)?).ok()
    }

    pub fn registry(&self, place: &OpenPort, shard: Option<ShardId>) -> Result<Arc<Registry>> {
        let (key, registries) =
            ((place.device.name.clone(), shard), &mut lock(&self.state).registries);
        let access = if shard.is_some() { Access::Read } else { Access::Nothing };
        let known = registries.get(&key).cloned();
        let registry = known.map_or_else(|| Registry::new(place.device.clone(), access), Ok)?;
        registries.insert(key, registry.clone());
        Ok(registry)
    }

    pub fn queues(&self, place: &OpenPort, shard: ShardId) -> Result<Arc<Queues>> {
        let (key, registry) =
            ((place.device.name.clone(), shard), self.registry(place, Some(shard))?);
        let shared = &mut lock(&self.state).shared;
        let is_fit =
            |port: &Arc<Queues>| Arc::ptr_eq(&port.registry, &registry) && port.hub.is_fit();
        if let Some(port) = shared.get(&key).and_then(Weak::upgrade).filter(is_fit) {
            return Ok(port);
        }
        let hub = Hub::new(registry.domain.clone(), VerbsLink::capacity(shard), shard.0.into())?;
        let port = Arc::new(Queues { hub, registry });
        shared.insert(key, Arc::downgrade(&port));
        Ok(port)
    }

    /// Lets go of devices that fail, whose links then end by themselves, and keeps `fault` saying why no port
    /// can be used. A device that returns is opened again.
    pub async fn watch(self: Arc<Self>, fault: watch::Sender<Option<String>>) {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            if !self.take_events() && fault.borrow().is_none() {
                continue;
            }
            let now = self.first(Route::default()).err().map(|error| error.to_string());
            match (&now, fault.send_replace(now.clone())) {
                (Some(cause), None) => tracing::error!(?cause, "RDMA is down"),
                (None, Some(_)) => tracing::info!("RDMA is up again"),
                _ => {}
            }
        }
    }

    /// Returns whether there were any.
    fn take_events(&self) -> bool {
        let (state, mut has_changed) = (&mut *lock(&self.state), false);
        let faults = state.devices.check(|device, event| {
            tracing::info!(device, event, "an RDMA event");
            has_changed = true;
        });
        faults
            .iter()
            .for_each(|cause| tracing::error!(cause = ?cause.to_string(), "a device is lost"));
        state.registries.retain(|_, registry| registry.domain.device.fault.get().is_none());
        has_changed |= !faults.is_empty();
        state.surveyed.take_if(|_| has_changed);
        has_changed
    }
}
