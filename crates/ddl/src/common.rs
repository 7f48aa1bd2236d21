//! What all procedures here share: their names, their locks, and how they refuse.

use std::sync::Arc;

use metasrv_plan::{Lock, PlanError, PlanErrorKind, Resource};
use metasrv_procedure::{Dump, LockKey, ProcedureInfo, StepError};
use metasrv_types::{QualifiedName, SchemaName};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::limits::MAX_KEPT_ITEMS;
use crate::state::TermState;

/// What every type name here starts with.
pub const TYPE_PREFIX: &str = "metasrv-procedure::";

/// The version of every dump here. It covers the catalog types inside them.
pub(crate) const DUMP_VERSION: u32 = 2;

/// A loader for the registry, from a `from_json` that also needs the term's state.
pub(crate) fn loader<P, F>(state: &Arc<TermState>, from_json: F) -> impl Fn(&Dump) -> Result<P, StepError> + use<P, F>
where
    F: Fn(&Dump, &Arc<TermState>) -> Result<P, StepError>,
{
    let state = state.clone();
    move |dump| from_json(dump, &state)
}

pub(crate) fn lock_key(locks: Vec<Lock>) -> LockKey {
    locks.into_iter().fold(LockKey::new(), |all, Lock { resource, exclusive }| match (&resource, exclusive) {
        (_, false) => all.shared(resource.to_string()),
        (Resource::Database(_) | Resource::Schema(_), true) => all.exclusive_yielding(resource.to_string()),
        (Resource::File(_) | Resource::Name(_), true) => all.exclusive(resource.to_string()),
    })
}

/// The locks that a change to a schema takes, or with a name, a change to that table.
pub fn locks_on(schema: SchemaName, table: Option<&str>) -> LockKey {
    let name = table.map(|table| Resource::Name(QualifiedName::new(&schema.database, &schema.schema, table)));
    let outer = [(Resource::Database(schema.database.clone()), false), (Resource::Schema(schema), name.is_none())];
    let locks = outer.into_iter().chain(name.map(|name| (name, true)));
    lock_key(locks.map(|(resource, exclusive)| Lock { resource, exclusive }).collect())
}

/// Refuses a procedure, and keeps the kind of refusal for [`refusal_in`].
pub(crate) fn refusal(error: PlanError) -> StepError {
    StepError::refused(&error).output(json!({ "refusal": error.kind() }))
}

pub(crate) fn refuse(kind: PlanErrorKind, message: String) -> StepError {
    refusal(PlanError::new(kind, message))
}

/// Why a procedure that ended `failed` was refused, and the index of the statement at fault.
pub fn refusal_in(procedure: &ProcedureInfo) -> Option<(PlanErrorKind, usize)> {
    let statement = procedure.output.get("statement").and_then(Value::as_u64).unwrap_or(0);
    Some((PlanErrorKind::deserialize(procedure.output.get("refusal")?).ok()?, statement as usize))
}

/// What events carry: the tables concerned.
pub(crate) fn metadata<'a>(tables: impl IntoIterator<Item = &'a QualifiedName>) -> Option<Value> {
    let mut names: Vec<String> = tables.into_iter().take(MAX_KEPT_ITEMS).map(ToString::to_string).collect();
    names.dedup();
    (!names.is_empty()).then(|| json!({ "tables": names }))
}

pub(crate) fn shell_word(text: &str) -> String {
    match text.chars().all(|c| c.is_ascii_alphanumeric() || "._/".contains(c)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
