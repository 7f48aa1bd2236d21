//! The web console: the files of `console/`, and under `/api/` the data of each page, which they poll.
//!
//! Only the leader can make a page. A follower asks it for one over gRPC, with its caller's credentials.

mod assets;
mod chart;
mod limits;
mod pages;
mod relay;

use std::collections::HashMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use metasrv_net::Connector;
use metasrv_proto::status::{is_retryable, no_election, not_leader};
use metasrv_proto::v1::GetPageRequest;
use serde_json::json;
use tonic::{Code, Status};

pub(crate) use self::chart::Chart;
use self::limits::PAGE_TIMEOUT;
pub(crate) use self::pages::page;
use self::relay::Relay;
use crate::leadership::{Leadership, Location};

/// With trusted types required and none allowed, the browser refuses to parse any string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

struct Console {
    leadership: Arc<Leadership>,
    relay: Relay,
}

pub(crate) fn router(leadership: Arc<Leadership>, connector: Connector) -> Router {
    let console = Arc::new(Console { leadership, relay: Relay::new(connector) });
    assets::router().route("/api/{page}", get(answer).with_state(console))
}

async fn answer(
    State(console): State<Arc<Console>>,
    Path(name): Path<String>,
    Query(parameters): Query<HashMap<String, String>>,
    headers: HeaderMap,
) -> Response {
    let fetching = console.fetch(GetPageRequest { name, parameters }, &headers);
    let late = |_| Err(Status::unavailable(format!("the leader did not answer within {PAGE_TIMEOUT:?}")));
    let (code, body) = match tokio::time::timeout(PAGE_TIMEOUT, fetching).await.unwrap_or_else(late) {
        Ok(answer) => {
            (StatusCode::OK, format!(r#"{{"server":{},"answer":{answer}}}"#, json!(console.leadership.address())))
        }
        Err(status) => (http_code(&status), json!({ "error": status.message() }).to_string()),
    };
    (code, HEADERS, [(header::CONTENT_TYPE, "application/json")], body).into_response()
}

impl Console {
    async fn fetch(&self, request: GetPageRequest, headers: &HeaderMap) -> Result<String, Status> {
        match self.leadership.locate().await {
            Location::Here(services) => {
                services.term.confirm().await.map_err(|_| not_leader(None))?;
                Ok(page(services, self.leadership.address(), request).await?)
            }
            Location::Elsewhere(leader) => self.relay.fetch(&leader.address, request, headers).await,
            Location::Unknown => {
                Err(self.leadership.trouble().map_or_else(|| not_leader(None), |cause| no_election(&cause)))
            }
        }
    }
}

fn http_code(status: &Status) -> StatusCode {
    match status.code() {
        _ if is_retryable(status) => StatusCode::SERVICE_UNAVAILABLE,
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
