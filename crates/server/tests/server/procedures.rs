//! Reading and steering procedures, and the cluster's membership.

use metasrv_proto::v1::{self, CancelOutcome, ControlProcedureRequest, ProcedureState};
use tonic::Code;

use crate::cluster::{Cluster, drain, name, until, waiting};

fn control(id: &str) -> ControlProcedureRequest {
    ControlProcedureRequest { id: id.to_owned(), requester: "ann".into(), reason: String::new() }
}

#[tokio::test]
async fn lists_are_filtered_and_paged_newest_first() {
    let cluster = Cluster::start(1).await;
    let server = &cluster.servers[0];
    let mut ids = Vec::new();
    for table in ["a", "b", "c", "d"] {
        ids.insert(0, server.run(&format!("CREATE TABLE {table} (id int)")).await.id);
    }
    let list = async |request| {
        let page = server.procedures().list_procedures(request).await.map_err(|status| status.code())?.into_inner();
        Ok::<_, Code>((page.procedures.into_iter().map(|found| found.id).collect::<Vec<_>>(), page.next_page_token))
    };
    let all = v1::ListProceduresRequest::default;

    let (first, page_token) = list(v1::ListProceduresRequest { page_size: 2, ..all() }).await.unwrap();
    let (second, end) = list(v1::ListProceduresRequest { page_size: 2, page_token, ..all() }).await.unwrap();
    assert_eq!(([first, second].concat(), end), (ids.clone(), String::new()));
    assert_eq!(list(v1::ListProceduresRequest { table: "C".into(), ..all() }).await.unwrap().0, ids[1..2]);
    assert!(
        list(v1::ListProceduresRequest { state: ProcedureState::Failed.into(), ..all() }).await.unwrap().0.is_empty()
    );
    assert_eq!(list(v1::ListProceduresRequest { state: 99, ..all() }).await, Err(Code::InvalidArgument));
    assert_eq!(list(v1::ListProceduresRequest { page_token: "?".into(), ..all() }).await, Err(Code::InvalidArgument));

    for (id, code) in [("?", Code::InvalidArgument), ("00000000-0000-7000-8000-000000000000", Code::NotFound)] {
        let status = server.procedures().get_procedure(v1::GetProcedureRequest { id: id.into() }).await.unwrap_err();
        assert_eq!(status.code(), code);
    }
}

#[tokio::test]
async fn a_stuck_procedure_explains_itself_and_can_be_steered() {
    let mut cluster = Cluster::start(1).await;
    let id = cluster.stall().await;
    let server = &cluster.servers[0];
    let behind = server.submit("COMMENT ON TABLE t IS 'later'").await;
    assert_eq!(server.await_state(&behind, ProcedureState::Queued).await.blocked_by, [id.as_str()]);

    let wait = v1::WaitProcedureRequest { id: id.clone(), timeout: Some(Default::default()) };
    let waited = server.procedures().wait_procedure(wait).await.unwrap().into_inner().procedure.unwrap();
    assert!(!waited.state().is_final() && waited.cancellable, "{waited:?}");

    let locks = drain(server.procedures().list_locks(v1::ListLocksRequest {}).await).await.unwrap().remove(0).locks;
    let claims = locks.iter().filter(|lock| lock.key == "table/default.public.t");
    assert_eq!(claims.map(|lock| (&lock.procedure_id, lock.held)).collect::<Vec<_>>(), [(&id, true), (&behind, false)]);

    let cancelled = server.procedures().cancel_procedure(control(&behind)).await.unwrap().into_inner();
    assert_eq!(cancelled.outcome(), CancelOutcome::WillUndo);
    server.procedures().retry_procedure(control(&id)).await.unwrap();
    server
        .procedures()
        .pause_procedure(ControlProcedureRequest { reason: "lunch".into(), ..control(&id) })
        .await
        .unwrap();
    let paused = server.await_state(&id, ProcedureState::Paused).await;
    assert!(paused.events.iter().any(|event| event.detail.contains("ann (lunch)")), "{paused:?}");
    assert!(!paused.locks.is_empty() && serde_json::from_str::<serde_json::Value>(&paused.dump_json).is_ok());

    cluster.start_node().await;
    let server = &cluster.servers[0];
    server.procedures().resume_procedure(control(&id)).await.unwrap();
    server.await_state(&id, ProcedureState::Done).await;
    let late = server.procedures().cancel_procedure(control(&id)).await.unwrap().into_inner();
    assert_eq!(late.outcome(), CancelOutcome::TooLate);
    assert_eq!(server.procedures().pause_procedure(control(&id)).await.unwrap_err().code(), Code::FailedPrecondition);
}

#[tokio::test]
async fn an_abandoned_procedure_leaves_a_poison_that_can_be_cleared() {
    let mut cluster = Cluster::start(1).await;
    let id = cluster.stall().await;
    let server = &cluster.servers[0];
    assert_eq!(server.procedures().abandon_procedure(control(&id)).await.unwrap_err().code(), Code::InvalidArgument);
    let abandon = ControlProcedureRequest { reason: "the disk is gone".into(), ..control(&id) };
    let abandoned = server.procedures().abandon_procedure(abandon).await.unwrap().into_inner().procedure.unwrap();
    assert_eq!(abandoned.state(), ProcedureState::Abandoned);

    let poisons = async || drain(server.procedures().list_poisons(v1::ListPoisonsRequest {}).await).await.unwrap();
    let poison = poisons().await.remove(0).poisons.remove(0);
    assert_eq!((poison.key.as_str(), &poison.procedure_id), ("table/default.public.t", &id));
    let findings = drain(server.catalog().verify(v1::VerifyRequest::default()).await).await.unwrap().remove(0).findings;
    assert_eq!((findings[0].kind(), findings[0].node_id), (v1::finding::Kind::Unreachable, 1));

    let clear = v1::ClearPoisonRequest { key: poison.key, force: true, options: waiting() };
    let cleared = server.procedures().clear_poison(clear).await.unwrap().into_inner().procedure.unwrap();
    assert_eq!(cleared.state(), ProcedureState::Done);
    assert_eq!(poisons().await, []);
}

#[tokio::test]
async fn a_removed_node_is_forgotten() {
    let mut cluster = Cluster::start(1).await;
    cluster.servers[0].run("CREATE TABLE t (id int)").await;
    cluster.stop_node().await;
    let server = &cluster.servers[0];
    until("the node is dead", async || (!server.nodes().await.unwrap()[0].alive).then_some(())).await;

    let remove = v1::RemoveNodeRequest { node_id: 1, lose_data: true, options: waiting() };
    let removed = server.cluster().remove_node(remove).await.unwrap().into_inner().procedure.unwrap();
    assert_eq!(removed.state(), ProcedureState::Done, "{removed:?}");
    assert_eq!(server.nodes().await.unwrap(), []);
    let request = v1::ListRegionsRequest { table: name("t"), ..Default::default() };
    let region = drain(server.catalog().list_regions(request).await).await.unwrap().remove(0).regions.remove(0);
    assert_eq!((region.node_id, region.address.as_str()), (1, ""));
}

#[tokio::test]
async fn a_heartbeat_that_does_not_belong_is_refused() {
    let cluster = Cluster::start(1).await;
    let server = &cluster.servers[0];
    server.run("CREATE TABLE t (id int)").await;
    let before = server.nodes().await.unwrap();
    let beat = || v1::HeartbeatRequest {
        node_id: 2,
        address: before[0].address.clone(),
        engine: v1::EngineKind::Other.into(),
        instance: "fresh".into(),
        ..Default::default()
    };
    for (request, code) in [
        (v1::HeartbeatRequest { address: "no port".into(), ..beat() }, Code::InvalidArgument),
        (v1::HeartbeatRequest { engine: 0, ..beat() }, Code::InvalidArgument),
        (v1::HeartbeatRequest { location_template: "x".repeat(5000), ..beat() }, Code::InvalidArgument),
        (v1::HeartbeatRequest { cluster_id: "another".into(), ..beat() }, Code::FailedPrecondition),
        (v1::HeartbeatRequest { node_id: 1, ..beat() }, Code::FailedPrecondition),
    ] {
        assert_eq!(server.cluster().heartbeat(request).await.unwrap_err().code(), code);
    }
    assert_eq!(server.nodes().await.unwrap(), before);
}
