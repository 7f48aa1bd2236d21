//! Stream jobs, and the fragments of one.

use metasrv_catalog::job::{ActorStatus, Job};
use metasrv_ddl::JobInfo;
use metasrv_explain::{fragments, job_state};
use metasrv_types::QualifiedName;
use serde_json::{Value, json};

use super::{Visit, concerns};
use crate::grpc::job::{graph, no_job, report};
use crate::grpc::refusal::Result;

pub(super) async fn list(visit: &Visit) -> Result<Value> {
    visit.slice("offset", &visit.leader.jobs().await?, row)
}

pub(super) async fn one(visit: &Visit) -> Result<Value> {
    let name: QualifiedName = visit.required("name")?;
    let jobs = visit.leader.jobs().await?;
    let (info, graph) = visit.leader.read(|catalog, _| {
        let info = jobs.iter().find(|info| info.job.name == name).ok_or_else(|| no_job(catalog, &name));
        info.map(|info| (info, graph(catalog, &info.job).into_iter().cloned().collect::<Vec<Job>>()))
    })??;
    let related = jobs.iter().filter(|other| graph.iter().any(|job| job.id == other.job.id));
    Ok(json!({
        "job": row(info),
        "concern": concerns::job(visit, info),
        "fragments": fragments(&graph),
        "related": related.map(row).collect::<Value>(),
    }))
}

pub(super) fn state(info: &JobInfo) -> &'static str {
    job_state(report(info).actor.as_ref())
}

pub(super) fn totals(jobs: &[JobInfo]) -> Value {
    json!({
        "total": jobs.len(),
        "stopped": jobs.iter().filter(|info| state(info) == "stopped").count(),
        "worstLag": jobs.iter().filter_map(measured).map(|actor| actor.lag_bytes).max(),
        "unmeasured": jobs.iter().filter(|info| measured(info).is_none()).count(),
    })
}

/// Its actor, if that has current figures.
fn measured(info: &JobInfo) -> Option<&ActorStatus> {
    info.status.as_ref().ok().filter(|actor| !actor.is_stale)
}

fn row(info: &JobInfo) -> Value {
    let (summary, actor) = (report(info).job.unwrap_or_default(), measured(info));
    let snapshot = info.status.as_ref().ok().and_then(|actor| actor.snapshot);
    json!({
        "name": info.job.name.to_string(),
        "kind": if summary.is_sink { "sink" } else { "table" },
        "state": state(info),
        "version": summary.version,
        "node": summary.node_id.to_string(),
        "from": summary.from,
        "to": summary.to,
        "lag": actor.map(|actor| actor.lag_bytes),
        "retainedWal": actor.filter(|_| !summary.is_sink).map(|actor| actor.retained_wal_bytes),
        "snapshot": snapshot.map(|it| json!({ "done": it.splits_done, "total": it.splits_total, "rows": it.rows_copied })),
    })
}
