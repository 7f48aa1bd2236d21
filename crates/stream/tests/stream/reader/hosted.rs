//! Readers as a datanode runs them.

use std::sync::Arc;

use metasrv_catalog::job::*;
use metasrv_catalog::region::*;
use metasrv_stream::{Folders, Host};
use metasrv_testing::{PATIENCE, free_address, until_async};
use metasrv_types::*;
use tokio::time::timeout;

use super::rig::{COUNTERS, Rig};

async fn execute(rig: &Rig, host: &Host, action: StreamAction) {
    let (fence, floor) = (rig.fence(), Fence::default());
    host.execute(&StreamCall { cluster_id: "test".into(), node: NodeId(1), fence, floor, action }).await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_source_that_is_silent_or_gone_is_a_refusal_and_a_node_that_shuts_down_is_not() {
    let mut rig = Rig::empty().await;
    rig.define(COUNTERS).await;
    let host = Host::new(Arc::new(rig.regions.clone()), Folders::default());
    let refusal = async |query: &SourceQuery| timeout(PATIENCE, host.describe(query)).await.unwrap().unwrap_err();

    // The login and the settings succeed, and then the first query waits.
    rig.sql("CREATE FUNCTION public.current_setting(text) RETURNS text RETURN pg_sleep(60)::text").await;
    let mut query = rig.query();
    query.connection.url += "?options=-csearch_path%3Dpublic,pg_catalog";
    let silent = refusal(&query).await;
    assert!(silent.kind == RegionErrorKind::BadData && silent.message.contains("has not answered"), "{silent}");

    query.connection.url = format!("postgres://app@{}/gone", free_address());
    let gone = refusal(&query).await;
    assert!(gone.kind == RegionErrorKind::BadData && gone.message.contains("cannot connect"), "{gone}");

    host.shutdown().await;
    assert_eq!(refusal(&query).await.kind, RegionErrorKind::Unavailable);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_reader_waits_for_regions_that_are_behind_its_table() {
    let mut rig = Rig::new(&format!("{COUNTERS}; INSERT INTO t SELECT i, 0 FROM generate_series(1, 50) i")).await;
    rig.table.region_version += 1;
    let (host, job) = (Host::new(Arc::new(rig.regions.clone()), Folders::default()), Arc::new(rig.job()));
    execute(&rig, &host, StreamAction::Start(job)).await;
    let is_waiting = |error: &JobError| error.cause.contains("schema version");
    until_async(PATIENCE, async || host.actors()[0].error.as_ref().is_some_and(is_waiting)).await;
    for route in &rig.table.routes {
        rig.regions.alter(route.region, rig.table.region_schema().into());
    }
    change_and_wait(&rig, "UPDATE t SET n = id").await;
    until_async(PATIENCE, async || host.actors()[0].state == ActorState::Running).await;
    host.shutdown().await;
}

async fn change_and_wait(rig: &Rig, statement: &str) {
    rig.sql(statement).await;
    let expected = rig.source_rows().await;
    until_async(PATIENCE, async || rig.rows() == expected).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_host_takes_a_reader_from_provision_through_a_replacement_to_release() {
    let mut rig = Rig::empty().await;
    rig.define(COUNTERS).await;
    let (host, old) = (Host::new(Arc::new(rig.regions.clone()), Folders::default()), Arc::new(rig.job()));
    assert_eq!(host.describe(&rig.query()).await.unwrap().table.unwrap().primary_key, ["id"]);
    for action in [StreamAction::Provision, StreamAction::Build, StreamAction::Start] {
        execute(&rig, &host, action(old.clone())).await;
    }
    change_and_wait(&rig, "INSERT INTO t SELECT i, 0 FROM generate_series(1, 50) i").await;

    let mut temporary = Job { id: JobId(2), replaces: Some(old.id), ..rig.job() };
    temporary.fragments[0].id.0 += 2;
    temporary.source_mut().unwrap().split = None;
    let actor = temporary.actor().unwrap();
    execute(&rig, &host, StreamAction::Build(Arc::new(temporary))).await;
    execute(&rig, &host, StreamAction::Stop { job: old.id, actor: old.actor().unwrap() }).await;
    let listed = || host.actors().iter().map(|status| (status.job, status.actor)).collect::<Vec<_>>();
    assert_eq!(listed(), [(JobId(2), actor)]);

    rig.reassign();
    let new = Arc::new(rig.job());
    execute(&rig, &host, StreamAction::Start(new.clone())).await;
    change_and_wait(&rig, "UPDATE t SET n = id").await;
    assert_eq!(listed(), [(old.id, actor)]);

    execute(&rig, &host, StreamAction::Release { job: new, undo: false }).await;
    assert_eq!(listed(), []);
    assert_eq!(rig.value("SELECT count(*) FROM pg_replication_slots").await, "0");
}
