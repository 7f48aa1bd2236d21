//! DdlService.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use metasrv_ddl::{Leader, Origin, Statement};
use metasrv_plan::{Effect, RegionVerb};
use metasrv_procedure::{ProcedureId, State};
use metasrv_proto::v1;
use metasrv_proto::v1::ddl_service_server::DdlService;
use metasrv_types::QualifiedName;
use prost::Message;
use tonic::Request;

use super::api::{Api, Reply};
use super::refusal::{Result, failure};
use super::script::Script;
use super::submit::read_options;
use super::{job, view};
use crate::leadership::LeaderServices;
use crate::limits::INLINE_REQUEST_BYTES;

#[async_trait]
impl DdlService for Api {
    async fn execute_sql(&self, request: Request<v1::ExecuteSqlRequest>) -> Reply<v1::ExecuteResponse> {
        let mut request = request.into_inner();
        self.call_unless(has_procedure, |services| async move {
            if services.leader.is_fleet(&request.database) {
                return self.run_on_fleet(services, request).await;
            }
            let (dry_run, list_problems, options) = (request.dry_run, request.list_problems, request.options.take());
            let job = Job { bytes: request.sql.len(), dry_run, list_problems, options };
            self.run(services, job, move || Script::from_sql(&request)).await
        })
        .await
    }

    async fn execute(&self, request: Request<v1::ExecuteRequest>) -> Reply<v1::ExecuteResponse> {
        let bytes = request.get_ref().encoded_len();
        let v1::ExecuteRequest { tasks, dry_run, list_problems, options } = request.into_inner();
        let job = Job { bytes, dry_run, list_problems, options };
        self.call_unless(has_procedure, |services| self.run(services, job, move || Script::from_tasks(tasks))).await
    }

    async fn repair(&self, request: Request<v1::RepairRequest>) -> Reply<v1::SubmitResponse> {
        let v1::RepairRequest { table, options, lose_data } = request.into_inner();
        let table = QualifiedName::try_from(table.unwrap_or_default()).map_err(|error| error.within("table"))?;
        self.submit(options, |leader, origin| async move { leader.repair(table, lose_data, origin).await }).await
    }
}

fn has_procedure(response: &v1::ExecuteResponse) -> bool {
    response.procedure.is_some()
}

/// What a request says besides its statements.
struct Job {
    bytes: usize,
    dry_run: bool,
    list_problems: bool,
    options: Option<v1::SubmitOptions>,
}

enum Outcome {
    /// The script has problems.
    Refused,
    Planned(Vec<v1::PlannedStatement>),
    Submitted(ProcedureId),
}

impl Api {
    async fn run(
        &self,
        services: Arc<LeaderServices>,
        job: Job,
        read: impl FnOnce() -> Result<Script> + Send + 'static,
    ) -> Result<v1::ExecuteResponse> {
        let (origin, wait) = read_options(job.options)?;
        let is_large = job.bytes > INLINE_REQUEST_BYTES;
        let script = if is_large { self.heavy_jobs.run(job.bytes, async { read() }).await? } else { read()? };

        // All but a lone statement that is to run are planned once more, as a check.
        let is_light = !is_large && !job.dry_run && script.is_lone() && script.problems.is_empty();
        let starting = start(services.leader.clone(), script, origin, job.dry_run);
        let (mut script, outcome) =
            if is_light { starting.await? } else { self.heavy_jobs.run(job.bytes, starting).await? };

        let mut response = v1::ExecuteResponse { skipped: script.skipped, ..Default::default() };
        match outcome {
            Outcome::Refused => {}
            Outcome::Planned(plan) => response.plan = plan,
            Outcome::Submitted(id) => {
                let procedure = wait.on(services.leader.procedures(), id).await?;
                if let (State::Failed, Some(error)) = (procedure.state, &procedure.error) {
                    let (reason, statement) = failure(&procedure);
                    script.problems.add(statement, reason, error.clone());
                }
                script.warnings = merge(script.warnings, &procedure.warnings);
                response.procedure = Some(view::procedure(&procedure));
            }
        }
        response.problems = script.problems.report(job.list_problems)?;
        response.warnings = script.warnings;
        Ok(response)
    }
}

/// Checks the script, and submits it unless it has problems or is a dry run. It comes back without its statements.
async fn start(leader: Leader, mut script: Script, origin: Origin, dry_run: bool) -> Result<(Script, Outcome)> {
    let transactions = std::mem::take(&mut script.transactions);
    if dry_run || !script.problems.is_empty() {
        // What did parse is checked too, so that one answer has every problem.
        let effects =
            script.problems.absorb(leader.dry_run(&transactions).await)?.filter(|_| script.problems.is_empty());
        let statements = transactions.iter().flat_map(|transaction| &transaction.statements);
        let plan = effects.map(|effects| statements.zip(effects).map(planned).collect());
        return Ok((script, plan.map_or(Outcome::Refused, Outcome::Planned)));
    }
    let (source, warnings) = (script.problems.file_name.clone(), script.warnings.clone());
    let request = metasrv_ddl::Request { transactions, origin, source, warnings, migration: script.migration.take() };
    let id = script.problems.absorb(leader.submit(request).await)?;
    Ok((script, id.map_or(Outcome::Refused, Outcome::Submitted)))
}

/// The request's warnings, and then those that the procedure added to them.
fn merge(mut warnings: Vec<String>, recorded: &[String]) -> Vec<String> {
    let known: HashSet<&String> = warnings.iter().collect();
    let added: Vec<_> = recorded.iter().filter(|warning| !known.contains(warning)).cloned().collect();
    warnings.extend(added);
    warnings
}

fn planned((statement, effect): (&Statement, Effect)) -> v1::PlannedStatement {
    let work = effect.regions.iter().map(|(table, verb, routes)| {
        let action = match verb {
            RegionVerb::Create => v1::planned_work::Action::Create,
            RegionVerb::Alter => v1::planned_work::Action::Alter,
            RegionVerb::Drop => v1::planned_work::Action::Drop,
        };
        let routes = routes.iter().map(Into::into).collect();
        v1::PlannedWork { table: Some(table.into()), action: action.into(), routes }
    });
    v1::PlannedStatement {
        line: statement.line,
        kind: statement.task.kind().to_string(),
        summary: statement.task.summary(),
        work: work.collect(),
        jobs: effect.jobs.iter().filter_map(job::planned).collect(),
        warnings: effect.warnings,
        data_loss: effect.data_loss,
    }
}
