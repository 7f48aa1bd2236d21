//! What a client submits.

use metasrv_catalog::Task;
use metasrv_procedure::Submission;
use serde::{Deserialize, Serialize};

use crate::TYPE_PREFIX;

/// One task, and where in a file it stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Statement {
    pub task: Task,
    /// Counted from 1. Zero if it did not come from text.
    pub line: u32,
}

impl From<Task> for Statement {
    fn from(task: Task) -> Self {
        Self { task, line: 0 }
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
}

impl Request {
    /// Tells a resend from another request under the same id. Its digest is stored, and a client may resend across an
    /// upgrade, so these bytes never change.
    pub(crate) fn fingerprint(&self) -> Vec<u8> {
        let tasks: Vec<_> = self.transactions.iter().flat_map(|it| &it.statements).map(|it| &it.task).collect();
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
