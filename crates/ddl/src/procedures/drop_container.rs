//! DropSchema and DropDatabase. With CASCADE, child procedures drop the contents first, under this one's lock.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};

use super::{DUMP_VERSION, for_statement, planning, type_name};
use crate::Statement;
use crate::limits::CONCURRENT_DROPS;
use crate::state::TermState;

/// It plans again after each batch of children, so the statement is its whole state.
pub(crate) struct DropContainer {
    state: Arc<TermState>,
    type_name: String,
    statement: Statement,
}

impl DropContainer {
    pub(super) const KINDS: [&str; 3] = ["DropSchema", "DropDatabase", "DropSource"];

    pub(super) fn new(statement: Statement, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), type_name: type_name(statement.task.kind()), statement }
    }

    pub(super) fn from_json(_kind: &str, dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self::new(dump.read(DUMP_VERSION)?, state))
    }
}

#[async_trait]
impl Procedure for DropContainer {
    fn type_name(&self) -> &str {
        &self.type_name
    }

    fn step(&self) -> &str {
        "DropContents"
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        let (change, _) = self.state.plan(context, &self.statement.task).await?;
        if change.children.is_empty() {
            let output = planning::output(&change);
            self.state.stage_change(context, change.edits, change.sequence_restarts);
            return Ok(Status::done(output));
        }
        let children = change.children.into_iter().map(|task| for_statement(&self.state, task.into())).collect();
        Ok(Status::Suspended { children, concurrency: CONCURRENT_DROPS })
    }

    /// It has no effect of its own before its last commit. What its children dropped stays dropped.
    async fn rollback(&mut self, _context: &mut Context) -> Result<(), StepError> {
        Ok(())
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.statement)
    }

    fn lock_key(&self) -> LockKey {
        planning::lock_key(self.state.locks(&self.statement.task))
    }

    fn summary(&self) -> String {
        self.statement.summary()
    }

    fn starts_in_memory(&self) -> bool {
        true
    }
}
