//! The gRPC listener, with health and reflection. Each service has a module, and [`Api`] is what they share.

mod api;
pub(crate) mod catalog;
pub(crate) mod cluster;
mod console;
mod ddl;
mod fleet;
mod heavy;
pub(crate) mod job;
pub(crate) mod procedure;
mod recovery;
pub(crate) mod refusal;
mod row_rules;
mod script;
mod submit;
mod undecodable;
pub(crate) mod view;

use std::sync::Arc;

use metasrv_guard::Guard;
use metasrv_proto::limits::{MAX_REQUEST_BYTES, MAX_SQL_REQUEST_BYTES};
use metasrv_proto::v1::catalog_service_server::{self, CatalogServiceServer};
use metasrv_proto::v1::cluster_service_server::{self, ClusterServiceServer};
use metasrv_proto::v1::console_service_server::ConsoleServiceServer;
use metasrv_proto::v1::ddl_service_server::{self, DdlServiceServer};
use metasrv_proto::v1::fleet_service_server::{self, FleetServiceServer};
use metasrv_proto::v1::job_service_server::{self, JobServiceServer};
use metasrv_proto::v1::procedure_service_server::{self, ProcedureServiceServer};
use metasrv_proto::v1::recovery_service_server::{self, RecoveryServiceServer};
use metasrv_proto::v1::row_rules_service_server::RowRulesServiceServer;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use self::api::Api;
use crate::Error;
use crate::leadership::{Leadership, Role};
use crate::limits::{CLIENT_PING_INTERVAL, MAX_CALLS_PER_CONNECTION};

const LEADER_SERVICES: [&str; 7] = [
    catalog_service_server::SERVICE_NAME,
    cluster_service_server::SERVICE_NAME,
    ddl_service_server::SERVICE_NAME,
    fleet_service_server::SERVICE_NAME,
    job_service_server::SERVICE_NAME,
    procedure_service_server::SERVICE_NAME,
    recovery_service_server::SERVICE_NAME,
];
const HEALTH_SERVICE: &str = tonic_health::pb::health_server::SERVICE_NAME;
/// The health service's name for the server as a whole.
const WHOLE_SERVER: &str = "";

pub(crate) async fn serve(
    listener: TcpListener,
    guard: &Guard,
    leadership: Arc<Leadership>,
    stop: CancellationToken,
) -> Result<(), Error> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let routes = routes(Api::new(leadership.clone()))
        .add_service(health)
        .add_service(reflection().build_v1().map_err(failure)?)
        .add_service(reflection().build_v1alpha().map_err(failure)?);
    let (incoming, routes) = guard.grpc(listener, routes);
    let server = Server::builder()
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .http2_keepalive_interval(Some(CLIENT_PING_INTERVAL))
        .http2_keepalive_timeout(Some(CLIENT_PING_INTERVAL))
        .add_routes(routes)
        .serve_with_incoming_shutdown(incoming, stop.cancelled());
    let served = async {
        let _stop_the_rest = stop.drop_guard_ref();
        server.await.map_err(failure)
    };
    tokio::join!(report_health(reporter, &leadership), served).1
}

fn routes(api: Api) -> Routes {
    let ddl = DdlServiceServer::new(api.clone());
    let execute_sql = format!("/{}/ExecuteSql", ddl_service_server::SERVICE_NAME);
    Routes::new(ddl.clone().max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(CatalogServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(ClusterServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(RecoveryServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(ConsoleServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(RowRulesServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(FleetServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(JobServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(ProcedureServiceServer::new(api).max_decoding_message_size(MAX_REQUEST_BYTES))
        .into_axum_router()
        .route_service(&execute_sql, ddl.max_decoding_message_size(MAX_SQL_REQUEST_BYTES))
        .layer(axum::middleware::map_response(undecodable::blame_the_request))
        .into()
}

/// Lists only what is served here: the descriptors also hold the datanode's services.
fn reflection() -> tonic_reflection::server::Builder<'static> {
    let builder = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(metasrv_proto::FILE_DESCRIPTOR_SET)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
    LEADER_SERVICES.into_iter().chain([HEALTH_SERVICE]).fold(builder, |builder, name| builder.with_service_name(name))
}

/// The server as a whole is serving until it stops, and each service only on the leader, so that a load balancer can
/// follow the leader by health checks alone.
async fn report_health(mut reporter: HealthReporter, leadership: &Leadership) {
    let mut roles = leadership.watch_role();
    loop {
        let status = match *roles.borrow_and_update() {
            Role::Leader(_) => ServingStatus::Serving,
            Role::Candidate | Role::TakingOver => ServingStatus::NotServing,
            Role::Stopped => break,
        };
        for service in LEADER_SERVICES {
            reporter.set_service_status(service, status).await;
        }
        // `leadership` holds the sender, so this cannot fail.
        let _ = roles.changed().await;
    }
    for service in LEADER_SERVICES.into_iter().chain([WHOLE_SERVER]) {
        reporter.set_service_status(service, ServingStatus::NotServing).await;
        // Ends the watches, which would keep their connections open.
        reporter.clear_service_status(service).await;
    }
}

fn failure(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Serve { protocol: "gRPC", source: error.into() }
}
