//! What the planner answers: the edits of the catalog, and the work on regions that goes with them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::object::is_default;
use crate::{Edit, Object, QualifiedName, RegionChange, Route, SequenceId, Table, TableId, Task};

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
            && self.children.is_empty()
            && self.sequence_restarts.is_empty()
    }

    /// The table as this change puts it.
    pub fn table(&self, id: TableId) -> Option<&Arc<Table>> {
        self.edits.iter().find_map(|edit| match edit {
            Edit::Put(Object::Table(table)) if table.id == id => Some(table),
            _ => None,
        })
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
