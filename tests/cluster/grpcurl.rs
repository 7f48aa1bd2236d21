//! A stock gRPC tool can drive the server, knowing only what reflection tells it.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Cluster, Outcome};

fn grpcurl(cluster: &Cluster, method: &str, request: Value) -> Outcome {
    let mut command = Command::new(metasrv_testing::grpcurl());
    command.args(["-plaintext", "-d", &request.to_string(), &cluster.addresses(), method]);
    Outcome::of(command)
}

fn call(cluster: &Cluster, method: &str, request: Value) -> Value {
    serde_json::from_str(&grpcurl(cluster, method, request).expect(0).stdout).unwrap()
}

#[test]
#[ignore = "needs grpcurl: run scripts/test"]
fn grpcurl_creates_a_table_and_reads_its_procedure() {
    let cluster = Cluster::builder().nodes(1).start();
    assert_eq!(call(&cluster, "grpc.health.v1.Health/Check", json!({}))["status"], "SERVING");

    let task =
        json!({ "createTable": { "name": { "name": "typed" }, "columns": [{ "name": "id", "type": "bigint" }] } });
    let requests =
        [("ExecuteSql", json!({ "sql": "CREATE TABLE textual (id bigint)" })), ("Execute", json!({ "tasks": [task] }))];
    for (method, request) in requests {
        let id =
            json!({ "id": call(&cluster, &format!("metasrv.v1.DdlService/{method}"), request)["procedure"]["id"] });
        call(&cluster, "metasrv.v1.ProcedureService/WaitProcedure", id.clone());
        let procedure = &call(&cluster, "metasrv.v1.ProcedureService/GetProcedure", id)["procedure"];
        assert_eq!(procedure["state"], "PROCEDURE_STATE_DONE");
        assert_eq!(procedure["type"], "metasrv-procedure::CreateTable");
    }
    assert_eq!(cluster.cli().ok(&["table", "list"]).len(), 2);

    grpcurl(&cluster, "metasrv.v1.DdlService/ExecuteSql", json!({ "sql": "CREATE TABLE t (a int, a int)" }))
        .says("InvalidArgument");
}
