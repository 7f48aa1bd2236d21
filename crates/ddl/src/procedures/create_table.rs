//! CreateTable: places the regions, creates them, and only then shows the table.
//!
//! Uncontended, it costs two store commits and no read: one after `Prepare`, and one that ends it.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::region::RegionAction;
use metasrv_catalog::{Change, RegionWork, WorkAction};
use metasrv_procedure::{Context, Dump, PoisonKey, Procedure, Status, StepError};
use serde::{Deserialize, Serialize};

use super::stream_job::StreamJob;
use super::{DUMP_VERSION, doubt, planning};
use crate::Statement;
use crate::datanodes::Work;
use crate::state::{Placement, TermState};

#[derive(Serialize, Deserialize)]
enum Step {
    Prepare(Box<Statement>),
    DatanodeCreateRegions(Arc<Change>),
    CreateMetadata(Arc<Change>),
}

pub(crate) struct CreateTable {
    state: Arc<TermState>,
    step: Step,
    placements: Vec<Placement>,
}

impl CreateTable {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::CreateTable";

    pub(super) fn new(statement: Statement, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), step: Step::Prepare(statement.into()), placements: Vec::new() }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), step: dump.read(DUMP_VERSION)?, placements: Vec::new() })
    }

    pub(super) fn change_in(dump: &Dump) -> Option<Change> {
        match dump.read(DUMP_VERSION).ok()? {
            Step::Prepare(_) => None,
            Step::DatanodeCreateRegions(change) | Step::CreateMetadata(change) => Some(Arc::unwrap_or_clone(change)),
        }
    }

    fn works(&self) -> &[RegionWork] {
        match &self.step {
            Step::Prepare(_) => &[],
            Step::DatanodeCreateRegions(change) | Step::CreateMetadata(change) => &change.regions,
        }
    }
}

/// The calls that create the regions of a change's new tables.
pub(super) fn creates_of(change: &Change) -> Result<Vec<Work<'_>>, StepError> {
    let mut works = Vec::new();
    for work in &change.regions {
        let WorkAction::Create(id) = work.action else { continue };
        let table = change.table(id).ok_or_else(|| StepError::fatal(format!("the plan lacks {}", work.table)))?;
        let create = RegionAction::Create(Arc::new(table.region_schema()));
        works.push(Work { hosts: table.hosts(), ..Work::of(work, create) });
    }
    Ok(works)
}

#[async_trait]
impl Procedure for CreateTable {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        match self.step {
            Step::Prepare(_) => "Prepare",
            Step::DatanodeCreateRegions(_) => "DatanodeCreateRegions",
            Step::CreateMetadata(_) => "CreateMetadata",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        match &self.step {
            Step::Prepare(statement) => {
                let (change, placements) = self.state.plan(context, &statement.task).await?;
                if change.is_empty() {
                    return Ok(Status::done(planning::output(&change)));
                }
                if !change.jobs.is_empty() {
                    return Ok(StreamJob::take_over(context, change, &self.state));
                }
                self.state.stage_ids(context);
                self.placements = placements;
                self.step = Step::DatanodeCreateRegions(Arc::new(change));
                Ok(Status::next())
            }
            // An unreachable node is retried. Any refusal rolls back.
            Step::DatanodeCreateRegions(change) => {
                self.state.dispatch(context, &creates_of(change)?).await?.require_all()?;
                self.step = Step::CreateMetadata(change.clone());
                Ok(Status::Executing { persist: false })
            }
            Step::CreateMetadata(change) => {
                self.state.stage_change(context, change.edits.clone(), change.sequence_restarts.clone());
                Ok(Status::done(planning::output(change)))
            }
        }
    }

    /// Drops every planned region, since a create that timed out may have landed, or may yet.
    async fn rollback(&mut self, context: &mut Context) -> Result<(), StepError> {
        self.state.drop_regions(context, self.works()).await
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    fn recover(&mut self) -> Result<(), StepError> {
        let nodes = self.works().iter().flat_map(|work| &work.routes).map(|route| route.node).collect();
        self.placements = vec![Placement::new(&self.state, nodes)];
        Ok(())
    }

    fn poison_keys(&self) -> Vec<PoisonKey> {
        doubt::keys(self.works(), &doubt::Guards::new())
    }

    planning::statement_methods!();
}
