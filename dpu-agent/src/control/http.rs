//! The read-only HTTP endpoints.

use crate::driver::{Command, Handle};
use crate::telemetry::Metrics;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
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
pub async fn serve(listener: TcpListener, routes: Router) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let service = TowerToHyperService::new(routes.clone());
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(tokio::time::timeout(REQUEST_WITHIN, connection));
    }
}

async fn metrics(State(subject): State<Subject>) -> Response {
    // The driver counts what has finished before it obeys anything.
    let _ = tokio::time::timeout(COUNTS_WITHIN, subject.driver.ask(Command::Ping)).await;
    match prometheus::TextEncoder::new().encode_to_string(&subject.metrics.registry.gather()) {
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

async fn status(State(subject): State<Subject>) -> Response {
    match subject.driver.ask(Command::Status).await {
        Ok(status) => Json(status).into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()).into_response(),
    }
}
