//! DropTable and DropSink: remove the name at the point of no return, then the jobs and the regions. DropTable also
//! works on a poisoned table.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::{Change, RegionWork, WorkAction};
use metasrv_procedure::{Context, Dump, PoisonKey, Procedure, Status, StepError};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::doubt::{self, Doubt};
use super::{DUMP_VERSION, planning, stream_job, type_name};
use crate::Statement;
use crate::jobs::Cleanup;
use crate::state::TermState;

#[derive(Serialize, Deserialize)]
enum Step {
    Prepare(Box<Statement>),
    DatanodeDropRegions(Remains),
}

/// What is left on datanodes and sources once the names are gone.
#[derive(Serialize, Deserialize)]
struct Remains {
    regions: Vec<RegionWork>,
    #[serde(default, skip_serializing_if = "Cleanup::is_empty")]
    jobs: Cleanup,
    was_poisoned: bool,
}

pub(crate) struct DropTable {
    state: Arc<TermState>,
    type_name: String,
    step: Step,
}

impl DropTable {
    pub(super) const KINDS: [&str; 2] = ["DropTable", "DropSink"];

    pub(super) fn new(statement: Statement, state: &Arc<TermState>) -> Self {
        Self {
            state: state.clone(),
            type_name: type_name(statement.task.kind()),
            step: Step::Prepare(statement.into()),
        }
    }

    pub(super) fn from_json(kind: &str, dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), type_name: type_name(kind), step: dump.read(DUMP_VERSION)? })
    }

    fn works(&self) -> &[RegionWork] {
        match &self.step {
            Step::Prepare(_) => &[],
            Step::DatanodeDropRegions(remains) => &remains.regions,
        }
    }

    /// Stages the catalog change. What remains is the tables' own, and all that a poison on them left behind.
    async fn on_prepare(&self, context: &mut Context, statement: &Statement) -> Result<Remains, StepError> {
        let poisons = context.poisons();
        let task = doubt::without_leftovers(&poisons, &self.state.catalog.read().catalog, &statement.task);
        let change = match task {
            Some(task) => self.state.plan(context, &task).await?.0,
            None => Change::default(),
        };
        let mut jobs = stream_job::cleanup_after(&change);
        let Change { mut edits, mut regions, sequence_restarts, .. } = change;
        let lifted = doubt::lifted_by(&poisons, &statement.task);
        let was_poisoned = !lifted.is_empty();
        for (table, poison) in lifted {
            context.lift_poison(&poison.key);
            let Doubt { regions: mut routes, cleanup, .. } = Doubt::of(&poison.detail);
            routes.retain(|route| !regions.iter().any(|work| work.routes.contains(route)));
            regions.push(RegionWork { table, routes, action: WorkAction::Drop });
            jobs.extend(cleanup);
        }
        edits.extend(self.state.removals_of(&jobs.temporary));
        self.state.stage_change(context, edits, sequence_restarts);
        Ok(Remains { regions, jobs, was_poisoned })
    }
}

#[async_trait]
impl Procedure for DropTable {
    fn type_name(&self) -> &str {
        &self.type_name
    }

    fn step(&self) -> &str {
        match self.step {
            Step::Prepare(_) => "Prepare",
            Step::DatanodeDropRegions(_) => "DatanodeDropRegions",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        match &self.step {
            Step::Prepare(statement) => {
                let remains = self.on_prepare(context, statement).await?;
                if remains.regions.is_empty() && remains.jobs.is_empty() {
                    return Ok(Status::done(planning::output(&Change::default())));
                }
                context.pass_point_of_no_return();
                self.step = Step::DatanodeDropRegions(remains);
                Ok(Status::next())
            }
            // An unreachable node or source is retried. A refusal pauses, since there is no way back.
            Step::DatanodeDropRegions(remains) => {
                // A region that a stopped move left sealed refuses to part with its state tables, but goes whole.
                let early = match remains.was_poisoned {
                    true => Some(self.state.drop_regions(context, &remains.regions).await),
                    false => None,
                };
                let cleaned = self.state.clean_up(context, &remains.jobs, remains.was_poisoned).await;
                match early {
                    Some(dropped) => dropped?,
                    None => self.state.drop_regions(context, &remains.regions).await?,
                }
                cleaned.map(|()| Status::done(json!({ "changed": true, "tables": [] })))
            }
        }
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    fn poison_keys(&self) -> Vec<PoisonKey> {
        let Step::DatanodeDropRegions(Remains { regions, jobs, .. }) = &self.step else { return Vec::new() };
        let mut tables = doubt::regions_by_table(regions);
        for job in &jobs.dropped {
            tables.entry(&job.name).or_default();
        }
        let key = |(table, regions)| Doubt { regions, cleanup: jobs.clone(), ..Doubt::default() }.key(table);
        tables.into_iter().map(key).collect()
    }

    fn step_timeout(&self) -> Option<Duration> {
        let has_jobs = matches!(&self.step, Step::DatanodeDropRegions(remains) if !remains.jobs.is_empty());
        has_jobs.then(|| self.state.long_step_timeout())
    }

    planning::statement_methods!();
}
