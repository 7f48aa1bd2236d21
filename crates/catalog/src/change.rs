//! What the planner answers: the edits of the catalog, and the work on regions and jobs that goes with them.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_types::{JobId, PartitionRule, QualifiedName, RegionId, SequenceId, TableId};
use serde::{Deserialize, Serialize};

use crate::job::{Job, JobWork, ReplaceStreamJobPlan};
use crate::object::is_default;
use crate::region::{RegionChange, RegionSchema};
use crate::{Catalog, Edit, Object, Route, SequencePosition, Table};

/// The whole effect of one transaction.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Change {
    /// At most one for each object. [`Self::all_edits`] completes them.
    #[serde(skip_serializing_if = "is_default")]
    pub edits: Vec<Edit>,
    /// A region may be created, then altered, then dropped, each at most once.
    #[serde(skip_serializing_if = "is_default")]
    pub regions: Vec<RegionWork>,
    #[serde(skip_serializing_if = "is_default")]
    pub jobs: Vec<JobWork>,
    /// The line of the statement that creates or replaces each job.
    #[serde(skip_serializing_if = "is_default")]
    pub job_lines: Vec<(JobId, u32)>,
    #[serde(skip_serializing_if = "is_default")]
    pub sequence_restarts: Vec<(SequenceId, SequencePosition)>,
    #[serde(skip_serializing_if = "is_default")]
    pub repartition: Option<Arc<Repartition>>,
}

/// New regions that take over the rows of some of a table's old ones. Those are among the change's drops.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Repartition {
    pub table: QualifiedName,
    pub schema: Arc<RegionSchema>,
    pub partition: PartitionRule,
    /// The region of each partition, whether it is new or stays.
    pub regions: Vec<RegionId>,
    pub sources: Vec<Route>,
    pub targets: Vec<Route>,
}

impl Change {
    /// Whether there is nothing to do, as after `IF NOT EXISTS` of something that exists.
    pub fn is_empty(&self) -> bool {
        self.edits.is_empty() && self.regions.is_empty() && self.jobs.is_empty() && self.sequence_restarts.is_empty()
    }

    /// The tables that the edits put.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.edits.iter().filter_map(|edit| if let Edit::Put(Object::Table(table)) = edit { Some(table) } else { None })
    }

    /// The table as this change puts it.
    pub fn table(&self, id: TableId) -> Option<&Arc<Table>> {
        self.tables().chain(self.replacements().map(|plan| &plan.streaming_job.table)).find(|table| table.id == id)
    }

    pub fn created_jobs(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs.iter().filter_map(|work| if let JobWork::Create(job) = work { Some(job) } else { None })
    }

    pub fn replacements(&self) -> impl Iterator<Item = &ReplaceStreamJobPlan> {
        self.jobs.iter().filter_map(|work| if let JobWork::Replace(plan) = work { Some(&**plan) } else { None })
    }

    /// Its own edits and those that follow from its replacements, one for each object. `catalog` is as it was before.
    pub fn all_edits(&self, catalog: &Catalog) -> Vec<Edit> {
        let mut edits: BTreeMap<_, _> = self.edits.iter().map(|edit| (edit.object().id(), edit.clone())).collect();
        for plan in self.replacements() {
            let table = &plan.streaming_job.table;
            if catalog.table_by_id(table.id) != Some(table) {
                edits.entry(table.id.into()).or_insert_with(|| Edit::Put(Object::Table(table.clone())));
            }
            edits.insert(plan.streaming_job.id.into(), Edit::Put(Object::Job(Arc::new(plan.new_job()))));
            let changes = plan.fragment_changes();
            for id in plan.repoints().map(|repoint| repoint.job).chain(plan.auto_refresh_schema_sinks.iter().copied()) {
                let stored = catalog.job_by_id(id);
                let mut job = match (edits.get(&id.into()), stored) {
                    (Some(Edit::Put(Object::Job(job))), _) | (None, Some(job)) => Job::clone(job),
                    _ => continue,
                };
                if plan.rewire(&changes, &mut job) {
                    job.version = stored.map_or(job.version, |stored| stored.version + 1);
                    edits.insert(id.into(), Edit::Put(Object::Job(Arc::new(job))));
                }
            }
        }
        edits.into_values().collect()
    }
}

/// One action on some regions of one table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionWork {
    pub table: QualifiedName,
    pub routes: Vec<Route>,
    pub action: WorkAction,
    /// Logical regions are created after the regions that host them, and dropped before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_logical: bool,
    /// The line of the statement behind each step of an alter, or behind a create. Empty if no text gave them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lines: Vec<u32>,
    /// For each region, the first number of each serial fill. Empty until the regions have counted their rows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_values: Vec<(RegionId, Vec<i64>)>,
    /// An alter that only raises the version of a dropped table, so that clients stop writing to it. It is not staged,
    /// since a drop must be possible while a node is down.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hides: bool,
}

impl RegionWork {
    pub fn new(table: QualifiedName, routes: Vec<Route>, action: WorkAction) -> Self {
        Self { table, routes, action, is_logical: false, lines: Vec::new(), first_values: Vec::new(), hides: false }
    }

    /// The action on every region of the table.
    pub fn on(table: &Table, action: WorkAction) -> Self {
        Self { is_logical: table.physical.is_some(), ..Self::new(table.name.clone(), table.routes.clone(), action) }
    }

    pub fn creates(&self) -> bool {
        matches!(self.action, WorkAction::Create(_) | WorkAction::CreateAs(_))
    }

    pub fn alter(&self) -> Option<&Arc<RegionChange>> {
        if let WorkAction::Alter(change) = &self.action { Some(change) } else { None }
    }

    /// Whether it is an alter that regions build beside their rows first.
    pub fn is_staged(&self) -> bool {
        self.alter().is_some() && !self.hides
    }

    pub fn drops(&self) -> bool {
        self.action == WorkAction::Drop
    }

    /// Whether it numbers rows that have yet to be counted.
    pub fn is_uncounted(&self) -> bool {
        self.first_values.is_empty() && self.alter().is_some_and(|change| change.serial_fills().next().is_some())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkAction {
    /// With the schema of the table that the change puts.
    Create(TableId),
    /// With the schema that a new table has when it gets its first rows. An alter then brings the rows, and the rest.
    CreateAs(Arc<Table>),
    Alter(Arc<RegionChange>),
    Drop,
}
