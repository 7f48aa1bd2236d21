//! What the `Prepare` step of every statement shares: its locks, its labels, and planning under those locks.

use std::borrow::Cow;
use std::sync::Arc;

use metasrv_catalog::{Catalog, Change, Edit, Object, Task};
use metasrv_plan::{Lock, PlanError, PlanErrorKind};
use metasrv_procedure::{Context, LockKey, ProcedureInfo, StepError};
use metasrv_types::QualifiedName;
use serde::Deserialize;
use serde_json::{Value, json};

use super::doubt;
use crate::Statement;
use crate::jobs::Descriptions;
use crate::limits::{MAX_CHANGE_BYTES, MAX_CHANGE_KEYS};
use crate::state::{LiveEnvironment, Placement, TermState};

/// A change, and the room that its new regions take on their nodes until they are in the catalog.
type Plan = (Change, Vec<Placement>);

/// The [`Procedure`](metasrv_procedure::Procedure) methods of a type that has `state`, `works()`, and a `step` that
/// starts as `Step::Prepare(statement)`. The framework asks for locks and labels only before the first step.
macro_rules! statement_methods {
    () => {
        fn lock_key(&self) -> metasrv_procedure::LockKey {
            let Step::Prepare(statement) = &self.step else { return Default::default() };
            planning::lock_key(self.state.locks(&statement.task))
        }

        fn summary(&self) -> String {
            let Step::Prepare(statement) = &self.step else { return String::new() };
            statement.summary()
        }

        fn subjects(&self) -> Vec<String> {
            let Step::Prepare(statement) = &self.step else { return Vec::new() };
            self.state.subjects(&statement.task)
        }

        fn user_metadata(&self) -> Option<serde_json::Value> {
            match &self.step {
                Step::Prepare(statement) => planning::metadata(&statement.task.tables()),
                _ => planning::metadata(self.works().iter().map(|work| &work.table)),
            }
        }

        fn starts_in_memory(&self) -> bool {
            true
        }
    };
}
pub(super) use statement_methods;

impl Statement {
    pub(super) fn summary(&self) -> String {
        match self.line {
            0 => self.task.summary(),
            line => format!("line {line}: {}", self.task.summary()),
        }
    }
}

pub(crate) fn lock_key(locks: Vec<Lock>) -> LockKey {
    locks.into_iter().fold(LockKey::new(), |all, Lock { key, exclusive }| match exclusive {
        false => all.shared(key),
        true if key.starts_with("schema/") || key.starts_with("database/") => all.exclusive_yielding(key),
        true => all.exclusive(key),
    })
}

/// Refuses a procedure, and keeps the kind of refusal for [`refusal_kind`].
pub(crate) fn refusal(error: PlanError) -> StepError {
    StepError::refused(&error).output(json!({ "refusal": error.kind() }))
}

pub(super) fn refuse(kind: PlanErrorKind, message: String) -> StepError {
    refusal(PlanError::new(kind, message))
}

/// Why a procedure that ended `failed` was refused.
pub fn refusal_kind(procedure: &ProcedureInfo) -> Option<PlanErrorKind> {
    PlanErrorKind::deserialize(procedure.output.get("refusal")?).ok()
}

/// Refuses a change of many objects that would not fit the one value that commits it.
pub(crate) fn check_size(change: &Change, catalog: &Catalog) -> Result<(), PlanError> {
    let edits =
        if change.jobs.is_empty() { Cow::Borrowed(&change.edits) } else { Cow::Owned(change.all_edits(catalog)) };
    if edits.len() > MAX_CHANGE_KEYS && serde_json::to_vec(&edits).is_ok_and(|json| json.len() > MAX_CHANGE_BYTES) {
        let (objects, limit) = (edits.len(), MAX_CHANGE_BYTES >> 20);
        let message = format!("the statement changes {objects} objects, which take more than {limit} MiB. Split it");
        return Err(PlanError::new(PlanErrorKind::TooLarge, message));
    }
    Ok(())
}

/// The tables that a change leaves behind, as the procedure's output.
pub(super) fn output(change: &Change) -> Value {
    let tables = change.edits.iter().filter_map(|edit| match edit {
        Edit::Put(Object::Table(table)) => {
            Some(json!({ "name": table.name.to_string(), "id": table.id, "version": table.version }))
        }
        _ => None,
    });
    json!({ "changed": !change.is_empty(), "tables": tables.collect::<Vec<_>>() })
}

/// What events carry: the tables concerned.
pub(super) fn metadata<'a>(tables: impl IntoIterator<Item = &'a QualifiedName>) -> Option<Value> {
    let mut names: Vec<String> = tables.into_iter().map(ToString::to_string).collect();
    names.dedup();
    (!names.is_empty()).then(|| json!({ "tables": names }))
}

impl TermState {
    pub(crate) fn locks(&self, task: &Task) -> Vec<Lock> {
        self.catalog.for_task(task, |catalog| metasrv_plan::locks(catalog, task))
    }

    /// The tables that a task names, or else those that it reaches, as `DROP INDEX` does.
    pub(super) fn subjects(&self, task: &Task) -> Vec<String> {
        let mut tables = task.tables();
        if tables.is_empty() {
            let locks = self.locks(task).into_iter().filter(|lock| lock.exclusive);
            tables.extend(locks.filter_map(|lock| doubt::table_of_key(&lock.key)?.parse().ok()));
            let cached = self.catalog.read();
            tables.retain(|name| cached.catalog.table(name).is_some());
        }
        tables.iter().map(ToString::to_string).collect()
    }

    /// Checks the task against poisons and the catalog, and gives its warnings to the procedure. It changes nothing
    /// but counters, so it may run before the procedure is stored.
    pub(super) async fn plan(self: &Arc<Self>, context: &mut Context, task: &Task) -> Result<Plan, StepError> {
        let queries = metasrv_plan::source_queries(&self.catalog.read().catalog, task);
        if !queries.is_empty() {
            context.checkpoint().await?;
        }
        let descriptions = self.describe_all(queries).await.map_err(refusal)?;
        if self.restored.is_some() && matches!(task, Task::Insert(_)) {
            self.raise_sequences_of(&task.tables(), &context.poisons()).await;
        }
        let plan = self.catalog.for_task(task, |catalog| self.plan_with(context, catalog, task, descriptions))?;
        self.spare_later_rows(context, &plan.0).await?;
        Ok(plan)
    }

    fn plan_with(
        self: &Arc<Self>,
        context: &mut Context,
        catalog: &Catalog,
        task: &Task,
        descriptions: Descriptions,
    ) -> Result<Plan, StepError> {
        let mut environment = LiveEnvironment::new(self).with_load(catalog.region_counts());
        environment.descriptions = descriptions;
        let planned = doubt::admit(&context.poisons(), catalog, task)
            .and_then(|()| metasrv_plan::plan(catalog, task, &mut environment))
            .and_then(|change| check_size(&change, catalog).map(|()| change));
        // The store keeps the order of writes, so these apply no later than the checkpoint that uses the values.
        for sequence in &environment.sequences {
            drop(self.sequences.store(&self.term, *sequence)?);
        }
        match planned {
            Ok(mut change) => {
                self.pin_moved_starts(catalog, &change)?;
                change.warnings.drain(..).for_each(|warning| context.warn(warning));
                change.data_loss.clear();
                Ok((change, environment.placements))
            }
            Err(error) => Err(refusal(error)),
        }
    }

    /// A sequence that has served nothing stands at its start, and a new START alone must not move it.
    fn pin_moved_starts(&self, catalog: &Catalog, change: &Change) -> Result<(), StepError> {
        for edit in &change.edits {
            if let Edit::Put(Object::Sequence(new)) = edit
                && let Some(old) = catalog.sequence_by_id(new.id).filter(|old| old.start != new.start)
            {
                self.sequences.pin(old);
                drop(self.sequences.store(&self.term, old.id)?);
            }
        }
        Ok(())
    }
}
