//! A migration on a managed database. Each of its transactions writes an entry of the database's log in its own commit.

use std::sync::Arc;

use metasrv_plan::{PlanError, PlanErrorKind, Resource};
use metasrv_procedure::{Context, LockKey};
use serde::{Deserialize, Serialize};

use crate::Transaction;
use crate::migration::{Admitted, Done, Entry, Migration, edited_start};
use crate::state::TermState;

/// One transaction's place in its migration.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LogMark {
    database: String,
    pub migration: Migration,
    by: String,
    before: Done,
    /// Absent for the file's last transaction.
    after: Option<Done>,
}

impl LogMark {
    pub fn all(database: &str, migration: &Migration, by: &str, transactions: &[Transaction]) -> Vec<Self> {
        let mut done = Done::default();
        let mark = |(index, transaction): (usize, &Transaction)| {
            let tasks =
                transaction.statements.iter().map(|it| serde_json::to_string(&it.task).expect("tasks serialize"));
            let before = done.clone();
            done = tasks.fold(before.clone(), |done, task| done.then(&task));
            let after = (index + 1 < transactions.len()).then(|| done.clone());
            Self { database: database.to_owned(), migration: migration.clone(), by: by.to_owned(), before, after }
        };
        transactions.iter().enumerate().map(mark).collect()
    }

    pub(super) fn locks(&self, locks: LockKey) -> LockKey {
        let database = Resource::Database(self.database.clone());
        locks.shared(database.to_string()).exclusive(format!("{database}/migrations"))
    }

    /// False if the log has the transaction already.
    pub fn is_due(&self, state: &TermState) -> Result<bool, PlanError> {
        let invalid = |message| PlanError::new(PlanErrorKind::Invalid, message);
        match state.logged(&self.database)?.log.admit(&self.migration).map_err(invalid)? {
            Admitted::Already => Ok(false),
            Admitted::After(done) if done == self.before => Ok(true),
            Admitted::After(done)
                if self.after.as_ref().is_some_and(|after| after.statements < done.statements || *after == done) =>
            {
                Ok(false)
            }
            Admitted::After(done) => Err(invalid(edited_start(&self.migration.file, &done))),
        }
    }

    pub(super) fn stage(&self, state: &Arc<TermState>, context: &mut Context) -> Result<(), PlanError> {
        let (log, migration) = (&mut state.logged(&self.database)?, Some(self.migration.clone()));
        let entry = Entry { migration, done: self.after.clone(), ..state.next_entry(context, log, &self.by) };
        state.stage_entry(context, log, entry);
        Ok(())
    }
}
