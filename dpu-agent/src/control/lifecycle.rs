//! An agent's life once it has started: it serves, perhaps leaves its sockets to a successor, and stops.

use super::channel::Channel;
use super::elders::{Introduced, Passed, generation_of};
use super::listeners::{Caller, Sockets, accept_each};
use super::reports::Query;
use super::succession::Heir;
use super::{Agent, hosts, http, peers, systemd};
use crate::driver::Command;
use anyhow::Result;
use serde::Deserialize;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A connection that has been accepted has named its job by then.
const GREETING_TAKES: Duration = Duration::from_millis(50);

pub struct Signals {
    stops: [Signal; 2],
    /// A job's own agent has no successor.
    hangup: Option<Signal>,
    /// As it was at the start, before a package replaced the file.
    program: PathBuf,
}

impl Signals {
    pub fn new(is_service: bool) -> Result<Self> {
        let stops = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        let hangup = is_service.then(|| signal(SignalKind::hangup())).transpose()?;
        Ok(Self { stops, hangup, program: std::env::current_exe().unwrap_or_default() })
    }
}

async fn stop([terminate, interrupt]: &mut [Signal; 2]) {
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
}

async fn accept_all(agent: &Arc<Agent>, sockets: &Sockets, routes: &axum::Router) {
    let serve_http = async {
        if let Some(listener) = &sockets.http {
            http::serve(listener, routes).await
        }
    };
    let hosts = accept_each(agent.clone(), &sockets.hosts, hosts::serve);
    tokio::join!(hosts, accept_each(agent.clone(), &sockets.peers, peers::answer), serve_http);
}

/// Waits for a SIGHUP, or for generation 0 to be free: settings name that one, so it must be taken again.
async fn heir(agent: &Agent, hangup: &mut Option<Signal>, program: &std::path::Path) -> Heir {
    let Some(hangup) = hangup else { return std::future::pending().await };
    let mut pause = LOOK_EVERY;
    loop {
        let is_free = || agent.elders.living().iter().all(|elder| elder.generation > 0);
        let was_asked = tokio::select! {
            _ = hangup.recv() => true,
            () = sleep(pause), if generation_of(&agent.address) > 0 => false,
        };
        if was_asked || is_free() {
            match Heir::start(program, &agent.settings).await {
                Ok(heir) => return heir,
                Err(cause) => tracing::error!(
                    cause = format!("{cause:#}"),
                    "no successor; this agent goes on"
                ),
            }
            pause = Duration::from_secs(60);
        }
    }
}

async fn is_idle(agent: &Agent) -> bool {
    agent.driver.ask(Command::IsIdle).await.unwrap_or(true) && agent.tenants.jobs().is_empty()
}

/// As an elder: takes the connections that are passed to it, until it has no work left.
async fn serve_out(agent: &Arc<Agent>, successor: &Channel) {
    let take = async {
        while let Ok((first, mut files)) = successor.receive_with_files().await {
            let Some(Ok((channel, caller))) = files.pop().map(Caller::of) else { continue };
            match first {
                Passed::Host(query) if Query::deserialize(&query).is_ok() => {
                    let agent = agent.clone();
                    let answer = |query: Query| {
                        tokio::spawn(async move { query.answer_successor(&agent, channel).await })
                    };
                    let _ = serde_json::from_value(query).map(answer);
                }
                Passed::Host(hello) => {
                    let greeted =
                        |hello| tokio::spawn(hosts::greeted(agent.clone(), channel, caller, hello));
                    let _ = serde_json::from_value(hello).map(greeted);
                }
                Passed::Peer(hello) => {
                    let greeted = |Introduced { hello, token }| {
                        let admitted = token.map(|token| agent.directory.admit(token));
                        let greeting = peers::greeted(agent.clone(), channel, hello);
                        tokio::spawn(async move { (greeting.await, admitted) })
                    };
                    let _ = serde_json::from_value(hello).map(greeted);
                }
            }
        }
        std::future::pending().await
    };
    let idle = async {
        while !is_idle(agent).await {
            agent.write_ledger(false).await;
            sleep(LOOK_EVERY).await;
        }
    };
    tokio::select! {
        biased;
        () = take => {}
        () = idle => {}
    }
    // What is passed from now on fails at once, and the successor serves it.
    let _ = rustix::net::shutdown(successor.line(), rustix::net::Shutdown::Read);
}

/// `serving` must go on meanwhile.
async fn drain(agent: &Agent, stops: &mut [Signal; 2], serving: impl Future) {
    tracing::info!("draining");
    tokio::select! {
        _ = serving => {}
        _ = timeout(agent.settings.limits.drain_timeout, agent.driver.ask(Command::Drain)) => {}
        () = stop(stops) => {}
    }
}

pub async fn live(
    agent: &Arc<Agent>,
    mut sockets: Sockets,
    Signals { mut stops, mut hangup, program }: Signals,
) -> Result<()> {
    let routes = http::routes(agent.clone());
    let watchdog = tokio::spawn(systemd::attend(agent.driver.clone()));
    let heir = loop {
        let heir = tokio::select! {
            heir = heir(agent, &mut hangup, &program) => heir,
            () = accept_all(agent, &sockets, &routes) => return Ok(()),
            () = agent.keepers.all_gone() => return Ok(()),
            () = stop(&mut stops) => {
                systemd::stopping();
                agent.is_draining.store(true, Relaxed);
                drain(agent, &mut stops, accept_all(agent, &sockets, &routes)).await;
                return Ok(());
            }
        };
        sleep(GREETING_TAKES).await;
        let own =
            (!is_idle(agent).await).then(|| (generation_of(&agent.address), agent.tenants.jobs()));
        let has_work = own.is_some();
        agent.write_ledger(false).await;
        match heir.bequeath(&sockets, agent.ledger.file(), &agent.elders.living(), own).await {
            Ok(()) => {
                break Some(heir).inspect(|heir| systemd::hand_over(heir.pid)).filter(|_| has_work);
            }
            Err(cause) => {
                tracing::error!(cause = format!("{cause:#}"), "no successor; this agent goes on")
            }
        }
    };
    tracing::info!(jobs = agent.tenants.jobs().len(), "a successor serves new jobs");
    watchdog.abort();
    sockets.own_file(false);
    drop(sockets);
    agent.elders.clear();
    let Some(Heir { channel, .. }) = heir else {
        agent.write_ledger(true).await;
        return Ok(());
    };
    let mut serving = Box::pin(serve_out(agent, &channel));
    tokio::select! {
        () = &mut serving => {}
        () = stop(&mut stops) => drain(agent, &mut stops, &mut serving).await,
    }
    drop(serving);
    agent.write_ledger(true).await;
    // The successor takes its closing to mean that this agent's name is free.
    std::mem::forget(channel);
    Ok(())
}
