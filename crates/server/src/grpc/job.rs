//! JobService, and jobs in brief for the other services.

use std::collections::BTreeMap;

use async_trait::async_trait;
use metasrv_catalog::Catalog;
use metasrv_catalog::job::{Job, JobWork, SinkFragment};
use metasrv_ddl::JobInfo;
use metasrv_proto::status::Reason;
use metasrv_proto::v1;
use metasrv_proto::v1::job_service_server::JobService;
use metasrv_proto::v1::planned_work::Action;
use metasrv_types::QualifiedName;
use tonic::Request;

use super::api::{Api, Reply, Stream};
use super::catalog::no_database;
use super::refusal::Refusal;

#[async_trait]
impl JobService for Api {
    type ListJobsStream = Stream<v1::ListJobsResponse>;

    async fn list_jobs(&self, request: Request<v1::ListJobsRequest>) -> Reply<Self::ListJobsStream> {
        let database = request.into_inner().database;
        self.stream(|services, sink| async move {
            if !database.is_empty() && services.leader.read(|catalog, _| catalog.database(&database).is_none())? {
                return Err(no_database(&database));
            }
            let mut jobs = services.leader.jobs().await?;
            jobs.retain(|info| database.is_empty() || info.job.name.database == database);
            sink.send_pages(jobs.iter().map(report), |jobs| v1::ListJobsResponse { jobs }).await
        })
        .await
    }

    async fn get_job(&self, request: Request<v1::GetJobRequest>) -> Reply<v1::GetJobResponse> {
        self.call(|services| async move {
            let name: QualifiedName = request.into_inner().name.unwrap_or_default().try_into()?;
            let found = services.leader.jobs().await?.into_iter().find(|info| info.job.name == name);
            services.leader.read(|catalog, _| {
                let info = found.ok_or_else(|| no_job(catalog, &name))?;
                let graph = graph(catalog, &info.job).into_iter().map(Into::into).collect();
                Ok(v1::GetJobResponse { report: Some(report(&info)), graph })
            })?
        })
        .await
    }

    async fn snapshot_job(&self, request: Request<v1::SnapshotJobRequest>) -> Reply<v1::SubmitResponse> {
        let v1::SnapshotJobRequest { name, options } = request.into_inner();
        let name = QualifiedName::try_from(name.unwrap_or_default()).map_err(|error| error.within("name"))?;
        self.submit(options, |leader, origin| async move { leader.snapshot_job(name, origin).await }).await
    }
}

pub(crate) fn no_job(catalog: &Catalog, name: &QualifiedName) -> Refusal {
    let cause = if catalog.table(name).is_some() {
        format!("table {name} is not fed by a source, so it has no job")
    } else if catalog.source(name).is_some() {
        format!("{name} is a source, and each table that it feeds has a job of its own")
    } else {
        format!("job {name} does not exist")
    };
    Refusal::new(Reason::NotFound, format!("{cause}. Run: metasrv job list"))
}

pub(crate) fn report(JobInfo { job, status }: &JobInfo) -> v1::JobReport {
    let error = status.as_ref().map_or_else(Some, |actor| actor.error.as_ref());
    v1::JobReport { job: Some(summary(job)), actor: status.as_ref().ok().map(Into::into), error: error.map(Into::into) }
}

/// A job with those that it reads from or writes to.
pub(crate) fn graph<'a>(catalog: &'a Catalog, job: &'a Job) -> Vec<&'a Job> {
    let sinks = job.materialize().into_iter().flat_map(|own| catalog.jobs_using(own.table.id.into()));
    let tables = job.merge().map(|merge| &merge.table).into_iter().chain(job.target_table());
    let neighbours = sinks.chain(tables.filter_map(|table| catalog.table_job(table.id))).map(|job| &**job);
    let by_id: BTreeMap<_, _> = neighbours.chain([job]).map(|job| (job.id, job)).collect();
    by_id.into_values().collect()
}

pub(super) fn summary(job: &Job) -> v1::JobSummary {
    let source = job.source().map(|source| format!("{} at {}", source.table, source.connection.url));
    let to = match job.sink() {
        Some(SinkFragment::Jsonl { path, .. }) => format!("file {path}"),
        Some(SinkFragment::Postgres { connection, table, .. }) => format!("{table} at {}", connection.url),
        Some(SinkFragment::Table { table, .. }) => table.name.to_string(),
        None => job.name.to_string(),
    };
    v1::JobSummary {
        id: job.id.0,
        name: Some((&job.name).into()),
        version: job.version,
        node_id: job.node.0,
        is_sink: job.sink().is_some(),
        from: source.or_else(|| job.merge().map(|merge| merge.table.name.to_string())).unwrap_or_default(),
        to,
    }
}

/// A plain table's job, which has no actor, is left out. So a table that loses its source shows as a job dropped.
pub(super) fn planned(work: &JobWork) -> Option<v1::PlannedJob> {
    let shown = |action: Action, job: &Job| {
        job.actor().map(|_| v1::PlannedJob { action: action.into(), job: Some(summary(job)) })
    };
    match work {
        JobWork::Create(job) => shown(Action::Create, job),
        JobWork::Drop(job) => shown(Action::Drop, job),
        JobWork::Replace(plan) => {
            shown(Action::Alter, &plan.new_job()).or_else(|| shown(Action::Drop, &plan.old_job()))
        }
    }
}
