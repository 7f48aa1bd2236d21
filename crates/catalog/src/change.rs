//! What the planner answers: the edits of the catalog, and the work on regions that goes with them.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_types::{QualifiedName, SequenceId, TableId};
use serde::{Deserialize, Serialize};

use crate::job::{Job, JobWork, ReplaceStreamJobPlan};
use crate::object::is_default;
use crate::region::RegionChange;
use crate::{Catalog, Edit, Object, Route, Table, Task};

/// The whole effect of one task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Change {
    /// At most one for each object. They must be stored in one transaction.
    #[serde(skip_serializing_if = "is_default")]
    pub edits: Vec<Edit>,
    /// All creates, all drops or all alters. A region appears at most once.
    #[serde(skip_serializing_if = "is_default")]
    pub regions: Vec<RegionWork>,
    #[serde(skip_serializing_if = "is_default")]
    pub jobs: Vec<JobWork>,
    /// If there are any, nothing else is to be done yet: run them, and plan the task again.
    #[serde(skip_serializing_if = "is_default")]
    pub children: Vec<Task>,
    /// The next value of each sequence that is set. One outside the sequence's bounds means that it is used up.
    #[serde(skip_serializing_if = "is_default")]
    pub sequence_restarts: Vec<(SequenceId, i64)>,
    #[serde(skip_serializing_if = "is_default")]
    pub warnings: Vec<String>,
    /// One line for each set of rows or values that the change destroys.
    #[serde(skip_serializing_if = "is_default")]
    pub data_loss: Vec<String>,
}

impl Change {
    /// Whether there is nothing to do, as after `IF NOT EXISTS` of something that exists.
    pub fn is_empty(&self) -> bool {
        self.edits.is_empty()
            && self.regions.is_empty()
            && self.jobs.is_empty()
            && self.children.is_empty()
            && self.sequence_restarts.is_empty()
    }

    /// The table as this change puts it.
    pub fn table(&self, id: TableId) -> Option<&Arc<Table>> {
        let put = self.edits.iter().find_map(|edit| match edit {
            Edit::Put(Object::Table(table)) if table.id == id => Some(table),
            _ => None,
        });
        put.or_else(|| self.replacements().map(|plan| &plan.streaming_job.table).find(|table| table.id == id))
    }

    pub fn replacements(&self) -> impl Iterator<Item = &ReplaceStreamJobPlan> {
        self.jobs.iter().filter_map(|work| if let JobWork::Replace(plan) = work { Some(&**plan) } else { None })
    }

    /// Its own edits and those that follow from its replacements, one for each object. `catalog` is as it was before.
    pub fn all_edits(&self, catalog: &Catalog) -> Vec<Edit> {
        let mut edits: BTreeMap<_, _> = self.edits.iter().map(|edit| (edit.object().id(), edit.clone())).collect();
        for plan in self.replacements() {
            let table = &plan.streaming_job.table;
            let changed = (catalog.table_by_id(table.id) != Some(table)).then(|| Object::Table(table.clone()));
            let objects = changed.into_iter().chain([Object::Job(Arc::new(plan.new_job()))]);
            edits.extend(objects.map(|object| (object.id(), Edit::Put(object))));
            for id in plan.repoints().map(|repoint| repoint.job).chain(plan.auto_refresh_schema_sinks.iter().copied()) {
                let stored = catalog.job_by_id(id);
                let mut job = match (edits.get(&id.into()), stored) {
                    (Some(Edit::Put(Object::Job(job))), _) | (None, Some(job)) => Job::clone(job),
                    _ => continue,
                };
                if plan.rewire(&mut job) {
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkAction {
    /// The schema is that of [`Change::table`].
    Create(TableId),
    Drop,
    /// Also `TRUNCATE` and `INSERT`.
    Alter(Arc<RegionChange>),
}
