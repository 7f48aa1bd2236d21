//! Followers, handovers, and the calls that are under way during one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use metasrv_kv::testing::{Call, Fault, FaultyBackend};
use metasrv_kv::{Candidate, Store, WriteBatch};
use metasrv_proto::status::{is_not_leader, is_retryable, leader_address};
use metasrv_proto::v1::{self, ProcedureState};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, Streaming};

use crate::catalog::{edits, watch};
use crate::cluster::{Cluster, LEASE_TTL, Server, listen, next, sql, until, within};

async fn resign(server: &Server, term: u64) -> Result<u64, Status> {
    Ok(server.cluster().resign_leader(v1::ResignLeaderRequest { term }).await?.into_inner().term)
}

async fn watch_procedures(server: &Server, after_cursor: Option<u64>) -> Streaming<v1::WatchProceduresResponse> {
    server.procedures().watch_procedures(v1::WatchProceduresRequest { after_cursor }).await.unwrap().into_inner()
}

async fn end_of<T>(stream: &mut Streaming<T>) -> Status {
    loop {
        match within("the stream ends", stream.message()).await {
            Ok(message) => assert!(message.is_some(), "a watch ended without a status"),
            Err(status) => return status,
        }
    }
}

#[tokio::test]
async fn a_follower_points_to_the_leader() {
    let cluster = Cluster::start(2).await;
    let [leader, follower] = &cluster.servers[..] else { unreachable!() };
    assert_eq!(follower.leader().await, v1::Leader { address: leader.address.clone(), term: 1, ..Default::default() });
    for status in [
        follower.execute(sql("CREATE TABLE t (id int)")).await.unwrap_err(),
        follower.catalog().watch_catalog(v1::WatchCatalogRequest::default()).await.unwrap_err(),
        follower.table("t").await.unwrap_err(),
        resign(follower, 0).await.unwrap_err(),
    ] {
        assert_eq!(leader_address(&status), Some(leader.address.as_str()), "{status}");
    }
    assert!(leader.table_names().await.is_empty());
}

#[tokio::test]
async fn a_server_that_resigns_lets_another_win() {
    let cluster = Cluster::start(2).await;
    for term in 1..=3 {
        let (old, new) = (&cluster.servers[(term as usize + 1) % 2], &cluster.servers[term as usize % 2]);
        assert_eq!(resign(old, 0).await.unwrap(), term);
        new.await_leading().await;
        assert_eq!(
            old.leader().await,
            v1::Leader { address: new.address.clone(), term: term + 1, ..Default::default() }
        );
    }
}

#[tokio::test]
async fn a_lone_server_leads_again_and_a_repeated_resign_does_nothing() {
    let cluster = Cluster::start(1).await;
    let server = &cluster.servers[0];
    assert_eq!(resign(server, 1).await.unwrap(), 1);
    assert_eq!(server.leader().await.term, 2);
    assert_eq!(resign(server, 1).await.unwrap(), 1);
    assert_eq!(resign(server, 3).await.unwrap_err().code(), Code::FailedPrecondition);
    server.run("CREATE TABLE t (id int)").await;
    assert_eq!(server.leader().await.term, 2);
}

#[tokio::test]
async fn a_server_does_not_point_to_its_own_former_process() {
    let store = Store::memory();
    let (listener, address) = listen().await;
    let former = store.campaign(&Candidate::new(&address).lease_ttl(LEASE_TTL)).await.unwrap();

    let server = Server::start_on(&store, listener, LEASE_TTL).await;
    let status = server.nodes().await.unwrap_err();
    assert!(is_not_leader(&status) && leader_address(&status).is_none(), "{status}");
    former.resign().await;
    server.await_leading().await;
}

#[tokio::test]
async fn waits_and_watches_end_with_the_term_and_carry_on_at_the_next_leader() {
    let mut cluster = Cluster::start(2).await;
    let id = cluster.stall().await;
    let old = &cluster.servers[0];
    let (mut catalog, mut procedures) = (watch(old, None).await, watch_procedures(old, None).await);
    let (revision, cursor) = (next(&mut catalog).await.revision, next(&mut procedures).await.cursor);
    let (mut client, request) = (old.procedures(), v1::WaitProcedureRequest { id: id.clone(), timeout: None });
    let resend = request.clone();
    let waiting = tokio::spawn(async move { client.wait_procedure(request).await });
    old.procedure(&id).await;

    // The streams stay open and unread, and must not hold up the shutdown.
    cluster.servers[0].stop().await;
    assert!(is_retryable(&waiting.await.unwrap().unwrap_err()));
    assert!(is_not_leader(&end_of(&mut catalog).await) && is_not_leader(&end_of(&mut procedures).await));

    cluster.start_node().await;
    let new = &cluster.servers[1];
    let ended = within("the wait", new.procedures().wait_procedure(resend)).await.unwrap().into_inner();
    assert_eq!(ended.procedure.unwrap().state(), ProcedureState::Done);

    let change = next(&mut watch(new, revision).await).await;
    assert!(!change.reset);
    assert_eq!(edits(&change), ["+table default.public.t"]);
    let mut procedures = watch_procedures(new, Some(cursor)).await;
    assert_eq!(next(&mut procedures).await, v1::WatchProceduresResponse { procedure: None, cursor });
    let missed = next(&mut procedures).await.procedure.unwrap();
    assert_eq!((missed.state(), missed.id), (ProcedureState::Done, id));
}

#[tokio::test]
async fn a_leader_that_loses_its_lease_serves_nothing_stale_and_campaigns_again() {
    let (store, is_cut_off) = (Store::memory(), Arc::new(AtomicBool::new(false)));
    let script = {
        let is_cut_off = is_cut_off.clone();
        move |_: &Call| if is_cut_off.load(Relaxed) { Fault::LoseRequest } else { Fault::None }
    };
    let faulty = Store::new(Arc::new(FaultyBackend::new(store.backend(), script)));
    let first = Server::start_on(&faulty, listen().await.0, Duration::from_secs(2)).await;
    first.await_leading().await;
    let mut stream = watch(&first, None).await;

    is_cut_off.store(true, Relaxed);
    let mut second = Server::start(&store).await;
    second.await_leading().await;
    second.run("CREATE SCHEMA made_meanwhile").await;
    assert!(is_not_leader(&end_of(&mut stream).await));
    assert!(is_not_leader(&first.nodes().await.unwrap_err()));

    is_cut_off.store(false, Relaxed);
    assert_eq!(first.leader().await.address, second.address);
    second.stop().await;
    first.await_leading().await;
    let snapshot = next(&mut watch(&first, None).await).await;
    assert!(edits(&snapshot).contains(&"+schema default.made_meanwhile".to_owned()));
}

#[tokio::test]
async fn a_server_that_cannot_lead_the_store_says_why_and_frees_the_seat() {
    let store = Store::memory();
    let newer_build = store.campaign(&Candidate::new("newer:1")).await.unwrap();
    let mut batch = WriteBatch::new();
    batch.put("ddl/cluster", r#"{"format": 999}"#);
    newer_build.commit(batch).await.unwrap();
    newer_build.resign().await;

    let run = async |advertise: Option<&str>| {
        let (listener, address) = listen().await;
        let options = metasrv_server::Options::new(advertise.unwrap_or(&address));
        let running = metasrv_server::run(store.clone(), options, listener, None, CancellationToken::new());
        within("the server gives up", running).await.unwrap_err().to_string()
    };
    assert!(run(Some("no-port")).await.contains("HOST:PORT"));
    assert!(run(None).await.contains("format 999"));
    assert_eq!(store.leader().await.unwrap(), None);
}

#[tokio::test]
async fn a_request_id_holds_across_a_restart_on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite:{}", folder.path().join("meta.db").display());
    let mut request = sql("CREATE SCHEMA s");
    request.options.as_mut().unwrap().request_id = "once".into();

    let mut ids = Vec::new();
    for _ in 0..2 {
        // The file opens only once the last server has let go of all of it.
        let store = until("the store opens", async || Store::open(&url).await.ok()).await;
        let mut server = Server::start(&store).await;
        server.await_leading().await;
        ids.push(server.execute(request.clone()).await.unwrap().procedure.unwrap().id);
        server.stop().await;
    }
    assert_eq!(ids[0], ids[1]);
}
