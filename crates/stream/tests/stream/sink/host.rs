use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use metasrv_catalog::job::*;
use metasrv_catalog::region::*;
use metasrv_catalog::*;
use metasrv_stream::regions::{Access, RegionsError, RegionsErrorKind, Reply, Request, Transport};
use metasrv_stream::{Folders, Host};
use metasrv_testing::{PATIENCE, until_async};
use metasrv_types::*;

use super::rig::{CURSOR, Rig, call};
use crate::memory::MemoryRegions;

#[tokio::test]
async fn a_late_call_cannot_follow_its_successor() {
    let rig = Rig::new();
    let job = Arc::new(rig.file_job("audit.jsonl", false));
    rig.prepare(&job).await;
    let stop = StreamAction::Stop { job: job.id, actor: job.actor().unwrap() };

    rig.host.execute(&call(20, stop.clone())).await.unwrap();
    for late in [StreamAction::Start(job.clone()), StreamAction::Build(job.clone())] {
        assert_eq!(rig.host.execute(&call(19, late)).await.unwrap_err().kind, RegionErrorKind::StaleFence);
    }
    assert_eq!(rig.host.actors(), []);

    rig.host.execute(&call(22, StreamAction::Start(job))).await.unwrap();
    assert_eq!(rig.host.execute(&call(21, stop)).await.unwrap_err().kind, RegionErrorKind::StaleFence);
    assert_eq!(rig.status().state, ActorState::Running);
}

#[tokio::test]
async fn an_actor_built_under_a_temporary_id_starts_under_the_real_one() {
    let rig = Rig::new();
    let job = rig.file_job("audit.jsonl", false);
    let temporary = Job { id: JobId(8), replaces: Some(job.id), ..job.clone() };
    rig.run(StreamAction::Build, &temporary).await.unwrap();
    assert_eq!((rig.status().job, rig.status().state), (temporary.id, ActorState::Idle));

    rig.create(&job).await;
    rig.stop(&temporary).await;
    assert_eq!(rig.host.actors().len(), 1);
    assert_eq!((rig.status().job, rig.status().state), (job.id, ActorState::Running));
}

#[tokio::test]
async fn an_actor_starts_over_after_an_error_and_is_forgotten_once_its_cursor_is_gone() {
    let rig = Rig::new();
    rig.create(&rig.file_job("audit.jsonl", false)).await;
    rig.regions.fail(RegionId(1), Some(RegionsError::new(RegionsErrorKind::Retry, "its node is down")));
    rig.reports(ActorState::Running, "its node is down").await;

    rig.regions.fail(RegionId(1), None);
    rig.put("1|10").await;
    assert_eq!(rig.has_lines(1).await, ["insert 1|10"]);
    until_async(PATIENCE, async || rig.status().error.is_none()).await;

    rig.regions.detach(RegionId(2), CURSOR);
    until_async(PATIENCE, async || rig.host.actors().is_empty()).await;
}

struct Panicking(MemoryRegions, Arc<AtomicBool>);

#[async_trait]
impl Transport for Panicking {
    async fn access(&self, route: Route, access: Access) -> Result<Reply, RegionsError> {
        assert!(!self.1.load(Ordering::Relaxed) || !matches!(access.request, Request::Read { .. }), "on purpose");
        self.0.access(route, access).await
    }
}

#[tokio::test]
async fn a_panic_is_reported_and_outlived() {
    let (mut rig, panics) = (Rig::new(), Arc::new(AtomicBool::new(true)));
    let folders = Folders { sinks: Some(rig.folder.path().into()), secrets: None };
    rig.host = Host::new(Arc::new(Panicking(rig.regions.clone(), panics.clone())), folders);
    rig.put("1|10").await;
    rig.create(&rig.file_job("audit.jsonl", false)).await;
    rig.reports(ActorState::Stopped, "panicked: on purpose").await;

    panics.store(false, Ordering::Relaxed);
    assert_eq!(rig.has_lines(1).await, ["insert 1|10 (snapshot)"]);
}

#[tokio::test]
async fn shutdown_stops_the_actors_and_refuses_more() {
    let rig = Rig::new();
    let job = rig.file_job("audit.jsonl", false);
    rig.create(&job).await;
    rig.host.shutdown().await;
    assert_eq!(rig.run(StreamAction::Start, &job).await.unwrap_err().kind, RegionErrorKind::Unavailable);
    assert_eq!(rig.host.actors(), []);
}

#[tokio::test]
async fn a_job_that_needs_a_missing_folder_is_told_the_flag() {
    let mut rig = Rig::new();
    rig.host = Host::new(Arc::new(rig.regions.clone()), Folders::default());
    let connection = Connection { url: "postgres://app@127.0.0.1:1/shop".into(), password_secret: Some("shop".into()) };
    let table = ExternalName { schema: "public".into(), name: "copy".into() };
    let copy = rig.job(None, SinkFragment::Postgres { connection, table, schema: rig.schema(false) });
    for (job, flag) in [(rig.file_job("audit.jsonl", false), "--sink-dir"), (copy, "--secrets-dir")] {
        assert!(rig.refusal(StreamAction::Provision, &job).await.contains(flag));
        assert!(rig.refusal(StreamAction::Build, &job).await.contains(flag));
        rig.undo(&job).await;
    }
}
