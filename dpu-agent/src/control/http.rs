//! The read-only HTTP endpoints.

use crate::driver::{Command, Handle};
use crate::telemetry::{Metrics, Viewer, job_series};
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::watch;

const REQUEST_WITHIN: Duration = Duration::from_secs(10);
/// An engine that takes longer than this to answer is stuck.
const ENGINE_ANSWERS_WITHIN: Duration = Duration::from_secs(3);
/// A stuck engine's metrics are still served.
const COUNTS_WITHIN: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Subject {
    pub driver: Handle,
    pub metrics: Arc<Metrics>,
    pub is_draining: watch::Receiver<bool>,
    /// Why no RDMA port can be used.
    pub fault: watch::Receiver<Option<String>>,
    pub shows_all_jobs: bool,
}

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
        match ["tcp", "tcp6"].into_iter().find_map(table) {
            None if !shows_all_jobs => Viewer::Stranger,
            user => Viewer::of(user, shows_all_jobs),
        }
    }
}

pub fn routes(subject: Subject) -> Router {
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .route("/v1/status", get(status))
        .with_state(subject)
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

async fn metrics(State(subject): State<Subject>, Extension(ends): Extension<Ends>) -> Response {
    // The driver counts what has finished before it obeys anything.
    let viewer = ends.viewer(subject.shows_all_jobs);
    let jobs = tokio::time::timeout(
        COUNTS_WITHIN,
        subject.driver.ask(|reply| Command::Jobs(viewer, reply)),
    )
    .await;
    let of_jobs = job_series(&jobs.ok().and_then(Result::ok).unwrap_or_default());
    let all = of_jobs.map(|of_jobs| [subject.metrics.registry.gather(), of_jobs].concat());
    match all.and_then(|all| prometheus::TextEncoder::new().encode_to_string(&all)) {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn health(State(subject): State<Subject>) -> (StatusCode, &'static str) {
    match tokio::time::timeout(ENGINE_ANSWERS_WITHIN, subject.driver.ask(Command::Ping)).await {
        Ok(Ok(true)) => (StatusCode::OK, "ok\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "the engine does not answer\n"),
    }
}

async fn readiness(subject: State<Subject>) -> Response {
    let draining = subject.is_draining.borrow().then(|| "draining".into());
    let cause = draining.or_else(|| subject.fault.borrow().clone());
    match cause {
        Some(cause) => (StatusCode::SERVICE_UNAVAILABLE, cause + "\n").into_response(),
        None => health(subject).await.into_response(),
    }
}

async fn status(State(subject): State<Subject>, Extension(ends): Extension<Ends>) -> Response {
    let viewer = ends.viewer(subject.shows_all_jobs);
    match subject.driver.ask(|reply| Command::Status(viewer, reply)).await {
        Ok(status) => Json(status).into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()).into_response(),
    }
}
