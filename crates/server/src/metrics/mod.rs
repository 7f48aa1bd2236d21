//! `/metrics`. What has happened is counted for the life of the server. What is so now is read from the current term
//! at each scrape, so a server that does not lead has none of it to export.

mod activity;
mod term;

use std::fmt;
use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use futures::future::BoxFuture;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

pub(crate) use self::activity::Activity;
use crate::leadership::Leadership;

/// The media type of Prometheus's text format.
pub const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The metrics of whatever else runs in the server's process, in Prometheus's text format.
pub trait OtherMetrics: fmt::Debug + Send + Sync {
    fn scrape(&self) -> BoxFuture<'_, String>;
}

pub(crate) fn routes(
    leadership: Arc<Leadership>,
    activity: Arc<Activity>,
    others: Option<Arc<dyn OtherMetrics>>,
) -> Router {
    let metrics = async move || {
        let mut text = scrape(&leadership, &activity);
        if let Some(others) = others {
            text += &others.scrape().await;
        }
        ([(CONTENT_TYPE, METRICS_TYPE)], text)
    };
    Router::new().route("/metrics", get(metrics))
}

/// Asks neither the store nor a datanode, so it answers while they do not.
fn scrape(leadership: &Leadership, activity: &Activity) -> String {
    let mut registry = Registry::with_prefix("metasrv");
    registry.register("build", "The server's version", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
    activity.register(&mut registry);
    let leads = leadership.services().is_some_and(|services| term::register(&services, &mut registry).is_ok());
    registry.register("leader", "1 if this server leads, else 0", ConstGauge::new(i64::from(leads)));
    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes any text");
    text
}
