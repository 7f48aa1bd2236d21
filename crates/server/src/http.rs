//! The HTTP listener: probes for supervisors and load balancers, metrics and the console.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use metasrv_guard::Security;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::Error;
use crate::leadership::{Leadership, Location, Role};

pub(crate) async fn serve(
    listener: TcpListener,
    security: &Security,
    leadership: Arc<Leadership>,
    metrics: Router,
    stop: CancellationToken,
) -> Result<(), Error> {
    let console = crate::console::router(leadership.clone(), security.connector.clone());
    let routes = Router::new()
        .route("/health", get(health))
        .route("/ready", get(ready))
        .with_state(leadership)
        .merge(metrics)
        .merge(console);
    let served = security.guard.serve_http(listener, routes, stop.cancelled_owned()).await;
    served.map_err(|error| Error::Serve { protocol: "HTTP", source: error.into() })
}

/// Succeeds for as long as the process runs, and asks nothing of the store: a restart would not mend that.
async fn health(State(leadership): State<Arc<Leadership>>) -> Response {
    let role = match leadership.role() {
        Role::Leader(services) if services.term.is_current() => "leader",
        Role::Leader(_) | Role::Candidate => "follower",
        Role::TakingOver => "taking_over",
        Role::Stopped => "stopping",
    };
    reply(StatusCode::OK, &json!({ "status": "ok", "role": role }))
}

/// Succeeds if a request sent here would be served, or pointed to the leader.
async fn ready(State(leadership): State<Arc<Leadership>>) -> Response {
    let body = match leadership.locate().await {
        // A leader whose commits are stalled is still ready: it serves reads, which an operator needs to find the
        // cause.
        Location::Here(services) => {
            let (term, trouble) = (services.term.number(), services.term.trouble());
            json!({ "ready": true, "leader": leadership.address(), "term": term, "trouble": trouble })
        }
        Location::Elsewhere(leader) => json!({ "ready": true, "leader": leader.address, "term": leader.term }),
        Location::Unknown => {
            let unexplained = || "no leader is serving, or the store cannot be reached".to_owned();
            let body = json!({ "ready": false, "trouble": leadership.trouble().unwrap_or_else(unexplained) });
            return reply(StatusCode::SERVICE_UNAVAILABLE, &body);
        }
    };
    reply(StatusCode::OK, &body)
}

fn reply(status: StatusCode, body: &Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], format!("{body}\n")).into_response()
}
