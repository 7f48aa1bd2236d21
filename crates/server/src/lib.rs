//! The metasrv server: the election loop, the gRPC services and the HTTP probes.
//!
//! This crate is internal to metasrv, and its API may change in any release.
//!
//! Every server runs the same loop. The one that wins builds a [`metasrv_ddl::Leader`] for the term and serves from
//! it; the others point clients to the winner.

mod console;
mod datanodes;
mod election;
mod follow;
mod grpc;
mod http;
mod leadership;
mod limits;
mod metrics;
mod observer;
mod peer;

use std::sync::Arc;
use std::time::Duration;

use metasrv_guard::Security;
use metasrv_kv::Store;
use snafu::Snafu;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::leadership::Leadership;
pub use crate::limits::StreamLimits;
use crate::limits::{DEFAULT_LEASE_TTL, SHUTDOWN_GRACE};
use crate::metrics::Activity;
pub use crate::metrics::{METRICS_TYPE, OtherMetrics};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// How a server behaves.
#[derive(Clone, Debug)]
pub struct Options {
    /// The `HOST:PORT` at which clients and datanodes reach the gRPC listener. No two servers may share one.
    pub advertise: String,
    /// How long a silent leader stays the leader.
    pub lease_ttl: Duration,
    pub streams: StreamLimits,
    pub ddl: metasrv_ddl::Options,
    /// Added to `/metrics`.
    pub other_metrics: Option<Arc<dyn OtherMetrics>>,
    pub security: Security,
}

impl Options {
    pub fn new(advertise: impl Into<String>) -> Self {
        Self {
            advertise: advertise.into(),
            lease_ttl: DEFAULT_LEASE_TTL,
            streams: StreamLimits::default(),
            ddl: metasrv_ddl::Options::default(),
            other_metrics: None,
            security: Security::default(),
        }
    }
}

/// Why a server stopped by itself. Starting it again unchanged will not help.
#[derive(Debug, Snafu)]
#[snafu(visibility(pub(crate)))]
pub enum Error {
    #[snafu(display("cannot advertise {address:?}: give HOST:PORT, as clients reach this server"))]
    Advertise { address: String },
    #[snafu(display("cannot stand for election: {source}"))]
    Campaign { source: metasrv_kv::Error },
    #[snafu(display("cannot take over as leader: {source}"))]
    Takeover { source: metasrv_ddl::Error },
    #[snafu(display("cannot serve {protocol}: {source}"))]
    Serve { protocol: &'static str, source: Box<dyn std::error::Error + Send + Sync> },
}

/// Serves on the listeners until `shutdown` fires, and then hands leadership over and returns.
pub async fn run(
    store: Store,
    options: Options,
    grpc: TcpListener,
    http: Option<TcpListener>,
    shutdown: CancellationToken,
) -> Result<(), Error> {
    snafu::ensure!(metasrv_proto::is_address(&options.advertise), AdvertiseSnafu { address: &options.advertise });
    let activity = Arc::new(Activity::new());
    let store = store.with_observer(activity.clone());
    let leadership = Arc::new(Leadership::new(store.clone(), options.advertise.clone()));
    let stop = shutdown.child_token();
    let (elected, grpc, http) = tokio::join!(
        async {
            let _stop_the_rest = stop.drop_guard_ref();
            election::run(&store, &options, &leadership, &activity, &stop).await
        },
        listen(grpc::serve(grpc, &options.security.guard, leadership.clone(), stop.clone()), &stop),
        async {
            let Some(http) = http else { return Ok(()) };
            let metrics = metrics::routes(leadership.clone(), activity.clone(), options.other_metrics.clone());
            listen(http::serve(http, &options.security, leadership.clone(), metrics, stop.clone()), &stop).await
        },
    );
    elected.and(grpc).and(http)
}

/// Runs a listener that drains its connections once `stop` fires, but lets no client hold up the shutdown.
async fn listen(serve: impl Future<Output = Result<(), Error>>, stop: &CancellationToken) -> Result<(), Error> {
    let _stop_the_rest = stop.drop_guard_ref();
    tokio::select! {
        served = serve => served,
        () = async { stop.cancelled().await; tokio::time::sleep(SHUTDOWN_GRACE).await } => Ok(()),
    }
}
