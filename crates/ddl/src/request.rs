//! What a client submits.

use std::borrow::Cow;
use std::sync::Arc;

use metasrv_catalog::{Catalog, Settings, Task};
use metasrv_procedure::Submission;
use serde::{Deserialize, Serialize};

use crate::{Migration, TYPE_PREFIX};

/// One task, and where in a file it stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Statement {
    pub task: Task,
    /// Counted from 1. Zero if it did not come from text.
    pub line: u32,
    #[serde(default, skip_serializing_if = "Settings::is_default")]
    pub settings: Arc<Settings>,
}

impl Statement {
    /// The task with the names that the search path would give it now.
    pub(crate) fn forecast(&self, catalog: &Catalog) -> Cow<'_, Task> {
        metasrv_plan::qualify(catalog, &self.task, &self.settings)
    }
}

impl From<Task> for Statement {
    fn from(task: Task) -> Self {
        Self { task, line: 0, settings: Arc::default() }
    }
}

/// Who asks, and under which request id.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub request_id: Option<String>,
    pub requester: String,
}

impl Origin {
    pub(crate) fn submission(self) -> Submission {
        let submission = Submission::new().requester(self.requester);
        match self.request_id {
            Some(id) => submission.request_id(id),
            None => submission,
        }
    }
}

/// Statements that take effect together, or not at all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Transaction {
    pub statements: Vec<Statement>,
    /// For history. Empty if they did not come from text.
    pub sql: String,
}

/// One transaction is one procedure. Several are checked together, and then run in order under a parent.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub transactions: Vec<Transaction>,
    pub origin: Origin,
    /// The file that the statements came from, if any.
    pub source: String,
    /// Kept with the result.
    pub warnings: Vec<String>,
    /// The database whose log is to record it, and as what. There must then be a transaction, if only an empty one.
    pub migration: Option<(String, Migration)>,
}

impl Request {
    /// Tells a resend from another request under the same id. Its digest is stored, and a client may resend across an
    /// upgrade, so these bytes never change.
    pub(crate) fn fingerprint(&self) -> Vec<u8> {
        let statements = || self.transactions.iter().flat_map(|it| &it.statements);
        if self.migration.is_some() {
            let tasks: Vec<_> = statements().map(|it| (&it.task, &it.settings)).collect();
            return serde_json::to_vec(&(&self.migration, tasks)).expect("tasks serialize");
        }
        if statements().any(|it| !it.settings.is_default()) {
            let tasks: Vec<_> = statements().map(|it| (&it.task, &it.settings)).collect();
            return serde_json::to_vec(&tasks).expect("tasks serialize");
        }
        let tasks: Vec<_> = statements().map(|it| &it.task).collect();
        let [task] = tasks[..] else { return serde_json::to_vec(&tasks).expect("tasks serialize") };
        let (kind, json) = (task.kind(), serde_json::to_string(task).expect("tasks serialize"));
        let statement = format!(r#"{{"task":{json},"line":0}}"#);
        match task {
            Task::DropDatabase(_) | Task::DropSchema(_) | Task::DropSource(_) => {
                format!("{TYPE_PREFIX}{kind}{statement}")
            }
            _ => format!(r#"{TYPE_PREFIX}{kind}{{"Prepare":{statement}}}"#),
        }
        .into()
    }
}
