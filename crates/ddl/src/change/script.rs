//! Script: a file that `COMMIT` divides. Its transactions run in order, as children. It holds no locks, so each child
//! queues like a root.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{ChangeProcedure, LogMark};
use crate::Transaction;
use crate::common::DUMP_VERSION;
use crate::state::TermState;

#[derive(Serialize, Deserialize)]
enum Step {
    Divide {
        summary: String,
        transactions: Vec<Transaction>,
        /// One for each transaction, if the file is a migration.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        marks: Vec<LogMark>,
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
    pub const TYPE_NAME: &str = "metasrv-procedure::Script";

    pub fn new(transactions: Vec<Transaction>, summary: String, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), step: Step::Divide { summary, transactions, marks: Vec::new() } }
    }

    pub fn marked(mut self, new: Vec<LogMark>) -> Self {
        if let Step::Divide { marks, .. } = &mut self.step {
            *marks = new;
        }
        self
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), step: dump.read_any(1..=DUMP_VERSION)? })
    }

    pub fn child(transaction: Transaction, state: &Arc<TermState>) -> ChangeProcedure {
        let summary = match &transaction.statements[..] {
            [lone] if lone.line == 0 => lone.task.summary(),
            [lone] => format!("line {}: {}", lone.line, lone.task.summary()),
            all => format!("line {}: {} statements", all.first().map_or(0, |first| first.line), all.len()),
        };
        ChangeProcedure::new(transaction, summary, state)
    }
}

#[async_trait]
impl Procedure for Script {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        match self.step {
            Step::Divide { .. } => "Prepare",
            Step::RunStatements { .. } => "RunStatements",
        }
    }

    async fn execute(&mut self, _context: &mut Context) -> Result<Status, StepError> {
        match &mut self.step {
            Step::Divide { transactions, marks, .. } => {
                let count = transactions.iter().map(|transaction| transaction.statements.len()).sum();
                let mut marks = std::mem::take(marks).into_iter();
                let child = |transaction| Box::new(Self::child(transaction, &self.state).marked(marks.next())) as _;
                let children = transactions.drain(..).map(child).collect();
                self.step = Step::RunStatements { count };
                Ok(Status::Suspended { children, concurrency: 1 })
            }
            Step::RunStatements { count } => Ok(Status::done(json!({ "statements": count }))),
        }
    }

    /// Transactions commit one by one, so those that are done stay done.
    async fn rollback(&mut self, _context: &mut Context) -> Result<(), StepError> {
        Ok(())
    }

    fn keeps_finished_children(&self) -> bool {
        true
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    fn keeps_dump(&self) -> bool {
        matches!(self.step, Step::RunStatements { .. })
    }

    fn lock_key(&self) -> LockKey {
        LockKey::new()
    }

    fn summary(&self) -> String {
        if let Step::Divide { summary, .. } = &self.step { summary.clone() } else { String::new() }
    }

    fn sql(&self) -> String {
        let Step::Divide { transactions, .. } = &self.step else { return String::new() };
        transactions.iter().map(|transaction| transaction.sql.as_str()).collect()
    }

    fn starts_in_memory(&self) -> bool {
        true
    }
}
