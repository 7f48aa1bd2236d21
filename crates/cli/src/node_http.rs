//! What datanodes serve over HTTP: on a listener of their own, or under `dev` on the server's.

use std::fmt;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use futures::future::BoxFuture;
use metasrv_datanode::{Datanode, scrape};
use metasrv_server::{METRICS_TYPE, OtherMetrics};
use serde_json::json;
use tokio::sync::RwLock;

pub(crate) fn router(node: Datanode) -> Router {
    Router::new()
        .route("/health", get(health))
        .route("/ready", get(ready))
        .route("/metrics", get(metrics))
        .with_state(node)
}

async fn health(State(node): State<Datanode>) -> impl IntoResponse {
    match node.is_healthy().await {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "the engine cannot be reached\n"),
    }
}

async fn ready(State(node): State<Datanode>) -> impl IntoResponse {
    let trouble = node.readiness().await.err();
    let status = if trouble.is_none() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, Json(json!({ "ready": trouble.is_none(), "trouble": trouble })))
}

async fn metrics(State(node): State<Datanode>) -> impl IntoResponse {
    ([(CONTENT_TYPE, METRICS_TYPE)], scrape(&[node]).await)
}

/// The datanodes that share a server's process.
#[derive(Default)]
pub(crate) struct LocalNodes(RwLock<Vec<Datanode>>);

impl LocalNodes {
    pub(crate) async fn add(&self, node: Datanode) {
        self.0.write().await.push(node);
    }
}

impl OtherMetrics for LocalNodes {
    fn scrape(&self) -> BoxFuture<'_, String> {
        Box::pin(async { scrape(&self.0.read().await).await })
    }
}

impl fmt::Debug for LocalNodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalNodes").finish_non_exhaustive()
    }
}
