//! AlterTable, and every other statement that changes regions in place or only the catalog.
//!
//! Every region first prepares, which checks its rows and can be undone. Then come the point of no return with the
//! poison, the apply on every region, and the catalog commit. A change that needs no region ends in `Prepare`.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::region::{RegionAction, RegionChange};
use metasrv_catalog::{Change, Edit, RegionWork, WorkAction};
use metasrv_procedure::{Context, Dump, PoisonKey, Procedure, ProcedureId, Status, StepError};
use metasrv_types::ObjectId;
use serde::{Deserialize, Serialize};

use super::doubt::{self, Guards};
use super::stream_job::StreamJob;
use super::{DUMP_VERSION, planning, serial, type_name};
use crate::Statement;
use crate::datanodes::{FirstValues, Refusal, Work, change_id};
use crate::state::TermState;

#[derive(Serialize, Deserialize)]
enum Step {
    Prepare(Box<Statement>),
    DatanodePrepareRegions(Arc<Planned>),
    DatanodeApplyRegions(Arc<Decided>),
    UpdateMetadata(Arc<Decided>),
}

#[derive(Clone, Serialize, Deserialize)]
struct Planned {
    change: Change,
    guards: Guards,
    /// The objects that the change creates.
    new_objects: Vec<ObjectId>,
}

/// A change past its point of no return, with all that it takes to finish it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Decided {
    planned: Planned,
    first_values: FirstValues,
}

pub(super) fn works_of(works: &[RegionWork], action: fn(Arc<RegionChange>) -> RegionAction) -> Vec<Work<'_>> {
    let alters = works.iter().filter_map(|work| match &work.action {
        WorkAction::Alter(change) => Some(Work::of(work, action(change.clone()))),
        WorkAction::Create(_) | WorkAction::Drop => None,
    });
    alters.collect()
}

impl Decided {
    /// The regions' part of a change that the catalog already shows.
    pub(super) fn of_regions(regions: Vec<RegionWork>) -> Self {
        let change = Change { regions, ..Change::default() };
        Self { planned: Planned { change, guards: Guards::new(), new_objects: Vec::new() }, first_values: Vec::new() }
    }

    /// The change in the dump of a procedure that stopped after its point of no return, if it is one of these.
    pub(super) fn in_dump(type_name: &str, dump: &Dump) -> Result<Option<Self>, StepError> {
        if !AlterTable::KINDS.iter().any(|kind| super::type_name(kind) == type_name) {
            return Ok(None);
        }
        Ok(match dump.read(DUMP_VERSION)? {
            Step::DatanodeApplyRegions(decided) | Step::UpdateMetadata(decided) => Some(Arc::unwrap_or_clone(decided)),
            Step::Prepare(_) | Step::DatanodePrepareRegions(_) => None,
        })
    }

    pub(super) fn change(&self) -> &Change {
        &self.planned.change
    }

    /// The same change, less its part in objects that were dropped while it stood poisoned.
    pub(super) fn without_dropped(&self, state: &TermState) -> Self {
        let mut planned = self.planned.clone();
        let cached = state.catalog.read();
        let exists = |id: ObjectId| cached.catalog.object(id).is_some() || self.planned.new_objects.contains(&id);
        let has_table =
            |work: &RegionWork| work.routes.iter().any(|route| cached.catalog.table_by_region(route.region).is_some());
        planned.change.edits.retain(|edit| exists(edit.object().id()));
        planned.change.sequence_restarts.retain(|(id, _)| exists((*id).into()));
        planned.change.regions.retain(has_table);
        Self { planned, first_values: self.first_values.clone() }
    }

    /// An unreachable or busy region is retried.
    pub(super) async fn apply(
        &self,
        state: &TermState,
        context: &mut Context,
        planner: ProcedureId,
    ) -> Result<Result<(), Refusal>, StepError> {
        let regions = state.not_yet_applied(planner, &self.change().regions).await?;
        let works = works_of(&regions, RegionAction::Apply);
        state.dispatch_for(context, &change_id(planner), &works, &self.first_values).await?.verdict()
    }

    pub(super) fn commit(&self, state: &Arc<TermState>, context: &mut Context) {
        state.stage_change(context, self.change().edits.clone(), self.change().sequence_restarts.clone());
    }
}

pub(crate) struct AlterTable {
    state: Arc<TermState>,
    type_name: String,
    step: Step,
}

impl AlterTable {
    /// Each runs under a type name of its own, so that lists tell them apart.
    pub(super) const KINDS: [&str; 18] = [
        "AlterTable",
        "CreateIndex",
        "RenameIndex",
        "DropIndex",
        "Truncate",
        "Insert",
        "Comment",
        "CreateDatabase",
        "CreateSchema",
        "CreateSequence",
        "AlterSequence",
        "DropSequence",
        "CreateEnum",
        "AlterEnum",
        "DropEnum",
        "CreateSource",
        "AlterSource",
        "CreateSink",
    ];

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

    pub(super) fn change_in(dump: &Dump) -> Option<Change> {
        match dump.read(DUMP_VERSION).ok()? {
            Step::Prepare(_) => None,
            Step::DatanodePrepareRegions(planned) => Some(planned.change.clone()),
            Step::DatanodeApplyRegions(decided) | Step::UpdateMetadata(decided) => Some(decided.change().clone()),
        }
    }

    fn works(&self) -> &[RegionWork] {
        match &self.step {
            Step::Prepare(_) => &[],
            Step::DatanodePrepareRegions(planned) => &planned.change.regions,
            Step::DatanodeApplyRegions(decided) | Step::UpdateMetadata(decided) => &decided.change().regions,
        }
    }

    fn plan_regions(&self, statement: &Statement, mut change: Change) -> Result<Planned, StepError> {
        let locks = self.state.locks(&statement.task);
        let cached = self.state.catalog.read();
        // Until the commit the table has its old name, so that is the one to poison.
        for work in &mut change.regions {
            if let Some(table) = work.routes.first().and_then(|route| cached.catalog.table_by_region(route.region)) {
                work.table = table.name.clone();
            }
        }
        let put = change.edits.iter().filter(|edit| matches!(edit, Edit::Put(_))).map(|edit| edit.object().id());
        let new_objects = put.filter(|id| cached.catalog.object(*id).is_none()).collect();
        Ok(Planned { guards: doubt::guards(locks, &change.regions).map_err(planning::refusal)?, new_objects, change })
    }

    /// An unreachable or busy region is retried. Any refusal, a row that does not fit included, rolls back.
    async fn on_datanode_prepare_regions(
        &self,
        context: &mut Context,
        planned: &Planned,
    ) -> Result<Decided, StepError> {
        let works = works_of(&planned.change.regions, RegionAction::Prepare);
        let prepared = self.state.dispatch(context, &works).await?.require_all()?;
        let mut planned = planned.clone();
        let first_values = serial::number_rows(&self.state, &mut planned.change, &prepared.done)?;
        Ok(Decided { planned, first_values })
    }
}

#[async_trait]
impl Procedure for AlterTable {
    fn type_name(&self) -> &str {
        &self.type_name
    }

    fn step(&self) -> &str {
        match self.step {
            Step::Prepare(_) => "Prepare",
            Step::DatanodePrepareRegions(_) => "DatanodePrepareRegions",
            Step::DatanodeApplyRegions(_) => "DatanodeApplyRegions",
            Step::UpdateMetadata(_) => "UpdateMetadata",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        match &self.step {
            Step::Prepare(statement) => {
                let (change, _) = self.state.plan(context, &statement.task).await?;
                if !change.jobs.is_empty() {
                    return Ok(StreamJob::take_over(context, change, &self.state));
                }
                if change.regions.is_empty() {
                    let output = planning::output(&change);
                    self.state.stage_change(context, change.edits, change.sequence_restarts);
                    return Ok(Status::done(output));
                }
                self.step = Step::DatanodePrepareRegions(Arc::new(self.plan_regions(statement, change)?));
                self.state.stage_ids(context);
                Ok(Status::next())
            }
            Step::DatanodePrepareRegions(planned) => {
                let decided = self.on_datanode_prepare_regions(context, planned).await?;
                context.pass_point_of_no_return();
                context.set_poison("the change is being applied to its regions");
                self.step = Step::DatanodeApplyRegions(Arc::new(decided));
                Ok(Status::next())
            }
            Step::DatanodeApplyRegions(decided) => {
                if let Err(Refusal(cause)) = decided.apply(&self.state, context, context.procedure_id()).await? {
                    return Ok(Status::Poisoned { cause });
                }
                self.step = Step::UpdateMetadata(decided.clone());
                Ok(Status::Executing { persist: false })
            }
            Step::UpdateMetadata(decided) => {
                decided.commit(&self.state, context);
                Ok(Status::done(planning::output(decided.change())))
            }
        }
    }

    /// Undoes on every region, since a prepare that timed out may have landed, or may yet.
    async fn rollback(&mut self, context: &mut Context) -> Result<(), StepError> {
        let regions = self.state.not_yet_applied(context.procedure_id(), self.works()).await?;
        let works = works_of(&regions, |_| RegionAction::Undo);
        self.state.dispatch(context, &works).await?.require_all().map(drop)
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    fn poison_keys(&self) -> Vec<PoisonKey> {
        match &self.step {
            Step::DatanodeApplyRegions(decided) | Step::UpdateMetadata(decided) => {
                doubt::keys(self.works(), &decided.planned.guards)
            }
            _ => doubt::keys(self.works(), &Guards::new()),
        }
    }

    fn step_timeout(&self) -> Option<Duration> {
        Some(self.state.long_step_timeout())
    }

    planning::statement_methods!();
}
