//! What a client submits.

use metasrv_catalog::Task;
use metasrv_procedure::Submission;
use serde::{Deserialize, Serialize};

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

/// One statement is its own procedure. Any other number are checked together, and then run in order under a parent.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub statements: Vec<Statement>,
    pub origin: Origin,
    /// The file that the statements came from, if any.
    pub source: String,
    /// Kept with the result.
    pub warnings: Vec<String>,
}

impl Request {
    pub fn new(statements: Vec<Statement>, origin: Origin) -> Self {
        Self { statements, origin, ..Self::default() }
    }
}
