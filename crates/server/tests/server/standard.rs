//! What generic tools rely on: HTTP probes, gRPC health and reflection.

use metasrv_kv::{Candidate, Store};
use metasrv_proto::v1::ddl_service_server::SERVICE_NAME as DDL_SERVICE;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::cluster::{Cluster, LEASE_TTL, Server, listen, next, until, within};

async fn get(server: &Server, path: &str) -> (u16, Value) {
    let mut connection = TcpStream::connect(&server.http).await.unwrap();
    connection.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    let mut response = String::new();
    within("an HTTP response", connection.read_to_string(&mut response)).await.unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), serde_json::from_str(body).unwrap())
}

async fn health(server: &Server, service: &str) -> Option<ServingStatus> {
    let response =
        HealthClient::new(server.channel.clone()).check(HealthCheckRequest { service: service.into() }).await;
    Some(response.ok()?.get_ref().status())
}

#[tokio::test]
async fn a_server_is_healthy_at_once_and_ready_when_there_is_a_leader() {
    let store = Store::memory();
    let (listener, address) = listen().await;
    let former = store.campaign(&Candidate::new(&address).lease_ttl(LEASE_TTL)).await.unwrap();
    let leader = Server::start_on(&store, listener, LEASE_TTL).await;
    assert_eq!(get(&leader, "/health").await, (200, json!({ "status": "ok", "role": "follower" })));
    assert_eq!(get(&leader, "/ready").await.0, 503);

    former.resign().await;
    leader.await_leading().await;
    assert_eq!(get(&leader, "/health").await.1["role"], "leader");
    assert_eq!(get(&leader, "/ready").await.0, 200);
    let follower = Server::start(&store).await;
    assert_eq!(get(&follower, "/ready").await, (200, json!({ "ready": true, "leader": address, "term": 2 })));
}

#[tokio::test]
async fn services_report_serving_on_the_leader_alone() {
    let mut cluster = Cluster::start(2).await;
    let [leader, follower] = &cluster.servers[..] else { unreachable!() };
    for (server, service, status) in [
        (leader, DDL_SERVICE, ServingStatus::Serving),
        (follower, DDL_SERVICE, ServingStatus::NotServing),
        (follower, "", ServingStatus::Serving),
    ] {
        until("the status is reported", async || health(server, service).await.filter(|found| *found == status)).await;
    }

    let request = HealthCheckRequest { service: DDL_SERVICE.into() };
    let mut watch = HealthClient::new(follower.channel.clone()).watch(request).await.unwrap().into_inner();
    assert_eq!(next(&mut watch).await.status(), ServingStatus::NotServing);
    cluster.servers[0].stop().await;
    while next(&mut watch).await.status() != ServingStatus::Serving {}
}

#[tokio::test]
async fn a_silent_connection_does_not_hold_up_shutdown() {
    let store = Store::memory();
    let mut server = Server::start(&store).await;
    let mut silent =
        [TcpStream::connect(&server.address).await.unwrap(), TcpStream::connect(&server.http).await.unwrap()];
    silent[1].write_all(b"GET /hea").await.unwrap();
    server.await_leading().await;
    server.stop().await;
    assert_eq!(store.leader().await.unwrap(), None);
}

#[tokio::test]
async fn both_versions_of_reflection_list_the_services() {
    let server = Server::start(&Store::memory()).await;
    macro_rules! list {
        ($version:ident) => {{
            use tonic_reflection::pb::$version::server_reflection_client::ServerReflectionClient;
            use tonic_reflection::pb::$version::server_reflection_response::MessageResponse;
            use tonic_reflection::pb::$version::{ServerReflectionRequest, server_reflection_request::MessageRequest};

            let message_request = Some(MessageRequest::ListServices(String::new()));
            let requests = tokio_stream::once(ServerReflectionRequest { host: String::new(), message_request });
            let responses = ServerReflectionClient::new(server.channel.clone()).server_reflection_info(requests).await;
            match next(responses.unwrap().get_mut()).await.message_response {
                Some(MessageResponse::ListServicesResponse(list)) => {
                    list.service.into_iter().map(|it| it.name).collect()
                }
                other => panic!("{other:?}"),
            }
        }};
    }
    let (stable, alpha): (Vec<_>, Vec<_>) = (list!(v1), list!(v1alpha));
    assert_eq!(stable, alpha);
    assert!(stable.iter().any(|name| name == DDL_SERVICE) && !stable.iter().any(|name| name.contains("Region")));
}

#[tokio::test]
#[ignore = "needs grpcurl: run scripts/test"]
async fn grpcurl_creates_a_table_and_reads_its_procedure_by_reflection_alone() {
    let cluster = Cluster::start(1).await;
    let call = async |method: &str, request: Value| {
        let mut command = tokio::process::Command::new(metasrv_testing::grpcurl());
        command
            .args(["-plaintext", "-d", &request.to_string(), &cluster.servers[0].address, method])
            .kill_on_drop(true);
        let output = within("grpcurl exits", command.output()).await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    let table = json!({
        "name": { "name": "orders" },
        "columns": [{ "name": "id", "type": "bigint" }, { "name": "note", "type": "varchar(20)" }],
        "constraints": [{ "primary_key": { "columns": ["id"] } }],
        "partition": { "hash": { "columns": ["id"], "partitions": 4 } },
    });
    let request = json!({ "tasks": [{ "create_table": table }], "options": { "wait": true } });
    let id = call("metasrv.v1.DdlService/Execute", request).await["procedure"]["id"].take();

    let procedure = call("metasrv.v1.ProcedureService/GetProcedure", json!({ "id": id })).await["procedure"].take();
    assert_eq!(procedure["state"], "PROCEDURE_STATE_DONE");
    assert_eq!(procedure["summary"], "CREATE TABLE default.public.orders");
    assert_eq!(cluster.servers[0].table("orders").await.unwrap().table.unwrap().routes.len(), 4);
}
