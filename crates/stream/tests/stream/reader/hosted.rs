//! Readers as a datanode runs them.

use std::sync::Arc;

use metasrv_catalog::job::*;
use metasrv_catalog::region::*;
use metasrv_stream::{Folders, Host};
use metasrv_testing::{PATIENCE, until_async};
use metasrv_types::*;

use super::rig::{COUNTERS, Rig};

async fn execute(rig: &Rig, host: &Host, action: StreamAction) {
    let (fence, floor) = (rig.fence(), Fence::default());
    host.execute(&StreamCall { cluster_id: "test".into(), node: NodeId(1), fence, floor, action }).await.unwrap();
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
