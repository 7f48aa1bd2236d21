//! Every method and page, with every kind of caller.

use metasrv_client::Channel;
use prost::Message;
use prost_types::FileDescriptorSet;
use tonic::codegen::http;
use tonic::transport::Endpoint;
use tonic::{Code, Status};
use tower::ServiceExt;

use super::{https, secured, status};
use crate::harness::Keys;

/// What each lesser role may call, written apart from the guard's table. A method that is on no list is for admins.
const FOR_EVERY_ROLE: &str = "ServerReflectionInfo GetLeader ListNodes";
const FOR_READ_ONLY: &str = "Dump ExportProcedures GetTable ListDatabases ListRegions ListSchemas ListTables Verify \
    WatchCatalog GetJob ListJobs GetProcedure ListLocks ListPoisons ListProcedures WaitProcedure WatchProcedures \
    GetPage ListShards ListMigrations ListServers PlanRebalance Identify Inspect ScanRows";
const FOR_READ_WRITE: &str = "PutRows ReserveSequenceValues";
const FOR_NODES: &str = "Heartbeat Access Fetch GetRowRules FindKeys Measure";

const PAGES: [&str; 3] = ["/", "/metrics", "/no/such/page"];

fn methods() -> Vec<String> {
    let sets = [
        metasrv_proto::FILE_DESCRIPTOR_SET,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
    ];
    let mut paths = Vec::new();
    for file in sets.into_iter().flat_map(|set| FileDescriptorSet::decode(set).unwrap().file) {
        for service in &file.service {
            let path = |method: &str| format!("/{}.{}/{method}", file.package(), service.name());
            paths.extend(service.method.iter().map(|method| path(method.name())));
        }
    }
    paths
}

/// Calls a method with no message, so that a call that is let in does nothing.
async fn knock(channel: &Channel, path: &str) -> Status {
    let request = http::Request::post(path).header("content-type", "application/grpc").header("te", "trailers");
    let response = channel.clone().oneshot(request.body(tonic::body::Body::empty()).unwrap()).await.unwrap();
    Status::from_header_map(response.headers()).unwrap_or_else(|| Status::ok(""))
}

#[tokio::test]
async fn every_method_in_the_descriptors_admits_only_its_roles() {
    let (cluster, keys) = secured(1);
    let methods = methods();
    assert!(methods.len() > 40, "{methods:?}");
    for holder in [None, Some("stranger"), Some("prom"), Some("rita"), Some("will"), Some("nodes"), Some("ann")] {
        let channels = [&cluster.servers[0], &cluster.nodes[0]].map(|member| {
            keys.connector(holder).channel(Endpoint::from_shared(format!("http://{}", member.address)).unwrap())
        });
        for path in &methods {
            let is_on = |list: &str| list.split_whitespace().any(|name| path.ends_with(&format!("/{name}")));
            let expected = match holder {
                _ if path.starts_with("/grpc.health.") => None,
                None | Some("stranger") => Some(Code::Unauthenticated),
                Some("prom") => Some(Code::PermissionDenied),
                Some("will") if ![FOR_EVERY_ROLE, FOR_READ_ONLY, FOR_READ_WRITE].into_iter().any(is_on) => {
                    Some(Code::PermissionDenied)
                }
                Some("rita") if !is_on(FOR_EVERY_ROLE) && !is_on(FOR_READ_ONLY) => Some(Code::PermissionDenied),
                Some("nodes") if !is_on(FOR_EVERY_ROLE) && !is_on(FOR_NODES) => Some(Code::PermissionDenied),
                Some(_) => None,
            };
            let mut is_served = false;
            for channel in &channels {
                let answer = knock(channel, path).await;
                assert!(!answer.message().contains("no role may"), "add {path} to crates/guard/src/access.rs");
                let denial = matches!(answer.code(), Code::Unauthenticated | Code::PermissionDenied);
                assert_eq!(denial.then(|| answer.code()), expected, "{path} as {holder:?}: {answer:?}");
                assert!(!answer.message().contains(Keys::SECRET));
                is_served |= answer.code() != Code::Unimplemented;
            }
            assert!(is_served, "neither a server nor a datanode serves {path}");
        }
        let unlisted = knock(&channels[0], "/metasrv.v1.DdlService/Unlisted").await;
        let is_denied = matches!(unlisted.code(), Code::Unauthenticated | Code::PermissionDenied);
        assert!(is_denied || unlisted.message().contains("no role may"), "{unlisted:?}");
    }
}

#[test]
fn pages_need_a_certificate_and_a_token_and_probes_need_neither() {
    let (cluster, keys) = secured(1);
    let bearer = |holder| format!("Authorization: Bearer {}", Keys::token(holder));
    // any:hunter2-hunter2-rita
    let basic = "Authorization: Basic YW55Omh1bnRlcjItaHVudGVyMi1yaXRh";
    assert_eq!(status(&https(&cluster.servers[0].http, &keys, None, &["GET /ready"])), 200);
    for member in [&cluster.servers[0], &cluster.nodes[0]] {
        assert_eq!(status(&https(&member.http, &keys, None, &["GET /health"])), 200);
        let plain = member.http_get("/health");
        assert!(status(&plain) == 400 && plain.contains("only TLS"), "{plain}");

        let ask = |head: &[&str]| https(&member.http, &keys, Some(&keys.identity), head);
        for page in PAGES {
            let (get, post) = (format!("GET {page}"), format!("POST {page}"));
            assert_eq!(status(&https(&member.http, &keys, None, &[&get, &bearer("ann")])), 403);
            let challenge = ask(&[&get]);
            assert!(status(&challenge) == 401 && challenge.contains("www-authenticate: Basic"), "{challenge}");
            assert_eq!(status(&ask(&[&get, &bearer("stranger")])), 401);
            assert_eq!(status(&ask(&[&get, "Authorization: Basic !"])), 401);
            assert_eq!(status(&ask(&[&get, &bearer("nodes")])), 403);
            assert_eq!(status(&ask(&[&post, &bearer("rita")])), 403);
            assert_eq!(status(&ask(&[&get, &bearer("prom")])), if page == "/metrics" { 200 } else { 403 });
            for login in [&bearer("rita"), &bearer("will"), &bearer("ann"), basic] {
                assert!([200, 404].contains(&status(&ask(&[&get, login]))), "{page}");
            }
        }
    }
}
