//! A datanode as a process runs it: serving, beating and sweeping until it is told to stop.

use std::fmt;

use metasrv_client::Client;
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1::region_service_server::RegionServiceServer;
use metasrv_stream::{Folders, Host};
use metasrv_types::NodeId;
use snafu::ResultExt;
use tokio::net::TcpListener;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::server::HealthReporter;

use crate::actors::Actors;
use crate::error::{Error, ServeSnafu};
use crate::limits::{DRAIN_TIMEOUT, HEARTBEAT_TIMEOUT, SWEEP_PERIOD};
use crate::moves::MoveService;
use crate::references::KeyService;
use crate::service::Service;
use crate::shards::Shards;
use crate::state::StateService;
use crate::{Datanode, heartbeat};

/// What a datanode is started with.
#[derive(Clone)]
pub struct Options {
    pub node: NodeId,
    /// `sqlite:DIR` or `postgres://...`.
    pub engine: String,
    /// The `HOST:PORT` of each metadata server.
    pub servers: Vec<String>,
    /// The `HOST:PORT` at which others reach this node.
    pub advertise: String,
    pub folders: Folders,
}

/// Leaves out the engine, whose URL may hold a password.
impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, servers, advertise, folders, engine: _ } = self;
        let mut fields = f.debug_struct("Options");
        fields.field("node", node).field("servers", servers).field("advertise", advertise);
        fields.field("folders", folders).finish_non_exhaustive()
    }
}

/// [`Datanode::open`], then [`Datanode::run`].
pub async fn run(options: Options, listener: TcpListener, shutdown: CancellationToken) -> Result<(), Error> {
    let node = Datanode::open(options.node, &options.engine).await?;
    node.run(options.servers, options.advertise, options.folders, listener, shutdown).await
}

impl Datanode {
    /// Serves until `shutdown` fires or the leader refuses the node for good, then lets go of the storage.
    ///
    /// With no `servers` it sends no heartbeats, and the caller must [`join`](Self::join) it to a cluster.
    pub async fn run(
        self,
        servers: Vec<String>,
        advertise: String,
        folders: Folders,
        listener: TcpListener,
        shutdown: CancellationToken,
    ) -> Result<(), Error> {
        let client = (!servers.is_empty())
            .then(|| {
                Client::new(servers)
                    .map(|client| client.with_connector(self.connector().clone()).with_timeout(HEARTBEAT_TIMEOUT))
            })
            .transpose();
        let client = client.map_err(|error| Error::Usage { message: error.to_string() })?;
        let has_servers = client.is_some();
        if has_servers {
            self.marks().withdraw();
        }
        client.iter().for_each(|client| self.references().ask(client.clone(), self.connector()));
        let regions = client.clone().map_or_else(|| self.regions_at(Vec::new()), |client| self.regions(client));
        let shards = Shards::server(self.clone(), folders.secrets.clone());
        let host = Host::new(regions, folders);
        let (routes, health) = self.routes(host.clone())?;
        let routes = routes.add_service(shards);
        let (incoming, routes) = self.guard().grpc(listener, routes);
        let stop = shutdown.child_token();
        let server = Server::builder().add_routes(routes).serve_with_incoming_shutdown(incoming, stop.cancelled());
        tracing::info!(node = %self.id(), address = advertise, engine = %self.engine().kind(), "datanode is serving");

        let beat = async {
            let beat_and_keep = async {
                tokio::select! {
                    refusal = heartbeat::beat(&self, client, &advertise, &health) => refusal,
                    never = self.marks().keep(self.engine()), if has_servers => match never {},
                }
            };
            let refusal = stop.run_until_cancelled(beat_and_keep).await;
            stop.cancel();
            refusal.map_or(Ok(()), Err)
        };
        let serve = async {
            let served = tokio::select! {
                served = server => served.boxed().context(ServeSnafu),
                () = self.sweep_until_drained(&stop) => Ok(()),
            };
            stop.cancel();
            served
        };
        let stop_actors = async {
            stop.cancelled().await;
            host.shutdown().await;
        };
        let (beaten, served, ()) = tokio::join!(beat, serve, stop_actors);
        if beaten.is_ok() && has_servers {
            self.marks().update(self.engine()).await.ok();
        }
        self.close().await;
        beaten.and(served)
    }

    fn routes(&self, host: Host) -> Result<(Routes, HealthReporter), Error> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(metasrv_proto::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name(metasrv_proto::v1::region_service_server::SERVICE_NAME)
                .with_service_name(metasrv_proto::v1::region_stream_service_server::SERVICE_NAME)
                .with_service_name(metasrv_proto::v1::region_move_service_server::SERVICE_NAME)
                .with_service_name(metasrv_proto::v1::actor_service_server::SERVICE_NAME)
                .with_service_name(tonic_health::pb::health_server::SERVICE_NAME)
        };
        let (reporter, health) = tonic_health::server::health_reporter();
        let regions = RegionServiceServer::new(Service::new(self.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let routes = Routes::new(regions)
            .add_service(StateService::server(self.clone()))
            .add_service(KeyService::server(self.clone()))
            .add_service(MoveService::server(self.clone()))
            .add_service(Actors::server(self.clone(), host))
            .add_service(health)
            .add_service(reflection().build_v1().boxed().context(ServeSnafu)?)
            .add_service(reflection().build_v1alpha().boxed().context(ServeSnafu)?);
        Ok((routes, reporter))
    }

    /// Returns once open requests have had their time to end after `stop`.
    async fn sweep_until_drained(&self, stop: &CancellationToken) {
        while stop.run_until_cancelled(sleep(SWEEP_PERIOD)).await.is_some() {
            self.sweep().await;
        }
        sleep(DRAIN_TIMEOUT).await;
    }
}
