//! `job list`, `job show` and `job snapshot`.

use indicatif::BinaryBytes;
use metasrv_catalog::job::Job;
use metasrv_client::v1::{JobReport, ListJobsRequest, Name, SnapshotJobRequest, SnapshotStatus};
use metasrv_explain::{FragmentLine, fragments, job_state};
use serde::Serialize;

use super::Context;
use super::follow::start_and_follow;
use crate::args::SubmitArgs;
use crate::error::{Error, Result};
use crate::output::{Listed, count, fields, join, listing};

#[derive(Serialize)]
struct JobLine {
    database: String,
    schema: String,
    name: String,
    id: u64,
    kind: &'static str,
    state: &'static str,
    version: u64,
    node: u64,
    from: String,
    to: String,
    /// Unknown while no actor answers, or it cannot measure them.
    lag_bytes: Option<u64>,
    retained_wal_bytes: Option<u64>,
    snapshot: Option<Snapshot>,
    error: Option<String>,
    fix: Option<String>,
    #[serde(skip)]
    full_name: String,
}

#[derive(Serialize)]
struct Snapshot {
    splits_done: u64,
    splits_total: u64,
    rows_copied: u64,
}

impl JobLine {
    fn new(JobReport { job, actor, error }: JobReport) -> Self {
        let job = job.unwrap_or_default();
        let full_name = super::qualified(job.name.as_ref());
        let Name { database, schema, name } = job.name.unwrap_or_default();
        let actor = actor.as_ref();
        let measured = actor.filter(|actor| !actor.is_stale);
        let snapshot = |SnapshotStatus { splits_done, splits_total, rows_copied }| Snapshot {
            splits_done,
            splits_total,
            rows_copied,
        };
        let (error, fix) = error.map(|error| (error.cause, error.fix)).unzip();
        Self {
            database,
            schema,
            name,
            id: job.id,
            kind: if job.is_sink { "sink" } else { "table" },
            state: job_state(actor),
            version: job.version,
            node: job.node_id,
            from: job.from,
            to: job.to,
            lag_bytes: measured.map(|actor| actor.lag_bytes),
            retained_wal_bytes: measured.filter(|_| !job.is_sink).map(|actor| actor.retained_wal_bytes),
            snapshot: actor.and_then(|actor| actor.snapshot).map(snapshot),
            error,
            fix: fix.filter(|fix| !fix.is_empty()),
            full_name,
        }
    }
}

impl Listed for JobLine {
    const HEADER: &'static [&'static str] = &["NAME", "KIND", "STATE", "VERSION", "NODE", "LAG", "ERROR"];

    fn cells(&self) -> Vec<String> {
        let (version, node) = (self.version.to_string(), self.node.to_string());
        let error = self.error.clone().unwrap_or_default();
        vec![self.full_name.clone(), self.kind.into(), self.state.into(), version, node, size(self.lag_bytes), error]
    }
}

fn size(bytes: Option<u64>) -> String {
    bytes.map_or_else(|| "unknown".to_owned(), |bytes| BinaryBytes(bytes).to_string())
}

pub(super) async fn list(context: &Context) -> Result {
    context
        .output
        .list(&job_lines(context).await?, "no jobs. CREATE TABLE ... FROM a source, or CREATE SINK, starts one")
}

pub(super) async fn job_lines(context: &Context) -> Result<Vec<impl Listed>> {
    let request = ListJobsRequest { database: context.db.clone().unwrap_or_default() };
    Ok(context.read(context.client.jobs(request)).await?.into_iter().map(JobLine::new).collect())
}

pub(super) async fn snapshot(context: &Context, name: &str, args: SubmitArgs) -> Result {
    let name = Some(Name::from(&context.table_name(name)?));
    let send = async |options| context.client.snapshot_job(SnapshotJobRequest { name, options: Some(options) }).await;
    start_and_follow(context, args, send).await
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    job: JobLine,
    fragments: Vec<FragmentLine>,
}

impl Listed for FragmentLine {
    const HEADER: &'static [&'static str] = &["FRAGMENT", "KIND", "UPSTREAM", "JOB", "DETAIL"];

    fn cells(&self) -> Vec<String> {
        vec![self.id.to_string(), self.kind.into(), join(&self.upstream), self.job.clone(), self.detail.clone()]
    }
}

pub(super) async fn show(context: &Context, name: &str) -> Result {
    let response = context.read(context.client.job(Name::from(&context.table_name(name)?))).await?;
    let graph: Vec<Job> =
        response.graph.into_iter().map(|job| job.try_into().map_err(Error::failed)).collect::<Result<_>>()?;
    let shown = Shown { job: JobLine::new(response.report.unwrap_or_default()), fragments: fragments(&graph) };
    context.output.item(&shown, screen(&shown))
}

fn screen(Shown { job, fragments }: &Shown) -> String {
    let progress = |Snapshot { splits_done, splits_total, rows_copied }: &Snapshot| {
        format!("{splits_done} of {}, {} copied", count(splits_total, "key range"), count(rows_copied, "row"))
    };
    let facts = fields([
        ("Job", format!("{} (id {}, version {})", job.full_name, job.id, job.version)),
        ("State", format!("{}, on node {}", job.state, job.node)),
        ("From", job.from.clone()),
        ("To", job.to.clone()),
        ("Snapshot", job.snapshot.as_ref().map(progress).unwrap_or_default()),
        ("Lag", size(job.lag_bytes)),
        ("Retained WAL", if job.kind == "sink" { String::new() } else { size(job.retained_wal_bytes) }),
        ("Error", job.error.clone().unwrap_or_default()),
        ("Fix", job.fix.clone().unwrap_or_default()),
    ]);
    format!("{facts}\n\n{}", listing(fragments))
}
