//! The control plane: listens, admits hosts and peers, hands them to the driver, and stops the agent.

#[cfg(feature = "verbs")]
mod cards;
mod channel;
mod cores;
mod elders;
mod hosts;
mod http;
mod keepers;
mod latency;
mod ledger;
mod lifecycle;
mod listeners;
mod peers;
#[cfg(feature = "verbs")]
mod rdma;
mod reactor;
mod reports;
pub mod succession;
mod survey;
mod systemd;
mod tenants;

pub use survey::Survey;

use crate::driver::{self, Command, Handle, Surroundings};
use crate::fabric::Directory;
use crate::settings::{Role, Settings};
use crate::telemetry::{Exposition, Metrics};
use crate::wire::Peer;
use anyhow::{Result, ensure};
use elders::Elders;
use keepers::Keepers;
use listeners::Sockets;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use succession::Estate;
use tokio::sync::{mpsc, watch};

/// A connection that has not said who it is by then is dropped.
const HANDSHAKE_WITHIN: Duration = Duration::from_secs(10);

/// What every control task shares.
struct Agent {
    settings: Arc<Settings>,
    driver: Handle,
    metrics: Arc<Metrics>,
    directory: Arc<Directory>,
    address: Peer,
    keepers: Keepers,
    /// `None` for a service, whose cores are its operator's choice.
    cores: Option<cores::Cores>,
    tenants: tenants::Tenants,
    elders: Elders,
    ledger: ledger::Ledger,
    is_draining: AtomicBool,
    /// Why no RDMA port can be used.
    fault: watch::Receiver<Option<String>>,
    #[cfg(feature = "verbs")]
    cards: Option<Arc<cards::Cards>>,
}

impl Agent {
    async fn write_ledger(&self, is_last: bool) {
        // The driver counts what has finished before it obeys anything.
        let _ = self.driver.ask(Command::Ping).await;
        self.ledger.write(Exposition::of(&self.metrics.registry.gather()), is_last).await
    }

    fn rdma_paths(&self) -> Vec<String> {
        #[cfg(feature = "verbs")]
        return self.cards.iter().flat_map(|cards| cards.paths()).collect();
        #[cfg(not(feature = "verbs"))]
        Vec::new()
    }

    fn gids(&self) -> Vec<dpucoll_common::rdma::Gid> {
        #[cfg(feature = "verbs")]
        return self.cards.iter().flat_map(|cards| cards.gids()).collect();
        #[cfg(not(feature = "verbs"))]
        Vec::new()
    }
}

/// Serves until a signal comes, or until the last `keeper` has ended if there is one.
pub async fn serve(settings: Settings, keeper: Option<i32>) -> Result<()> {
    let signals = lifecycle::Signals::new(keeper.is_none())?;
    let fault = watch::Sender::new(None);
    #[cfg(feature = "verbs")]
    let cards = settings.uses_rdma().then(|| cards::Cards::open(&settings)).transpose()?;
    #[cfg(feature = "verbs")]
    cards.iter().for_each(|cards| drop(tokio::spawn(cards.clone().watch(fault.clone()))));
    ensure!(cfg!(feature = "verbs") || !settings.uses_rdma(), dpucoll_common::rdma::not_built());
    let (settings, metrics) = (Arc::new(settings), Arc::new(Metrics::new()?));
    let estate = Estate::claim(&settings).await?;
    let generation = estate.as_ref().map_or(0, Estate::generation);
    let (mut sockets, elders, ledger, predecessor) = match estate {
        Some(Estate { sockets, elders, ledger, predecessor }) => {
            (Sockets::inherit(sockets, &settings)?, elders, ledger, Some(predecessor))
        }
        None => (Sockets::bind(&settings).await?, Elders::default(), None, None),
    };
    let bound = sockets.peers.local_addr()?;
    let is_open = settings.fabric.secret.is_none() && !bound.ip().is_loopback();
    // A job's own agent has only its user's teams, whose tokens admit their agents.
    ensure!(
        !is_open || (keeper.is_some() && settings.role != Role::Aggregator),
        "an agent that listens beyond loopback needs fabric.secret, or any user could act as an agent"
    );
    let address = elders::name(&listeners::advertised(&settings.fabric, bound)?, generation);

    let (dials, mut dial_requests) = mpsc::unbounded_channel();
    let directory = Arc::<Directory>::default();
    let driver = driver::start(Surroundings {
        address: address.clone(),
        settings: settings.clone(),
        metrics: metrics.clone(),
        directory: directory.clone(),
        dials,
    })?;
    let keepers = Keepers::new(keeper)?;
    let agent = Arc::new(Agent {
        cores: keeper.map(|_| cores::Cores::new(settings.engine.threads)),
        tenants: tenants::Tenants::new(&settings)?,
        settings,
        driver,
        metrics,
        directory,
        address,
        keepers,
        elders,
        ledger: ledger::Ledger::new(ledger)?,
        is_draining: AtomicBool::new(false),
        fault: fault.subscribe(),
        #[cfg(feature = "verbs")]
        cards,
    });
    let dialler = agent.clone();
    tokio::spawn(async move {
        while let Some(dial) = dial_requests.recv().await {
            tokio::spawn(peers::dial(dialler.clone(), dial));
        }
    });
    if let Some(predecessor) = predecessor {
        predecessor.send(&(), &[]).await?;
        sockets.own_file(true);
    }
    let http = sockets.http.as_ref().map(|listener| listener.local_addr()).transpose()?;
    let (http, pid) =
        (http.map_or("off".into(), |address| address.to_string()), std::process::id());
    tracing::info!(host = sockets.hosts.address()?, fabric = &*agent.address, http, pid, "ready");

    lifecycle::live(&agent, sockets, signals).await?;
    let _ = agent.driver.ask(Command::Stop).await;
    Ok(())
}
