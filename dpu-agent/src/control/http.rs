//! The read-only HTTP endpoints.

use super::{Agent, reports};
use crate::driver::Command;
use crate::telemetry::{Exposition, Viewer, job_series};
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::net::TcpListener;

const REQUEST_WITHIN: Duration = Duration::from_secs(10);
/// An engine that takes longer than this to answer is stuck.
const ENGINE_ANSWERS_WITHIN: Duration = Duration::from_secs(3);
/// A stuck engine's metrics are still served.
const COUNTS_WITHIN: Duration = Duration::from_secs(1);

/// A connection's own end, and the client's.
#[derive(Clone, Copy)]
struct Ends([SocketAddr; 2]);

impl Ends {
    /// The kernel knows who owns a client's socket, if that is on this machine.
    fn viewer(self, shows_all_jobs: bool) -> Viewer {
        let as_listed = |address: SocketAddr| {
            let octets = match address.ip().to_canonical() {
                IpAddr::V4(ip) => ip.octets().to_vec(),
                IpAddr::V6(ip) => ip.octets().to_vec(),
            };
            let words = octets
                .chunks(4)
                .map(|word| format!("{:08X}", bytemuck::pod_read_unaligned::<u32>(word)));
            format!("{}:{:04X}", words.collect::<String>(), address.port())
        };
        let [own, client] = self.0.map(as_listed);
        let owner = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            // A socket that its process has closed is listed as root's, in another state.
            [_, local, remote, "01", _, _, _, user, ..] if (local, remote) == (&client, &own) => {
                user.parse().ok()
            }
            _ => None,
        };
        let table = |name| {
            std::fs::read_to_string(format!("/proc/self/net/{name}")).ok()?.lines().find_map(owner)
        };
        Viewer::of(["tcp", "tcp6"].into_iter().find_map(table), shows_all_jobs)
    }
}

pub fn routes(agent: Arc<Agent>) -> Router {
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .route("/v1/status", get(status))
        .with_state(agent)
}

/// One request for each connection, within a time, so that a slow or silent client holds nothing for long.
pub async fn serve(listener: &TcpListener, routes: &Router) {
    loop {
        let Ok((stream, client)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let service = TowerToHyperService::new(
            routes.clone().layer(Extension(Ends([stream.local_addr().unwrap_or(client), client]))),
        );
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(tokio::time::timeout(REQUEST_WITHIN, connection));
    }
}

async fn metrics(State(agent): State<Arc<Agent>>, Extension(ends): Extension<Ends>) -> Response {
    // The driver counts what has finished before it obeys anything.
    let status = reports::status(&agent, ends.viewer(agent.settings.show_all_jobs));
    let status = tokio::time::timeout(COUNTS_WITHIN, status).await.ok().and_then(Result::ok);
    match job_series(&status.map_or(Vec::new(), |status| status.jobs)) {
        Ok(of_jobs) => {
            let mut all = Exposition::of(&[agent.metrics.registry.gather(), of_jobs].concat());
            all.add(agent.ledger.others());
            ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], all.to_string()).into_response()
        }
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn health(State(agent): State<Arc<Agent>>) -> (StatusCode, &'static str) {
    match tokio::time::timeout(ENGINE_ANSWERS_WITHIN, agent.driver.ask(Command::Ping)).await {
        Ok(Ok(true)) => (StatusCode::OK, "ok\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "the engine does not answer\n"),
    }
}

async fn readiness(agent: State<Arc<Agent>>) -> Response {
    let draining = agent.is_draining.load(Relaxed).then(|| "draining".into());
    let cause = draining.or_else(|| agent.fault.borrow().clone());
    match cause {
        Some(cause) => (StatusCode::SERVICE_UNAVAILABLE, cause + "\n").into_response(),
        None => health(agent).await.into_response(),
    }
}

async fn status(State(agent): State<Arc<Agent>>, Extension(ends): Extension<Ends>) -> Response {
    match reports::status(&agent, ends.viewer(agent.settings.show_all_jobs)).await {
        Ok(status) => Json(status).into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()).into_response(),
    }
}
