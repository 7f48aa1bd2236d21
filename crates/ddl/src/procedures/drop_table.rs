//! DropTable: removes the name at its point of no return, then drops the regions. It also works on a poisoned table.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::{Change, RegionWork, WorkAction};
use metasrv_procedure::{Context, Dump, PoisonKey, Procedure, Status, StepError};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::doubt::{self, Doubt};
use super::{DUMP_VERSION, planning};
use crate::Statement;
use crate::state::TermState;

#[derive(Serialize, Deserialize)]
enum Step {
    Prepare(Box<Statement>),
    DatanodeDropRegions(Vec<RegionWork>),
}

pub(crate) struct DropTable {
    state: Arc<TermState>,
    step: Step,
}

impl DropTable {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::DropTable";

    pub(super) fn new(statement: Statement, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), step: Step::Prepare(statement.into()) }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), step: dump.read(DUMP_VERSION)? })
    }

    fn works(&self) -> &[RegionWork] {
        match &self.step {
            Step::Prepare(_) => &[],
            Step::DatanodeDropRegions(works) => works,
        }
    }

    /// Stages the catalog change, and returns the regions to drop: the tables', and any that a poison left behind.
    fn on_prepare(&self, context: &mut Context, statement: &Statement) -> Result<Vec<RegionWork>, StepError> {
        let poisons = context.poisons();
        let task = doubt::without_leftovers(&poisons, &self.state.catalog.read().catalog, &statement.task);
        let Change { edits, mut regions, sequence_restarts, .. } = match task {
            Some(task) => self.state.plan(context, &task)?.0,
            None => Change::default(),
        };
        for (table, poison) in doubt::lifted_by(&poisons, &statement.task) {
            context.lift_poison(&poison.key);
            let mut routes = Doubt::of(&poison.detail).regions;
            routes.retain(|route| !regions.iter().any(|work| work.routes.contains(route)));
            regions.push(RegionWork { table, routes, action: WorkAction::Drop });
        }
        self.state.stage_change(context, edits, sequence_restarts);
        Ok(regions)
    }
}

#[async_trait]
impl Procedure for DropTable {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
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
                let works = self.on_prepare(context, statement)?;
                if works.is_empty() {
                    return Ok(Status::done(planning::output(&Change::default())));
                }
                context.pass_point_of_no_return();
                self.step = Step::DatanodeDropRegions(works);
                Ok(Status::next())
            }
            // An unreachable node is retried. A refusal pauses, since there is no way back.
            Step::DatanodeDropRegions(works) => {
                self.state.drop_regions(context, works).await?;
                Ok(Status::done(json!({ "changed": true, "tables": [] })))
            }
        }
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    fn poison_keys(&self) -> Vec<PoisonKey> {
        doubt::keys(self.works(), &doubt::Guards::new())
    }

    planning::statement_methods!();
}
