//! Script: several statements, run as children. It holds no locks, so each child queues like a root.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{DUMP_VERSION, for_statement};
use crate::Statement;
use crate::limits::CONCURRENT_STATEMENTS;
use crate::state::TermState;

#[derive(Serialize, Deserialize)]
enum Step {
    /// With `after`, each statement follows those that it lists. Otherwise they run one after another.
    Prepare {
        source: String,
        statements: Vec<Statement>,
        after: Option<Vec<Vec<usize>>>,
    },
    RunStatements {
        count: usize,
    },
}

pub(crate) struct Script {
    state: Arc<TermState>,
    step: Step,
}

impl Script {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::Script";

    pub(crate) fn new(
        source: String,
        statements: Vec<Statement>,
        after: Option<Vec<Vec<usize>>>,
        state: &Arc<TermState>,
    ) -> Self {
        Self { state: state.clone(), step: Step::Prepare { source, statements, after } }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), step: dump.read(DUMP_VERSION)? })
    }
}

#[async_trait]
impl Procedure for Script {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        match self.step {
            Step::Prepare { .. } => "Prepare",
            Step::RunStatements { .. } => "RunStatements",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        match &mut self.step {
            Step::Prepare { statements, after, .. } => {
                let concurrency = if after.is_some() { CONCURRENT_STATEMENTS } else { 1 };
                context.order_children(after.take().unwrap_or_default());
                let children: Vec<_> =
                    statements.drain(..).map(|statement| for_statement(&self.state, statement)).collect();
                self.step = Step::RunStatements { count: children.len() };
                Ok(Status::Suspended { children, concurrency })
            }
            Step::RunStatements { count } => Ok(Status::done(json!({ "statements": count }))),
        }
    }

    /// Statements commit one by one, so those that are done stay done.
    async fn rollback(&mut self, _context: &mut Context) -> Result<(), StepError> {
        Ok(())
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    fn lock_key(&self) -> LockKey {
        LockKey::new()
    }

    fn summary(&self) -> String {
        match &self.step {
            Step::Prepare { source, statements, .. } if !source.is_empty() => {
                format!("{} statements from {source}", statements.len())
            }
            Step::Prepare { statements, .. } => format!("{} statements", statements.len()),
            Step::RunStatements { count } => format!("{count} statements"),
        }
    }

    fn starts_in_memory(&self) -> bool {
        true
    }
}
