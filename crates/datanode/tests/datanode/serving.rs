//! What a running node offers besides the Region service.

use std::fs;

use metasrv_datanode::{Options, run};
use metasrv_testing::{PATIENCE, free_address, until_async};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::rig::NODE;

#[tokio::test]
async fn a_node_without_a_leader_describes_itself_reports_its_health_and_stops_when_told() {
    let (folder, listener) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (engine, advertise) =
        (format!("sqlite:{}", folder.path().display()), listener.local_addr().unwrap().to_string());
    let channel = Endpoint::from_shared(format!("http://{advertise}")).unwrap().connect_lazy();
    let shutdown = CancellationToken::new();
    let options = Options {
        node: NODE,
        engine,
        servers: vec![free_address().to_string()],
        advertise,
        folders: Default::default(),
    };
    let node = tokio::spawn(run(options, listener, shutdown.clone()));

    let list = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let answers = ServerReflectionClient::new(channel.clone()).server_reflection_info(tokio_stream::once(list)).await;
    let answer = answers.unwrap().into_inner().message().await.unwrap().unwrap().message_response;
    let Some(MessageResponse::ListServicesResponse(list)) = answer else { panic!("{answer:?}") };
    let names: Vec<_> = list.service.into_iter().map(|service| service.name).collect();
    assert_eq!(
        names,
        [
            "metasrv.v1.RegionService",
            "metasrv.v1.RegionStreamService",
            "metasrv.v1.RegionMoveService",
            "metasrv.v1.ActorService",
            "grpc.health.v1.Health"
        ]
    );

    let health = async || {
        HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap().get_ref().status()
    };
    assert_eq!(health().await, ServingStatus::Serving);
    fs::remove_file(folder.path().join("manifest.db")).unwrap();
    until_async(PATIENCE, async || health().await == ServingStatus::NotServing).await;

    shutdown.cancel();
    node.await.unwrap().unwrap();
}
