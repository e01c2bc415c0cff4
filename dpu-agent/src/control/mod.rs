//! The control plane: listens, admits hosts and peers, hands them to the driver, and stops the agent.

#[cfg(feature = "verbs")]
mod cards;
mod channel;
mod cores;
mod hosts;
mod http;
mod keepers;
mod listeners;
mod peers;
#[cfg(feature = "verbs")]
mod rdma;
mod reactor;
mod systemd;

use crate::driver::{self, Command, Handle, Surroundings};
use crate::fabric::Directory;
use crate::settings::{Role, Settings};
use crate::telemetry::Metrics;
use crate::wire::Peer;
use anyhow::{Context, Result, ensure};
use keepers::Keepers;
use listeners::{HostListener, accept_each};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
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
    tenants: hosts::Tenants,
    #[cfg(feature = "verbs")]
    cards: Option<Arc<cards::Cards>>,
}

impl Agent {
    fn gids(&self) -> Vec<dpucoll_common::rdma::Gid> {
        #[cfg(feature = "verbs")]
        return self.cards.iter().flat_map(|cards| cards.gids()).collect();
        #[cfg(not(feature = "verbs"))]
        Vec::new()
    }
}

/// Serves until a signal comes, or until the last `keeper` has ended if there is one.
pub async fn serve(settings: Settings, keeper: Option<i32>) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let fault = watch::Sender::new(None);
    #[cfg(feature = "verbs")]
    let cards = settings.uses_rdma().then(|| cards::Cards::open(&settings)).transpose()?;
    #[cfg(feature = "verbs")]
    cards.iter().for_each(|cards| drop(tokio::spawn(cards.clone().watch(fault.clone()))));
    ensure!(cfg!(feature = "verbs") || !settings.uses_rdma(), dpucoll_common::rdma::not_built());
    let (settings, metrics) = (Arc::new(settings), Arc::new(Metrics::new()?));
    let hosts = HostListener::bind(&settings.host)
        .await
        .with_context(|| format!("cannot listen for hosts at {}", settings.host.listen))?;
    let peers = bind(&settings.fabric.listen, "fabric.listen").await?;
    let is_open = settings.fabric.secret.is_none() && !peers.local_addr()?.ip().is_loopback();
    ensure!(
        !(is_open && settings.role == Role::Aggregator),
        "an aggregator that listens beyond loopback needs fabric.secret"
    );
    if is_open && keeper.is_none() {
        tracing::warn!(
            "fabric.secret is not set, so any user who can join a team here can act as an agent"
        );
    }
    let address = listeners::advertised(&settings.fabric, peers.local_addr()?)?;

    let (dials, mut dial_requests) = mpsc::unbounded_channel();
    let directory = Arc::<Directory>::default();
    let driver = driver::start(Surroundings {
        address: address.clone(),
        settings: settings.clone(),
        metrics: metrics.clone(),
        directory: directory.clone(),
        dials,
    })?;
    let (draining, is_draining) = watch::channel(false);
    let mut http_address = settings.http.listen.clone();
    if http_address != "off" {
        let listener = bind(&settings.http.listen, "http.listen").await?;
        http_address = listener.local_addr()?.to_string();
        let routes = http::routes(http::Subject {
            driver: driver.clone(),
            metrics: metrics.clone(),
            is_draining,
            fault: fault.subscribe(),
        });
        tokio::spawn(http::serve(listener, routes));
    }
    let keepers = Keepers::new(keeper)?;
    let agent = Arc::new(Agent {
        cores: keeper.map(|_| cores::Cores::new(settings.engine.threads)),
        settings,
        driver,
        metrics,
        directory,
        address,
        keepers,
        tenants: Default::default(),
        #[cfg(feature = "verbs")]
        cards,
    });
    tokio::spawn(accept_each(agent.clone(), peers, peers::answer));
    let dialler = agent.clone();
    tokio::spawn(async move {
        while let Some(dial) = dial_requests.recv().await {
            tokio::spawn(peers::dial(dialler.clone(), dial));
        }
    });
    tracing::info!(host = hosts.address()?, fabric = &*agent.address, http = http_address, "ready");

    tokio::spawn(systemd::attend(agent.driver.clone()));
    let mut serving = Box::pin(accept_each(agent.clone(), hosts, hosts::serve));
    let was_signalled = tokio::select! {
        () = &mut serving => false,
        () = agent.keepers.all_gone() => false,
        _ = terminate.recv() => true,
        _ = interrupt.recv() => true,
    };
    if was_signalled {
        tracing::info!("draining");
        systemd::stopping();
        draining.send_replace(true);
        tokio::select! {
            () = &mut serving => {}
            _ = tokio::time::timeout(agent.settings.limits.drain_timeout, agent.driver.ask(Command::Drain)) => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
    drop(serving);
    let _ = agent.driver.ask(Command::Stop).await;
    Ok(())
}

async fn bind(address: &str, key: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen at {address} ({key})"))
}
